//! A function has one address, and a program that computes that address finds the function running there.

use foldhash::HashMap;
use object::elf;
use rayon::prelude::*;

use super::both::Both;
use super::claim::{Passage, PointerPair};
use super::isa::Flow;
use super::mismatch::Mismatch;
use super::rewrite::Rewrite;

/// `pointers` are all those to code, in order.
pub fn check(rewrite: &Rewrite, pointers: &[PointerPair], passages: &[Passage]) -> Result<(), Mismatch> {
    // The loader is sent through hotlink's start-up code, if there is any.
    let may_be_hook = |pointer: &PointerPair| {
        let kind = rewrite.images.old.section_at(pointer.site.old).map(|section| section.kind);
        let is_for_loader = pointer.site == pointer.value
            || matches!(
                kind,
                Some(elf::SHT_INIT_ARRAY | elf::SHT_RELA | elf::SHT_DYNAMIC | elf::SHT_PREINIT_ARRAY)
            );
        is_for_loader && rewrite.runtime_data.is_some()
    };
    let mut addresses = HashMap::default();
    for same in pointers.chunk_by(|one, other| one.value.old == other.value.old) {
        let (hooks, ordinary): (Vec<&PointerPair>, Vec<_>) =
            same.iter().partition(|pointer| may_be_hook(pointer));
        if let Some(changed) =
            ordinary.iter().find(|pointer| rewrite.keeps_old_code && pointer.value.differ())
        {
            return Err(Mismatch::at(changed.site, "an address of code has changed"));
        }
        let values = same.chunk_by(|one, other| one.value == other.value).count();
        let has_two = ordinary.windows(2).any(|pair| pair[0].value != pair[1].value)
            || values > 1 + usize::from(!hooks.is_empty());
        if has_two && rewrite.tiles.is_function(same[0].value.old) {
            return Err(Mismatch::at(same[0].value, "the function has two addresses").from(same[0].site));
        }
        addresses.extend(ordinary.first().map(|pointer| (pointer.value.old, pointer.value.new)));
    }

    check_slots(rewrite, &addresses)?;

    // Where a function keeps its old address, only a stub runs there, and calls may go straight to its code.
    let is_bypass = |passage: &&Passage| {
        let ends = addresses.get(&passage.entry).map(|&new| [passage.entry, new]);
        ends.is_some_and(|ends @ [old, new]| {
            old != new && !ends.iter().any(|end| passage.route.contains(end))
        })
    };
    let bypasses = passages.iter().filter(is_bypass).map(|passage| passage.from);
    bypasses.min().map_or(Ok(()), |site| {
        Err(Mismatch::at(site, "a function is bypassed although its address is taken"))
    })
}

/// With clang's control flow integrity, pointers lead to a row of jumps, and calls check their place in it.
fn check_slots(rewrite: &Rewrite, addresses: &HashMap<u64, u64>) -> Result<(), Mismatch> {
    let image = rewrite.images.old;
    let has_slot = |name: &[u8]| name.ends_with(b".cfi") || name.ends_with(b".cfi_jt");
    if !image.symbols().any(|symbol| symbol.is_function && has_slot(symbol.name)) {
        return Ok(());
    }
    let mut decoder = (rewrite.new_decoder)();
    let is_slot = |at: &Both<u64>| {
        let first = decoder.decode(image, at.old);
        Flow::Jump == if first.flow == Flow::Mark { decoder.decode(image, first.end()) } else { first }.flow
    };
    let moved = addresses.iter().map(|(&old, &new)| Both { old, new }).filter(|at| at.differ());
    moved
        .filter(is_slot)
        .min()
        .map_or(Ok(()), |at| Err(Mismatch::at(at, "a jump has left the row that calls check")))
}
