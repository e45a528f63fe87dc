//! Chooses which edges of a flow graph to count, so that the others follow by addition alone.
//!
//! The classic scheme counts the edges outside a spanning tree, and derives the tree's by adding and
//! subtracting. But threads lose increments, and a difference of two such counters invents millions of counts
//! on an edge that never ran. So the tree here only holds edges that are a sum: the one way into a fork, and
//! the one way out of a join. A sum is zero exactly when nothing ran, whatever was lost.

use super::lists::Lists;

/// A node, or the world outside the function.
pub type End = Option<u32>;

pub struct Arc {
    pub from: End,
    pub to: End,
    /// Whether the profile needs its count.
    pub is_wanted: bool,
}

/// Arcs that run equally often, because each node between them has one way in and one way out.
pub struct Chain<'c> {
    pub arcs: &'c [u32],
    /// The nodes that run as often.
    pub nodes: &'c [u32],
}

/// How often an arc ran: the counter or the sum with this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Counter(u32),
    Sum(u32),
}

pub struct Solution {
    /// By arc. `None` if it cannot be counted or is not wanted.
    pub counts: Vec<Option<Count>>,
    /// Each one's terms are counters or earlier sums.
    pub sums: Lists<Count>,
    pub counters: u32,
}

struct Solver<'a> {
    arcs: &'a [Arc],
    /// By node, its arcs.
    ins: Lists<u32>,
    outs: Lists<u32>,
    /// By chain.
    chain_arcs: Lists<u32>,
    chain_nodes: Lists<u32>,
    /// By arc.
    chain_of: Vec<u32>,
    /// By node: how many arcs in, and out, have no count yet.
    unknown: Vec<[u32; 2]>,
    /// The nodes at which a sum may have become known.
    pending: Vec<u32>,
    solution: Solution,
}

const NO_CHAIN: u32 = u32::MAX;

/// `place` puts a counter with that number on a chain, or says that it cannot.
pub fn solve(node_count: usize, arcs: &[Arc], mut place: impl FnMut(&Chain, u32) -> bool) -> Solution {
    let mut solver = Solver::new(node_count, arcs);
    solver.find_chains();
    solver.derive_sums();
    // First what no sum can give, then whatever a cycle of sums leaves open.
    for takes_any in [false, true] {
        for index in 0..solver.chain_arcs.len() as u32 {
            let chain = Chain { arcs: &solver.chain_arcs[index], nodes: &solver.chain_nodes[index] };
            let is_open = solver.solution.counts[chain.arcs[0] as usize].is_none()
                && chain.arcs.iter().any(|&arc| arcs[arc as usize].is_wanted);
            if is_open && takes_any == solver.may_be_sum(&chain) && place(&chain, solver.solution.counters) {
                solver.assign(index, Count::Counter(solver.solution.counters));
                solver.solution.counters += 1;
                solver.derive_sums();
            }
        }
    }
    solver.solution
}

impl<'a> Solver<'a> {
    fn new(node_count: usize, arcs: &'a [Arc]) -> Self {
        let ins = Lists::positions_by_key(node_count, arcs.iter().map(|arc| arc.to));
        let outs = Lists::positions_by_key(node_count, arcs.iter().map(|arc| arc.from));
        Solver {
            arcs,
            unknown: ins
                .iter()
                .zip(outs.iter())
                .map(|(ins, outs)| [ins.len() as u32, outs.len() as u32])
                .collect(),
            ins,
            outs,
            chain_arcs: Lists::with_capacity(arcs.len()),
            chain_nodes: Lists::with_capacity(arcs.len()),
            chain_of: vec![NO_CHAIN; arcs.len()],
            pending: (0..node_count as u32).rev().collect(),
            solution: Solution {
                counts: vec![None; arcs.len()],
                sums: Lists::with_capacity(arcs.len()),
                counters: 0,
            },
        }
    }

    fn find_chains(&mut self) {
        let Solver { arcs, ins, outs, chain_arcs, chain_nodes, chain_of, .. } = self;
        let only = |lists: &Lists<u32>, end: End| end.filter(|&node| lists[node].len() == 1);
        let passes = |end: End| only(outs, only(ins, end));
        // Chains with a start come first. What is left are rings.
        let heads = (0..arcs.len() as u32).filter(|&arc| passes(arcs[arc as usize].from).is_none());
        for head in heads.chain(0..arcs.len() as u32) {
            if chain_of[head as usize] != NO_CHAIN {
                continue;
            }
            let chain = chain_arcs.len() as u32;
            let next =
                |&arc: &u32| Some(outs[passes(arcs[arc as usize].to)?][0]).filter(|&next| next != head);
            chain_arcs
                .push(std::iter::successors(Some(head), next).inspect(|&arc| chain_of[arc as usize] = chain));
            let entered = chain_arcs[chain].iter().filter_map(|&arc| only(ins, arcs[arc as usize].to));
            chain_nodes.push(entered.chain(only(outs, arcs[head as usize].from)));
        }
    }

