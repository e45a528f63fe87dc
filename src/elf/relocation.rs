//! Relocations: those that `-q` kept, and those that the loader applies.

use std::borrow::Cow;
use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use object::read::elf::{CrelIterator, RelrIterator};
use rayon::prelude::*;

use super::{Image, Section, Symbol, SymbolTable, malformed};
use crate::Result;

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    /// The field's address, or its offset in a section that is not loaded.
    pub site: u64,
    pub kind: elf::RelocationType,
    pub symbol: Symbol,
    pub addend: i64,
}

impl Relocation {
    /// The symbol's address plus the addend.
    pub fn target(&self) -> u64 {
        self.symbol.address.wrapping_add_signed(self.addend)
    }
}

/// The relocations of one section, by address.
#[derive(Clone, Default)]
pub(super) struct RelocationTable<'a> {
    entries: Cow<'a, [Rela64<LE>]>,
    /// For code: how many come before each [`STRIDE`] bytes of the section. A plain search misses the cache a dozen times.
    counts: Vec<usize>,
}

const STRIDE: u64 = 1 << 10;

/// Relocations whose symbols have not been looked up yet, which is most of the cost of reading one.
#[derive(Clone)]
pub struct Relocations<'i> {
    image: &'i Image<'i>,
    rest: &'i [Rela64<LE>],
}

fn site(rela: &Rela64<LE>) -> u64 {
    rela.r_offset.get(LE)
}

fn kind(rela: &Rela64<LE>) -> elf::RelocationType {
    elf::RelocationType(rela.r_info.get(LE) as u32)
}

fn symbol_index(rela: &Rela64<LE>) -> u32 {
    (rela.r_info.get(LE) >> 32) as u32
}

fn rela<'a>(section: &Section<'a>) -> Result<&'a [Rela64<LE>]> {
    object::pod::slice_from_all_bytes(section.bytes)
        .map_err(|()| malformed("a section ends in the middle of a relocation"))
}

fn crel(section: &Section) -> object::Result<Vec<Rela64<LE>>> {
    let expand = |crel: object::read::elf::Crel| Rela64 {
        r_offset: object::U64::new(LE, crel.r_offset),
        r_info: object::U64::new(LE, u64::from(crel.r_sym) << 32 | u64::from(crel.r_type.0)),
        r_addend: object::I64::new(LE, crel.r_addend),
    };
    // Not collected directly, which would trust the count in the header for an allocation.
    CrelIterator::new(section.bytes)?.try_fold(Vec::new(), |mut all, crel| {
        all.push(expand(crel?));
        Ok(all)
    })
}

fn emitted<'a>(section: &Section<'a>) -> Result<Cow<'a, [Rela64<LE>]>> {
    match section.kind {
        elf::SHT_RELA => rela(section).map(Cow::Borrowed),
        elf::SHT_CREL => crel(section).map(Cow::Owned).map_err(malformed),
        _ => Err(malformed("relocations have no addends")),
    }
}

impl<'a> RelocationTable<'a> {
    /// One table for each section. Debug and unwind sections get none: their own formats say more. A file
    /// that was linked without `-q` has no tables at all.
    pub(super) fn parse_emitted(sections: &[Section<'a>]) -> Result<Vec<Self>> {
        if !sections.iter().any(Section::is_emitted_relocations) {
            return Ok(Vec::new());
        }
        let mut tables = vec![Self::default(); sections.len()];
        for section in sections.iter().filter(|section| section.is_emitted_relocations()) {
            let Some(subject) = sections.get(section.info as usize) else {
                return Err(malformed("relocations apply to a section that does not exist"));
            };
            if subject.is_debug() || subject.name == b".eh_frame" {
                continue;
            }
            let more = emitted(section)?;
            match &mut tables[subject.index].entries {
                table if table.is_empty() => *table = more,
                table => table.to_mut().extend_from_slice(&more),
            }
        }
        for (RelocationTable { entries, counts }, section) in tables.iter_mut().zip(sections) {
            if entries.par_windows(2).any(|pair| site(&pair[0]) > site(&pair[1])) {
                entries.to_mut().par_sort_by_key(site);
            }
            if section.is_code() && !entries.is_empty() {
                let before = |stride: u64| {
                    entries.partition_point(|rela| site(rela) < section.address + stride * STRIDE)
                };
                *counts = (0..=section.size.div_ceil(STRIDE)).into_par_iter().map(before).collect();
            }
        }
        Ok(tables)
    }

    fn count_before(&self, section: &Section, address: u64) -> usize {
        let stride = (address.saturating_sub(section.address) / STRIDE) as usize;
        let (first, end) = match self.counts.get(stride..) {
            Some(&[first, end, ..]) => (first, end),
            _ => (0, self.entries.len()),
        };
        first + self.entries[first..end].partition_point(|rela| site(rela) < address)
    }
}

impl<'i> Relocations<'i> {
    pub fn sites_and_kinds(&self) -> impl Iterator<Item = (u64, elf::RelocationType)> + use<'i> {
        self.rest.iter().map(|rela| (site(rela), kind(rela)))
    }

