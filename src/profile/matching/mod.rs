//! From a profile to the program that is being linked.
//!
//! `pairing` finds each of the profile's functions in the program, and `annotate` puts its counts on their graphs.
//! They use `stale` for code that has changed, and `infer` for the counts that are missing. `fit` judges the result.

mod annotate;
mod fit;
mod infer;
mod pairing;
mod stale;

pub use annotate::Staleness;
pub use fit::Fit;

use super::model::names::Names;
use super::model::{Profile, total};
use crate::ir::Graph;
use crate::program::{FunctionId, Program};
use annotate::Habits;
use fit::Likeness;
use pairing::Pairing;

/// A profile that is tied to a program.
pub struct Binding<'a> {
    pairing: Pairing<'a>,
    habits: Habits,
    likeness: Likeness,
    /// Of the functions that the program does not have.
    pub homeless_weight: u64,
    /// The bytes of the functions that ran.
    pub hot_size: u64,
}

impl<'a> Binding<'a> {
    pub fn new(profile: Profile, names: Names<'a>, program: &Program) -> Self {
        let pairing = Pairing::new(profile, names, program);
        let ran = pairing.shares.keys().filter(|&&id| pairing.weight_of(id) > 0);
        Binding {
            habits: annotate::learn_habits(&pairing, program),
            likeness: Likeness::of(&pairing, program),
            homeless_weight: pairing.homeless_weight,
            hot_size: ran.map(|&id| program.function(id).size()).sum(),
            pairing,
        }
    }

    /// Of the whole profile, on the scale of the counts that annotation gives.
    pub fn weight(&self) -> u64 {
        self.pairing.weight()
    }

    pub fn weight_of(&self, id: FunctionId) -> u64 {
        self.pairing.weight_of(id)
    }

    /// From other functions, if the profile has branches.
    pub fn calls_to(&self, id: FunctionId) -> u64 {
        self.pairing.shares.get(&id).map_or(0, |share| total(share.arrivals.iter().map(|arrival| arrival.1)))
    }

    /// How many functions had been entered once this one first was, if the profile tells.
    pub fn rank_of(&self, id: FunctionId) -> Option<u32> {
        let members = &self.pairing.shares.get(&id)?.members;
        members.iter().filter_map(|&member| self.pairing.profile.rank_of(member)).min()
    }

    /// The graph must be as it was lifted. Returns how often the function was entered.
    pub fn annotate(&self, program: &Program, graph: &mut Graph) -> (u64, Staleness) {
        annotate::annotate(&self.pairing, &self.habits, program, graph)
    }

    /// `staleness` is the sum of what annotation found.
    pub fn fit(&self, staleness: Staleness) -> Fit {
        Fit::new(&self.pairing, staleness, self.likeness)
    }
}
