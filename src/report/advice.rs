//! What a person can do next. Each rule looks at one cause of a small gain.

use serde::Serialize;

use super::account::ProfileAccount;
use super::footprint::{Footprint, PAGE};
use super::functions::Left;
use super::loader::LoaderWork;
use crate::Options;
use crate::profile::names::readable;

/// The first-level instruction cache of most processors.
const INSTRUCTION_CACHE: u64 = 32 << 10;

/// Up to this much code, a processor's tables hold its pages, and huge pages have shown no gain.
const REACH_OF_SMALL_PAGES: u64 = 1 << 20;

/// A start would gain less than a few page faults from smaller tables, or from fewer symbols.
const LEAST_TABLE_SIZE: u64 = 16 << 10;
const LEAST_SYMBOLS: u64 = 100;

/// Less data than this is mapped by a few faults in any order.
const LEAST_DATA_SIZE: u64 = 256 << 10;

/// A fixed address costs a defence, so it is named only where it saves this much in each process.
const LEAST_RELOCATED_SIZE: u64 = 1 << 20;

#[derive(Serialize)]
pub struct Advice {
    /// For scripts.
    kind: &'static str,
    text: String,
}

pub fn advise(
    profile: &ProfileAccount,
    footprint: &Footprint,
    loader: &LoaderWork,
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
        ("pack-relative-relocs", unpacked_relocations(loader)),
        ("data-sections", shared_data_sections(options)),
        ("symbol-lookup", own_symbols(loader)),
        ("hash-style", old_hash_table(loader)),
        ("no-pie", relocated_data(loader)),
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

fn unpacked_relocations(loader: &LoaderWork) -> Option<String> {
    (loader.unpacked_bytes() >= LEAST_TABLE_SIZE).then(|| {
        format!(
            "Each start reads {} KiB of relative relocations. Link with -Wl,-z,pack-relative-relocs to save nearly all \
             of that. The program then needs glibc 2.36 or musl 1.2.4.",
            loader.unpacked_bytes() >> 10
        )
    })
}

fn shared_data_sections(options: &Options) -> Option<String> {
    let size = options.data_order.map(|order| order.shared_bytes).filter(|&size| size >= LEAST_DATA_SIZE)?;
    Some(format!(
        "The code that ran refers to {} KiB of sections that hold all of a file's data. Compile with -fdata-sections, \
         so that the part in use can lie together.",
        size >> 10
    ))
}

fn own_symbols(loader: &LoaderWork) -> Option<String> {
    (!loader.is_executable && loader.own_symbol_lookups >= LEAST_SYMBOLS).then(|| {
        format!(
            "Each start looks up {} symbols that the library itself defines. Unless other files must be able to \
             replace them, link with -Wl,-Bsymbolic-functions, or compile with -fvisibility=hidden.",
            loader.own_symbol_lookups
        )
    })
}

fn old_hash_table(loader: &LoaderWork) -> Option<String> {
    (loader.slowly_found_symbols as u64 >= LEAST_SYMBOLS).then(|| {
        "The file has only the old kind of symbol hash table, which slows every lookup. Link with -Wl,--hash-style=gnu."
            .into()
    })
}

fn relocated_data(loader: &LoaderWork) -> Option<String> {
    let size = loader.written_pages * PAGE;
    (loader.is_executable && loader.has_relative_relocations() && size >= LEAST_RELOCATED_SIZE).then(|| {
        format!(
            "The loader writes to {} pages, so each process has its own {:.1} MiB of them. Linking with -no-pie saves \
             that, but gives up the random address of the executable.",
            loader.written_pages,
            size as f64 / f64::from(1 << 20)
        )
    })
}