    pub fn skip_to(&mut self, address: u64) {
        self.rest = &self.rest[self.rest.iter().take_while(|rela| site(rela) < address).count()..];
    }

    pub fn next_before(&mut self, address: u64) -> Option<Relocation> {
        self.rest.first().filter(|rela| site(rela) < address).and_then(|_| self.next())
    }

    /// Those whose symbol has an index that is wanted.
    pub fn naming(self, is_wanted: impl Fn(u32) -> bool) -> impl Iterator<Item = Relocation> {
        let wanted = self.rest.iter().filter(move |rela| is_wanted(symbol_index(rela)));
        wanted.map(|rela| self.image.resolve_in_code(rela))
    }
}

impl Iterator for Relocations<'_> {
    type Item = Relocation;

    fn next(&mut self) -> Option<Relocation> {
        self.rest.split_off_first().map(|rela| self.image.resolve_in_code(rela))
    }
}

impl Image<'_> {
    fn resolve(&self, symbols: &SymbolTable, rela: &Rela64<LE>) -> Relocation {
        let mut symbol = symbols.get(symbol_index(rela));
        // Under --fix-cortex-a53-843419, lld gives some section symbols a wrong value.
        if let (elf::STT_SECTION, Some(section)) = (symbol.kind, symbol.section) {
            symbol.address = self.sections[section].address;
        }
        Relocation { site: site(rela), kind: kind(rela), symbol, addend: rela.r_addend.get(LE) }
    }

    pub fn has_emitted_relocations(&self) -> bool {
        !self.relocations.is_empty()
    }

    /// The image as if it had been linked without `-q`.
    pub fn without_relocations(self) -> Self {
        Image { relocations: Vec::new(), ..self }
    }

    fn emitted_for(&self, section: &Section) -> &[Rela64<LE>] {
        self.relocations.get(section.index).map_or(&[], |table| &table.entries)
    }

    /// The `-q` relocations of a section, by address.
    pub fn relocations_of(&self, section: &Section) -> impl Iterator<Item = Relocation> {
        self.emitted_for(section).iter().map(|rela| self.resolve(&self.symbols, rela))
    }

    /// The `-q` relocations in a range of one loaded section, by address.
    pub fn relocations_in(&self, range: Range<u64>) -> Relocations<'_> {
        let rest = self.section_at(range.start).and_then(|section| {
            let table = self.relocations.get(section.index)?;
            table
                .entries
                .get(table.count_before(section, range.start)..table.count_before(section, range.end))
        });
        Relocations { image: self, rest: rest.unwrap_or_default() }
    }

    /// lld keeps no symbol for `.eh_frame`, whose start a static program registers. Otherwise only hints lack one.
    fn resolve_in_code(&self, rela: &Rela64<LE>) -> Relocation {
        let mut relocation = self.resolve(&self.symbols, rela);
        let is_hint = matches!(relocation.kind, elf::R_RISCV_NONE | elf::R_RISCV_RELAX | elf::R_RISCV_ALIGN);
        if relocation.symbol.index == 0
            && !is_hint
            && relocation.addend == 0
            && let Some(frames) = self.section_named(".eh_frame")
        {
            (relocation.symbol.section, relocation.symbol.address) = (Some(frames.index), frames.address);
        }
        relocation
    }

    /// The loader's RELA relocations, each with the address at which its addend is stored.
    pub fn dynamic_relocations(&self) -> Result<Vec<(Relocation, u64)>> {
        Ok(self.each_dynamic_relocation()?.collect())
    }

    pub fn each_dynamic_relocation(&self) -> Result<impl Iterator<Item = (Relocation, u64)>> {
        let mut tables = Vec::new();
        for section in self.loaded_sections() {
            if matches!(
                section.kind,
                elf::SHT_REL | elf::SHT_CREL | elf::SHT_ANDROID_REL | elf::SHT_ANDROID_RELA
            ) {
                return Err(crate::Error::Declined("dynamic relocations are neither RELA nor RELR".into()));
            }
            if section.kind == elf::SHT_RELA {
                tables.push(
                    rela(section)?.iter().zip((section.address + 16..).step_by(size_of::<Rela64<LE>>())),
                );
            }
        }
        Ok(tables
            .into_iter()
            .flatten()
            .map(|(rela, addend)| (self.resolve(&self.dynamic_symbols, rela), addend)))
    }

    /// The words that RELR relocations add the load address to.
    pub fn relr_sites(&self) -> impl Iterator<Item = u64> {
        let packed = |section: &&Section| matches!(section.kind, elf::SHT_RELR | elf::SHT_ANDROID_RELR);
        self.loaded_sections().filter(packed).flat_map(|section| {
            let words = object::pod::slice_from_all_bytes(section.bytes).unwrap_or_default();
            RelrIterator::<elf::FileHeader64<LE>>::new(LE, words)
        })
    }
}
