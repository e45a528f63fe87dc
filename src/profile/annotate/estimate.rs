//! Fills a graph with inferred counts.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::tally::Tally;
use crate::arch::Flow;
use crate::lift::{BlockId, CallCount, Destination, Edge, Exit, Graph, JumpTable};
use crate::profile::infer::{self, Evidence, Jump, infer};
use crate::profile::model::total;
use crate::program::Program;

/// An interpreter has hundreds of jumps to hundreds of labels. Each jump is credited with the hottest few.
const MOST_SHARED_TARGETS: usize = 8;

pub fn apply(program: &Program, graph: &mut Graph, tally: Tally) {
    let is_sampled = tally.is_sampled();
    if !is_sampled {
        tally.apply(graph);
    }
    let problem = Problem::new(program, graph, &tally, is_sampled);
    let counts = infer(&problem.blocks, &problem.jumps);

    let mut jump_counts = counts.jumps.iter().copied();
    // A compiler that set a function's cold code aside took the rest for warm, and samples are too few to refute it.
    let was_split = is_sampled && program.function(graph.function).fragments.len() > 1;
    for ((block, &count), known) in graph.blocks.iter_mut().zip(&counts.blocks).zip(&problem.blocks) {
        block.count = count.max(u64::from(was_split && !known.is_unlikely));
        match &mut block.exit {
            Exit::Dispatch { table, edges } => {
                jump_counts.next();
                *edges = problem.dispatch_edges(*table, count, &counts);
            }
            exit => exit.edges_mut().zip(&mut jump_counts).for_each(|(edge, count)| edge.count = count),
        }
    }
    add_direct_calls(program, graph);
}

/// The graph as inference sees it. One more block stands for all other functions, and one for each set of
/// targets that dispatches share, which keeps the number of jumps linear.
struct Problem {
    blocks: Vec<infer::Block>,
    /// First the graph's edges in order, with one for each dispatch; then those that leave the hubs.
    jumps: Vec<Jump>,
    hubs: BTreeMap<Option<usize>, Hub>,
}

struct Hub {
    block: usize,
    dispatches: usize,
    /// Indices into [`Problem::jumps`].
    jumps: std::ops::Range<usize>,
}

impl Problem {
    fn new(program: &Program, graph: &Graph, tally: &Tally, is_sampled: bool) -> Problem {
        let block = |(id, is_unlikely): (BlockId, bool)| {
            let (block, known) = (&graph[id], &tally.blocks[id.index()]);
            let evidence = match known.carried {
                _ if is_sampled => Evidence::Samples(known.samples),
                Some(count) => Evidence::Count(count.max(block.count)),
                None if known.is_stale && known.arrivals == 0 => Evidence::None,
                None => Evidence::Count(block.count),
            };
            let is_exit =
                matches!(block.exit, Exit::Leave | Exit::Unreachable | Exit::Dispatch { table: None, .. });
            let instructions = block.steps.len() as u32 + u32::from(block.terminator.is_some());
            infer::Block { evidence, instructions, is_entry: false, is_exit, is_unlikely }
        };
        let blocks = graph.ids().zip(unlikely_blocks(program, graph)).map(block).collect();
        let mut this = Problem { blocks, jumps: Vec::new(), hubs: BTreeMap::new() };
        for id in graph.entries.iter().chain(graph.pads.iter().map(|(_, id)| id)) {
            this.blocks[id.index()].is_entry = true;
        }

        let empty = infer::Block {
            evidence: if is_sampled { Evidence::Samples(0) } else { Evidence::None },
            ..Default::default()
        };
        let outside = this.blocks.len();
        this.blocks.push(infer::Block { is_exit: true, ..empty });
        for (from, (block, known)) in graph.blocks.iter().zip(&tally.blocks).enumerate() {
            if let Exit::Dispatch { table, .. } = block.exit {
                let hub = this.hubs.entry(table).or_insert_with(|| {
                    this.blocks.push(empty);
                    Hub { block: this.blocks.len() - 1, dispatches: 0, jumps: 0..0 }
                });
                hub.dispatches += 1;
                this.jumps.push(Jump { from, to: hub.block, count: None, falls_through: true });
            }
            for edge in block.exit.direct_edges() {
                let to = edge.to.block().map_or(outside, BlockId::index);
                let is_known = !is_sampled && (!known.is_stale || (known.has_all_edges && to != outside));
                this.jumps.push(Jump {
                    from,
                    to,
                    count: is_known.then_some(edge.count),
                    falls_through: to == from + 1 && to != outside,
                });
            }
        }
        for (&table, hub) in &mut this.hubs {
            let first = this.jumps.len();
            let jump =
                |to: BlockId| Jump { from: hub.block, to: to.index(), count: None, falls_through: false };
            this.jumps.extend(dispatch_targets(graph, table).into_iter().map(jump));
            hub.jumps = first..this.jumps.len();
        }
        this
    }

