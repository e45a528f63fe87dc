//! What samples say about each block's count.
//!
//! A timer finds the program at the instruction after the one that held it up. In clang, for each execution, an
//! instruction after a load gets 2.5 times the samples of one after arithmetic, and one after a move a third. The
//! first of a block gets few, and the second gets the wait for the block's bytes.

use super::tally::Tally;
use crate::arch::{Effects, Flow, Insn, Op};
use crate::ir::{BlockId, Graph};
use crate::profile::matching::infer::Timing;
use crate::profile::matching::pairing::Pairing;
use crate::program::Program;

// Durations, in that of an arithmetic instruction.
const QUICK: f64 = 0.3;
const LOAD: f64 = 2.5;
const RETURN_FROM_CALL: f64 = 1.5;
const ARRIVAL_BY_CALL: f64 = 8.0;
const ARRIVAL_BY_JUMP: f64 = 2.5;
const ARRIVAL_BY_FALLING: f64 = 0.7;
/// All the time in a callee without samples counts against the block that calls it.
const UNSAMPLED_CALLEE: f64 = 20.0;

/// By block.
pub fn of_blocks(pairing: &Pairing, program: &Program, graph: &Graph, tally: &Tally) -> Vec<Timing> {
    let insns = &graph.code.insns;
    let effects = program.arch.effects(program.image, insns);
    let is_unsampled = |id| pairing.weight_of(id) == 0;
    let timing = |(id, arrival): (BlockId, f64)| {
        let steps = graph[id].steps.iter().filter_map(|step| step.input());
        let terminator = graph[id].terminator.and_then(|insn| graph.code.index_of(insn.address));
        let (mut timing, mut wait, mut arrival) = (Timing::default(), QUICK, Some(arrival));
        for index in steps.chain(terminator) {
            let insn = &insns[index];
            timing.samples += damped(tally.samples[index] as f64);
            timing.duration += wait;
            wait = duration(insn, &effects[index]) + arrival.take().unwrap_or(0.0);
            if insn.flow == Flow::Call && program.function_at(insn.target).is_some_and(is_unsampled) {
                timing.duration += UNSAMPLED_CALLEE;
            }
        }
        Timing { duration: timing.duration.max(QUICK), ..timing }
    };
    graph.ids().zip(arrivals(graph)).map(timing).collect()
}

/// A pile of samples on one instruction is more often a cache miss than a high count. This is the power of 5/8,
/// by operations that round alike on every machine.
fn damped(samples: f64) -> f64 {
    samples.sqrt() * samples.sqrt().sqrt().sqrt()
}

fn duration(insn: &Insn, effects: &Effects) -> f64 {
    match effects.op {
        _ if insn.is_call() => RETURN_FROM_CALL,
        Op::Load { .. } => LOAD,
        Op::Move { .. } | Op::Constant { .. } => QUICK,
        _ => 1.0,
    }
}

/// By block, how long it takes to get there.
fn arrivals(graph: &Graph) -> Vec<f64> {
    let (mut is_jumped_to, mut is_fallen_into) =
        (vec![false; graph.blocks.len()], vec![false; graph.blocks.len()]);
    graph.landings().for_each(|id| is_jumped_to[id.index()] = true);
    for id in graph.ids() {
        for to in graph[id].exit.direct_edges().filter_map(|edge| edge.to.block()) {
            let way = if to.0 == id.0 + 1 { &mut is_fallen_into } else { &mut is_jumped_to };
            way[to.index()] = true;
        }
    }
    let arrival = |ways| match ways {
        (true, true) => (ARRIVAL_BY_JUMP + ARRIVAL_BY_FALLING) / 2.0,
        (true, false) => ARRIVAL_BY_JUMP,
        (false, _) => ARRIVAL_BY_FALLING,
    };
    let mut arrivals: Vec<f64> = is_jumped_to.into_iter().zip(is_fallen_into).map(arrival).collect();
    graph.entries.iter().for_each(|id| arrivals[id.index()] = ARRIVAL_BY_CALL);
    arrivals
}
