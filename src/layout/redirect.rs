//! Writes a jump to the copy over each entry of old code that stays.
//!
//! The jump may be longer than the first instruction. The others that it covers must then be reached in no way but
//! through the entry, so it ends before the first address that anything else leads to. If it does not fit there, the
//! entry is left alone: calls from other copies still go to the copy, and pointers to the old code.

use super::{Body, Fate, home};
use crate::arch::{Flow, Usage};
use crate::ir::{Exit, Graph};
use crate::program::{Entry, Program};

/// No jump, with its landing mark, is longer.
const LONGEST_JUMP: u64 = 16;

pub(super) fn entries(program: &Program, graph: &Graph, body: &mut Body) {
    let entries = program.function(graph.function).entries.iter();
    body.stubs = entries
        .map(|entry| home::stub(program, graph, entry, entry.address..end_of_room(program, graph, entry)))
        .collect();
    body.stubs.sort_by_key(|stub| stub.address);
    body.fate = Fate::Redirected;
}

fn end_of_room(program: &Program, graph: &Graph, entry: &Entry) -> u64 {
    let (function, code) = (program.function(graph.function), &graph.code);
    let first = code.index_of(entry.address).expect("an entry starts an instruction");
    let window = entry.address + 1..entry.address + LONGEST_JUMP;

    // What follows a return or a jump is not reached from the entry. Only padding that nothing names is free there.
    let mut last = &code.insns[first];
    for insn in code.insns[first + 1..].iter().take_while(|insn| insn.address < window.end) {
        if !last.continues() || last.flow == Flow::Trap || insn.address != last.end() {
            break;
        }
        last = insn;
    }
    let fragment = program.fragment_at(entry.address).expect("an entry lies in a fragment");
    let has_free_padding = last.end() == fragment.range.end && !function.may_be_entered_unseen;
    let end = if has_free_padding { fragment.padded_end } else { last.end() };

    let branches = code.insns.iter().filter(|insn| insn.is_direct()).map(|insn| insn.target);
    let taken = code.operands.iter().map(|operand| operand.target);
    let cases =
        graph.tables.iter().flat_map(|table| table.targets.iter().flatten()).map(|&id| graph[id].range.start);
    let pads = graph.pads.iter().map(|pad| pad.0);
    let others = function.entries.iter().map(|other| other.address);
    let named = branches.chain(taken).chain(cases).chain(pads).chain(others);
    let named = named.chain(function.guessed_targets.iter().chain(&function.markers).copied());
    let end = named.filter(|address| window.contains(address)).fold(end, u64::min);

    // A jump that adds a distance to a label could lead anywhere in the function.
    let takes_label = code.operands.iter().any(|operand| {
        operand.target > entry.address && function.contains(operand.target) && operand.usage != Usage::Page
    });
    let jumps_anywhere = graph.blocks.iter().any(|block| {
        matches!(block.exit, Exit::Leave)
            && graph.insns(block).next_back().is_some_and(|last| last.flow == Flow::IndirectJump)
    });
    if takes_label && jumps_anywhere && graph.tables.is_empty() {
        end.min(code.insns[first].end())
    } else {
        end
    }
}
