//! Runs code of hotlink's own before any of the file's.

use object::elf;

use crate::Result;
use crate::arch::DataRelocation;
use crate::elf::Image;
use crate::ir::Inserted;
use crate::program::Program;

/// Code that runs before any of the file's own.
pub struct Startup {
    pub hook: Hook,
    pub code: Vec<Inserted>,
    /// What each [`crate::ir::NewCode::Snippet`] holds, here and in the functions.
    pub snippets: Vec<Vec<u8>>,
    /// Whether it puts the hot code on huge pages, which that code must then fill.
    pub claims_huge_pages: bool,
}

/// The first code of this file that runs.
pub struct Hook {
    pub target: u64,
    /// The words that name it. With none, it is the entry point.
    pub slots: Vec<u64>,
}

impl Hook {
    /// A library may have no constructor.
    pub fn find(program: &Program) -> Result<Option<Hook>> {
        let image = program.image;
        if is_executable(image) {
            return Ok(Some(Hook { target: image.entry_point(), slots: Vec::new() }));
        }
        let is_constructor =
            |site: u64| image.section_at(site).is_some_and(|section| section.kind == elf::SHT_INIT_ARRAY);
        let rebased = image.dynamic_relocations()?.into_iter().filter(|(relocation, _)| {
            is_constructor(relocation.site)
                && program.arch.data_relocation(relocation.kind) == DataRelocation::Rebased
        });
        let in_rela = rebased.map(|(relocation, addend)| Hook {
            target: relocation.target(),
            slots: vec![relocation.site, addend],
        });
        let in_word = |slot| Some(Hook { target: image.integer_at(slot, 8, false)?, slots: vec![slot] });
        let first = in_rela
            .chain(image.relr_sites().filter(|&site| is_constructor(site)).filter_map(in_word))
            .min_by_key(|hook| hook.slots[0]);
        let init = || in_word(image.dynamic_entries().find(|entry| entry.1 == elf::DT_INIT)?.0);
        Ok(first.or_else(init))
    }

    pub fn is_entry_point(&self) -> bool {
        self.slots.is_empty()
    }
}

fn is_executable(image: &Image) -> bool {
    let has_tag = |wanted, bits: u64| {
        image.dynamic_entries().any(|(_, tag, value)| tag == wanted && value & bits == bits)
    };
    let has_interpreter = image.segments.iter().any(|segment| segment.kind == elf::PT_INTERP);
    !image.is_position_independent()
        || has_tag(elf::DT_FLAGS_1, elf::DF_1_PIE.0)
        || (has_interpreter && !has_tag(elf::DT_SONAME, 0))
}
