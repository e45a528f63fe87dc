//! What a rewrite is for, which decides the functions that move and the counts that they get.

use crate::lift::Graph;
use crate::passes::Price;
use crate::profile::{Binding, Staleness};
use crate::program::{FunctionId, Program};
use crate::runtime::Runtime;

pub enum Goal<'a> {
    Optimize(Box<Binding<'a>>),
    Instrument(Box<Runtime<'a>>),
    Shuffle(u64),
    /// Nothing moves.
    Copy,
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

    pub fn price(&self) -> Price {
        if let Goal::Optimize(binding) = self { Price::for_profile(binding.weight()) } else { Price::FREE }
    }

    /// Returns how often the function was entered.
    pub fn annotate(&self, program: &Program, graph: &mut Graph) -> (u64, Staleness) {
        if let Goal::Optimize(binding) = self { binding.annotate(program, graph) } else { Default::default() }
    }

    pub fn wants(&self, id: FunctionId) -> bool {
        matches!(self, Goal::Instrument(_) | Goal::Shuffle(_)) || self.weight(id) > 0
    }
}
