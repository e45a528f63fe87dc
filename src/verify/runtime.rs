//! Finds out whether the output has code of hotlink's own, by the data that such code names first.

use std::ops::Range;

use object::elf;

use super::isa::{Flow, InsnDecoder, NewDecoder, probe};
use super::read::{DynamicArray, ElfFile, relocation_records};

const HUGE_PAGE: u64 = 2 << 20;

/// The counters, or else the start of the code that goes on huge pages.
pub fn data(image: &ElfFile, new_decoder: NewDecoder) -> Option<Range<u64>> {
    let counters = image.section_named(b".hotlink.counters");
    let counters = counters.and_then(|section| Some(image.load_at(section.range.start)?.range.clone()));
    counters.or_else(|| {
        let mut decoder = new_decoder();
        first_to_run(image).into_iter().find_map(|start| huge_page(&mut *decoder, image, start))
    })
}

/// Where the loader may enter the file first: at its entry point, `DT_INIT` or first constructor.
fn first_to_run(image: &ElfFile) -> Vec<u64> {
    let mut starts = vec![image.entry_point()];
    if let Some(segment) = image.segment(elf::PT_DYNAMIC) {
        let dynamic = DynamicArray::read(image, segment.range.start);
        let slot = dynamic.get(elf::DT_INIT_ARRAY);
        let relocation = relocation_records(dynamic.relocations(image).unwrap_or_default())
            .find(|&[site, ..]| site == slot);
        starts.extend(relocation.map(|[.., addend]| addend).or(image.unsigned(slot, 8)));
        starts.push(dynamic.get(elf::DT_INIT));
    }
    starts
}

/// The huge page of code that a probe at `start` names, once it has saved its registers.
fn huge_page(decoder: &mut dyn InsnDecoder, image: &ElfFile, start: u64) -> Option<Range<u64>> {
    const LONGEST_PROLOGUE: usize = 40;
    let first = decoder.decode(image, start);
    let first = if first.flow == Flow::Mark { decoder.decode(image, first.end()) } else { first };
    let insns: Vec<_> = std::iter::successors(Some(first), |insn| Some(decoder.decode(image, insn.end())))
        .take(LONGEST_PROLOGUE)
        .collect();
    // The upper half of an address may lie a little below it.
    let nearest = insns
        .iter()
        .filter_map(|insn| Some(insn.operands[0]?.value.wrapping_add(HUGE_PAGE / 2) / HUGE_PAGE * HUGE_PAGE));
    let is_code = |&page: &u64| image.load_at(page).is_some_and(|load| load.flags & elf::PF_X.0 != 0);
    nearest
        .filter(is_code)
        .map(|page| page..page + 1)
        .find(|page| probe::at(decoder, image, page, &first).is_some())
}
