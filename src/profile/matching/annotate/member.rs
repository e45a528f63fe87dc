//! One function of a profile, laid over the code that it was paired with.

use super::tally::Tally;
use crate::ir::Graph;
use crate::profile::format::bat;
use crate::profile::matching::pairing::Pairing;
use crate::profile::model::Location;
use crate::profile::model::sketch::Sketch;
use crate::program::Program;

/// Branch records are not perfect, so one in this many may miss before the code is taken to have changed.
const RECORDS_PER_MISFIT: usize = 50;

pub struct Member<'a, 'p> {
    pub pairing: &'a Pairing<'a>,
    pub program: &'a Program<'p>,
    /// In the profile.
    pub number: u32,
    /// Where its code is now.
    pub home: u64,
}

impl Member<'_, '_> {
    pub fn add_if_unchanged(&self, graph: &Graph, tally: &mut Tally) -> bool {
        let Pairing { profile, names, .. } = self.pairing;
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
        let (home, offset) = (self.pairing.home(location.function)?, location.offset.into());
        let function = self.program.function(graph.function);
        if home == function.address() { bat::address_at(function, offset) } else { Some(home + offset) }
    }

    pub fn sketch(&self, graph: &Graph) -> Sketch {
        Sketch::of_graph(self.program, graph, self.pairing.names.extent_from(self.home))
    }
}
