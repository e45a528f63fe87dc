//! Finds the ways into old code that a rewrite cannot point elsewhere. The entries that they lead to keep their stubs.

use std::ops::Range;

use foldhash::HashSet;
use object::elf;
use rayon::prelude::*;

use crate::arch::Code;
use crate::elf::{Section, integer};
use crate::program::Program;

/// What is named by code that is not patched, by personality pointers and by absolute symbols. With `may_have_script`,
/// also what any word of data seems to name.
pub(super) fn fixed_targets(program: &Program, may_have_script: bool) -> HashSet<u64> {
    let flawed = || program.fragments().iter().zip(&program.scans).filter(|(_, scan)| scan.flaw.is_some());
    let unpatched = flawed().map(|(_, scan)| scan).chain(&program.gap_scans);
    let mut targets: HashSet<u64> =
        unpatched.flat_map(|scan| &scan.transfers).map(|insn| insn.target).collect();
    for range in flawed().map(|(fragment, _)| &fragment.range).chain(program.gaps()) {
        add_hidden_targets(program, range, &mut targets);
    }
    targets.extend(thunk_targets(program));
    targets.extend(program.frames.personalities());
    let absolute = program.image.symbols.iter().filter(|symbol| symbol.section.is_none());
    targets.extend(absolute.map(|symbol| symbol.address));
    if may_have_script {
        targets.extend(stored_entries(program));
    }
    targets
}

/// A linker's thunks lie in code that has no symbol or no relocations, and go on naming the old addresses.
fn thunk_targets(program: &Program) -> Vec<u64> {
    let Program { arch, image, .. } = program;
    let step = arch.facts().instruction_alignment;
    let fragments = program.fragments().par_iter().map(|fragment| &fragment.range);
    let bare = fragments
        .filter(|&range| arch.facts().has_thunks && image.relocations_in(range.clone()).next().is_none());
    let starts = |range: &Range<u64>| (range.start.next_multiple_of(step)..range.end).step_by(step as usize);
    let candidates = bare.chain(program.gaps()).flat_map_iter(starts);
    candidates.filter_map(|address| arch.thunk_target(image, address)).collect()
}

/// Data among instructions can hide one anywhere, and a call within a section has no relocation to show it.
fn add_hidden_targets(program: &Program, range: &Range<u64>, targets: &mut HashSet<u64>) {
    // RISC-V decodes a call of two instructions as one.
    const WINDOW: u64 = 15;
    let (mut code, step) = (Code::default(), program.arch.facts().instruction_alignment);
    for start in (range.start.next_multiple_of(step)..range.end).step_by(step as usize) {
        code.clear();
        program.arch.decode(program.image, start..range.end.min(start + WINDOW), &mut code);
        targets.extend(code.insns.first().map(|insn| insn.target));
        targets.extend(code.operands.first().map(|operand| operand.target));
    }
}

/// A linker script stores a value with no relocation, as in `QUAD(f)` or `LONG(f - .)`. So these are the entries whose
/// address stands unexplained in loaded data, or whose distance from the word, its section or the image does.
fn stored_entries(program: &Program) -> Vec<u64> {
    let image = program.image;
    let pointers = program.pointers.iter().map(|pointer| pointer.site);
    let offsets = program.functions.iter().flat_map(|function| &function.offsets).map(|offset| offset.site);
    let explained: HashSet<u64> = pointers.chain(offsets).collect();
    let data = image.loaded_sections().filter(|section| may_hold_stored_values(section)).map(Section::range);
    let ranges: Vec<_> = data.chain(program.gaps().iter().cloned()).collect();

    let (lowest, fragments) = (image.lowest_address(), program.fragments());
    let code = fragments.first().zip(fragments.last()).map_or(0..0, |(a, z)| a.range.start..z.padded_end);
    let (code, explained) = (&code, &explained);
    let in_range = |range: &Range<u64>| {
        let (start, bytes) = (range.start, image.bytes_in(range.clone()));
        let section = image.section_at(start).map_or(0, |section| section.address);
        bytes.par_windows(4).enumerate().flat_map_iter(move |(at, word)| {
            // The low half of a 64-bit value tells enough, because no image spans more than 32 bits.
            let (site, word) = (start + at as u64, integer(word, false));
            let target = |base: u64| lowest + u64::from(base.wrapping_add(word).wrapping_sub(lowest) as u32);
            [0, lowest, section, site].map(target).into_iter().filter(move |target| {
                word != 0
                    && code.contains(target)
                    && program.entry_id_at(*target).is_some()
                    && !explained.contains(&site)
            })
        })
    };
    ranges.par_iter().flat_map(in_range).collect()
}

/// Not code, nor the tables that the linker makes for the loader and the unwinder.
fn may_hold_stored_values(section: &Section) -> bool {
    let is_table = matches!(
        section.kind,
        elf::SHT_DYNSYM
            | elf::SHT_DYNAMIC
            | elf::SHT_RELA
            | elf::SHT_RELR
            | elf::SHT_HASH
            | elf::SHT_GNU_HASH
    );
    !section.is_code() && !is_table && !section.name.starts_with(b".eh_frame")
}
