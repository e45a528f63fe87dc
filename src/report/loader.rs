//! What the dynamic loader must do to the file before its first instruction runs.

use foldhash::HashSet;
use object::elf;
use serde::Serialize;

use super::footprint::{Change, PAGE};
use crate::Options;
use crate::program::Program;

const RELOCATION_SIZE: u64 = size_of::<elf::Rela64<object::LittleEndian>>() as u64;

#[derive(Serialize)]
pub struct LoaderWork {
    /// Pointers that need the load address added, and how many of them are listed in the packed form.
    relative_relocations: u64,
    packed_relocations: u64,
    /// The pages of relocations that it reads.
    pub table_pages: Change,
    /// The pages that it writes to, of which each process therefore has its own copy.
    pub written_pages: u64,
    /// The symbols that it looks up at once, and how many of those the file itself defines.
    symbol_lookups: u64,
    pub own_symbol_lookups: u64,
    /// Those that wait for the first call.
    lazy_symbol_lookups: u64,
    #[serde(skip)]
    pub is_executable: bool,
    /// How many symbols other files must search without the filter of `.gnu.hash`.
    #[serde(skip)]
    pub slowly_found_symbols: usize,
}

impl LoaderWork {
    pub fn new(program: &Program, options: &Options) -> LoaderWork {
        let image = program.image;
        let dynamic =
            |wanted| image.dynamic_entries().find(|&(_, tag, _)| tag == wanted).map(|(.., value)| value);
        let has = |tag, flag: u64| dynamic(tag).is_some_and(|flags| flags & flag != 0);
        let binds_now = has(elf::DT_FLAGS, elf::DF_BIND_NOW.0) || has(elf::DT_FLAGS_1, elf::DF_1_NOW.0);
        let lazy_table = dynamic(elf::DT_JMPREL).zip(dynamic(elf::DT_PLTRELSZ)).filter(|_| !binds_now);
        let is_lazy = |at: u64| lazy_table.is_some_and(|(start, size)| at.wrapping_sub(start) < size);

        let mut written: HashSet<u64> = HashSet::default();
        let packed = image.relr_sites().inspect(|site| _ = written.insert(site / PAGE)).count() as u64;
        let listed = image.dynamic_relocations().unwrap_or_default();
        let (mut relative, mut lazy, mut symbols) = (0, 0, HashSet::default());
        for (relocation, place) in &listed {
            written.insert(relocation.site / PAGE);
            match relocation.symbol.index {
                0 => relative += u64::from(relocation.kind == program.arch.machine().relative_relocation),
                _ if is_lazy(*place) => lazy += 1,
                index => _ = symbols.insert(index),
            }
        }
        let own = symbols.iter().filter(|&&index| image.dynamic_symbols.get(index).section.is_some());
        let pages_with =
            |more: u64| (listed.len() as u64 * RELOCATION_SIZE).saturating_add(more).div_ceil(PAGE);
        let after = pages_with(dynamic(elf::DT_RELRSZ).unwrap_or(0));
        let before =
            if options.has_packed_relocations { pages_with(packed * RELOCATION_SIZE) } else { after };
        let has_only_old_hash = dynamic(elf::DT_HASH).is_some() && dynamic(elf::DT_GNU_HASH).is_none();
        LoaderWork {
            relative_relocations: relative + packed,
            packed_relocations: packed,
            table_pages: Change { before, after },
            written_pages: written.len() as u64,
            symbol_lookups: symbols.len() as u64,
            own_symbol_lookups: own.count() as u64,
            lazy_symbol_lookups: lazy,
            is_executable: !image.is_position_independent() || has(elf::DT_FLAGS_1, elf::DF_1_PIE.0),
            slowly_found_symbols: if has_only_old_hash { image.dynamic_symbols.raw.len() } else { 0 },
        }
    }

    /// What packing would save.
    pub fn unpacked_bytes(&self) -> u64 {
        (self.relative_relocations - self.packed_relocations) * RELOCATION_SIZE
    }

    pub fn has_relative_relocations(&self) -> bool {
        self.relative_relocations > 0
    }
}
