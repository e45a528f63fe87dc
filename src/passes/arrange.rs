//! Orders one function's blocks, and divides them into a hot and a cold part.

use std::ops::Range;

use crate::base::random;
use crate::ir::{Arrangement, BlockId, Graph, Liveness};
use crate::order::{self, Node};
use crate::program::Program;
use crate::{BlockOrder, Options};

/// Runs of blocks that stay together.
struct Chains<'g> {
    graph: &'g Graph,
    /// The main entry's comes first.
    chains: Vec<Range<u32>>,
    /// By block. A block that is left out has none.
    chain_of: Vec<Option<usize>>,
}

pub fn by_profile(program: &Program, graph: &Graph, options: &Options) -> Arrangement {
    let chains = Chains::new(graph);
    let mut is_cold: Vec<bool> =
        (0..chains.len()).map(|chain| options.split_functions && chains.count(chain) == 0).collect();
    if !options.split_eh {
        graph.pads.iter().filter_map(|&(_, pad)| chains.of(pad)).for_each(|chain| is_cold[chain] = false);
    }
    let (mut hot, cold) = chains.split(program, is_cold);
    if options.reorder_blocks == BlockOrder::ExtTsp {
        hot = chains.ext_tsp(&hot);
    }
    chains.arrange(&hot, &cold)
}

/// One part, in the order of a key for each block, from the main entry on and around.
pub fn sorted(graph: &Graph, keys: &[impl Ord + Copy]) -> Arrangement {
    let chains = Chains::new(graph);
    let key = |chain: usize| keys[chains.chains[chain].start as usize];
    let mut order: Vec<usize> = (0..chains.len()).collect();
    order.sort_by_key(|&chain| (key(chain) < key(0), key(chain)));
    chains.arrange(&order, &[])
}

pub fn shuffled(program: &Program, graph: &Graph, seed: u64) -> Arrangement {
    let chains = Chains::new(graph);
    let draw = |chain: usize, purpose| {
        let (origin, _) = graph.before(&graph[BlockId(chains.chains[chain].start)]);
        random(seed, origin.address, purpose)
    };
    let cold_share = draw(0, 0) % 4;
    let (mut hot, mut cold) =
        chains.split(program, (0..chains.len()).map(|chain| draw(chain, 1) % 4 < cold_share).collect());
    hot[1..].sort_by_cached_key(|&chain| draw(chain, 2));
    cold.sort_by_cached_key(|&chain| draw(chain, 2));
    chains.arrange(&hot, &cold)
}

impl<'g> Chains<'g> {
    fn new(graph: &'g Graph) -> Self {
        let is_named = graph.named_blocks();
        let mut chains: Vec<Range<u32>> = Vec::new();
        for id in graph.ids() {
            let is_padding = !is_named[id.index()] && graph.insns(&graph[id]).all(|insn| insn.is_padding());
            let leads_nowhere = graph[id].exit.edges().all(|edge| edge.to.block().is_none());
            match chains.last_mut() {
                Some(chain) if chain.end == id.0 && graph[BlockId(id.0 - 1)].is_glued => chain.end += 1,
                _ if graph[id].replacement.is_some()
                    || (is_padding && leads_nowhere && !graph[id].is_glued) => {}
                _ => chains.push(id.0..id.0 + 1),
            }
        }
        let first = chains.partition_point(|chain| chain.end <= graph.entries[0].0);
        chains[..=first].rotate_right(1);
        let mut chain_of = vec![None; graph.blocks.len()];
        for (index, chain) in chains.iter().enumerate() {
            chain_of[chain.start as usize..chain.end as usize].fill(Some(index));
        }
        Chains { graph, chains, chain_of }
    }

    fn len(&self) -> usize {
        self.chains.len()
    }

    fn of(&self, id: BlockId) -> Option<usize> {
        self.chain_of[id.index()]
    }

    fn blocks(&self, chain: usize) -> impl Iterator<Item = BlockId> + use<> {
        self.chains[chain].clone().map(BlockId)
    }

    fn count(&self, chain: usize) -> u64 {
        self.blocks(chain).map(|id| self.graph[id].count).max().unwrap_or(0)
    }

    /// The hot and the cold chains, in input order.
    fn split(&self, program: &Program, mut is_cold: Vec<bool>) -> (Vec<usize>, Vec<usize>) {
        is_cold[0] = false;
        if program.arch.facts().jumps_need_scratch() {
            self.join_where_no_register_is_free(program, &mut is_cold);
        }
        (0..self.len()).partition(|&chain| !is_cold[chain])
    }

    /// The parts may end up far apart, so a jump between them needs a dead register. Where its target has
    /// none, both ends stay hot.
    fn join_where_no_register_is_free(&self, program: &Program, is_cold: &mut [bool]) {
        let graph = self.graph;
        let mut jumps: Vec<Vec<(usize, BlockId)>> = vec![Vec::new(); self.len()];
        for (id, source) in graph.ids().filter_map(|id| Some((id, self.of(id)?))) {
            let direct = graph[id].exit.direct_edges().filter_map(|edge| edge.to.block());
            for target in direct.chain(graph.pads_of(&graph[id]).map(|(_, pad)| pad)) {
                let Some(other) = self.of(target) else { continue };
                jumps[source].push((other, target));
                jumps[other].push((source, target));
            }
        }
        let mut pending: Vec<usize> = (0..self.len()).filter(|&chain| !is_cold[chain]).collect();
        while let Some(hot) = pending.pop() {
            for &(other, target) in &jumps[hot] {
                if is_cold[other] && Liveness::scratch_for_block(program, graph, target).is_none() {
                    is_cold[other] = false;
                    pending.push(other);
                }
            }
        }
    }

    fn ext_tsp(&self, chains: &[usize]) -> Vec<usize> {
        let graph = self.graph;
        let size = |chain| self.blocks(chain).map(|id| graph.size_of(&graph[id])).sum::<u64>().max(1);
        let nodes: Vec<Node> =
            chains.iter().map(|&chain| Node { size: size(chain), count: self.count(chain) }).collect();
        let node_of = |id: BlockId| {
            Some(chains[1..].binary_search(&self.of(id)?).map_or(0, |index| index + 1))
                .filter(|&node| Some(chains[node]) == self.of(id))
        };
        let mut edges = Vec::new();
        for (from, &chain) in (0..).zip(chains) {
            for block in self.blocks(chain).map(|id| &graph[id]) {
                edges.extend(block.exit.edges().filter_map(|edge| {
                    Some(order::Edge {
                        from,
                        to: node_of(edge.to.block()?)? as u32,
                        count: edge.count,
                        offset: 0,
                    })
                }));
            }
        }
        order::ext_tsp(&nodes, &edges).into_iter().map(|node| chains[node as usize]).collect()
    }

    fn arrange(&self, hot: &[usize], cold: &[usize]) -> Arrangement {
        let blocks = |chains: &[usize]| chains.iter().flat_map(|&chain| self.blocks(chain)).collect();
        Arrangement { hot: blocks(hot), cold: blocks(cold) }
    }
}
