//! Walks the old and the new code of one function in step.
//!
//! Jumps and padding do nothing, so each side runs on to its next real instruction. Those two must be the
//! same, unwind the same and have the same handler. Then the walk goes on with each pair of successors.
//! Inverted, widened and threaded branches, trampolines, thunks and stubs thus need no rules of their own. Where the
//! instructions differ, `apart` may yet show that they do the same.

mod apart;
mod cases;
mod compare;
mod copied_tables;
mod follow;
mod labels;
mod spare;
mod state;
mod transit;

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::both::Both;
use super::callers::Callers;
use super::claim::{Obligations, PointerPair, Way};
use super::data::{self, DataUses};
use super::mismatch::Mismatch;
use super::read::Unwinder;
use super::rewrite::Rewrite;
use super::survey::Survey;
use copied_tables::CopiedTables;
use state::{Walk, Walker};

/// Walks until no claim is open. Returns the pointers to code that the program can see, in order.
pub fn settle<'a>(
    rewrite: &Rewrite<'a>,
    survey: &Survey,
    data: &DataUses,
    found: &mut Obligations,
) -> Result<Vec<PointerPair>, Mismatch> {
    let (callers, copies) = (&Callers::new(rewrite, survey, data), CopiedTables::find(rewrite));
    let (mut walks, mut pointers) = (HashMap::<usize, Walk>::default(), Vec::new());
    while !found.claims.is_empty() || !found.pointers.is_empty() {
        pointers.extend_from_slice(&found.pointers);
        for (group, claim) in survey.open_claims(rewrite, found) {
            let walk = walks.entry(group).or_insert_with(|| Walk::new(survey, group));
            walk.incoming
                .extend(Some(claim).filter(|_| claim.way == Way::Indirect || !walk.seen.contains(&claim.at)));
        }
        let busy: Vec<_> = walks.values_mut().filter(|walk| !walk.incoming.is_empty()).collect();
        let outcomes = rewrite.each(busy, |decoder, walk| {
            let unwinders = Both {
                old: Unwinder::new(rewrite.images.old, rewrite.frames.old),
                new: Unwinder::new(rewrite.images.new, rewrite.frames.new),
            };
            let (pending, found, tile, passed) = Default::default();
            let walker =
                Walker { walk, rewrite, survey, callers, decoder, unwinders, pending, found, tile, passed };
            run(walker, &copies, &data.changed_objects)
        });
        Mismatch::first(outcomes)?.into_iter().for_each(|more| found.absorb(more));
    }

    let finish = |walk: &Walk| walk.labels.finish().and_then(|()| walk.operands.finish(rewrite));
    found.summary.undecided += Mismatch::first(walks.values().map(finish).collect())?.iter().sum::<usize>();
    found.summary.functions = walks.len();
    let explained: HashSet<_> = walks.values().flat_map(|walk| &walk.labels.objects).collect();
    if let Some(object) = data.changed_objects.iter().find(|object| !explained.contains(&object.start)) {
        return Err(Mismatch::at(Both::same(object.start), data::CHANGED));
    }

    // The base of a jump table serves only to find a case.
    let bases: HashSet<_> = walks.values().flat_map(|walk| &walk.labels.bases).collect();
    pointers
        .retain(|pointer| !bases.contains(&pointer.value) || !rewrite.images.old.is_code(pointer.site.old));
    pointers.par_sort_unstable();
    Ok(pointers)
}

/// Settles the claims that have come in. `changed_objects` may be tables of distances between its labels.
fn run(
    mut walker: Walker,
    copies: &CopiedTables,
    changed_objects: &[Range<u64>],
) -> Result<Obligations, Mismatch> {
    for claim in std::mem::take(&mut walker.walk.incoming) {
        walker.push(claim, false)?;
    }
    loop {
        walker.drain()?;
        let known = walker.walk.seen.len();
        walker.follow_tables(copies, changed_objects)?;
        if walker.walk.seen.len() == known {
            return Ok(walker.found);
        }
    }
}
