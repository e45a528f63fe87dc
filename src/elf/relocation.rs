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
pub(super) struct RelocationTable<'a>(Cow<'a, [Rela64<LE>]>);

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
            match &mut tables[subject.index].0 {
                table if table.is_empty() => *table = more,
                table => table.to_mut().extend_from_slice(&more),
            }
        }
        let site = |rela: &Rela64<LE>| rela.r_offset.get(LE);
        for RelocationTable(table) in &mut tables {
            if !table.is_sorted_by_key(site) {
                table.to_mut().par_sort_by_key(site);
            }
        }
        Ok(tables)
    }
}

impl Image<'_> {
    fn resolve(&self, symbols: &SymbolTable, rela: &Rela64<LE>) -> Relocation {
        let info = rela.r_info.get(LE);
        let mut symbol = symbols.get((info >> 32) as u32);
        // Under --fix-cortex-a53-843419, lld gives some section symbols a wrong value.
        if let (elf::STT_SECTION, Some(section)) = (symbol.kind, symbol.section) {
            symbol.address = self.sections[section].address;
        }
        let kind = elf::RelocationType(info as u32);
        Relocation { site: rela.r_offset.get(LE), kind, symbol, addend: rela.r_addend.get(LE) }
    }

    pub fn has_emitted_relocations(&self) -> bool {
        !self.relocations.is_empty()
    }

    /// The image as if it had been linked without `-q`.
    pub fn without_relocations(self) -> Self {
        Image { relocations: Vec::new(), ..self }
    }

    fn emitted_for(&self, section: &Section) -> &[Rela64<LE>] {
        self.relocations.get(section.index).map_or(&[], |table| &table.0)
    }

    /// The `-q` relocations of a section, by address.
    pub fn relocations_of(&self, section: &Section) -> impl Iterator<Item = Relocation> {
        self.emitted_for(section).iter().map(|rela| self.resolve(&self.symbols, rela))
    }

    /// The `-q` relocations in a range of one loaded section, by address.
    pub fn relocations_in(&self, range: Range<u64>) -> impl Iterator<Item = Relocation> {
        let table = self.section_at(range.start).map_or(&[][..], |section| self.emitted_for(section));
        table[table.partition_point(|rela| rela.r_offset.get(LE) < range.start)..]
            .iter()
            .take_while(move |rela| rela.r_offset.get(LE) < range.end)
            .map(|rela| self.with_lost_symbol(self.resolve(&self.symbols, rela)))
    }

    /// lld keeps no symbol for `.eh_frame`, whose start a static program registers. Otherwise only hints lack one.
    fn with_lost_symbol(&self, mut relocation: Relocation) -> Relocation {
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
        let mut all = Vec::new();
        for section in self.loaded_sections() {
            if matches!(
                section.kind,
                elf::SHT_REL | elf::SHT_CREL | elf::SHT_ANDROID_REL | elf::SHT_ANDROID_RELA
            ) {
                return Err(crate::Error::Declined("dynamic relocations are neither RELA nor RELR".into()));
            }
            if section.kind == elf::SHT_RELA {
                let relocations = rela(section)?.iter().map(|rela| self.resolve(&self.dynamic_symbols, rela));
                all.extend(relocations.zip((section.address + 16..).step_by(size_of::<Rela64<LE>>())));
            }
        }
        Ok(all)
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