    fn may_be_sum(&self, chain: &Chain) -> bool {
        let (first, last) =
            (&self.arcs[chain.arcs[0] as usize], &self.arcs[chain.arcs[chain.arcs.len() - 1] as usize]);
        first.from.is_some_and(|node| self.outs[node].len() == 1)
            || last.to.is_some_and(|node| self.ins[node].len() == 1)
    }

    fn assign(&mut self, chain: u32, count: Count) {
        for &arc in &self.chain_arcs[chain] {
            self.solution.counts[arc as usize] = Some(count);
            let Arc { from, to, .. } = self.arcs[arc as usize];
            for (side, node) in
                [to, from].into_iter().enumerate().filter_map(|(side, end)| Some((side, end?)))
            {
                self.unknown[node as usize][side] -= 1;
                self.pending.push(node);
            }
        }
    }

    fn derive_sums(&mut self) {
        while let Some(node) = self.pending.pop() {
            let (open, terms) = match (self.unknown[node as usize], &self.ins[node], &self.outs[node]) {
                ([1, 0], &[only], terms) | ([0, 1], terms, &[only]) => (only, terms),
                _ => continue,
            };
            let Solution { counts, sums, .. } = &mut self.solution;
            let sum = Count::Sum(sums.len() as u32);
            sums.push(terms.iter().filter_map(|&arc| counts[arc as usize]));
            self.assign(self.chain_of[open as usize], sum);
        }
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64_with_seed;

    use super::{Arc, Count, solve};

    /// Walks random graphs from the outside and back, and compares what the counters say with the truth.
    #[test]
    fn sums_of_counters_give_every_arc() {
        for seed in 0..300 {
            let mut draws = 0u64..;
            let mut draw =
                |bound: usize| xxh3_64_with_seed(&draws.next().unwrap().to_le_bytes(), seed) as usize % bound;
            let count = 1 + draw(12);
            let mut arcs = vec![Arc { from: None, to: Some(0), is_wanted: true }];
            for node in 0..count as u32 {
                let onward = Some(node + 1).filter(|&next| next < count as u32);
                let others: Vec<_> = (0..draw(3))
                    .map(|_| Some(draw(count + 1) as u32).filter(|&to| to < count as u32))
                    .collect();
                arcs.extend(others.into_iter().chain([onward]).map(|to| Arc {
                    from: Some(node),
                    to,
                    is_wanted: true,
                }));
            }
            let (mut truth, mut at, mut walks) = (vec![0u64; arcs.len()], None, 0);
            while walks < 5 {
                let ways: Vec<usize> = (0..arcs.len()).filter(|&arc| arcs[arc].from == at).collect();
                let arc = ways[draw(ways.len())];
                truth[arc] += 1;
                at = arcs[arc].to;
                walks += usize::from(at.is_none());
            }

            let mut counters = Vec::new();
            let solution = solve(count, &arcs, |chain, _| {
                counters.push(truth[chain.arcs[0] as usize]);
                true
            });
            let mut sums: Vec<u64> = Vec::new();
            let value = |sums: &[u64], count: Count| match count {
                Count::Counter(index) => counters[index as usize],
                Count::Sum(index) => sums[index as usize],
            };
            for terms in solution.sums.iter() {
                sums.push(terms.iter().map(|&term| value(&sums, term)).sum());
            }
            let derived: Vec<u64> =
                solution.counts.iter().map(|count| value(&sums, count.unwrap())).collect();
            assert_eq!(derived, truth, "seed {seed}");
        }
    }

    #[test]
    fn a_diamond_has_a_counter_in_each_arm_and_no_other() {
        let ends = [
            (None, Some(0)),
            (Some(0), Some(1)),
            (Some(0), Some(2)),
            (Some(1), Some(3)),
            (Some(2), Some(3)),
            (Some(3), None),
        ];
        let mut nodes = Vec::new();
        solve(4, &ends.map(|(from, to)| Arc { from, to, is_wanted: true }), |chain, _| {
            nodes.push(chain.nodes.to_vec());
            true
        });
        assert_eq!(nodes, [[1], [2]]);
    }
}
