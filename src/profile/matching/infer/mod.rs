//! Counts for every block and jump of a function, from counts that are noisy or partly missing.
//!
//! True counts form a flow: what enters a block leaves it. So the estimate is the flow that contradicts the
//! evidence least (He, Mestre, Pupyrev, Wang and Yu, *Profile Inference Revisited*, 2022). Each block and
//! jump gets a convex price for the count it is given, and a minimum-cost circulation finds the cheapest total.

mod network;
mod price;
mod seep;
mod spread;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use network::{Network, UNBOUNDED};
use price::Price;
pub use spread::Estimate;

/// The count that one sample stands for in a block whose duration is 1.
const SAMPLE_WEIGHT: f64 = 1000.0;
/// What a sample adds to the counts of all jumps, where a block takes a usual time.
pub const JUMPS_PER_SAMPLE: u64 = SAMPLE_WEIGHT as u64 / 8;

/// Larger counts are scaled down for the search, so that its sums cannot overflow.
const COUNT_BITS: u32 = 36;
/// Bounds the time that a pathological graph can take.
const MOST_VISITS_PER_ARC: usize = 500;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Evidence {
    #[default]
    None,
    /// From an earlier version of the code, or from branch records.
    Count(u64),
    Samples(Timing),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timing {
    /// How often a timer found the program in the block.
    pub samples: f64,
    /// Of one execution, in that of a simple instruction.
    pub duration: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    pub evidence: Evidence,
    pub is_empty: bool,
    pub is_entry: bool,
    /// Whether control can leave the function here.
    pub is_exit: bool,
    /// Known to be rare without a profile: a landing pad, a dead end, or code that the compiler set aside.
    pub is_unlikely: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Jump {
    pub from: usize,
    pub to: usize,
    pub count: Option<u64>,
    pub falls_through: bool,
    /// How much of its block's count would take it, to judge by other code. Used with samples only.
    pub expected_share: Option<f64>,
}

impl Block {
    fn timing(&self) -> Timing {
        if let Evidence::Samples(timing) = self.evidence { timing } else { Timing::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counts {
    pub blocks: Vec<u64>,
    pub jumps: Vec<u64>,
}

pub fn from_counts(blocks: &[Block], jumps: &[Jump]) -> Counts {
    let graph = Graph::new(blocks, jumps);
    let mut counts = graph.connected_flow();
    seep::into_new_blocks(&graph, &mut counts);
    counts
}

pub fn from_samples(blocks: &[Block], jumps: &[Jump]) -> Counts {
    let graph = Graph::new(blocks, jumps);
    spread::expected_counts(&graph, &graph.connected_flow())
}

/// What the samples alone say about each jump.
pub fn estimates(blocks: &[Block], jumps: &[Jump]) -> Vec<Estimate> {
    let graph = Graph::new(blocks, jumps);
    let flow = graph.connected_flow();
    (0..jumps.len()).map(|jump| spread::estimate(&graph, &flow, jump)).collect()
}

struct Graph<'a> {
    blocks: &'a [Block],
    jumps: &'a [Jump],
    /// For each block, indices into `jumps`.
    outgoing: Vec<Vec<usize>>,
    incoming: Vec<Vec<usize>>,
}

impl<'a> Graph<'a> {
    fn new(blocks: &'a [Block], jumps: &'a [Jump]) -> Self {
        let (mut outgoing, mut incoming) = (vec![Vec::new(); blocks.len()], vec![Vec::new(); blocks.len()]);
        for (index, jump) in jumps.iter().enumerate() {
            outgoing[jump.from].push(index);
            incoming[jump.to].push(index);
        }
        Graph { blocks, jumps, outgoing, incoming }
    }

    fn connected_flow(&self) -> Counts {
        let mut counts = self.cheapest_flow();
        self.connect_loops(&mut counts);
        counts
    }

    fn cheapest_flow(&self) -> Counts {
        let block_prices = self.blocks.iter().map(Price::of_block);
        let prices: Vec<Price> = block_prices.chain(self.jumps.iter().map(Price::of_jump)).collect();
        let largest = prices.iter().map(|price| price.estimate).max().unwrap_or(0);
        let scale = 1 << (u64::BITS - largest.leading_zeros()).saturating_sub(COUNT_BITS);

        // A block is an arc from its even node to its odd one. One more node stands for the rest of the program.
        let (start, end, outside) = (|block| 2 * block, |block| 2 * block + 1, 2 * self.blocks.len());
        let block_ends = (0..self.blocks.len()).map(|block| (start(block), end(block)));
        let ends = block_ends.chain(self.jumps.iter().map(|jump| (end(jump.from), start(jump.to))));
        let mut network = Network::new(outside + 1);
        let add_priced = |((from, to), price): ((usize, usize), &Price)| {
            let first = network.arc_count();
            price.pieces(scale).for_each(|(capacity, cost)| network.add_arc(from, to, capacity, cost));
            first..network.arc_count()
        };
        let arcs: Vec<_> = ends.zip(&prices).map(add_priced).collect();
        for (index, block) in self.blocks.iter().enumerate() {
            if block.is_entry {
                network.add_arc(outside, start(index), UNBOUNDED, 0);
            }
            if block.is_exit {
                network.add_arc(end(index), outside, UNBOUNDED, 0);
            }
        }

        let budget = MOST_VISITS_PER_ARC * network.arc_count();
        let flows = network.solve(budget);
        let mut counts =
            arcs.into_iter().map(|arcs| (flows[arcs].iter().sum::<i64>() as u64).saturating_mul(scale));
        Counts { blocks: counts.by_ref().take(self.blocks.len()).collect(), jumps: counts.collect() }
    }

    /// A loop is a flow all by itself, but it must have been entered and left. Gives each such island a thin
    /// path from an entry and one to an exit, which may run through other blocks that have flow.
    fn connect_loops(&self, counts: &mut Counts) {
        let from_entry = self.shortest_ways(counts, |block| block.is_entry, &self.outgoing, |jump| jump.to);
        let to_exit = self.shortest_ways(counts, |block| block.is_exit, &self.incoming, |jump| jump.from);
        let hot: Vec<usize> = (0..self.blocks.len()).filter(|&block| counts.blocks[block] > 0).collect();
        for ways in [from_entry, to_exit] {
            let mut done = vec![false; self.blocks.len()];
            for mut block in hot.iter().copied() {
                while !std::mem::replace(&mut done[block], true) {
                    counts.blocks[block] = counts.blocks[block].max(1);
                    let Some((jump, neighbour)) = ways[block] else { break };
                    counts.jumps[jump] = counts.jumps[jump].max(1);
                    block = neighbour;
                }
            }
        }
    }

    /// For each block, the first jump and block on a way to a root that crosses the fewest jumps without flow.
    fn shortest_ways(
        &self,
        counts: &Counts,
        is_root: impl Fn(&Block) -> bool,
        adjacent: &[Vec<usize>],
        far_end: impl Fn(&Jump) -> usize,
    ) -> Vec<Option<(usize, usize)>> {
        let mut ways = vec![None; self.blocks.len()];
        let mut seen = vec![false; self.blocks.len()];
        let roots = (0..self.blocks.len()).filter(|&block| is_root(&self.blocks[block]));
        let (mut queue, mut unlikely) = (VecDeque::new(), VecDeque::new());
        for root in roots {
            match counts.blocks[root] {
                0 if self.blocks[root].is_unlikely => unlikely.push_back((root, None)),
                0 => queue.push_back((root, None)),
                _ => queue.push_front((root, None)),
            }
        }
        while let Some((block, way)) = queue.pop_front().or_else(|| unlikely.pop_front()) {
            if std::mem::replace(&mut seen[block], true) {
                continue;
            }
            ways[block] = way;
            for &jump in &adjacent[block] {
                let next = (far_end(&self.jumps[jump]), Some((jump, block)));
                match counts.jumps[jump] {
                    0 if self.blocks[next.0].is_unlikely => unlikely.push_back(next),
                    0 => queue.push_back(next),
                    _ => queue.push_front(next),
                }
            }
        }
        ways
    }
}
