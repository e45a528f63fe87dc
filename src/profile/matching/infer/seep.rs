//! A block that is newer than its profile is not thereby cold.
//!
//! The cheapest flow takes one way through new code and leaves every other way at zero, as if it never ran.
//! Splitting would then put two long jumps on paths that may well be the common ones. So a little flow seeps from
//! each branch into its idle side. It dries up after a few branches.

use std::collections::BinaryHeap;

use super::{Counts, Evidence, Graph, Jump};

/// A side that the flow left out is given one part in so many of a fair share.
const PARTS_OF_FAIR_SHARE: u64 = 21;
/// A block that less than this reaches stays cold.
const LEAST_COUNT: u64 = 2;

pub fn into_new_blocks(graph: &Graph, counts: &mut Counts) {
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
            // What has no other way to go does not dry up.
            let seeped =
                if open.len() == 1 { count } else { count / open.len() as u64 / PARTS_OF_FAIR_SHARE };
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
