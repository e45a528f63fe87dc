//! What a rewrite did, for people and for scripts.

mod html;
mod stats;

use std::path::Path;
use std::time::Instant;

use serde::Serialize;

pub use stats::Stats;

use crate::goal::Goal;
use crate::layout::{Layout, Part};
use crate::profile::Fit;
use crate::program::{FunctionId, Program, Reason};
use crate::select::Selection;
use crate::{Error, Options, Result};

#[derive(Default, Serialize)]
pub struct Report {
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

#[derive(Serialize)]
struct Stage {
    name: &'static str,
    seconds: f64,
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

impl Report {
    /// Runs one stage of the pipeline, and notes how long it took.
    pub fn stage<T>(&mut self, name: &'static str, run: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = run();
        self.stages.push(Stage { name, seconds: start.elapsed().as_secs_f64() });
        result
    }

    /// Writes the report if one is wanted, and holds the rewrite to `require`.
    pub fn conclude(
        mut self,
        program: &Program,
        layout: &Layout,
        goal: &Goal,
        selection: &Selection,
        options: &Options,
    ) -> Result<()> {
        if let Goal::Optimize(binding) = goal {
            let moved = layout
                .bodies
                .iter()
                .filter_map(|body| body.function)
                .map(|id| goal.weight(id))
                .fold(0, u64::saturating_add);
            let others = selection
                .left
                .iter()
                .map(|&(id, _)| goal.weight(id))
                .fold(binding.homeless_weight, u64::saturating_add);
            // A function whose counts no longer fit it has only been moved.
            let optimized = moved.saturating_sub(selection.staleness.lost);
            let optimized_percent = 100.0 * optimized as f64 / (moved as f64 + others as f64).max(1.0);
            let fit = binding.fit(selection.staleness);
            self.profile =
                Some(ProfileShare { weight: moved.saturating_add(others), optimized_percent, fit });
        }
        if let Some(path) = &options.report {
            self.add_functions(program, layout, &selection.left, |id| goal.weight(id));
            let after = layout
                .bodies
                .iter()
                .map(|body| Stats::of_transfers(program, layout, body))
                .fold(selection.after, Stats::plus);
            self.stats = self.profile.as_ref().map(|_| Comparison { before: selection.before, after });
            self.write(path)?;
        }
        match (options.require, self.profile) {
            (Some(required), Some(ProfileShare { optimized_percent, .. }))
                if optimized_percent < required || required.is_nan() =>
            {
                Err(Error::Rejected(format!(
                    "{optimized_percent:.2}% of the profile's weight was optimized, and {required}% is required; the report says what was left"
                )))
            }
            (Some(_), None) if matches!(goal, Goal::Copy) => {
                Err(Error::Options("require: there is no profile; name one with the option profile".into()))
            }
            _ => Ok(()),
        }
    }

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
