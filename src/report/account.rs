//! What a rewrite did, in the few figures that it always works out.

use super::Stats;
use crate::Options;
use crate::base::Reason;
use crate::base::stamp::{Purpose, Stamp};
use crate::layout::Layout;
use crate::profile::Fit;
use crate::program::{FunctionId, Program};

/// What a pipeline knows about its work that the layout does not.
#[derive(Default)]
pub struct Account {
    pub purpose: Purpose,
    pub left: Vec<(FunctionId, Reason)>,
    pub profile: Option<ProfileAccount>,
}

pub struct ProfileAccount {
    /// By function.
    pub weights: Vec<u64>,
    /// Of the functions that the program does not have.
    pub homeless_weight: u64,
    /// Of the code that has changed too much for its counts to be of use.
    pub lost_weight: u64,
    pub fit: Fit,
    /// The functions that lie in the order of their first entries.
    pub start_up: Vec<FunctionId>,
    pub before: Stats,
    /// Without the direct transfers, whose forms are not final yet.
    pub after: Stats,
}

impl Account {
    pub fn weight_of(&self, id: FunctionId) -> u64 {
        self.profile.as_ref().map_or(0, |profile| profile.weights[id.index()])
    }

    pub fn stamp(&self, program: &Program, layout: &Layout, options: &Options) -> Stamp {
        let names = options.profile.iter().map(|path| path.file_name().unwrap_or(path.as_os_str()));
        Stamp {
            version: env!("CARGO_PKG_VERSION").into(),
            purpose: self.purpose,
            profiles: names.map(|name| name.to_string_lossy().into_owned()).collect(),
            functions: program.functions.len(),
            moved_functions: layout.bodies.iter().filter(|body| body.function.is_some()).count(),
            optimized_percent: self.profile.as_ref().map(|profile| profile.optimized_percent(layout)),
        }
    }
}

impl ProfileAccount {
    pub fn weight(&self) -> u64 {
        self.weights.iter().copied().fold(self.homeless_weight, u64::saturating_add)
    }

    pub fn optimized_percent(&self, layout: &Layout) -> f64 {
        let moved = layout.bodies.iter().filter_map(|body| Some(self.weights[body.function?.index()]));
        // A function whose counts no longer fit it has only been moved.
        let optimized = moved.fold(0, u64::saturating_add).saturating_sub(self.lost_weight);
        100.0 * optimized as f64 / self.weight().max(1) as f64
    }
}
