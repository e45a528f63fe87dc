//! Ties a profile's names and offsets to the addresses of one program.

use foldhash::HashMap;
use object::elf;

use super::model::{Location, Profile};
use crate::elf::Symbol;
use crate::program::Program;

/// A branch or a call between input addresses. 0 is outside the program.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub from: u64,
    pub to: u64,
    pub count: u64,
}

/// What a profile says about one function.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// The records that start in it.
    pub outgoing: Vec<Record>,
    /// The records that lead into it from other functions.
    pub incoming: Vec<Record>,
}

pub struct Binding {
    /// By function.
    pub counts: Vec<Counts>,
    /// The weight of what names no function of this program.
    pub lost_weight: u64,
}

impl Counts {
    /// A measure of how much the function ran: the branches in it, and the calls to and from it.
    pub fn weight(&self) -> u64 {
        self.outgoing.iter().chain(&self.incoming).fold(0, |sum, record| sum.saturating_add(record.count))
    }
}

pub fn bind(profile: &Profile, program: &Program) -> Binding {
    let names = Names::new(program);
    let starts: Vec<Option<u64>> =
        profile.functions.iter().map(|function| names.address_of(&function.name)).collect();
    let mut binding = Binding { counts: vec![Counts::default(); program.functions.len()], lost_weight: 0 };
    for branch in &profile.branches {
        let address = |at: Location| Some((*starts.get(at.function as usize)?)? + u64::from(at.offset));
        let (from, to) = (address(branch.from).unwrap_or(0), address(branch.to).unwrap_or(0));
        let record = Record { from, to, count: branch.count };
        let (source, target) = (program.function_at(from), program.function_at(to));
        match source {
            Some(id) => binding.counts[id.index()].outgoing.push(record),
            None if branch.from != Location::OUTSIDE => {
                binding.lost_weight = binding.lost_weight.saturating_add(branch.count)
            }
            None => {}
        }
        if let Some(id) = target.filter(|_| target != source) {
            binding.counts[id.index()].incoming.push(record);
        }
    }
    binding
}

/// The program's symbols, under the names that BOLT gives them.
struct Names<'a> {
    globals: HashMap<&'a [u8], u64>,
    /// The locals of each name by address, data too, each with its source file.
    locals: HashMap<&'a [u8], Vec<(Symbol, &'a [u8])>>,
}

impl<'a> Names<'a> {
    fn new(program: &Program<'a>) -> Self {
        let table = &program.image.symbols;
        let mut names = Names { globals: HashMap::default(), locals: HashMap::default() };
        let mut file: &[u8] = b"";
        for symbol in table.iter().filter(|symbol| !table.is_temporary_label(symbol)) {
            match symbol.kind {
                elf::STT_FILE => file = table.name(&symbol),
                _ if !symbol.has_address() => {}
                _ if symbol.is_local() => {
                    names.locals.entry(table.name(&symbol)).or_default().push((symbol, file))
                }
                _ => drop(names.globals.insert(table.name(&symbol), symbol.address)),
            }
        }
        names.locals.values_mut().for_each(|symbols| symbols.sort_by_key(|(symbol, _)| symbol.address));
        names
    }

    fn address_of(&self, name: &[u8]) -> Option<u64> {
        self.globals.get(name).copied().or_else(|| {
            let (rest, number) = name.split_at(memchr::memrchr(b'/', name)?);
            let index = std::str::from_utf8(&number[1..]).ok()?.parse::<usize>().ok()?.checked_sub(1)?;
            let (name, file) = memchr::memchr(b'/', rest)
                .map_or((rest, None), |slash| (&rest[..slash], Some(&rest[slash + 1..])));
            let mut locals =
                self.locals.get(name)?.iter().filter(|local| file.is_none_or(|file| local.1 == file));
            Some(locals.nth(index)?.0.address)
        })
    }
}
