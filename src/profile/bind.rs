//! Ties a profile's functions to those of the program that is being linked.

use foldhash::HashMap;
use serde::Serialize;

use super::annotate::Habits;
use super::infer::JUMPS_PER_SAMPLE;
use super::model::{Profile, total};
use super::names::Names;
use super::{Staleness, stale};
use crate::program::{FunctionId, Program};
use crate::{Error, Options, Result};

pub struct Binding<'a> {
    pub(super) profile: Profile,
    pub(super) names: Names<'a>,
    /// By function of the profile.
    pub(super) weights: Vec<u64>,
    /// For each function of the profile, its address in the program.
    homes: Vec<Option<u64>>,
    pub(super) shares: HashMap<FunctionId, Share>,
    pub(super) habits: Habits,
    /// Of the functions that the program does not have.
    pub homeless_weight: u64,
}

/// The part of a profile that is about one function of the program.
#[derive(Default)]
pub(super) struct Share {
    /// The profile's functions: there may be several, for fragments, aliases and versions.
    pub members: Vec<u32>,
    /// The address and count of each call from another function.
    pub arrivals: Vec<(u64, u64)>,
    weight: u64,
}

/// How well a profile still describes the program, in shares of its weight.
#[derive(Clone, Copy, Serialize)]
pub struct Fit {
    pub exact_percent: f64,
    pub inferred_percent: f64,
    pub lost_percent: f64,
}

impl<'a> Binding<'a> {
    pub fn new(profile: Profile, names: Names<'a>, program: &Program) -> Self {
        let weights = profile.weights();
        let homes = stale::functions::find(&profile, &weights, &names, program.image, program.arch);
        let owners: Vec<Option<FunctionId>> = homes.iter().map(|&home| program.function_at(home?)).collect();
        let owner = |function: u32| owners.get(function as usize).copied().flatten();

        let mut shares: HashMap<FunctionId, Share> = HashMap::default();
        let mut homeless_weight = 0;
        for (number, &weight) in (0..).zip(&weights) {
            let Some(share) = owner(number).map(|id| shares.entry(id).or_default()) else {
                homeless_weight = total([homeless_weight, weight]);
                continue;
            };
            share.members.push(number);
            share.weight = total([share.weight, weight]);
        }
        for call in
            profile.branches.iter().filter(|call| owner(call.from.function) != owner(call.to.function))
        {
            if let Some(id) = owner(call.to.function) {
                let address = homes[call.to.function as usize].map(|home| home + u64::from(call.to.offset));
                shares.entry(id).or_default().arrivals.extend(address.map(|address| (address, call.count)));
            }
        }
        let binding =
            Binding { profile, names, weights, homes, shares, habits: Habits::default(), homeless_weight };
        Binding { habits: binding.learn_habits(program), ..binding }
    }

    /// Of the whole profile, on the scale of the counts that annotation gives.
    pub fn weight(&self) -> u64 {
        let samples = total(self.profile.samples.iter().map(|sample| sample.count));
        total(self.weights.iter().copied().chain([samples.saturating_mul(JUMPS_PER_SAMPLE)]))
    }

    pub fn weight_of(&self, id: FunctionId) -> u64 {
        self.shares.get(&id).map_or(0, |share| share.weight)
    }

    /// `staleness` is the sum of what annotation found.
    pub fn fit(&self, staleness: Staleness) -> Fit {
        let whole = self.weights.iter().map(|&weight| weight as f64).sum::<f64>().max(1.0);
        let inferred_percent = 100.0 * (staleness.inferred as f64 / whole);
        let lost_percent = 100.0 * (total([staleness.lost, self.homeless_weight]) as f64 / whole);
        Fit {
            exact_percent: (100.0 - inferred_percent - lost_percent).max(0.0),
            inferred_percent,
            lost_percent,
        }
    }

    pub(super) fn home(&self, function: u32) -> Option<u64> {
        self.homes.get(function as usize).copied().flatten()
    }
}

impl Fit {
    /// Returns a warning, if one is due.
    pub fn judge(&self, options: &Options) -> Result<Option<String>> {
        let lost = self.lost_percent;
        let loss = format!("{lost:.0}% of the profile's weight matches no code of this program");
        if options.if_profiled && lost > 90.0 {
            return Err(Error::Declined(loss));
        }
        Ok((lost > 50.0).then(|| format!("{loss}; record a new profile")))
    }
}
