//! Puts a profile's counts on a function's graph.
//!
//! Counts that fit the code are taken as they are. If the code has changed, those of the blocks that can be
//! recognised are kept and the rest is inferred; so are all edges, when there are only samples.

mod carry;
mod estimate;
mod habits;
mod tally;
mod timing;

use std::ops::Add;

use rayon::prelude::*;

use super::bind::Binding;
use super::model::{Location, total};
use super::sketch::Sketch;
use crate::ir::Graph;
use crate::lift::lift;
use crate::program::Program;
pub use habits::Habits;
use tally::Tally;

/// Branch records are not perfect, so one in this many may miss before the code is taken to have changed.
const RECORDS_PER_MISFIT: usize = 50;

/// How much of a profile's weight was about code that has changed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Staleness {
    /// Carried over to blocks that were recognised.
    pub inferred: u64,
    pub lost: u64,
}

impl Add for Staleness {
    type Output = Staleness;
    fn add(self, other: Staleness) -> Staleness {
        Staleness { inferred: total([self.inferred, other.inferred]), lost: total([self.lost, other.lost]) }
    }
}

/// One of a profile's functions, and where its code is now.
struct Member<'a, 'p> {
    binding: &'a Binding<'a>,
    program: &'a Program<'p>,
    number: u32,
    home: u64,
}

impl Binding<'_> {
    /// The graph must be as it was lifted. Returns how often the function was entered.
    pub fn annotate(&self, program: &Program, graph: &mut Graph) -> (u64, Staleness) {
        let Some((tally, staleness)) = self.tally(program, graph) else { return Default::default() };
        let entered = if tally.is_complete() {
            tally.apply(graph);
            total(graph.entries.iter().map(|id| tally.blocks[id.index()].arrivals))
        } else {
            estimate::apply(self, program, graph, tally);
            total(graph.entries.iter().map(|&id| graph[id].count))
        };
        (entered, staleness)
    }

    /// A first look at all sampled functions. Their graphs are not kept, since together they are large.
    pub(super) fn learn_habits(&self, program: &Program) -> Habits {
        let has_samples = |id: &_| {
            let members = self.shares.get(id).map_or(&[][..], |share| &share.members);
            members.iter().any(|&number| !self.profile.samples_in(number).is_empty())
        };
        let observe = |id| {
            let graph = lift(program, id).ok()?;
            let (tally, _) = self.tally(program, &graph).filter(|(tally, _)| tally.is_sampled())?;
            Some(estimate::observe_branches(self, program, &graph, &tally))
        };
        Habits::learn(
            &program.ids().filter(has_samples).filter_map(observe).flatten_iter().collect::<Vec<_>>(),
        )
    }

    fn tally(&self, program: &Program, graph: &Graph) -> Option<(Tally, Staleness)> {
        let share = self.shares.get(&graph.function)?;
        let mut tally = Tally::new(graph);
        share.arrivals.iter().for_each(|&(address, count)| tally.arrive(graph, address, count));
        let mut staleness = Staleness::default();
        for (number, home) in share.members.iter().filter_map(|&number| Some((number, self.home(number)?))) {
            let member = Member { binding: self, program, number, home };
            if !member.add_if_unchanged(graph, &mut tally) {
                staleness = staleness + carry::over(&member, graph, &mut tally);
            }
        }
        Some((tally, staleness))
    }
}

impl Member<'_, '_> {
    fn add_if_unchanged(&self, graph: &Graph, tally: &mut Tally) -> bool {
        let Binding { profile, names, .. } = self.binding;
        let (branches, samples) = (profile.branches_from(self.number), profile.samples_in(self.number));
        let extent = names.extent_from(self.home);
        let ends =
            branches.iter().map(|branch| (self.address(graph, branch.from), self.address(graph, branch.to)));
        let routes: Vec<_> =
            ends.map(|ends| tally.route(self.program, graph, ends, profile.coarse_sources)).collect();
        let samples: Vec<_> =
            samples.iter().map(|sample| (self.address(graph, sample.at), sample.count)).collect();

        let is_instruction =
            |address: Option<u64>| address.is_some_and(|address| graph.code.index_of(address).is_some());
        let misfits = routes.iter().filter(|route| route.is_none()).count();
        let is_unchanged = match &profile.functions[self.number as usize].shape {
            // Hashing is the costly test, and branches that all fit are proof enough.
            Some(shape)
                if misfits == 0
                    && samples.is_empty()
                    && u64::from(shape.size) == extent.end - extent.start =>
            {
                true
            }
            Some(shape) => self.sketch(graph).shape.has_blocks_of(shape),
            None => {
                let strays = samples.iter().filter(|&&(address, _)| !is_instruction(address)).count();
                (misfits + strays) * RECORDS_PER_MISFIT <= branches.len() + samples.len()
            }
        };
        if is_unchanged {
            for (route, branch) in routes.into_iter().zip(branches) {
                tally.add(route.unwrap_or_default(), branch.count);
            }
            for (address, count) in samples {
                tally.sample(graph, address, count);
            }
        }
        is_unchanged
    }

    /// Offsets past a function's end go on through its other fragments, as address translation numbers them.
    fn address(&self, graph: &Graph, location: Location) -> Option<u64> {
        let (home, offset) = (self.binding.home(location.function)?, location.offset.into());
        let function = self.program.function(graph.function);
        if home == function.address() {
            super::bat::address_at(function, offset)
        } else {
            Some(home + offset)
        }
    }

    fn sketch(&self, graph: &Graph) -> Sketch {
        Sketch::of_graph(self.program, graph, self.binding.names.extent_from(self.home))
    }
}
