//! Makes a function count its own branches, calls and landings.

mod dead;
mod detours;
mod flow;
mod guard;
mod ledger;
mod lists;
mod model;
mod passage;
mod probes;

use crate::base::Reason;
use crate::ir::{Graph, Steps};
use crate::profile::counts::Ledger;
use crate::program::Program;
use crate::runtime::Runtime;
use dead::Dead;
use detours::Order;
use model::Model;
use probes::{Insertion, Probes};

pub fn instrument(
    program: &Program,
    runtime: &Runtime,
    graph: &mut Graph,
) -> Result<(Ledger, Order), Reason> {
    // Without its store in sight, nothing says which blocks lie within such a sequence.
    let longest = program.arch.facts().longest_instruction.into();
    if graph.code.atomics.iter().any(|atomic| atomic.end - atomic.start <= longest) {
        return Err(Reason::AtomicSequence);
    }
    let model = Model::new(graph);
    let dead = Dead::new(program, runtime, graph, passage::of_each(program, runtime, &graph.code.insns));
    let mut probes = Probes::new(program, runtime, graph, &model, dead);
    let rank = probes.rank_first_entry();
    probes.follow_forks();
    probes.watch_for_filters();
    let solution =
        flow::solve(model.stretches.len(), &model.arcs, |chain, counter| probes.place(chain, counter));
    probes.trace_targets();
    let ledger = ledger::of(program, runtime, graph, &model, &solution);

    let Probes { insertions, detours, .. } = probes;
    insert(graph, insertions);
    let mut order = detours::add(program, graph, detours);
    if let Some(rank) = rank {
        guard::add(program, graph, &mut order, rank);
    }
    Ok((ledger, order))
}

fn insert(graph: &mut Graph, mut insertions: Vec<Insertion>) {
    insertions.sort_by_key(|&(block, position, _)| (block, position));
    graph.inserted.reserve(insertions.len());
    for group in insertions.chunk_by(|a, b| a.0 == b.0) {
        let old = std::mem::take(&mut graph[group[0].0].steps);
        let (mut steps, mut copied) = (Steps::with_capacity(old.len() + group.len()), 0);
        for &(_, position, inserted) in group {
            steps.extend_from_slice(
                &old[std::mem::replace(&mut copied, position as usize)..position as usize],
            );
            steps.push(graph.insert(inserted));
        }
        steps.extend_from_slice(&old[copied..]);
        graph[group[0].0].steps = steps;
    }
}
