//! Writes a jump to the copy over each entry of old code that stays.
//!
//! The jump may be longer than the first instruction. The others that it covers must then be reached in no way but
//! through the entry, so it ends before the first address that anything else leads to. If it does not fit there, the
//! entry is left alone: calls from other copies still go to the copy, and pointers to the old code.

use super::{Body, Fate, home};
use crate::arch::{Flow, Insn, Operand, Usage};
use crate::ir::{Block, Exit, Graph};
use crate::program::Program;

/// No jump, with its landing mark, is longer.
const LONGEST_JUMP: u64 = 16;

pub(super) fn entries(program: &Program, graph: &Graph, body: &mut Body) {
    let (targets, jumps_anywhere) = (targets_near_entries(program, graph), may_jump_anywhere(program, graph));
    for entry in &program.function(graph.function).entries {
        let code =
            &graph.code.insns[graph.code.index_of(entry.address).expect("an entry starts an instruction")..];
        let next_target = targets.get(targets.partition_point(|&target| target <= entry.address));
        let end = if jumps_anywhere { code[0].end() } else { end_of_run(program, graph, code) };
        body.stubs.push(home::stub(
            program,
            graph,
            entry,
            entry.address..next_target.map_or(end, |&next| next.min(end)),
        ));
    }
    body.stubs.sort_by_key(|stub| stub.address);
    body.fate = Fate::Redirected;
}

/// What follows a return or a jump is not reached from the entry, and is free only if it is padding that nothing names.
fn end_of_run(program: &Program, graph: &Graph, code: &[Insn]) -> u64 {
    let runs_on = |pair: &&[Insn]| {
        pair[0].continues()
            && pair[0].flow != Flow::Trap
            && pair[0].end() == pair[1].address
            && pair[1].address < code[0].address + LONGEST_JUMP
    };
    let end = code[code.windows(2).take_while(runs_on).count()].end();
    let fragment = program.fragment_at(code[0].address).expect("an entry lies in a fragment");
    let has_free_padding =
        end == fragment.range.end && !program.function(graph.function).may_be_entered_unseen;
    if has_free_padding { fragment.padded_end } else { end }
}

/// In order, the addresses shortly after an entry that anything may lead to.
fn targets_near_entries(program: &Program, graph: &Graph) -> Vec<u64> {
    let (function, code) = (program.function(graph.function), &graph.code);
    let mut entries: Vec<u64> = function.entries.iter().map(|entry| entry.address).collect();
    entries.sort_unstable();
    let is_near = |address: &u64| {
        entries[..entries.partition_point(|entry| entry < address)]
            .last()
            .is_some_and(|entry| address - entry < LONGEST_JUMP)
    };
    let branches = code.insns.iter().filter(|insn| insn.is_direct()).map(|insn| insn.target);
    let taken =
        code.operands.iter().filter(|operand| operand.usage != Usage::Page).map(|operand| operand.target);
    let cases =
        graph.tables.iter().flat_map(|table| table.targets.iter().flatten()).map(|&id| graph[id].range.start);
    let cases = cases.chain(graph.tables.iter().flat_map(|table| table.old_targets.iter().copied()));
    let pads = graph.pads.iter().map(|pad| pad.0);
    let listed = function.guessed_targets.iter().chain(&function.markers).chain(&entries).copied();
    let mut targets: Vec<u64> =
        branches.chain(taken).chain(cases).chain(pads).chain(listed).filter(is_near).collect();
    targets.sort_unstable();
    targets
}

/// A jump that is not understood, in a function that takes one of its own labels, may add any distance to that.
/// Without a prologue, the entry can be such a label.
fn may_jump_anywhere(program: &Program, graph: &Graph) -> bool {
    let function = program.function(graph.function);
    let is_unknown_jump = |block: &Block| {
        matches!(block.exit, Exit::Leave)
            && graph.insns(block).next_back().is_some_and(|last| last.flow == Flow::IndirectJump)
    };
    let is_other_label = |operand: &Operand| {
        operand.usage != Usage::Page
            && function.contains(operand.target)
            && graph.tables.iter().all(|table| table.base != operand.target)
    };
    graph.blocks.iter().any(is_unknown_jump) && graph.code.operands.iter().any(is_other_label)
}
