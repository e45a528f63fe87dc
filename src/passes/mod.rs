//! Transformations from one graph to another.

mod align_loops;
pub mod arrange;
mod bypass_plt;
mod conditional_tail_calls;
mod duplicate_tails;
mod inline;
mod instrument;
pub mod keep_whole;
mod remove_nops;
mod thread_jumps;

pub use instrument::instrument;

use crate::base::Passes;
use crate::ir::{Arrangement, Graph};
use crate::program::{FunctionId, Program};
use inline::Leaves;

/// What a byte of hot code costs, in taken jumps of the profiled run. It makes other code miss the cache, so
/// the cost grows with the length of that run.
#[derive(Clone, Copy)]
pub struct Price(f64);

impl Price {
    /// With no profile, every change is made.
    pub const FREE: Price = Price(0.0);

    pub fn for_profile(weight: u64) -> Price {
        // Measured on clang: a fifth of this gains less, and five times as much no more.
        const BYTES_THAT_COST_ALL_JUMPS: f64 = 1e8;
        Price(weight.max(1) as f64 / BYTES_THAT_COST_ALL_JUMPS)
    }

    /// How many bytes some saved jumps pay for.
    pub fn bytes_for(self, saved_jumps: f64) -> u64 {
        if self.0 > 0.0 { (saved_jumps / self.0) as u64 } else { u64::MAX }
    }

    pub fn is_worth(self, saved_jumps: f64, bytes: u64) -> bool {
        saved_jumps >= self.0 * bytes.max(1) as f64
    }
}

/// A function's graph with its counts, and how often it was entered.
pub type Load<'a> = &'a (dyn Fn(FunctionId) -> Option<(Graph, u64)> + Sync);

/// The passes that run where no option says whether they should.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unasked {
    All,
    None,
}

/// The passes that make code faster, in their order.
pub struct Optimizer<'a> {
    program: &'a Program<'a>,
    passes: &'a Passes,
    unasked: Unasked,
    pub price: Price,
    leaves: Leaves<'a>,
}

impl<'a> Optimizer<'a> {
    pub fn new(
        program: &'a Program,
        passes: &'a Passes,
        unasked: Unasked,
        price: Price,
        load: Load<'a>,
    ) -> Self {
        Optimizer { program, passes, unasked, price, leaves: Leaves::new(program, load) }
    }

    fn runs(&self, pass: Option<bool>) -> bool {
        pass.unwrap_or(self.unasked == Unasked::All)
    }

    /// Returns how many of the calls to each function it has taken over.
    pub fn before_layout(&self, graph: &mut Graph) -> Vec<(FunctionId, u64)> {
        let (program, passes) = (self.program, self.passes);
        let mut inlined = Vec::new();
        if self.runs(passes.inline_small_functions) {
            inlined = inline::run(program, &self.leaves, self.price, graph);
        }
        if self.runs(passes.plt) {
            bypass_plt::run(program, self.price, graph);
        }
        if self.runs(passes.keep_nops.map(|keep| !keep)) {
            remove_nops::run(program, graph);
        }
        thread_jumps::run(graph);
        if self.runs(passes.simplify_conditional_tail_calls) {
            conditional_tail_calls::run(program, graph);
        }
        inlined
    }

    pub fn after_layout(&self, graph: &mut Graph, arrangement: &mut Arrangement) {
        if self.runs(self.passes.tail_duplication) {
            duplicate_tails::run(self.price, graph, &mut arrangement.hot);
        }
        if self.runs(self.passes.align_blocks) {
            align_loops::run(self.price, graph, &arrangement.hot);
        }
    }
}
