//! The functions of an image, under the names that profiles give them.
//!
//! Local symbols may share a name, so BOLT numbers them by address: `name/2` is the second local of that
//! name, and `name/file.c/1` the first one from that file. Data symbols take part in the count.

use std::borrow::Cow;
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use object::elf;
use rayon::prelude::*;

use crate::Options;
use crate::base::sorted::starting_in;
use crate::elf::{Image, Symbol};
use crate::program::made_up_stem;

/// The extent of a function symbol, joined with any that start inside it.
#[derive(Clone, Debug)]
pub struct Routine<'a> {
    pub range: Range<u64>,
    pub name: &'a [u8],
    symbol: Symbol,
}

struct Local<'a> {
    file: &'a [u8],
    symbol: Symbol,
}

#[derive(Default)]
pub struct Names<'a> {
    /// By address.
    pub routines: Vec<Routine<'a>>,
    globals: HashMap<&'a [u8], u64>,
    /// Namesakes, in the order of their numbers.
    locals: HashMap<&'a [u8], Vec<Local<'a>>>,
    /// Where a name has several locals, those of each file, in the order of their numbers.
    namesakes_in_file: HashMap<(&'a [u8], &'a [u8]), Vec<Symbol>>,
    /// By symbol, the file and the number of each of those.
    numbers: HashMap<u32, (&'a [u8], usize)>,
    /// By address, the routines that [`Names::before_rewrite`] has put back.
    spellings: HashMap<u64, &'a [u8]>,
}

