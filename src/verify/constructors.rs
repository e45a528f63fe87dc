//! Checks the constructor that is added to a library which has none that could be hooked.
//!
//! The loader is then given a copy of the dynamic array. It names a longer list of constructors, and a longer table
//! of relocations that fills that list in.

use object::elf;

use super::both::Both;
use super::isa::{self, Flow, Stored};
use super::mismatch::Mismatch;
use super::read::{DynamicArray, ElfFile, RELOCATION_SIZE, relocation_records};
use super::rewrite::Rewrite;

const REPLACED: [elf::DynamicTag; 5] =
    [elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ, elf::DT_RELA, elf::DT_RELASZ, elf::DT_RELAENT];

/// Returns how many checks stay undecided.
pub fn check(rewrite: &Rewrite) -> Result<usize, Mismatch> {
    let Some(new) = rewrite.copied_dynamic_array() else { return Ok(0) };
    let at = Both {
        old: rewrite.images.old.segment(elf::PT_DYNAMIC).map_or(0, |segment| segment.range.start),
        new,
    };
    // The original is read from the output too, where its addresses have been checked as data.
    let arrays = at.map(|start| DynamicArray::read(rewrite.images.new, start));
    let start = added_constructor(rewrite.images.new, &arrays)
        .ok_or(Mismatch::at(at, "the copy of the dynamic array does more than add a constructor"))?;

    let mut decoder = (rewrite.new_decoder)();
    let mut decode = |address| rewrite.decode_new(&mut *decoder, address);
    let first = decode(start);
    let probe = if first.flow == Flow::Mark { decode(first.end()) } else { first };
    match (probe.flow, decode(probe.end()).flow) {
        // Only a calling convention could say which registers the loader keeps across a constructor.
        (Flow::Probe, Flow::Return) => Ok(usize::from(probe.scratch & !decoder.probes().flags.0 != 0)),
        _ => Err(Mismatch::at(
            Both { new: start, ..at },
            "the added constructor is not hotlink's start-up code",
        )),
    }
}

/// The address of the first constructor, if all else is as it was.
fn added_constructor(image: &ElfFile, arrays: &Both<DynamicArray>) -> Option<u64> {
    let Both { old, new } = arrays;
    let (old_records, new_records) = (old.relocations(image)?, new.relocations(image)?);
    let added = relocation_records(new_records.strip_prefix(old_records)?);
    let is_relative =
        |info: u64| isa::stored_by(image.machine(), elf::RelocationType(info as u32)) == Stored::Addend;
    let is_like_old_slot =
        |slot: u64, info, addend| match relocation_records(old_records).find(|&[site, ..]| site == slot) {
            Some([_, old_info, old_addend]) => [old_info, old_addend] == [info, addend],
            None => is_relative(info) && image.unsigned(slot, 8) == Some(addend),
        };
    let fills_list = (0..).step_by(8).zip(added.clone()).all(|(offset, [site, info, addend]): (u64, _)| {
        let old_slot = offset.checked_sub(8).map(|offset| old.get(elf::DT_INIT_ARRAY).wrapping_add(offset));
        site == new.get(elf::DT_INIT_ARRAY).wrapping_add(offset)
            && old_slot.map_or(is_relative(info), |slot| is_like_old_slot(slot, info, addend))
    });
    let sizes = [old.get(elf::DT_INIT_ARRAYSZ).wrapping_add(8), new.get(elf::DT_INIT_ARRAYSZ)];
    let is_right = fills_list
        && sizes == [8 * added.len() as u64; 2]
        && new.get(elf::DT_RELAENT) == RELOCATION_SIZE as u64
        && old.without(&REPLACED).eq(new.without(&REPLACED));
    added.map(|[.., addend]| addend).next().filter(|_| is_right)
}
