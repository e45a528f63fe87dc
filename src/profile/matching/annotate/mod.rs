//! Puts a profile's counts on a function's graph.
//!
//! Counts that fit the code are taken as they are. If the code has changed, those of the blocks that can be
//! recognised are kept and the rest is inferred; so are all edges, when there are only samples.

mod carry;
mod estimate;
mod habits;
mod member;
mod tally;
mod timing;

use rayon::prelude::*;

pub use carry::Staleness;
pub use habits::Habits;

use super::pairing::Pairing;
use crate::ir::Graph;
use crate::lift::lift;
use crate::profile::model::total;
use crate::program::Program;
use member::Member;
use tally::Tally;

/// The graph must be as it was lifted. Returns how often the function was entered.
pub fn annotate(
    pairing: &Pairing,
    habits: &Habits,
    program: &Program,
    graph: &mut Graph,
) -> (u64, Staleness) {
    let Some((tally, staleness)) = tally(pairing, program, graph) else { return Default::default() };
    let entered = if tally.is_complete() {
        tally.apply(graph);
        total(graph.entries.iter().map(|id| tally.blocks[id.index()].arrivals))
    } else {
        estimate::apply(pairing, habits, program, graph, tally);
        total(graph.entries.iter().map(|&id| graph[id].count))
    };
    (entered, staleness)
}

/// A first look at all sampled functions. Their graphs are not kept, since together they are large.
pub fn learn_habits(pairing: &Pairing, program: &Program) -> Habits {
    let has_samples = |id: &_| {
        let members = pairing.shares.get(id).map_or(&[][..], |share| &share.members);
        members.iter().any(|&number| !pairing.profile.samples_in(number).is_empty())
    };
    let observe = |id| {
        let graph = lift(program, id).ok()?;
        let (tally, _) = tally(pairing, program, &graph).filter(|(tally, _)| tally.is_sampled())?;
        Some(estimate::observe_branches(pairing, program, &graph, &tally))
    };
    Habits::learn(&program.ids().filter(has_samples).filter_map(observe).flatten_iter().collect::<Vec<_>>())
}

fn tally(pairing: &Pairing, program: &Program, graph: &Graph) -> Option<(Tally, Staleness)> {
    let share = pairing.shares.get(&graph.function)?;
    let mut tally = Tally::new(graph);
    share.arrivals.iter().for_each(|&(address, count)| tally.arrive(graph, address, count));
    let mut staleness = Staleness::default();
    for (number, home) in share.members.iter().filter_map(|&number| Some((number, pairing.home(number)?))) {
        let member = Member { pairing, program, number, home };
        if !member.add_if_unchanged(graph, &mut tally) {
            staleness = staleness + carry::over(&member, graph, &mut tally);
        }
    }
    Some((tally, staleness))
}
