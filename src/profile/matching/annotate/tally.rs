//! Counts on a graph's blocks and edges, as they are collected.
//!
//! A profile's blocks are not quite the graph's. BOLT joins a conditional branch with the jump after it, and a
//! rewritten binary has lost the blocks that only jumped. So one record may stand for a short path.

use std::collections::BTreeMap;

use arrayvec::ArrayVec;
use foldhash::HashMap;

use crate::arch::Flow;
use crate::ir::{BlockId, CallCount, Destination, Edge, Exit, Graph};
use crate::profile::model::{increase, total};
use crate::program::{FunctionId, Program};

const LONGEST_PATH: usize = 6;

/// What one record of a profile says about the graph.
#[derive(Default)]
pub struct Route {
    path: ArrayVec<(BlockId, Destination), LONGEST_PATH>,
    call: Option<Call>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub block: BlockId,
    pub site: u64,
    pub callee: Option<FunctionId>,
    /// Where a call to this same function comes back in.
    reentry: Option<BlockId>,
}

#[derive(Clone, Copy, Default)]
pub struct BlockTally {
    /// From other functions, or from the unwinder.
    pub arrivals: u64,
    /// Whether it is in a part of the function that has changed.
    pub is_stale: bool,
    /// The count of the old block that it was recognised as.
    pub carried: Option<u64>,
    /// Whether all the ways out of that old block were recognised too.
    pub has_all_edges: bool,
    is_landing: bool,
}

pub struct Tally {
    pub blocks: Vec<BlockTally>,
    /// By instruction.
    pub samples: Vec<u64>,
    pub edges: HashMap<(BlockId, Destination), u64>,
    pub calls: BTreeMap<Call, u64>,
}

impl Tally {
    pub fn new(graph: &Graph) -> Tally {
        let mut blocks = vec![BlockTally::default(); graph.blocks.len()];
        graph.landings().for_each(|id| blocks[id.index()].is_landing = true);
        Tally {
            blocks,
            samples: vec![0; graph.code.insns.len()],
            edges: HashMap::default(),
            calls: BTreeMap::new(),
        }
    }

    /// Whether there are samples and no counts. The two have no common scale, so counts win.
    pub fn is_sampled(&self) -> bool {
        self.edges.is_empty() && self.calls.is_empty() && self.samples.iter().any(|&count| count > 0)
    }

    pub fn is_complete(&self) -> bool {
        !self.is_sampled() && !self.blocks.iter().any(|block| block.is_stale)
    }

    pub fn arrive(&mut self, graph: &Graph, address: u64, count: u64) {
        if let Some(id) = block_starting_at(graph, address).filter(|id| self.blocks[id.index()].is_landing) {
            increase(&mut self.blocks[id.index()].arrivals, count);
        }
    }

    pub fn sample(&mut self, graph: &Graph, address: Option<u64>, count: u64) {
        if let Some(address) = address.filter(|&address| graph.block_at(address).is_some()) {
            let insn = graph.code.insns.partition_point(|insn| insn.end() <= address);
            self.samples.get_mut(insn).into_iter().for_each(|sum| increase(sum, count));
        }
    }

    /// How the graph can take control between two addresses, if it can. A target of `None` is in another file.
    /// A `coarse` source may be anywhere in its block.
    pub fn route(
        &self,
        program: &Program,
        graph: &Graph,
        (from, to): (Option<u64>, Option<u64>),
        coarse: bool,
    ) -> Option<Route> {
        let block = graph.block_at(from?)?;
        let insns = &graph.code.insns;
        let insn = insns[insns.partition_point(|insn| Some(insn.address) <= from).checked_sub(1)?];
        let inner = to.and_then(|to| block_starting_at(graph, to));
        let reentry = inner.filter(|id| graph.entries.contains(id));
        let call = Some(Call {
            block,
            site: insn.address,
            callee: to.and_then(|to| program.function_at(to)),
            reentry,
        });
        let is_last = graph[block].terminator.is_none() || insn.end() == graph[block].range.end;
        let mut route = Route::default();
        let is_recursion = reentry.is_some() && (insn.is_call() || insn.flow == Flow::IndirectJump);
        if inner.is_some() && !is_recursion {
            return ((coarse || is_last) && self.find_path(graph, block, inner?, coarse, &mut route))
                .then_some(route);
        }
        match insn.flow {
            Flow::Return => {}
            Flow::Call | Flow::IndirectCall | Flow::IndirectJump => route.call = call,
            Flow::Jump | Flow::Branch if !program.function(graph.function).contains(insn.target) => {
                route.path.push((block, Destination::Outside(insn.target)));
                route.call = call;
            }
            _ if coarse && to.is_none() => route.call = call,
            _ => return None,
        }
        Some(route)
    }

