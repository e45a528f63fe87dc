//! How much memory the code that ran and its data are spread over.

use std::ops::Range;

use serde::Serialize;

use super::ProfileAccount;
use crate::Options;
use crate::layout::{Layout, Part};
use crate::program::{FunctionId, Program};

pub const PAGE: u64 = 4 << 10;

#[derive(Serialize)]
pub struct Footprint {
    pages: Change,
    /// Those of them with the functions that lie in the order of their first entries.
    start_up_pages: Change,
    /// Of the variables and tables that the host was told to order.
    data_pages: Option<Change>,
    /// Of 64 bytes.
    cache_lines: Change,
    /// The least hot code that holds 99% of the moved functions' weight.
    pub busiest_bytes: u64,
}

#[derive(Serialize)]
pub struct Change {
    pub before: u64,
    pub after: u64,
}

impl Footprint {
    /// Both sides count the same instructions: those of the hot parts, and all of a function that ran and stayed.
    pub fn new(
        program: &Program,
        layout: &Layout,
        stayed: impl Iterator<Item = FunctionId>,
        profile: &ProfileAccount,
        options: &Options,
    ) -> Footprint {
        let weights = &profile.weights;
        let moved: Vec<_> = layout
            .bodies
            .iter()
            .filter_map(|body| Some((&body.hot, weights[body.function?.index()])))
            // Others only made room.
            .filter(|&(_, weight)| weight > 0)
            .collect();
        let stayed: Vec<_> = stayed.flat_map(|id| program.function(id).fragments.clone()).collect();

        let all = Places::of(moved.iter().map(|&(hot, _)| hot), &stayed);
        let start_up = Places::of(profile.start_up.iter().filter_map(|&id| Some(&layout.body(id)?.hot)), &[]);
        let data_pages =
            options.data_order.map(|order| Change { before: order.pages_before, after: order.pages_after });
        let busiest_bytes =
            busiest_bytes(moved.iter().map(|(hot, weight)| (hot.size(), *weight as f64)).collect());
        Footprint {
            pages: all.touched(PAGE),
            start_up_pages: start_up.touched(PAGE),
            data_pages,
            cache_lines: all.touched(64),
            busiest_bytes,
        }
    }
}

/// Where some code was, and where it is.
struct Places {
    before: Vec<Range<u64>>,
    after: Vec<Range<u64>>,
}

impl Places {
    fn of<'p>(moved: impl Iterator<Item = &'p Part> + Clone, stayed: &[Range<u64>]) -> Places {
        let origins = moved.clone().flat_map(|part| &part.items).map(|item| item.origin.range());
        Places {
            before: sorted(origins.chain(stayed.iter().cloned())),
            after: sorted(moved.map(Part::range).chain(stayed.iter().cloned())),
        }
    }

    fn touched(&self, unit: u64) -> Change {
        Change { before: units_touched(&self.before, unit), after: units_touched(&self.after, unit) }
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