    /// Shares out the count of one dispatch as that of all which use its table.
    fn dispatch_edges(&self, table: Option<usize>, count: u64, counts: &infer::Counts) -> Vec<Edge> {
        let hub = &self.hubs[&table];
        let whole = total(counts.jumps[hub.jumps.clone()].iter().copied()).max(1);
        let edge = |jump: usize| Edge {
            to: Destination::Block(BlockId(self.jumps[jump].to as u32)),
            count: (u128::from(counts.jumps[jump]) * u128::from(count) / u128::from(whole)) as u64,
        };
        let mut edges: Vec<Edge> = hub.jumps.clone().map(edge).filter(|edge| edge.count > 0).collect();
        if hub.dispatches > 1 {
            edges.sort_by_key(|edge| Reverse(edge.count));
            edges.truncate(MOST_SHARED_TARGETS);
        }
        edges
    }
}

fn dispatch_targets(graph: &Graph, table: Option<usize>) -> Vec<BlockId> {
    let mut targets: Vec<BlockId> = match table {
        Some(table) => graph.tables[table].likely_targets().collect(),
        None => graph
            .labels
            .iter()
            .map(|&(_, id)| id)
            .chain(graph.tables.iter().flat_map(JumpTable::likely_targets))
            .collect(),
    };
    targets.sort_unstable();
    targets.dedup();
    targets
}

/// Landing pads, the compiler's cold fragments, dead ends, and what can only lead to one of those.
fn unlikely_blocks(program: &Program, graph: &Graph) -> Vec<bool> {
    let function = program.function(graph.function);
    let main = function.fragments.iter().find(|range| range.contains(&function.address()));
    let mut unlikely = vec![false; graph.blocks.len()];
    graph.pads.iter().for_each(|(_, id)| unlikely[id.index()] = true);
    for id in graph.ids().rev() {
        let block = &graph[id];
        let stops = graph.insns(block).next_back().is_some_and(|last| {
            last.flow == Flow::Trap || (last.flow == Flow::Call && program.seems_not_to_return(last.target))
        });
        let leads_nowhere = match block.exit {
            Exit::Goto(Edge { to: Destination::Block(next), .. }) => unlikely[next.index()],
            Exit::Unreachable => true,
            _ => false,
        };
        unlikely[id.index()] |=
            stops || leads_nowhere || !main.is_some_and(|main| main.contains(&block.range.start));
    }
    graph.entries.iter().for_each(|id| unlikely[id.index()] = false);
    unlikely
}

/// A direct call runs as often as its block, and a tail call as often as its edge.
fn add_direct_calls(program: &Program, graph: &mut Graph) {
    let mut calls = std::mem::take(&mut graph.calls);
    calls.retain(|call| {
        graph.code.index_of(call.site).is_some_and(|insn| graph.code.insns[insn].flow == Flow::IndirectCall)
    });
    for id in graph.ids().filter(|&id| graph[id].count > 0) {
        let block = &graph[id];
        let direct =
            graph.insns(block).filter(|insn| insn.flow == Flow::Call).map(|insn| (insn, block.count));
        let leaving =
            block.exit.direct_edges().next().filter(|edge| edge.to.block().is_none() && edge.count > 0);
        let tail = block.terminator.as_ref().zip(leaving.map(|edge| edge.count));
        calls.extend(direct.chain(tail).filter_map(|(insn, count)| {
            Some(CallCount {
                block: id,
                site: insn.address,
                callee: program.function_at(insn.target)?,
                count,
            })
        }));
    }
    calls.sort_by_key(|call| call.site);
    graph.calls = calls;
}