impl<'a> Names<'a> {
    pub fn of(image: &Image<'a>) -> Names<'a> {
        Names::numbered_by(image, |symbol| symbol.address)
    }

    /// Addresses in a rewritten image are not the input's, and the symbol table's order is the nearest thing.
    pub fn of_rewritten(image: &Image<'a>) -> Names<'a> {
        Names::numbered_by(image, |_| 0)
    }

    /// Of the image that a link is about to rewrite.
    pub fn of_input(image: &Image<'a>, options: &Options) -> Names<'a> {
        if options.is_gathered { Names::of_gathered(image) } else { Names::of(image) }
    }

    /// For a link with [`crate::profile::symbol_order`], in the order of the inputs, which a plain link usually keeps.
    fn of_gathered(image: &Image<'a>) -> Names<'a> {
        Names::numbered_by(image, |symbol| symbol.section.map_or(0, |index| image.sections[index].address))
    }

    /// Namesakes of equal rank are in the order of the symbol table.
    fn numbered_by(image: &Image<'a>, rank: impl Fn(&Symbol) -> u64) -> Names<'a> {
        let mut names = Names::default();
        // A table that grows would hash every name again.
        let functions = || image.symbols.iter().filter(Symbol::is_function);
        let locals =
            image.symbols.iter().filter(|symbol| symbol.is_local() && symbol.kind == elf::STT_OBJECT);
        names.routines.reserve(functions().count());
        names.globals.reserve(functions().filter(|symbol| !symbol.is_local()).count());
        names.locals.reserve(functions().filter(Symbol::is_local).chain(locals).count());
        let mut file = &b""[..];
        for symbol in image.symbols.iter() {
            if symbol.kind == elf::STT_FILE {
                file = image.symbols.name(&symbol);
            } else if symbol.is_function() || (symbol.kind == elf::STT_OBJECT && symbol.is_local()) {
                names.add(image, symbol, file);
            }
        }
        names.locals.values_mut().for_each(|namesakes| namesakes.sort_by_key(|local| rank(&local.symbol)));
        names.number_namesakes();
        names.join_routines();
        names
    }

    /// Turns the names of a rewritten image into those of its input. `moved` has the extents and spellings that
    /// the moved routines had there.
    pub fn before_rewrite(
        mut self,
        moved: impl Iterator<Item = (Range<u64>, &'a [u8])>,
        is_kept: impl Fn(u64) -> bool,
    ) -> Names<'a> {
        self.routines.retain(|routine| is_kept(routine.range.start));
        self.globals.retain(|_, address| is_kept(*address));
        for (range, spelled) in moved {
            self.globals.insert(spelled, range.start);
            self.spellings.insert(range.start, spelled);
            let symbol = Symbol::default();
            self.routines.push(Routine { range, name: symbol_name(spelled), symbol });
        }
        self.routines.par_sort_unstable_by_key(|routine| routine.range.start);
        for next in 1..self.routines.len() {
            let start = self.routines[next].range.start;
            let before = &mut self.routines[next - 1].range;
            before.end = before.end.min(start);
        }
        self
    }

    fn number_namesakes(&mut self) {
        for (&name, namesakes) in self.locals.iter().filter(|(_, namesakes)| namesakes.len() > 1) {
            for (position, &Local { file, symbol }) in (1..).zip(namesakes) {
                let in_file = self.namesakes_in_file.entry((name, file)).or_default();
                in_file.push(symbol);
                self.numbers
                    .insert(symbol.index, (file, if file.is_empty() { position } else { in_file.len() }));
            }
        }
    }

    fn add(&mut self, image: &Image<'a>, symbol: Symbol, file: &'a [u8]) {
        let name = image.symbols.name(&symbol);
        if symbol.is_local() {
            self.locals.entry(name).or_default().push(Local { file, symbol });
        } else {
            self.globals.insert(name, symbol.address);
        }
        let room = image.bytes_from(symbol.address).len() as u64;
        if symbol.is_function() && room > 0 {
            let size = if symbol.size == 0 { room } else { symbol.size.min(room) };
            self.routines.push(Routine { range: symbol.address..symbol.address + size, name, symbol });
        }
    }

    fn join_routines(&mut self) {
        let routines = &mut self.routines;
        routines.par_sort_unstable_by_key(|Routine { symbol, .. }| {
            (symbol.address, symbol.size == 0, symbol.is_local(), symbol.index)
        });
        routines.dedup_by(|next, kept| {
            if kept.symbol.size == 0 && next.range.start > kept.range.start {
                kept.range.end = kept.range.end.min(next.range.start);
            }
            kept.range.contains(&next.range.start)
        });
    }

    /// An index into [`Names::routines`].
    pub fn routine_at(&self, address: u64) -> Option<usize> {
        let index = self.routines.partition_point(|routine| routine.range.start <= address).checked_sub(1)?;
        self.routines[index].range.contains(&address).then_some(index)
    }

    pub fn starts_routine(&self, address: u64) -> bool {
        self.routines.binary_search_by_key(&address, |routine| routine.range.start).is_ok()
    }

    /// From an address to the end of its routine.
    pub fn extent_from(&self, address: u64) -> Range<u64> {
        address..self.routine_at(address).map_or(address, |routine| self.routines[routine].range.end)
    }

    /// Whether only its number tells a local from another.
    pub fn has_namesakes(&self, spelled: &[u8]) -> bool {
        split_local(spelled).is_some_and(|(name, file, _)| self.local(name, file, 2).is_some())
    }

    /// A local with namesakes gets the form with the file, which is the less likely to change between releases.
    pub fn spell(&self, routine: &Routine) -> Box<[u8]> {
        if let Some(&spelled) = self.spellings.get(&routine.range.start) {
            return spelled.into();
        }
        if !routine.symbol.is_local() {
            return routine.name.into();
        }
        let (file, number) = self.numbers.get(&routine.symbol.index).copied().unwrap_or((&[], 1));
        let separator = if file.is_empty() { "" } else { "/" };
        [routine.name, b"/", file, format!("{separator}{number}").as_bytes()].concat().into()
    }

    /// The address of the function that a profile means.
    pub fn find(&self, spelled: &[u8]) -> Option<u64> {
        self.globals.get(spelled).copied().or_else(|| {
            let (name, file, number) = split_local(spelled)?;
            self.local(name, file, number).filter(Symbol::is_function).map(|symbol| symbol.address)
        })
    }

    /// Numbers count from 1, within the file if one is given.
    fn local(&self, name: &[u8], file: Option<&[u8]>, number: usize) -> Option<Symbol> {
        let (namesakes, index) = (self.locals.get(name)?, number.checked_sub(1)?);
        match file {
            Some(file) if namesakes.len() > 1 => {
                self.namesakes_in_file.get(&(name, file))?.get(index).copied()
            }
            _ => namesakes
                .get(index)
                .filter(|local| file.is_none_or(|file| local.file == file))
                .map(|local| local.symbol),
        }
    }

    /// Every function symbol's name and address, aliases included, in no order.
    pub fn all(&self) -> impl Iterator<Item = (&'a [u8], u64)> {
        let locals = self.locals.iter().flat_map(|(name, namesakes)| {
            namesakes
                .iter()
                .filter(|local| local.symbol.is_function())
                .map(|local| (*name, local.symbol.address))
        });
        self.globals.iter().map(|(name, address)| (*name, *address)).chain(locals)
    }

    /// The routines that start in a range.
    pub fn routines_in(&self, range: &Range<u64>) -> &[Routine<'a>] {
        starting_in(&self.routines, range, |routine| routine.range.start)
    }

    pub fn stems(&self) -> Stems {
        Stems::of(self.routines.iter().map(|routine| routine.name))
    }
}

/// Two files are versions of one program if they share more than this of their function names.
pub const LEAST_AGREEMENT: f64 = 0.5;

/// A program's function names, as far as they outlast a rebuild and tell it from other programs.
pub struct Stems(HashSet<u64>);

impl Stems {
    pub fn of<'n>(names: impl Iterator<Item = &'n [u8]>) -> Stems {
        // Start-up code would make any two small programs look alike.
        let is_start_up = |name: &[u8]| match name {
            [b'_', b'Z' | b'R', ..] => false,
            [b'_', ..] | b"frame_dummy" | b"call_weak_fn" | b"load_gp" => true,
            _ => name.ends_with(b"register_tm_clones") || name.contains(&b'$'),
        };
        let own: Vec<&[u8]> = names.filter(|name| !is_start_up(symbol_name(name))).collect();
        Stems(own.into_par_iter().map(|name| xxhash_rust::xxh3::xxh3_64(&stem(name))).collect())
    }

    /// For files without names: the sizes of functions that follow each other.
    pub fn of_sizes(names: &Names) -> Stems {
        let size = |routine: &Routine| routine.range.end - routine.range.start;
        Stems(names.routines.windows(2).map(|pair| size(&pair[0]) << 32 ^ size(&pair[1])).collect())
    }

    /// How many of these the other has too.
    pub fn share_in(&self, other: &Stems) -> f64 {
        self.0.intersection(&other.0).count() as f64 / self.0.len().max(1) as f64
    }

    /// The share that two programs have in common, counted from the side where it is smaller.
    pub fn agreement(&self, other: &Stems) -> f64 {
        self.0.intersection(&other.0).count() as f64 / self.0.len().max(other.0.len()).max(1) as f64
    }
}

/// The name, the file and the number in `name/N` or `name/file/N`.
type LocalName<'a> = (&'a [u8], Option<&'a [u8]>, usize);

fn split_local(spelled: &[u8]) -> Option<LocalName<'_>> {
    let (first, last) = (memchr::memchr(b'/', spelled)?, memchr::memrchr(b'/', spelled)?);
    let number = str::from_utf8(&spelled[last + 1..]).ok()?.parse().ok()?;
    Some((&spelled[..first], spelled.get(first + 1..last), number))
}

/// The ELF name in a profile's spelling.
pub fn symbol_name(spelled: &[u8]) -> &[u8] {
    split_local(spelled).map_or(spelled, |(name, ..)| name)
}

/// Whether a function of a stripped file was given this name for want of a symbol.
pub fn is_made_up(spelled: &[u8]) -> bool {
    made_up_stem(symbol_name(spelled)).is_some()
}

/// Demangled, and safe to print.
pub fn readable(spelled: &[u8]) -> String {
    let name = String::from_utf8_lossy(symbol_name(spelled));
    let as_rust = rustc_demangle::try_demangle(&name).ok().map(|demangled| format!("{demangled:#}"));
    let as_cxx =
        || cpp_demangle::Symbol::new(&*name).ok().filter(|_| name.starts_with("_Z"))?.demangle().ok();
    as_rust.or_else(as_cxx).as_deref().unwrap_or(&name).replace(char::is_control, "?")
}

/// A name without what changes from build to build: the number of a local, the suffixes of a compiler's
/// clones (`.llvm.123`, `.lto_priv.0`, `.isra.0`), Rust's hashes, and the address in a made-up name. A part of a function keeps its own stem.
pub fn stem(spelled: &[u8]) -> Cow<'_, [u8]> {
    const CLONES: [&str; 5] = [".llvm.", ".lto_priv.", ".__uniq.", ".constprop.", ".isra."];
    // A rewrite leaves that suffix on code that it copied.
    let name = symbol_name(spelled);
    let name = name.strip_suffix(b".org").unwrap_or(name);
    let name = made_up_stem(name).unwrap_or(name);
    let Ok(text) = str::from_utf8(name) else { return name.into() };
    let may_be_rust = text.starts_with("_R") || (text.starts_with("_ZN") && text.contains("17h"));
    let demangled = may_be_rust.then(|| rustc_demangle::try_demangle(text).ok()).flatten();
    if demangled.is_none() && !name.contains(&b'.') {
        return name.into();
    }
    let mut stem = demangled.map_or_else(|| text.to_owned(), |demangled| format!("{demangled:#}"));
    for suffix in CLONES {
        while let Some(start) = stem.find(suffix) {
            let rest = stem[start + suffix.len()..].trim_start_matches(|c: char| c.is_ascii_digit());
            stem.replace_range(start..stem.len() - rest.len(), "");
        }
    }
    stem.into_bytes().into()
}

#[cfg(test)]
mod tests {
    use super::stem;

    #[test]
    fn stems_drop_what_a_rebuild_changes() {
        let cases = [
            ("parse/lexer.c/2", "parse"),
            ("parse.isra.0.lto_priv.12/1", "parse"),
            ("parse.constprop.3.cold/1", "parse.cold"),
            ("_ZN4grep6search17h0123456789abcdefE.llvm.4242", "grep::search"),
            ("_RNvCs1234_4grep6search", "grep::search"),
            ("_ZN4llvm5Value4dumpEv", "_ZN4llvm5Value4dumpEv"),
        ];
        for (name, expected) in cases {
            assert_eq!(String::from_utf8_lossy(&stem(name.as_bytes())), expected);
        }
    }
}
