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
mod shrink_wrap;
mod thread_jumps;

pub use instrument::instrument;

use crate::base::Passes;
use crate::ir::{Arrangement, Graph};
use crate::program::{Function, FunctionId, Program};
use inline::Leaves;
use shrink_wrap::{Offer, Planner, SpareRegisters};

/// What a byte of hot code costs, in taken jumps of the profiled run. It makes other code miss the cache, so
/// the cost grows with the length of that run.
#[derive(Clone, Copy)]
pub struct Price(f64);

impl Price {
    /// With no profile, every change is made.
    pub const FREE: Price = Price(0.0);

    /// Doubling the code is worth all jumps. Measured on clang: a quarter of that price gains nothing more.
    pub fn for_profile(program: &Program, weight: u64) -> Price {
        // A small program fits the caches anyway.
        const LEAST_SIZE: u64 = 3_000_000;
        let size: u64 = program.functions.iter().map(Function::size).sum();
        Price(weight.max(1) as f64 / size.max(LEAST_SIZE) as f64)
    }

    /// How many bytes some saved jumps pay for.
    pub fn bytes_for(self, saved_jumps: f64) -> u64 {
        if self.0 > 0.0 { (saved_jumps / self.0) as u64 } else { u64::MAX }
    }

    /// What is left of some saved jumps once the bytes are paid for.
    pub fn profit(self, saved_jumps: f64, bytes: f64) -> f64 {
        saved_jumps - self.0 * bytes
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
    /// In a shuffle with this seed.
    None(u64),
}

/// The passes that make code faster, in their order.
pub struct Optimizer<'a> {
    program: &'a Program<'a>,
    passes: &'a Passes,
    unasked: Unasked,
    pub price: Price,
    planner: Planner<'a>,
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
        let seed = if let Unasked::None(seed) = unasked { Some(seed) } else { None };
        let planner = Planner { program, price, spare: SpareRegisters::new(program), seed };
        Optimizer { program, passes, unasked, price, planner, leaves: Leaves::new(program, load) }
    }

    fn runs(&self, pass: Option<bool>) -> bool {
        pass.unwrap_or(self.unasked == Unasked::All)
    }

    /// Returns how many of the calls to each function it has taken over.
    pub fn before_layout(&self, graph: &mut Graph, entered: u64) -> Vec<(FunctionId, u64)> {
        let (program, passes, planner) = (self.program, self.passes, &self.planner);
        // Whoever turns the inlining of small functions off wants every call to be made.
        let inlines_fast_paths =
            passes.inline_fast_paths.or(passes.inline_small_functions.filter(|&is_on| !is_on));
        let wanted = inline::Wanted {
            leaves: self.runs(passes.inline_small_functions),
            fast_paths: self.runs(inlines_fast_paths).then_some(planner),
        };
        // Callers plan the same fast path from the same graph, and count on its side entries.
        let offered =
            wanted.fast_paths.and_then(|planner| inline::fast_path_for_callers(planner, graph, entered));
        if inline::may_pay(self.price, entered) {
            self.leaves.note(graph, entered, wanted, offered.as_ref());
        }
        match &offered {
            Some(path) if path.changes_frame => path.apply(program, graph, Offer::SideEntries),
            Some(path) => path.offer_old_blocks(graph),
            None => {}
        }
        let inlined = inline::run(program, &self.leaves, wanted, self.price, graph);
        if self.runs(passes.shrink_wrap) && offered.is_none_or(|path| !path.changes_frame) {
            let path = planner.plan(graph, entered).filter(|path| planner.pays(path));
            path.inspect(|path| path.apply(program, graph, Offer::Nothing));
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
