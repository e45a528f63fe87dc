//! Chooses the functions that move, and takes each one from input bytes to a body, in parallel.

use rayon::prelude::*;

use crate::layout::{self, Arrangement, Body};
use crate::lift::lift;
use crate::profile::{Binding, Staleness};
use crate::program::{FunctionId, Program, Reason};
use crate::report::Stats;
use crate::{Options, passes};

/// What a rewrite is for.
pub enum Goal<'a> {
    Optimize(Box<Binding<'a>>),
    Shuffle(u64),
    /// Nothing moves.
    Copy,
}

#[derive(Default)]
pub struct Selection {
    /// In input order.
    pub bodies: Vec<Body>,
    pub left: Vec<(FunctionId, Reason)>,
    pub before: Stats,
    /// Without the direct transfers, whose forms are not final yet.
    pub after: Stats,
    pub staleness: Staleness,
}

impl Goal<'_> {
    pub fn weight(&self, id: FunctionId) -> u64 {
        match self {
            Goal::Optimize(binding) => binding.weight_of(id),
            Goal::Shuffle(_) | Goal::Copy => 0,
        }
    }

    fn wants(&self, id: FunctionId) -> bool {
        matches!(self, Goal::Shuffle(_)) || self.weight(id) > 0
    }
}

pub fn select(program: &Program, goal: &Goal, options: &Options) -> Selection {
    let outcomes: Vec<_> = program
        .ids()
        .filter(|&id| goal.wants(id))
        .map(|id| (id, build(program, goal, options, id)))
        .collect();
    let mut selection = Selection::default();
    for (id, outcome) in outcomes {
        match outcome {
            Ok((body, before, after, staleness)) => {
                selection.staleness = selection.staleness + staleness;
                selection.bodies.push(body);
                selection.before = selection.before.plus(before);
                selection.after = selection.after.plus(after);
            }
            Err(reason) => selection.left.push((id, reason)),
        }
    }
    selection
}

fn build(
    program: &Program,
    goal: &Goal,
    options: &Options,
    id: FunctionId,
) -> Result<(Body, Stats, Stats, Staleness), Reason> {
    if is_skipped(program, options, id) {
        return Err(Reason::Skipped);
    }
    let mut graph = lift(program, id)?;
    let (count, staleness) = match goal {
        Goal::Optimize(binding) => binding.annotate(program, &mut graph),
        Goal::Shuffle(_) | Goal::Copy => Default::default(),
    };
    let before = Stats::of_input(program, &graph);
    passes::thread_jumps(&mut graph);
    let arrangement = match goal {
        Goal::Shuffle(seed) => Arrangement::shuffled(program, &graph, *seed),
        Goal::Optimize(_) | Goal::Copy => Arrangement::by_profile(program, &graph, options),
    };
    let after = Stats::of_blocks(&graph);
    Ok((Body { count, ..layout::lower(program, graph, &arrangement)? }, before, after, staleness))
}

fn is_skipped(program: &Program, options: &Options, id: FunctionId) -> bool {
    let symbols =
        || program.function(id).fragments.iter().flat_map(|range| program.function_symbols_in(range));
    options.skip.iter().any(|pattern| {
        pattern.is_match(&program.name(id))
            || symbols().any(|symbol| pattern.is_match(program.image.symbols.name(symbol)))
    })
}