    fn find_path(&self, graph: &Graph, from: BlockId, to: BlockId, coarse: bool, route: &mut Route) -> bool {
        let exit = &graph[from].exit;
        let successors = || exit.direct_edges().filter_map(|edge| edge.to.block());
        let dispatches = matches!(exit, Exit::Dispatch { .. }) && self.blocks[to.index()].is_landing;
        if dispatches || successors().any(|next| next == to) {
            return route.path.try_push((from, Destination::Block(to))).is_ok();
        }
        let runs_on = coarse && graph[from].terminator.is_none();
        let only_jumps = |id: BlockId| graph[id].steps.is_empty() && matches!(graph[id].exit, Exit::Goto(_));
        for next in successors().filter(|&next| runs_on || only_jumps(next)) {
            if route.path.try_push((from, Destination::Block(next))).is_ok() {
                if self.find_path(graph, next, to, coarse, route) {
                    return true;
                }
                route.path.pop();
            }
        }
        false
    }

    pub fn add(&mut self, route: Route, count: u64) {
        for edge in route.path {
            increase(self.edges.entry(edge).or_default(), count);
        }
        if let Some(call) = route.call {
            increase(self.calls.entry(call).or_default(), count);
            if let Some(entry) = call.reentry {
                increase(&mut self.blocks[entry.index()].arrivals, count);
            }
        }
    }

    /// Takes the counts as they are.
    pub fn apply(&self, graph: &mut Graph) {
        let mut inflow: Vec<u64> = self.blocks.iter().map(|block| block.arrivals).collect();
        let mut edges: Vec<_> = self.edges.iter().collect();
        edges.sort_unstable_by_key(|&(&(from, to), _)| (from, to.block()));
        for (&(from, to), &count) in edges {
            match &mut graph[from].exit {
                Exit::Dispatch { edges, .. } => edges.push(Edge { to, count }),
                exit => {
                    exit.edges_mut().filter(|edge| edge.to == to).take(1).for_each(|edge| edge.count = count)
                }
            }
            to.block().inspect(|id| increase(&mut inflow[id.index()], count));
        }
        let calls: Vec<(&Call, &u64)> = self.calls.iter().collect();
        for site in calls.chunk_by(|a, b| a.0.site == b.0.site) {
            let block = &mut graph[site[0].0.block];
            block.count = block.count.max(total(site.iter().map(|(_, count)| **count)));
        }
        let call_count = |(&Call { block, site, callee, .. }, &count)| {
            Some(CallCount { block, site, callee: callee?, count })
        };
        graph.calls = calls.into_iter().filter_map(call_count).collect();
        self.explain_backwards(graph, &inflow);
        self.explain_forwards(graph, inflow);
    }

    /// A block that ran, though nothing is known to lead to it, was fallen into.
    fn explain_backwards(&self, graph: &mut Graph, inflow: &[u64]) {
        for id in graph.ids().rev() {
            let count = graph[id].count.max(total(graph[id].exit.edges().map(|edge| edge.count)));
            graph[id].count = count;
            let known = &self.blocks[id.index()];
            if inflow[id.index()] == 0 && !known.is_landing && !known.is_stale && id.0 > 0 {
                let ways_in =
                    graph[BlockId(id.0 - 1)].exit.edges_mut().filter(|edge| edge.to.block() == Some(id));
                ways_in.take(1).for_each(|edge| edge.count = count);
            }
        }
    }

    /// A block with one way out took it, unless it has a call that may not have returned.
    fn explain_forwards(&self, graph: &mut Graph, mut inflow: Vec<u64>) {
        for id in graph.ids() {
            let may_stop = graph.insns(&graph[id]).any(|insn| insn.may_not_return());
            let block = &mut graph[id];
            block.count = block.count.max(inflow[id.index()]);
            if let Exit::Goto(edge @ Edge { count: 0, .. }) = &mut block.exit
                && !may_stop
                && !self.blocks[id.index()].is_stale
            {
                edge.count = block.count;
                if let Some(next) = edge.to.block() {
                    let count = edge.count;
                    increase(&mut inflow[next.index()], count);
                    graph[next].count = graph[next].count.max(count);
                }
            }
        }
    }
}

pub fn block_starting_at(graph: &Graph, address: u64) -> Option<BlockId> {
    graph.block_at(address).filter(|&id| graph[id].range.start == address)
}
