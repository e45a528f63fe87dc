//! What a rewrite did, for people and for scripts.

mod account;
mod html;
mod stats;

use std::path::Path;

use serde::Serialize;

pub use account::{Account, ProfileAccount};
pub use stats::Stats;

use crate::base::{Reason, Stage};
use crate::layout::{Layout, Part};
use crate::profile::Fit;
use crate::program::{FunctionId, Program};
use crate::{Error, Options, Result};

#[derive(Default, Serialize)]
struct Report {
    functions: Totals,
    profile: Option<ProfileShare>,
    stats: Option<Comparison>,
    stages: Vec<Stage>,
    /// In output order.
    moved: Vec<Moved>,
    /// The functions that should have moved, heaviest first.
    left: Vec<Left>,
}

#[derive(Default, Serialize)]
struct Totals {
    total: usize,
    moved: usize,
    split: usize,
    left: usize,
    /// For calls that do not reach.
    thunks: usize,
}

#[derive(Serialize)]
struct ProfileShare {
    weight: u64,
    optimized_percent: f64,
    #[serde(flatten)]
    fit: Fit,
}

#[derive(Serialize)]
struct Comparison {
    before: Stats,
    after: Stats,
}

/// A function as the input has it.
#[derive(Serialize)]
struct Subject {
    name: String,
    address: u64,
    size: u64,
    weight: u64,
}

#[derive(Serialize)]
struct Extent {
    address: u64,
    size: u64,
}

#[derive(Serialize)]
struct Moved {
    #[serde(flatten)]
    subject: Subject,
    hot: Extent,
    cold: Option<Extent>,
}

#[derive(Serialize)]
struct Left {
    #[serde(flatten)]
    subject: Subject,
    reason: &'static str,
    advice: &'static str,
}

/// Writes the report if one is wanted, and holds the rewrite to `require`.
pub fn conclude(
    program: &Program,
    layout: &Layout,
    account: &Account,
    stages: Vec<Stage>,
    options: &Options,
) -> Result<()> {
    let profile = account.profile.as_ref();
    let share = profile.map(|profile| ProfileShare {
        weight: profile.weight(),
        optimized_percent: profile.optimized_percent(layout),
        fit: profile.fit,
    });
    let mut report = Report { stages, profile: share, ..Report::default() };
    if let Some(path) = &options.report {
        let weight = |id: FunctionId| profile.map_or(0, |profile| profile.weights[id.index()]);
        report.add_functions(program, layout, &account.left, weight);
        report.stats = profile.map(|profile| {
            let transfers = layout.bodies.iter().map(|body| Stats::of_transfers(program, layout, body));
            Comparison { before: profile.before, after: transfers.fold(profile.after, Stats::plus) }
        });
        report.write(path)?;
    }
    match (options.require, report.profile) {
        (Some(required), Some(ProfileShare { optimized_percent, .. }))
            if optimized_percent < required || required.is_nan() =>
        {
            Err(Error::Rejected(format!(
                "{optimized_percent:.2}% of the profile's weight was optimized, and {required}% is required; the report says what was left"
            )))
        }
        _ => Ok(()),
    }
}

impl Report {
    fn add_functions(
        &mut self,
        program: &Program,
        layout: &Layout,
        left: &[(FunctionId, Reason)],
        weight: impl Fn(FunctionId) -> u64,
    ) {
        let subject = |id| {
            let (name, function) =
                (String::from_utf8_lossy(&program.name(id)).into_owned(), program.function(id));
            Subject { name, address: function.address(), size: function.size(), weight: weight(id) }
        };
        let extent = |part: &Part| Extent { address: part.address, size: part.size() };
        self.moved.extend(layout.bodies.iter().filter_map(|body| {
            let cold = Some(extent(&body.cold)).filter(|cold| cold.size > 0);
            Some(Moved { subject: subject(body.function?), hot: extent(&body.hot), cold })
        }));
        self.left.extend(left.iter().map(|&(id, reason)| {
            let (reason, advice) = reason.describe();
            Left { subject: subject(id), reason, advice }
        }));
        self.left.sort_by_key(|left| std::cmp::Reverse(left.subject.weight));
        self.functions = Totals {
            total: program.functions.len(),
            moved: self.moved.len(),
            split: self.moved.iter().filter(|moved| moved.cold.is_some()).count(),
            left: left.len(),
            thunks: layout.thunk_count,
        };
    }

    fn write(&self, path: &Path) -> Result<()> {
        let is_page = path.extension().is_some_and(|extension| extension == "html");
        let text = if is_page {
            serde_json::to_value(self).map(html::render)
        } else {
            serde_json::to_string_pretty(self)
        };
        std::fs::write(path, text.map_err(|error| Error::Internal(error.to_string()))?)
            .map_err(Error::io(path))
    }
}
