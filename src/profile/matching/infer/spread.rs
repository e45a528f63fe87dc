//! A block without a sample is not thereby cold.
//!
//! The cheapest flow takes one way through code that has few samples, and leaves every other way at zero. A
//! layout wants expected counts instead. So each branch's odds are a blend of the flow's and of those that were
//! expected of it, and counts spread along those odds, while each block's own evidence holds them in check.

use super::{Counts, Graph, SAMPLE_WEIGHT};
use crate::profile::model::total;

/// The count at which a branch's own flow earns half of the trust that it can.
const TELLING_COUNT: f64 = 0.1 * SAMPLE_WEIGHT;
/// Even many samples mislead, since blocks differ in speed.
const MOST_TRUST: f64 = 0.8;
/// What flows into a block says as much about its count as so many samples in it.
const SAMPLES_PER_INFLOW: f64 = 0.5;
/// Each takes counts once more round every loop.
const SWEEPS: usize = 3;

/// What a flow says about how often a block is left by one of its jumps.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub share: f64,
    /// From 0 to 1.
    pub confidence: f64,
}

pub fn estimate(graph: &Graph, flow: &Counts, jump: usize) -> Estimate {
    let whole = total(graph.outgoing[graph.jumps[jump].from].iter().map(|&jump| flow.jumps[jump])) as f64;
    Estimate { share: flow.jumps[jump] as f64 / whole.max(1.0), confidence: whole / (whole + TELLING_COUNT) }
}

pub fn expected_counts(graph: &Graph, flow: &Counts) -> Counts {
    let shares = shares(graph, flow);
    let mut blocks = vec![0.0; graph.blocks.len()];
    let mut jumps: Vec<f64> = flow.jumps.iter().map(|&count| count as f64).collect();
    for (block, timing) in
        (0..SWEEPS).flat_map(|_| graph.blocks.iter().map(|block| block.timing()).enumerate())
    {
        let (own, incoming) = (flow.blocks[block], &graph.incoming[block]);
        let from_outside = own.saturating_sub(total(incoming.iter().map(|&jump| flow.jumps[jump])));
        let inflow = from_outside as f64 + incoming.iter().map(|&jump| jumps[jump]).sum::<f64>();
        // The mean of a Poisson rate whose prior is a gamma law around the inflow.
        let prior = SAMPLES_PER_INFLOW * SAMPLE_WEIGHT;
        blocks[block] = inflow * (prior + own as f64 * timing.duration) / (prior + inflow * timing.duration);
        graph.outgoing[block].iter().for_each(|&jump| jumps[jump] = blocks[block] * shares[jump]);
    }
    // What has flow stays hot.
    let whole = |(count, &flow): (f64, &u64)| (count as u64).max(flow.min(1));
    Counts {
        blocks: blocks.into_iter().zip(&flow.blocks).map(whole).collect(),
        jumps: jumps.into_iter().zip(&flow.jumps).map(whole).collect(),
    }
}

/// By jump, the share of its block's count that takes it.
fn shares(graph: &Graph, flow: &Counts) -> Vec<f64> {
    let mut shares = vec![0.0; graph.jumps.len()];
    for ways in &graph.outgoing {
        let is_open =
            |&&jump: &&usize| flow.jumps[jump] > 0 || !graph.blocks[graph.jumps[jump].to].is_unlikely;
        for &jump in ways.iter().filter(|jump| ways.len() == 1 || is_open(jump)) {
            let Estimate { share, confidence } = estimate(graph, flow, jump);
            shares[jump] = match graph.jumps[jump].expected_share {
                Some(expected) => expected + MOST_TRUST * confidence * (share - expected),
                None => confidence * share + (1.0 - confidence) / ways.len() as f64,
            };
        }
        let sum: f64 = ways.iter().map(|&jump| shares[jump]).sum();
        ways.iter().filter(|_| sum > 0.0).for_each(|&jump| shares[jump] /= sum);
    }
    shares
}
