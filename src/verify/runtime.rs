//! Finds out whether the output has code of hotlink's own, by the data that such code names first.

use std::ops::Range;

use object::elf;

use super::both::Both;
use super::isa::{Flow, InsnDecoder, NewDecoder, probe};
use super::read::{ElfFile, Segment, little_endian};

const HUGE_PAGE: u64 = 2 << 20;

/// The counters, or else the start of the code that goes on huge pages.
pub fn data(images: Both<&ElfFile>, new_decoder: NewDecoder) -> Option<Range<u64>> {
    let holds_counters = |load: &&Segment| {
        load.kind == elf::PT_LOAD
            && load.flags & elf::PF_W.0 != 0
            && load.range.start >= 0x1000
            && images.old.load_at(load.range.start).is_none()
    };
    let counters = images.new.segments.iter().find(holds_counters).map(|load| load.range.clone());
    counters.or_else(|| {
        let mut decoder = new_decoder();
        first_to_run(images.new).into_iter().find_map(|start| huge_page(&mut *decoder, images.new, start))
    })
}

/// Where the loader may enter the file first: at its entry point, `DT_INIT` or first constructor.
fn first_to_run(image: &ElfFile) -> Vec<u64> {
    let records = |kind, size| {
        let sections = image.sections.iter().filter(move |section| section.kind == kind);
        sections
            .flat_map(move |section| section.bytes.chunks_exact(size))
            .map(move |record| (little_endian(&record[..8]), little_endian(&record[size - 8..])))
    };
    let slot = image
        .sections
        .iter()
        .find(|section| section.kind == elf::SHT_INIT_ARRAY)
        .map(|section| section.range.start);
    let relocated = records(elf::SHT_RELA, 24).find(|&(site, _)| Some(site) == slot);
    let init = records(elf::SHT_DYNAMIC, 16).find(|&(tag, _)| tag == elf::DT_INIT.0 as u64);
    let named = relocated.into_iter().chain(init).map(|(_, address)| address);
    named.chain(slot.and_then(|slot| image.unsigned(slot, 8))).chain([image.entry_point()]).collect()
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
