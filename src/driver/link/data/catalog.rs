//! The data sections of one object, and which of them may move.
//!
//! A section may move only if a compiler made it for one variable or table, as `-fdata-sections` does. It then has a
//! name such as `.data.count`, and the variable fills it. A section that a programmer named may be one of a row that
//! the program walks through, and the plain `.data` of a file may hold marks for such a row. Those all stay.

use object::read::elf::{SectionHeader, Sym};
use object::{LittleEndian as LE, SectionIndex, SymbolIndex, elf};

use crate::driver::link::inputs::ElfInput;

/// No program that hotlink serves has room for a larger section.
const LARGEST_SECTION: u64 = 1 << 31;

/// The output section that a linker chooses by an input section's name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Constant,
    /// Constant once the loader has relocated it.
    Relocated,
    Initialized,
    Zeroed,
}

pub struct Datum<'a> {
    pub section: SectionIndex,
    pub kind: Kind,
    pub size: u64,
    pub alignment: u64,
    /// `None` if it must stay.
    pub key: Option<Key<'a>>,
    /// Whether it holds all of a file's data of its kind.
    pub is_shared: bool,
}

/// The name by which the host is told to move a section. It moves all others of that name too.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key<'a> {
    Symbol(&'a [u8]),
    Section(&'a [u8]),
}

pub struct Catalog<'a> {
    pub object: &'a ElfInput<'a>,
    /// By section.
    pub data: Vec<Datum<'a>>,
    /// The names under which other objects know them, each with an index into `data`.
    pub globals: Vec<(&'a [u8], usize)>,
    /// The keys by which the host would move what must stay.
    pub fixed: Vec<Key<'a>>,
    /// The kinds that have a variable without bytes. Its only use is to mark a place among the others.
    pub marked: Vec<Kind>,
}

impl Kind {
    pub const ALL: [Kind; 4] = [Kind::Constant, Kind::Relocated, Kind::Initialized, Kind::Zeroed];

    pub fn section(self) -> &'static str {
        [".rodata", ".data.rel.ro", ".data", ".bss"][self as usize]
    }

    pub fn is_writable(self) -> bool {
        self >= Kind::Initialized
    }

    fn of(section: &[u8]) -> Option<Kind> {
        let rest = |kind: &Kind| section.strip_prefix(kind.section().as_bytes());
        Kind::ALL.into_iter().find(|kind| matches!(rest(kind), Some([] | [b'.', ..])))
    }
}

/// What the symbols in a section say about it.
#[derive(Clone, Copy)]
enum Tenant<'a> {
    /// A jump table, or a constant that the compiler made up.
    Nameless,
    Sole(&'a [u8]),
    Unclear,
}

impl<'a> Catalog<'a> {
    pub fn new(object: &'a ElfInput<'a>, host_takes_symbols: bool) -> Self {
        let mut catalog =
            Catalog { object, data: Vec::new(), globals: Vec::new(), fixed: Vec::new(), marked: Vec::new() };
        let names = catalog.add_sections();
        let tenants = catalog.add_symbols(&names);
        for ((datum, name), tenant) in catalog.data.iter_mut().zip(names).zip(tenants) {
            datum.key = match tenant {
                Tenant::Sole(symbol) if host_takes_symbols => Some(Key::Symbol(symbol)),
                Tenant::Sole(_) | Tenant::Nameless if !datum.is_shared => Some(Key::Section(name)),
                _ => None,
            };
            catalog.fixed.extend(datum.key.is_none().then_some(Key::Section(name)));
        }
        if host_takes_symbols {
            catalog.fix_other_symbols();
        }
        catalog
    }

