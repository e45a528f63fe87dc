//! Chooses the functions that move, and takes each one from input bytes to a body, in parallel.

use foldhash::HashMap;
use rayon::prelude::*;

use crate::debug::DebugInfo;
use crate::goal::Goal;
use crate::layout::{self, Arrangement, Body};
use crate::lift::{Graph, lift};
use crate::passes::Optimizer;
use crate::profile::Staleness;
use crate::profile::counts::Ledger;
use crate::program::{FunctionId, Program, Reason};
use crate::report::Stats;
use crate::{Options, passes};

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

/// One function, ready for layout.
#[derive(Default)]
struct Built {
    body: Body,
    before: Stats,
    after: Stats,
    staleness: Staleness,
    ledger: Option<Ledger>,
    /// Its callees, each with the calls that it no longer makes.
    inlined: Vec<(FunctionId, u64)>,
}

pub fn select(program: &Program, goal: &Goal, options: &Options, debug: &DebugInfo) -> Selection {
    let load = |id| {
        let mut graph = lift_unless_skipped(program, options, id).ok()?;
        let (entered, _) = goal.annotate(program, &mut graph);
        Some((graph, entered))
    };
    let optimizer = Optimizer::new(program, options, debug, goal.price(), &load);
    let wanted: Vec<FunctionId> = program.ids().filter(|&id| goal.wants(id)).collect();
    // The costly ones may be neighbours, so no thread takes many at once.
    let outcomes: Vec<_> = wanted
        .into_par_iter()
        .with_max_len(64)
        .map(|id| (id, build(program, goal, options, &optimizer, id)))
        .collect();

    let mut inlined = HashMap::<FunctionId, f64>::default();
    for &(callee, calls) in outcomes.iter().flat_map(|(_, outcome)| outcome).flat_map(|built| &built.inlined)
    {
        *inlined.entry(callee).or_default() += calls as f64;
    }
    let mut selection = Selection::default();
    for (id, outcome) in outcomes {
        match outcome {
            Ok(mut built) => {
                if let Some(calls) = inlined.get(&id) {
                    let share = (1.0 - calls / built.body.count.max(1) as f64).max(0.0);
                    built.body.scale_counts(share);
                    built.after = built.after.times(share);
                }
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

fn build(
    program: &Program,
    goal: &Goal,
    options: &Options,
    optimizer: &Optimizer,
    id: FunctionId,
) -> Result<Built, Reason> {
    let mut graph = lift_unless_skipped(program, options, id)?;
    let (count, staleness) = goal.annotate(program, &mut graph);
    let mut built = Built { staleness, before: Stats::of_input(program, &graph), ..Built::default() };
    let arrangement = if let Goal::Instrument(runtime) = goal {
        let (ledger, order) = passes::instrument(program, runtime, &mut graph)?;
        built.ledger = Some(ledger);
        Arrangement::sorted(&graph, &order)
    } else {
        built.inlined = optimizer.before_layout(&mut graph);
        let mut arrangement = match goal {
            Goal::Shuffle(seed) => Arrangement::shuffled(program, &graph, *seed),
            _ => Arrangement::by_profile(program, &graph, options),
        };
        optimizer.after_layout(&mut graph, &mut arrangement);
        built.after = Stats::of_blocks(program, &graph);
        arrangement
    };
    let most_padding = goal.price().bytes_for(count as f64).min(options.align_functions_max_bytes);
    Ok(Built { body: Body { count, most_padding, ..layout::lower(program, graph, &arrangement)? }, ..built })
}

fn lift_unless_skipped(program: &Program, options: &Options, id: FunctionId) -> Result<Graph, Reason> {
    if is_skipped(program, options, id) { Err(Reason::Skipped) } else { lift(program, id) }
}

fn is_skipped(program: &Program, options: &Options, id: FunctionId) -> bool {
    let symbols =
        || program.function(id).fragments.iter().flat_map(|range| program.function_symbols_in(range));
    options.skip.iter().any(|pattern| {
        pattern.is_match(&program.name(id))
            || symbols().any(|symbol| pattern.is_match(program.image.symbols.name(symbol)))
    })
}
