//! Declines a file without relocations that would notice the jumps at its entries.
//!
//! With relocations, a program's author has asked for the rewrite. A file without them may be anybody's.

use rayon::prelude::*;

use super::{Fragment, Program};
use crate::arch::{Operand, Usage};
use crate::elf::Section;
use crate::{Error, Result};

pub(super) fn refuse(program: &Program) -> Result<()> {
    if program.knows_references() {
        return Ok(());
    }
    let cause = match summing_loop(program) {
        Some(operand) => format!("reads its own code at {:#x}", operand.target),
        None if names_both_ends(program) => "takes both ends of its own code".into(),
        None => return Ok(()),
    };
    Err(Error::Declined(format!("the program {cause}, as a checksum does, and would notice the rewrite")))
}

/// An address of instructions that a loop loads through.
fn summing_loop<'p>(program: &'p Program) -> Option<&'p Operand> {
    // Hand-written code keeps its tables between functions, or after the code that uses them.
    let names_instructions = |&Operand { target, insn, .. }: &Operand| {
        let is_described = |fragment: &Fragment| {
            let may_be_own_table = fragment.range.contains(&insn) && target > insn;
            !may_be_own_table
                && program.frames.fdes_in(&fragment.range).iter().any(|fde| fde.range.contains(&target))
        };
        program.entry_at(target).is_some()
            || program.fragment_at(target).is_some_and(is_described)
            || program
                .image
                .section_at(target)
                .is_some_and(|section| section.is_plt() || matches!(section.name, b".init" | b".fini"))
    };
    // At a low fixed address, a plain number such as an offset into a large structure may lie in the code by chance.
    let may_be_number = |&Operand { usage, anchor, is_short, target, .. }: &Operand| {
        let starts_section =
            || program.image.section_at(target).is_some_and(|section| section.address == target);
        (usage, anchor, is_short) == (Usage::Guess, 0, false)
            && program.entry_at(target).is_none()
            && !starts_section()
    };
    let is_summed = |operand: &&Operand| {
        matches!(operand.usage, Usage::Whole | Usage::Low | Usage::Guess)
            && !may_be_number(operand)
            && names_instructions(operand)
            && program.loops_over(operand)
    };
    let understood = program.scans.par_iter().filter(|scan| scan.flaw.is_none());
    understood.find_map_first(|scan| scan.operands.iter().find(is_summed))
}

/// Whether code takes, or the GOT holds, both `__executable_start` and `etext`.
fn names_both_ends(program: &Program) -> bool {
    let image = program.image;
    let Some(end) =
        image.loaded_sections().filter(|section| section.is_code()).last().map(|last| last.range().end)
    else {
        return false;
    };
    // Data may follow directly. In a program it starts with the C library's `_IO_stdin_used`, which no code names.
    const STDIN_USED: u64 = 0x20001;
    if image.section_at(end).is_some() && image.integer_at(end, 4, false) != Some(STDIN_USED) {
        return false;
    }
    let is_in_got =
        |site: u64| image.section_at(site).is_some_and(|section: &Section| section.name == b".got");
    let relocations = image.dynamic_relocations().unwrap_or_default();
    let in_got = |address: u64| {
        let mut local = relocations.iter().filter(|(relocation, _)| relocation.symbol.index == 0);
        local.any(|(relocation, _)| relocation.target() == address && is_in_got(relocation.site))
    };
    [image.lowest_address(), end]
        .into_iter()
        .all(|address| program.anchors.binary_search(&address).is_ok() || in_got(address))
}
