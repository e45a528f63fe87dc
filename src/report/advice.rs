//! What a person can do next. Each rule looks at one cause of a small gain.

use serde::Serialize;

use super::account::ProfileAccount;
use super::footprint::Footprint;
use super::functions::Left;
use crate::Options;
use crate::profile::names::readable;

/// The first-level instruction cache of most processors.
const INSTRUCTION_CACHE: u64 = 32 << 10;

/// Up to this much code, a processor's tables hold its pages, and huge pages have shown no gain.
const REACH_OF_SMALL_PAGES: u64 = 1 << 20;

#[derive(Serialize)]
pub struct Advice {
    /// For scripts.
    kind: &'static str,
    text: String,
}

pub fn advise(
    profile: &ProfileAccount,
    footprint: &Footprint,
    left: &[Left],
    options: &Options,
) -> Vec<Advice> {
    let thin = thin_profile(profile);
    // A profile that shows little of the program says nothing about the size of its hot code.
    let is_telling = thin.is_none() && profile.fit.lost_percent < 50.0 && footprint.busiest_bytes > 0;
    let rules = [
        ("stale-profile", stale_profile(profile)),
        ("thin-profile", thin),
        ("hot-code-left", hot_code_left(left, profile)),
        ("not-fetch-bound", not_fetch_bound(footprint).filter(|_| is_telling)),
        ("hugify", huge_pages(footprint).filter(|_| !options.hugify)),
    ];
    rules.into_iter().filter_map(|(kind, text)| Some(Advice { kind, text: text? })).collect()
}

fn stale_profile(profile: &ProfileAccount) -> Option<String> {
    let changed = profile.fit.inferred_percent + profile.fit.lost_percent;
    (changed >= 5.0).then(|| {
        format!("The profile is stale: {changed:.0}% of it is about code that has changed or gone. Record a new one.")
    })
}

fn thin_profile(profile: &ProfileAccount) -> Option<String> {
    // By Good and Turing, what was seen exactly once estimates what was not seen at all.
    let seen_once = profile.weights.iter().filter(|&&weight| weight == 1).count() as u64;
    let is_brief = (1..1_000_000).contains(&profile.before.instructions());
    (is_brief || profile.weight() < 1000 || seen_once > profile.weight() / 100).then(|| {
        "The profile is thin, so code that matters may look cold. Train on more work, or sample for longer.".into()
    })
}

fn hot_code_left(left: &[Left], profile: &ProfileAccount) -> Option<String> {
    let weight: f64 = left.iter().map(|left| left.subject.weight as f64).sum();
    let percent = 100.0 * weight / profile.weight().max(1) as f64;
    let Left { subject, advice, .. } = left.first().filter(|_| percent >= 2.0)?;
    let name = readable(subject.name.as_bytes());
    Some(format!(
        "{percent:.0}% of the profile is in functions that were left alone, above all {name}. {advice}"
    ))
}

fn not_fetch_bound(footprint: &Footprint) -> Option<String> {
    (footprint.busiest_bytes <= INSTRUCTION_CACHE).then(|| {
        format!(
            "The busiest code takes only {} KiB and fits the instruction cache. This work is not limited by \
             instruction fetch, so expect little gain.",
            footprint.busiest_bytes.div_ceil(1 << 10)
        )
    })
}

fn huge_pages(footprint: &Footprint) -> Option<String> {
    (footprint.busiest_bytes > REACH_OF_SMALL_PAGES).then(|| {
        format!(
            "The busiest code takes {:.1} MiB. Try the option hugify, which puts it on huge pages.",
            footprint.busiest_bytes as f64 / f64::from(1 << 20)
        )
    })
}
