//! Ties a profile's functions to those of the program that is being linked.

use foldhash::HashMap;

use super::infer::JUMPS_PER_SAMPLE;
use super::stale;
use crate::profile::model::names::Names;
use crate::profile::model::{Profile, total};
use crate::program::{FunctionId, Program};

pub struct Pairing<'a> {
    pub profile: Profile,
    pub names: Names<'a>,
    /// By function of the profile.
    pub weights: Vec<u64>,
    /// For each function of the profile, its address in the program.
    homes: Vec<Option<u64>>,
    pub shares: HashMap<FunctionId, Share>,
    /// Of the functions that the program does not have.
    pub homeless_weight: u64,
}

/// The part of a profile that is about one function of the program.
#[derive(Default)]
pub struct Share {
    /// The profile's functions: there may be several, for fragments, aliases and versions.
    pub members: Vec<u32>,
    /// The address and count of each call from another function.
    pub arrivals: Vec<(u64, u64)>,
    weight: u64,
}

impl<'a> Pairing<'a> {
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
        Pairing { profile, names, weights, homes, shares, homeless_weight }
    }

    /// Of the whole profile, on the scale of the counts that annotation gives.
    pub fn weight(&self) -> u64 {
        let samples = total(self.profile.samples.iter().map(|sample| sample.count));
        total(self.weights.iter().copied().chain([samples.saturating_mul(JUMPS_PER_SAMPLE)]))
    }

    pub fn weight_of(&self, id: FunctionId) -> u64 {
        self.shares.get(&id).map_or(0, |share| share.weight)
    }

    pub fn home(&self, function: u32) -> Option<u64> {
        self.homes.get(function as usize).copied().flatten()
    }
}
