//! Moves a function's prologue and epilogue off the paths that call nothing.
//!
//! Compilers save every register that any path needs, and move values into those so that they survive calls. A *fast path*
//! is a copy of the blocks that lead from the entry to a return without a call. It keeps those values in other registers,
//! and builds only as much of the frame as it needs, which is often none. Where control leaves it for the rest of the
//! function, a *side exit* completes the frame and puts each value where the old code expects it.

mod apply;
mod assign;
mod flow;
mod frame;
mod region;
mod spare;
mod write;

pub use apply::Offer;
pub use spare::SpareRegisters;
pub use write::{FastPath, NewBlock};

use super::Price;
use crate::arch::Registers;
use crate::base::random;
use crate::ir::{BlockId, Graph};
use crate::program::Program;
use assign::Conflicts;
use frame::Economy;
use region::Region;

/// What a saved instruction is worth, in taken jumps.
const INSTRUCTION: f64 = 0.25;

/// About how many bytes a side exit takes. A block that is no larger may as well be copied.
const SIDE_EXIT_SIZE: u64 = 24;

/// Few fast paths take fewer bytes than this for each instruction that they save, so a rare function is not looked at.
const LEAST_COST: u64 = 8;

pub struct Planner<'a> {
    pub program: &'a Program<'a>,
    pub price: Price,
    pub spare: SpareRegisters<'a>,
    /// With it, blocks are left out at random, to test side exits from anywhere.
    pub seed: Option<u64>,
}

impl Planner<'_> {
    /// The fast path that saves the most, even if that is nothing. `entered` is how often the function was called.
    pub fn plan(&self, graph: &Graph, entered: u64) -> Option<FastPath> {
        // A short training run makes bytes look cheap, but code that runs once only pays for fetching them.
        let is_busy = entered > 1 && self.price.is_worth(INSTRUCTION * entered as f64, LEAST_COST);
        (self.seed.is_some() || is_busy).then_some(())?;
        let whole = Region::read(self.program, graph, |id| self.may_take(graph, id))?;
        let off_stack = whole.uses_stack().then(|| whole.without(|block| block.uses_stack())).flatten();
        let paths =
            off_stack.into_iter().chain([whole]).filter_map(|region| self.plan_for(graph, region, entered));
        paths.reduce(|best, next| if self.profit(&next) > self.profit(&best) { next } else { best })
    }

    pub fn pays(&self, path: &FastPath) -> bool {
        path.changes_frame && (self.seed.is_some() || self.profit(path) > 0.0)
    }

    fn profit(&self, path: &FastPath) -> f64 {
        self.price.profit(INSTRUCTION * path.saved_instructions, path.added_bytes)
    }

    fn may_take(&self, graph: &Graph, id: BlockId) -> bool {
        match self.seed {
            Some(seed) => !random(seed, graph[id].range.start, 3).is_multiple_of(16),
            None => graph[id].count > 0 || graph.size_of(&graph[id]) <= SIDE_EXIT_SIZE,
        }
    }

    fn plan_for(&self, graph: &Graph, region: Region, entered: u64) -> Option<FastPath> {
        let (region, runs) = flow::prune(graph, region, entered, self.price)?;
        let conflicts = Conflicts::find(self.program, graph, &region, &self.spare)?;
        let (mut kept, mut keepable) = (Registers::NONE, region.keepable(self.program.arch.facts()));
        loop {
            let economy = Economy { kept, is_whole_size: region.uses_stack() };
            let names = conflicts.assign(self.program.arch.facts(), kept);
            match names
                .and_then(|names| FastPath::write(self.program, graph, &region, &runs, economy, &names))
            {
                Some(path) => return Some(path),
                None => kept |= keepable.next()?.into(),
            }
            (kept != region.slots.registers()).then_some(())?;
        }
    }
}