    /// Returns their names. Linkers merge strings in an order of their own, so those are left out.
    fn add_sections(&mut self) -> Vec<&'a [u8]> {
        const UNUSUAL: u64 = elf::SHF_EXECINSTR.0 | elf::SHF_MERGE.0 | elf::SHF_TLS.0 | elf::SHF_LINK_ORDER.0;
        let mut names = Vec::new();
        for (section, header) in self.object.sections.enumerate() {
            let (flags, size, alignment) =
                (header.sh_flags(LE).0, header.sh_size(LE), header.sh_addralign(LE).max(1));
            if flags & elf::SHF_ALLOC.0 == 0 || flags & elf::SHF_EXECINSTR.0 != 0 {
                continue;
            }
            let name = self.object.sections.section_name(LE, header).unwrap_or_default();
            match Kind::of(name).filter(|_| flags & UNUSUAL == 0 && size.max(alignment) < LARGEST_SECTION) {
                Some(kind) => {
                    let rest = &name[kind.section().len()..];
                    let is_shared = matches!(rest, b"" | b".local" | b".rel" | b".rel.local");
                    self.data.push(Datum { section, kind, size, alignment, key: None, is_shared });
                    names.push(name);
                }
                None => self.fixed.push(Key::Section(name)),
            }
        }
        names
    }

    fn add_symbols(&mut self, sections: &[&[u8]]) -> Vec<Tenant<'a>> {
        let mut tenants = vec![Tenant::Nameless; self.data.len()];
        for (index, symbol) in self.object.symbols.enumerate() {
            let Some(at) = self.datum_of(index).filter(|_| symbol.st_type() != elf::STT_SECTION) else {
                continue;
            };
            let (name, datum) = (self.object.name(symbol), &self.data[at]);
            self.globals.extend((!symbol.is_local()).then_some((name, at)));
            // An assembler's own labels, and its marks for data.
            if symbol.is_local() && matches!(name, [] | [b'.', b'L', ..] | [b'$', ..]) {
                continue;
            }
            let is_own = !datum.is_shared && is_named_after(sections[at], name);
            // Rust has many variables without bytes, and promises nothing about their places.
            let is_rust = name.starts_with(b"_R") || memchr::memmem::find(name, b"17h").is_some();
            self.marked.extend((is_own && datum.size == 0 && !is_rust).then_some(datum.kind));
            let fills = symbol.st_value(LE) == 0 && symbol.st_size(LE) == datum.size && datum.size > 0;
            tenants[at] = match tenants[at] {
                Tenant::Nameless if is_own && fills => Tenant::Sole(name),
                _ => Tenant::Unclear,
            };
        }
        tenants
    }

    fn fix_other_symbols(&mut self) {
        for (index, symbol) in self.object.symbols.enumerate() {
            if symbol.is_undefined(LE) || symbol.st_name(LE) == 0 {
                continue;
            }
            let name = self.object.name(symbol);
            // Most symbols are such, and no variable is mangled as a function is.
            let is_unique = symbol.st_type() == elf::STT_FUNC && name.starts_with(b"_Z");
            if !is_unique
                && self.datum_of(index).is_none_or(|at| self.data[at].key != Some(Key::Symbol(name)))
            {
                self.fixed.push(Key::Symbol(name));
            }
        }
    }

    pub fn section_of(&self, symbol: SymbolIndex) -> Option<SectionIndex> {
        let symbols = &self.object.symbols;
        symbols.symbol_section(LE, symbols.symbol(symbol).ok()?, symbol).ok()?
    }

    /// The index into `data` of the section that defines a symbol.
    pub fn datum_of(&self, symbol: SymbolIndex) -> Option<usize> {
        self.data.binary_search_by_key(&self.section_of(symbol)?.0, |datum| datum.section.0).ok()
    }
}

/// Link-time optimization may add a suffix to the symbol once its section has a name.
fn is_named_after(section: &[u8], symbol: &[u8]) -> bool {
    let bare = &symbol[..memchr::memmem::find(symbol, b".llvm.").unwrap_or(symbol.len())];
    [symbol, bare].iter().any(|name| section.strip_suffix(*name).is_some_and(|start| start.ends_with(b".")))
}
