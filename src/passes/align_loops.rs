//! Keeps a hot loop within as few cache lines as it can be in.
//!
//! The no-ops before it run whenever control falls into it, so only a loop that goes round many times gains.

use super::Price;
use crate::arch::CACHE_LINE;
use crate::ir::{BlockId, Graph};

const LARGEST: u64 = 2 * CACHE_LINE;
const LEAST_ROUNDS: u64 = 8;

/// `order` is the hot part.
pub fn run(price: Price, graph: &mut Graph, order: &[BlockId]) {
    let mut starts = vec![None; graph.blocks.len()];
    let (mut end, mut loops) = (0, Vec::new());
    for &id in order {
        starts[id.index()] = Some(end);
        end += graph.size_of(&graph[id]);
        for edge in graph[id].exit.direct_edges() {
            loops.extend(
                edge.to.block().and_then(|head| Some((edge.count, head, end - starts[head.index()]?))),
            );
        }
    }
    // The busiest way back to a block decides.
    loops.sort_unstable();
    for (rounds, head, size) in loops {
        let entered = graph[head].count.saturating_sub(rounds);
        let is_glued = head.0 > 0 && graph[BlockId(head.0 - 1)].is_glued;
        let padding = size.saturating_sub(1) % CACHE_LINE;
        if size <= LARGEST
            && rounds / LEAST_ROUNDS > entered
            && !is_glued
            && price.is_worth(rounds as f64 / 4.0, padding)
        {
            graph[head].most_padding = padding as u8;
        }
    }
}
