//! How much memory the code that ran is spread over.

use std::ops::Range;

use serde::Serialize;

use crate::layout::Layout;
use crate::program::{FunctionId, Program};

#[derive(Serialize)]
pub struct Footprint {
    /// Of 4 KiB.
    pages: Change,
    /// Of 64 bytes.
    cache_lines: Change,
    /// The least hot code that holds 99% of the moved functions' weight.
    pub busiest_bytes: u64,
}

#[derive(Serialize)]
struct Change {
    before: u64,
    after: u64,
}

impl Footprint {
    /// Both sides count the same instructions: those of the hot parts, and all of a function that ran and stayed.
    pub fn new(
        program: &Program,
        layout: &Layout,
        stayed: impl Iterator<Item = FunctionId>,
        weights: &[u64],
    ) -> Footprint {
        let moved: Vec<_> = layout
            .bodies
            .iter()
            .filter_map(|body| Some((&body.hot, weights[body.function?.index()])))
            // Others only made room.
            .filter(|&(_, weight)| weight > 0)
            .collect();
        let stayed: Vec<_> = stayed.flat_map(|id| program.function(id).fragments.clone()).collect();

        let origins = moved.iter().flat_map(|(hot, _)| &hot.items).map(|item| item.origin.range());
        let before = sorted(origins.chain(stayed.clone()));
        let after = sorted(moved.iter().map(|(hot, _)| hot.range()).chain(stayed));
        let change =
            |unit| Change { before: units_touched(&before, unit), after: units_touched(&after, unit) };
        let busiest_bytes =
            busiest_bytes(moved.iter().map(|(hot, weight)| (hot.size(), *weight as f64)).collect());
        Footprint { pages: change(4096), cache_lines: change(64), busiest_bytes }
    }
}

fn sorted(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges.filter(|range| !range.is_empty()) {
        match joined.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => joined.push(range),
        }
    }
    joined.sort_unstable_by_key(|range| range.start);
    joined
}

fn units_touched(sorted: &[Range<u64>], unit: u64) -> u64 {
    let (mut total, mut next) = (0, 0);
    for range in sorted {
        let end = range.end.div_ceil(unit).max(next);
        total += end - (range.start / unit).max(next);
        next = end;
    }
    total
}

/// `parts` are sizes and weights.
fn busiest_bytes(mut parts: Vec<(u64, f64)>) -> u64 {
    let density = |&(size, weight): &(u64, f64)| weight / size.max(1) as f64;
    parts.sort_by(|a, b| density(a).total_cmp(&density(b)));
    let mut spare = parts.iter().map(|(_, weight)| weight).sum::<f64>() / 100.0;
    let busiest = parts.iter().skip_while(|(_, weight)| {
        spare -= weight;
        spare >= 0.0
    });
    busiest.map(|(size, _)| size).sum()
}
