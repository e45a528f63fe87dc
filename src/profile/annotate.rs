//! Puts a function's counts on its graph.
//!
//! Whoever made the profile may have cut the code into other blocks: to BOLT `jcc; jmp` is one, and a call
//! that can throw ends one. So a record may span blocks that only jump, and a block may have no record.

use super::bind::{Counts, Record};
use crate::lift::{BlockId, CallCount, Destination, Edge, Exit, Graph};
use crate::program::Program;

/// How many blocks that only jump or pad one record is followed through.
const LONGEST_DETOUR: usize = 4;

/// Returns how often the function was entered.
pub fn annotate(program: &Program, graph: &mut Graph, counts: &Counts) -> u64 {
    let mut inflow = vec![0u64; graph.blocks.len()];
    let mut entered = 0u64;
    let is_call = |graph: &Graph, record: &Record| {
        graph.code.index_of(record.from).is_some_and(|index| graph.code.insns[index].is_call())
    };
    let recursion: Vec<&Record> = counts
        .outgoing
        .iter()
        .filter(|record| is_call(graph, record) && program.entry_at(record.to).is_some())
        .collect();
    for record in counts.incoming.iter().chain(recursion) {
        // Other records are returns, which some profilers write.
        if let Some(id) = graph.block_at(record.to).filter(|_| program.entry_at(record.to).is_some()) {
            add(&mut inflow[id.index()], record.count);
            add(&mut entered, record.count);
        }
    }

    for records in counts.outgoing.chunk_by(|a, b| a.from == b.from) {
        let Some(source) = graph.block_at(records[0].from) else { continue };
        let mut calls = 0;
        for record in records {
            let callee = program.entry_at(record.to).and_then(|_| program.function_at(record.to));
            let leaves = graph.block_at(record.to).is_none() || (callee.is_some() && is_call(graph, record));
            if leaves {
                add(&mut calls, record.count);
                graph.calls.extend(callee.map(|callee| CallCount {
                    block: source,
                    site: record.from,
                    callee,
                    count: record.count,
                }));
            }
            if !(leaves && is_call(graph, record)) {
                add_edge(graph, source, record);
            }
        }
        graph[source].count = graph[source].count.max(calls);
    }
    complete(graph, inflow);
    entered
}

fn add(total: &mut u64, count: u64) {
    *total = total.saturating_add(count);
}

fn add_edge(graph: &mut Graph, source: BlockId, record: &Record) {
    let target = graph.block_at(record.to).filter(|&id| graph[id].range.start == record.to);
    if let Exit::Dispatch { edges, .. } = &mut graph[source].exit {
        return edges.extend(target.map(|id| Edge { count: record.count, ..Edge::to(id) }));
    }
    // A call through the PLT may be recorded under a name that this program does not have.
    let is_outside = graph.block_at(record.to).is_none();
    let arrives = |edge: &Edge| edge.to.block() == target && (target.is_some() || is_outside);
    let walk = |first: usize| {
        let mut path = vec![(source, first)];
        loop {
            let &(id, index) = path.last()?;
            let edge = graph[id].exit.edges().nth(index)?;
            match edge.to {
                _ if arrives(edge) => return Some(path),
                Destination::Block(next) if is_passage(graph, next) && path.len() <= LONGEST_DETOUR => {
                    path.push((next, 0))
                }
                _ => return None,
            }
        }
    };
    for (id, index) in (0..2).filter_map(walk).min_by_key(Vec::len).unwrap_or_default() {
        graph[id].exit.edges_mut().nth(index).into_iter().for_each(|edge| add(&mut edge.count, record.count));
    }
}

fn is_passage(graph: &Graph, id: BlockId) -> bool {
    graph[id].steps.is_empty() && matches!(graph[id].exit, Exit::Goto(_))
}

/// Gives each block the largest count that the evidence supports, and fills in edges that have no record.
fn complete(graph: &mut Graph, mut inflow: Vec<u64>) {
    let sum = |exit: &Exit| exit.edges().fold(0u64, |sum, edge| sum.saturating_add(edge.count));
    for edge in graph.blocks.iter().flat_map(|block| block.exit.edges()) {
        edge.to.block().into_iter().for_each(|id| add(&mut inflow[id.index()], edge.count));
    }
    for (block, &inflow) in graph.blocks.iter_mut().zip(&inflow) {
        block.count = block.count.max(inflow).max(sum(&block.exit));
    }
    for id in graph.ids() {
        let block = &graph[id];
        let Exit::Goto(Edge { to, count: 0 }) = block.exit else { continue };
        let may_stop = graph.insns(block).any(|insn| insn.may_not_return());
        let unexplained = to.block().map(|next| graph[next].count.saturating_sub(inflow[next.index()]));
        let count = if may_stop { block.count.min(unexplained.unwrap_or(0)) } else { block.count };
        graph[id].exit = Exit::Goto(Edge { to, count });
        if let Some(next) = to.block() {
            add(&mut inflow[next.index()], count);
            graph[next].count = graph[next].count.max(inflow[next.index()]);
        }
    }
}
