//! Chooses the functions that move, and takes each one from input bytes to a body, in parallel.

use rayon::prelude::*;

use crate::layout::{self, Arrangement, Body};
use crate::lift::lift;
use crate::profile::counts::Ledger;
use crate::profile::{Binding, Staleness};
use crate::program::{FunctionId, Program, Reason};
use crate::report::Stats;
use crate::runtime::Runtime;
use crate::{Options, passes};

/// What a rewrite is for.
pub enum Goal<'a> {
    Optimize(Box<Binding<'a>>),
    Instrument(Box<Runtime<'a>>),
    Shuffle(u64),
    /// Nothing moves.
    Copy,
}

#[derive(Default)]
pub struct Selection {
    /// In input order.
    pub bodies: Vec<Body>,
    /// For each body, if they count.
    pub ledgers: Vec<Ledger>,
    pub left: Vec<(FunctionId, Reason)>,
    pub before: Stats,
    /// Without the direct transfers, whose forms are not final yet.
    pub after: Stats,
    pub staleness: Staleness,
}

impl<'a> Goal<'a> {
    pub fn runtime(&self) -> Option<&Runtime<'a>> {
        if let Goal::Instrument(runtime) = self { Some(runtime) } else { None }
    }

    pub fn weight(&self, id: FunctionId) -> u64 {
        match self {
            Goal::Optimize(binding) => binding.weight_of(id),
            Goal::Instrument(_) | Goal::Shuffle(_) | Goal::Copy => 0,
        }
    }

    fn wants(&self, id: FunctionId) -> bool {
        matches!(self, Goal::Instrument(_) | Goal::Shuffle(_)) || self.weight(id) > 0
    }
}

/// One function, ready for layout.
#[derive(Default)]
struct Built {
    body: Body,
    before: Stats,
    after: Stats,
    staleness: Staleness,
    ledger: Option<Ledger>,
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
            Ok(built) => {
                selection.bodies.push(built.body);
                selection.ledgers.extend(built.ledger);
                selection.before = selection.before.plus(built.before);
                selection.after = selection.after.plus(built.after);
                selection.staleness = selection.staleness + built.staleness;
            }
            Err(reason) => selection.left.push((id, reason)),
        }
    }
    selection
}

fn build(program: &Program, goal: &Goal, options: &Options, id: FunctionId) -> Result<Built, Reason> {
    if is_skipped(program, options, id) {
        return Err(Reason::Skipped);
    }
    let mut graph = lift(program, id)?;
    let (mut built, mut count) = (Built::default(), 0);
    let arrangement = match goal {
        Goal::Optimize(binding) => {
            (count, built.staleness) = binding.annotate(program, &mut graph);
            built.before = Stats::of_input(program, &graph);
            passes::thread_jumps(&mut graph);
            built.after = Stats::of_blocks(&graph);
            Arrangement::by_profile(program, &graph, options)
        }
        Goal::Instrument(runtime) => {
            let (ledger, order) = passes::instrument(program, runtime, &mut graph)?;
            built.ledger = Some(ledger);
            Arrangement::sorted(&graph, &order)
        }
        Goal::Shuffle(seed) => {
            passes::thread_jumps(&mut graph);
            Arrangement::shuffled(program, &graph, *seed)
        }
        Goal::Copy => unreachable!("it wants no function"),
    };
    Ok(Built { body: Body { count, ..layout::lower(program, graph, &arrangement)? }, ..built })
}

fn is_skipped(program: &Program, options: &Options, id: FunctionId) -> bool {
    let symbols =
        || program.function(id).fragments.iter().flat_map(|range| program.function_symbols_in(range));
    options.skip.iter().any(|pattern| {
        pattern.is_match(&program.name(id))
            || symbols().any(|symbol| pattern.is_match(program.image.symbols.name(symbol)))
    })
}
