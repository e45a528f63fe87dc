//! A block without a sample is not thereby cold, and neither is one that is newer than its profile.
//!
//! The cheapest flow takes one way through code that has no samples and leaves every other way at zero, as if
//! it never ran. Splitting would then put two long jumps on paths that may well be the common ones. So some
//! flow seeps from each branch into its idle side: as much as one would guess without a profile, but no more
//! than could have run there unnoticed. It dries up after a few branches.

use std::collections::BinaryHeap;

use super::{Counts, Evidence, Graph, Jump, SAMPLE_WEIGHT};

/// How many samples an idle side is taken to have missed, at most.
const UNNOTICED_SAMPLES: f64 = 0.2;
/// Where there is no evidence at all, a side that the flow left out is given this much of a fair share.
const SHARE_OF_NEW_CODE: f64 = 0.05;
/// A block that less than this reaches stays cold.
const LEAST_COUNT: u64 = 2;

pub fn into_unsampled_blocks(graph: &Graph, counts: &mut Counts) {
    let has_flow: Vec<bool> = counts.blocks.iter().map(|&count| count > 0).collect();
    let mut queue: BinaryHeap<(u64, usize)> = counts.blocks.iter().copied().zip(0..).collect();
    let mut done = vec![false; graph.blocks.len()];
    while let Some((count @ 1.., block)) = queue.pop() {
        if std::mem::replace(&mut done[block], true) {
            continue;
        }
        let is_open = |&jump: &usize| {
            let Jump { to, count, .. } = graph.jumps[jump];
            count.is_none()
                && !graph.blocks[to].is_unlikely
                && graph.blocks[to].evidence != Evidence::Count(0)
        };
        let open: Vec<usize> = graph.outgoing[block].iter().copied().filter(is_open).collect();
        for &jump in &open {
            let to = graph.jumps[jump].to;
            let guess = count as f64 / open.len() as f64;
            let ceiling = match graph.blocks[to].evidence {
                Evidence::Samples(_) => UNNOTICED_SAMPLES * SAMPLE_WEIGHT as f64 / graph.durations[to] as f64,
                _ => guess * SHARE_OF_NEW_CODE,
            };
            // What has no other way to go does not dry up.
            let seeped = if open.len() == 1 { count } else { (guess * ceiling / (guess + ceiling)) as u64 };
            if counts.jumps[jump] == 0 && seeped >= LEAST_COUNT && (open.len() > 1 || !has_flow[block]) {
                counts.jumps[jump] = seeped;
                if !has_flow[to] {
                    counts.blocks[to] = counts.blocks[to].saturating_add(seeped);
                    queue.push((counts.blocks[to], to));
                }
            }
        }
    }
}
