//! Fills a graph with inferred counts.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::habits::{self, Habits, Looks};
use super::tally::Tally;
use super::timing;
use crate::arch::Flow;
use crate::ir::{BlockId, CallCount, Destination, Edge, Exit, Graph, JumpTable};
use crate::profile::matching::infer::{self, Estimate, Evidence, Jump, Timing};
use crate::profile::matching::pairing::Pairing;
use crate::profile::model::total;
use crate::program::Program;

/// An interpreter has hundreds of jumps to hundreds of labels. Each jump is credited with the hottest few.
const MOST_SHARED_TARGETS: usize = 8;

pub fn apply(pairing: &Pairing, habits: &Habits, program: &Program, graph: &mut Graph, tally: Tally) {
    let is_sampled = tally.is_sampled();
    if !is_sampled {
        tally.apply(graph);
    }
    let mut problem = Problem::new(pairing, program, graph, &tally);
    let counts = if is_sampled {
        for (id, looks) in habits::branches(program, graph) {
            let (taken, share) = (problem.first_jumps[id.index()], habits.predict(&looks));
            problem.jumps[taken].expected_share = Some(share);
            problem.jumps[taken + 1].expected_share = Some(1.0 - share);
        }
        infer::from_samples(&problem.blocks, &problem.jumps)
    } else {
        infer::from_counts(&problem.blocks, &problem.jumps)
    };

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

/// The conditional branches that a function's samples say something about, and how often each is taken.
pub fn observe_branches(
    pairing: &Pairing,
    program: &Program,
    graph: &Graph,
    tally: &Tally,
) -> Vec<(Looks, Estimate)> {
    let problem = Problem::new(pairing, program, graph, tally);
    let estimates = infer::estimates(&problem.blocks, &problem.jumps);
    let observe = |(id, looks): (BlockId, Looks)| (looks, estimates[problem.first_jumps[id.index()]]);
    habits::branches(program, graph)
        .into_iter()
        .map(observe)
        .filter(|(_, taken)| taken.confidence > 0.0)
        .collect()
}

/// The graph as inference sees it. One more block stands for all other functions, and one for each set of
/// targets that dispatches share, which keeps the number of jumps linear.
struct Problem {
    blocks: Vec<infer::Block>,
    /// First the graph's edges in order, with one for each dispatch; then those that leave the hubs.
    jumps: Vec<Jump>,
    /// For each of the graph's blocks, where its jumps start.
    first_jumps: Vec<usize>,
    hubs: BTreeMap<Option<usize>, Hub>,
}

struct Hub {
    block: usize,
    dispatches: usize,
    /// Indices into [`Problem::jumps`].
    jumps: std::ops::Range<usize>,
}

impl Problem {
    fn new(pairing: &Pairing, program: &Program, graph: &Graph, tally: &Tally) -> Problem {
        let is_sampled = tally.is_sampled();
        let timings = if is_sampled { timing::of_blocks(pairing, program, graph, tally) } else { Vec::new() };
        let block = |(id, is_unlikely): (BlockId, bool)| {
            let (block, known) = (&graph[id], &tally.blocks[id.index()]);
            let evidence = match known.carried {
                _ if is_sampled => Evidence::Samples(timings[id.index()]),
                Some(count) => Evidence::Count(count.max(block.count)),
                None if known.is_stale && known.arrivals == 0 => Evidence::None,
                None => Evidence::Count(block.count),
            };
            let is_exit =
                matches!(block.exit, Exit::Leave | Exit::Unreachable | Exit::Dispatch { table: None, .. });
            let is_empty = block.steps.is_empty() && block.terminator.is_none();
            infer::Block { evidence, is_empty, is_entry: false, is_exit, is_unlikely }
        };
        let blocks = graph.ids().zip(unlikely_blocks(program, graph)).map(block).collect();
        let mut this = Problem { blocks, jumps: Vec::new(), first_jumps: Vec::new(), hubs: BTreeMap::new() };
        for id in graph.entries.iter().chain(graph.pads.iter().map(|(_, id)| id)) {
            this.blocks[id.index()].is_entry = true;
        }

        let empty = infer::Block {
            evidence: if is_sampled { Evidence::Samples(Timing::default()) } else { Evidence::None },
            is_empty: true,
            ..Default::default()
        };
        let outside = this.blocks.len();
        this.blocks.push(infer::Block { is_exit: true, ..empty });
        for (from, (block, known)) in graph.blocks.iter().zip(&tally.blocks).enumerate() {
            this.first_jumps.push(this.jumps.len());
            if let Exit::Dispatch { table, .. } = block.exit {
                let hub = this.hubs.entry(table).or_insert_with(|| {
                    this.blocks.push(empty);
                    Hub { block: this.blocks.len() - 1, dispatches: 0, jumps: 0..0 }
                });
                hub.dispatches += 1;
                this.jumps.push(Jump { from, to: hub.block, falls_through: true, ..Jump::default() });
            }
            for edge in block.exit.direct_edges() {
                let to = edge.to.block().map_or(outside, BlockId::index);
                let is_known = !is_sampled && (!known.is_stale || (known.has_all_edges && to != outside));
                this.jumps.push(Jump {
                    from,
                    to,
                    count: is_known.then_some(edge.count),
                    falls_through: to == from + 1 && to != outside,
                    expected_share: None,
                });
            }
        }
        for (&table, hub) in &mut this.hubs {
            let first = this.jumps.len();
            let jump = |to: BlockId| Jump { from: hub.block, to: to.index(), ..Jump::default() };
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
