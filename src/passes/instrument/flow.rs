//! Chooses which edges of a flow graph to count, so that the others follow by addition alone.
//!
//! The classic scheme counts the edges outside a spanning tree, and derives the tree's by adding and
//! subtracting. But threads lose increments, and a difference of two such counters invents millions of counts
//! on an edge that never ran. So the tree here only holds edges that are a sum: the one way into a fork, and
//! the one way out of a join. A sum is zero exactly when nothing ran, whatever was lost.

use smallvec::{SmallVec, smallvec};

/// Nodes or arcs. There are millions of these lists, and nearly all are short.
type Numbers = SmallVec<[u32; 4]>;

/// A node, or the world outside the function.
pub type End = Option<u32>;

pub struct Arc {
    pub from: End,
    pub to: End,
    /// Whether the profile needs its count.
    pub is_wanted: bool,
}

/// Arcs that run equally often, because each node between them has one way in and one way out.
pub struct Chain {
    pub arcs: Numbers,
    /// The nodes that run as often.
    pub nodes: Numbers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Counter(u32),
    Sum(u32),
}

#[derive(Default)]
pub struct Solution {
    /// By arc. `None` if it cannot be counted or is not wanted.
    pub sources: Vec<Option<Source>>,
    /// Each one's terms are counters or earlier sums.
    pub sums: Vec<SmallVec<[Source; 2]>>,
    pub counters: u32,
}

#[derive(Clone, Default)]
struct Node {
    ins: Numbers,
    outs: Numbers,
}

struct Solver<'a> {
    arcs: &'a [Arc],
    nodes: Vec<Node>,
    chains: Vec<Chain>,
    chain_of: Vec<u32>,
    /// By node: how many arcs in, and out, have no source yet.
    unknown: Vec<[usize; 2]>,
    solution: Solution,
}

/// `place` puts a counter with that number on a chain, or says that it cannot.
pub fn solve(node_count: usize, arcs: &[Arc], mut place: impl FnMut(&Chain, u32) -> bool) -> Solution {
    let mut solver = Solver::new(node_count, arcs);
    for node in 0..node_count as u32 {
        solver.derive_from(smallvec![node]);
    }
    // First what no sum can give, then whatever a cycle of sums leaves open.
    for takes_any in [false, true] {
        for index in 0..solver.chains.len() {
            let chain = &solver.chains[index];
            let is_open = solver.solution.sources[chain.arcs[0] as usize].is_none()
                && chain.arcs.iter().any(|&arc| arcs[arc as usize].is_wanted);
            if is_open && takes_any == solver.may_be_sum(chain) && place(chain, solver.solution.counters) {
                let nodes = solver.assign(index as u32, Source::Counter(solver.solution.counters));
                solver.solution.counters += 1;
                solver.derive_from(nodes);
            }
        }
    }
    solver.solution
}

impl<'a> Solver<'a> {
    fn new(node_count: usize, arcs: &'a [Arc]) -> Self {
        let mut nodes = vec![Node::default(); node_count];
        for (index, arc) in (0..).zip(arcs) {
            arc.from.inspect(|&node| nodes[node as usize].outs.push(index));
            arc.to.inspect(|&node| nodes[node as usize].ins.push(index));
        }
        let passes = |end: End| {
            end.map(|node| &nodes[node as usize]).filter(|node| node.ins.len() == 1 && node.outs.len() == 1)
        };
        let (mut chains, mut chain_of) = (Vec::new(), vec![u32::MAX; arcs.len()]);
        // Chains with a start come first. What is left are rings.
        let heads = (0..arcs.len() as u32).filter(|&arc| passes(arcs[arc as usize].from).is_none());
        for head in heads.chain(0..arcs.len() as u32) {
            let mut chain = Chain { arcs: Numbers::new(), nodes: Numbers::new() };
            let mut next = Some(head);
            while let Some(arc) = next.filter(|&arc| chain_of[arc as usize] == u32::MAX) {
                chain_of[arc as usize] = chains.len() as u32;
                chain.arcs.push(arc);
                chain.nodes.extend(arcs[arc as usize].to.filter(|&node| nodes[node as usize].ins.len() == 1));
                next = passes(arcs[arc as usize].to).map(|node| node.outs[0]);
            }
            if !chain.arcs.is_empty() {
                chain
                    .nodes
                    .extend(arcs[head as usize].from.filter(|&node| nodes[node as usize].outs.len() == 1));
                chains.push(chain);
            }
        }
        let unknown = nodes.iter().map(|node| [node.ins.len(), node.outs.len()]).collect();
        Solver {
            arcs,
            nodes,
            chains,
            chain_of,
            unknown,
            solution: Solution { sources: vec![None; arcs.len()], ..Solution::default() },
        }
    }

    fn may_be_sum(&self, chain: &Chain) -> bool {
        let (first, last) =
            (&self.arcs[chain.arcs[0] as usize], &self.arcs[chain.arcs[chain.arcs.len() - 1] as usize]);
        first.from.is_some_and(|node| self.nodes[node as usize].outs.len() == 1)
            || last.to.is_some_and(|node| self.nodes[node as usize].ins.len() == 1)
    }

    /// Returns the nodes that this tells something about.
    fn assign(&mut self, chain: u32, source: Source) -> Numbers {
        let mut touched = Numbers::new();
        for &arc in &self.chains[chain as usize].arcs {
            self.solution.sources[arc as usize] = Some(source);
            let Arc { from, to, .. } = self.arcs[arc as usize];
            for (side, node) in
                [to, from].into_iter().enumerate().filter_map(|(side, end)| Some((side, end?)))
            {
                self.unknown[node as usize][side] -= 1;
                touched.push(node);
            }
        }
        touched
    }

    fn derive_from(&mut self, mut pending: Numbers) {
        while let Some(index) = pending.pop() {
            let node = &self.nodes[index as usize];
            let (open, terms) = match (self.unknown[index as usize], &node.ins[..], &node.outs[..]) {
                ([1, 0], &[only], terms) | ([0, 1], terms, &[only]) => (only, terms),
                _ => continue,
            };
            self.solution
                .sums
                .push(terms.iter().filter_map(|&arc| self.solution.sources[arc as usize]).collect());
            pending.extend(
                self.assign(self.chain_of[open as usize], Source::Sum(self.solution.sums.len() as u32 - 1)),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64_with_seed;

    use super::{Arc, Source, solve};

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
            let value = |sums: &[u64], source: Source| match source {
                Source::Counter(index) => counters[index as usize],
                Source::Sum(index) => sums[index as usize],
            };
            for terms in &solution.sums {
                sums.push(terms.iter().map(|&term| value(&sums, term)).sum());
            }
            let derived: Vec<u64> =
                solution.sources.iter().map(|source| value(&sums, source.unwrap())).collect();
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
