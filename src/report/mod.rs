//! What a rewrite did, for people and for scripts.

mod account;
mod advice;
mod footprint;
mod functions;
mod html;
mod loader;
mod stats;

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

pub use account::{Account, ProfileAccount};
pub use stats::Stats;

use self::advice::Advice;
use self::footprint::Footprint;
use self::functions::Functions;
use self::loader::LoaderWork;
use crate::base::Stage;
use crate::layout::Layout;
use crate::profile::Fit;
use crate::program::Program;
use crate::{Error, Options, Result};

#[derive(Serialize)]
struct Report {
    /// The output that this is about.
    file: Option<String>,
    advice: Vec<Advice>,
    profile: Option<ProfileShare>,
    stats: Option<Comparison>,
    footprint: Option<Footprint>,
    start_up: Option<StartUp>,
    /// Whether a host had the linker gather the hot functions, so that "before" is not the plain link.
    gathered: bool,
    verified: Option<Value>,
    stages: Vec<Stage>,
    #[serde(flatten)]
    functions: Functions,
}

#[derive(Serialize)]
struct ProfileShare {
    weight: u64,
    optimized_percent: f64,
    #[serde(flatten)]
    fit: Fit,
}

#[derive(Serialize)]
struct StartUp {
    /// How many lie in the order of their first entries.
    functions: usize,
    /// How many variables and tables the host was told to order.
    data_objects: usize,
    loader: LoaderWork,
}

#[derive(Serialize)]
struct Comparison {
    before: Stats,
    after: Stats,
}

/// Writes the report if one is wanted, and holds the rewrite to `require`. `verified` is the verifier's summary.
pub fn conclude(
    program: &Program,
    layout: &Layout,
    account: &Account,
    verified: Option<Value>,
    stages: Vec<Stage>,
    options: &Options,
) -> Result<()> {
    if let Some(path) = &options.report {
        Report { verified, stages, ..Report::new(program, layout, account, options) }.write(path)?;
    }
    let optimized = account.profile.as_ref().map(|profile| profile.optimized_percent(layout));
    match options.require.zip(optimized) {
        Some((required, optimized)) if optimized < required || required.is_nan() => {
            Err(Error::Rejected(format!(
                "{optimized:.2}% of the profile's weight was optimized, and {required}% is required; the report says what was left"
            )))
        }
        _ => Ok(()),
    }
}

impl Report {
    fn new(program: &Program, layout: &Layout, account: &Account, options: &Options) -> Report {
        let mut report = Report {
            file: options.host.output.as_ref().map(|path| path.display().to_string()),
            advice: Vec::new(),
            profile: None,
            stats: None,
            footprint: None,
            start_up: None,
            gathered: options.is_gathered,
            verified: None,
            stages: Vec::new(),
            functions: Functions::new(program, layout, account),
        };
        if let Some(profile) = &account.profile {
            let left = &report.functions.left;
            let stayed = left.iter().map(|left| left.subject.id);
            let footprint = Footprint::new(program, layout, stayed, profile, options);
            let loader = LoaderWork::new(program, options);
            report.advice = advice::advise(profile, &footprint, &loader, left, options);
            let data_objects = options.data_order.map_or(0, |order| order.objects);
            report.start_up = Some(StartUp { functions: profile.start_up.len(), data_objects, loader });
            report.footprint = Some(footprint);

            let optimized_percent = profile.optimized_percent(layout);
            report.profile =
                Some(ProfileShare { weight: profile.weight(), optimized_percent, fit: profile.fit });
            let transfers = layout.bodies.iter().map(|body| Stats::of_transfers(program, layout, body));
            let after = transfers.fold(profile.after, Stats::plus);
            report.stats = Some(Comparison { before: profile.before, after });
        }
        report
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
