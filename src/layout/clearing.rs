//! Clears a long stretch of the old code for the hot code.
//!
//! Hot functions lie scattered, so the holes that they leave are too small for their new order. The functions that lie
//! between them at the start of the code never ran, and these bystanders move too: unchanged, into the holes further up.
//! The start is the best place, because a function's cold part must lie above its hot part.

use std::ops::Range;

use foldhash::HashMap;
use rayon::prelude::*;

use super::home::vacating;
use super::reclaim::Reclaimer;
use super::{Body, lower};
use crate::Options;
use crate::lift::lift_unless_skipped;
use crate::passes::arrange;
use crate::program::{Fragment, FunctionId, Program};

/// A larger function would hardly find a hole. It fills pages of its own, so it does no harm where it is.
const LARGEST_BYSTANDER: u64 = 8 << 10;

#[derive(Default)]
pub(super) struct Clearing {
    /// By address.
    pub stretches: Vec<Range<u64>>,
    pub bystanders: Vec<Body>,
    /// Whether all hot code should fit.
    pub suffices: bool,
}

struct Surveyor<'s> {
    program: &'s Program<'s>,
    reclaimer: &'s Reclaimer<'s>,
    /// By function.
    vacating: Vec<bool>,
    /// The other functions that were looked at, and their bodies if they can move.
    tried: HashMap<FunctionId, Option<Body>>,
    may_move_bystanders: bool,
}

/// Finds stretches at or above `floor` for the hot parts of `bodies`.
pub(super) fn clear(
    program: &Program,
    options: &Options,
    reclaimer: &Reclaimer,
    bodies: &[Body],
    floor: u64,
    may_move_bystanders: bool,
) -> Clearing {
    let size: u64 =
        bodies.iter().map(|body| body.hot.size() + body.alignment.max(body.most_padding) / 2).sum();
    let doubtful: u64 = bodies.iter().filter(|body| body.may_run_cold).map(|body| body.cold.size()).sum();
    let wanted = size + size / 32 + doubtful;
    let kept = bodies.iter().filter(|body| !body.vacates()).filter_map(|body| Some((body.function?, None)));
    let vacating = vacating(program, bodies);
    let mut surveyor = Surveyor { program, reclaimer, vacating, tried: kept.collect(), may_move_bystanders };
    // A function that turns out not to be understood cuts a stretch in two, so the choice is made again.
    loop {
        let runs = surveyor.choose(floor, wanted);
        let mut members: Vec<_> = runs.iter().copied().flatten().map(|fragment| fragment.function).collect();
        members.retain(|id| !surveyor.vacating[id.index()]);
        let untried: Vec<_> = members.iter().copied().filter(|id| !surveyor.tried.contains_key(id)).collect();
        if untried.is_empty() {
            let stretches: Vec<_> = runs.into_iter().map(extent).collect();
            let suffices = stretches.iter().map(|stretch| stretch.end - stretch.start).sum::<u64>() >= size;
            let bystanders = members.iter().filter_map(|id| surveyor.tried.remove(id)?).collect();
            return Clearing { stretches, bystanders, suffices };
        }
        let lowered: Vec<_> =
            untried.into_par_iter().map(|id| (id, unchanged(program, options, id))).collect();
        surveyor.tried.extend(lowered);
    }
}

/// A function's body with its blocks in their old order.
fn unchanged(program: &Program, options: &Options, id: FunctionId) -> Option<Body> {
    let graph = lift_unless_skipped(program, options, id).ok()?;
    let addresses: Vec<u64> = graph.blocks.iter().map(|block| block.range.start).collect();
    let arrangement = arrange::sorted(&graph, &addresses);
    lower(program, graph, &arrangement).ok().filter(Body::vacates)
}

fn extent(run: &[Fragment]) -> Range<u64> {
    run[0].range.start..run[run.len() - 1].padded_end
}

impl<'s> Surveyor<'s> {
    /// The lowest runs of fragments that can be cleared, until they have `wanted` bytes.
    fn choose(&self, floor: u64, wanted: u64) -> Vec<&'s [Fragment]> {
        // Short runs would scatter the hot code.
        let shortest = (wanted / 256).clamp(1 << 10, 4 << 10).min(wanted / 16);
        let fragments = self.program.fragments();
        let mut rest = &fragments[fragments.partition_point(|fragment| fragment.range.start < floor)..];
        let (mut runs, mut missing) = (Vec::new(), wanted);
        while missing > 0 && !rest.is_empty() {
            let (run, after) = rest.split_at(self.run_length(rest, missing.max(shortest)));
            if run.is_empty() {
                rest = &rest[1..];
                continue;
            }
            let Range { start, end } = extent(run);
            if end - start >= shortest {
                runs.push(run);
                missing = missing.saturating_sub(end - start);
            }
            rest = after;
        }
        runs
    }

    /// How many of the first fragments can be cleared as one stretch. It need be no longer than `enough`.
    fn run_length(&self, fragments: &[Fragment], enough: u64) -> usize {
        let continues = |&index: &usize| {
            let (fragment, before) = (&fragments[index], fragments[..index].last());
            before.is_none_or(|before| before.padded_end == fragment.range.start)
                && fragment.range.start - fragments[0].range.start < enough
                && self.can_clear(fragment, before)
        };
        (0..fragments.len()).take_while(continues).count()
    }

    fn can_clear(&self, fragment: &Fragment, before: Option<&Fragment>) -> bool {
        let (id, function) = (fragment.function, self.program.function(fragment.function));
        let is_entered = function.entries.iter().any(|entry| fragment.range.contains(&entry.address));
        let vacates = |other: FunctionId| {
            self.vacating[other.index()] || before.is_some_and(|before| before.function == other)
        };
        let can_stand_aside = || {
            self.may_move_bystanders
                && function.pinned.is_none()
                && function.size() <= LARGEST_BYSTANDER
                && self.tried.get(&id).is_none_or(Option::is_some)
        };
        match is_entered {
            true => {
                (self.vacating[id.index()] || can_stand_aside()) && self.reclaimer.can_spare_stub(id, vacates)
            }
            // A compiler's cold fragment is not worth moving its function for.
            false => self.vacating[id.index()],
        }
    }
}
