//! Runs code of hotlink's own before any of the file's.

use std::ops::Range;

use object::elf;

use crate::Result;
use crate::elf::Image;
use crate::ir::Inserted;
use crate::program::Program;

/// Code that runs before any of the file's own.
#[derive(Default)]
pub struct Startup {
    /// The code for each way in which the file can start.
    pub hooks: Vec<(Hook, Vec<Inserted>)>,
    /// What each [`crate::ir::NewCode::Snippet`] holds, here and in the functions.
    pub snippets: Vec<Vec<u8>>,
    /// Whether it puts the hot code on huge pages, which that code must then fill.
    pub claims_huge_pages: bool,
}

/// A place where start-up code takes control.
pub enum Hook {
    EntryPoint,
    /// In place of a library's first constructor, which `slots` name.
    Constructor {
        target: u64,
        slots: Vec<u64>,
    },
    /// As a constructor of its own. The library has none, or its first is a symbol that the loader looks up.
    NewConstructor,
}

impl Hook {
    pub fn find_all(program: &Program) -> Result<Vec<Hook>> {
        let image = program.image;
        if is_executable(image) {
            return Ok(vec![Hook::EntryPoint]);
        }
        let can_run = image.entry_point() != 0 && image.segments.iter().any(|s| s.kind == elf::PT_INTERP);
        let constructor = first_constructor(program)?.unwrap_or(Hook::NewConstructor);
        Ok([constructor].into_iter().chain(can_run.then_some(Hook::EntryPoint)).collect())
    }
}

/// The value of the loader's entry with that tag.
pub fn dynamic_value(image: &Image, tag: elf::DynamicTag) -> Option<u64> {
    image.dynamic_entries().find(|entry| entry.1 == tag).map(|entry| entry.2)
}

/// One of the loader's tables, by the tags of its address and its size. Empty if there is none.
pub fn dynamic_table(image: &Image, address: elf::DynamicTag, size: elf::DynamicTag) -> Range<u64> {
    let [start, size] = [address, size].map(|tag| dynamic_value(image, tag).unwrap_or(0));
    start..start.saturating_add(size)
}

/// A library may have an interpreter too, but only an executable has `DT_DEBUG`.
pub(super) fn is_executable(image: &Image) -> bool {
    !image.is_position_independent()
        || image.dynamic_entries().next().is_none()
        || dynamic_value(image, elf::DT_DEBUG).is_some()
        || dynamic_value(image, elf::DT_FLAGS_1).is_some_and(|flags| flags & elf::DF_1_PIE.0 != 0)
}

/// `DT_INIT` would not do: glibc ignores it on RISC-V.
fn first_constructor(program: &Program) -> Result<Option<Hook>> {
    let image = program.image;
    let Some(slot) = dynamic_table(image, elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ).next() else {
        return Ok(None);
    };
    let relative = program.arch.machine().relative_relocation;
    let in_rela = (image.dynamic_relocations()?.into_iter())
        .find(|(relocation, _)| relocation.site == slot && relocation.kind == relative)
        .map(|(relocation, addend)| Hook::Constructor {
            target: relocation.target(),
            slots: vec![slot, addend],
        });
    let in_relr = || {
        image.relr_sites().find(|&site| site == slot)?;
        Some(Hook::Constructor { target: image.integer_at(slot, 8, false)?, slots: vec![slot] })
    };
    Ok(in_rela.or_else(in_relr))
}
