//! Puts a PLT entry's instructions in place of a call to it, with a call for its jump.
//!
//! The call still goes through the entry's slot in the GOT. So interposition, IFUNC and lazy binding, for which
//! the slot first leads to the resolver, all work as they did.

use super::Price;
use super::inline::can_borrow;
use crate::arch::{Code, Flow, Insn, Operand};
use crate::ir::{Borrowed, Graph, Step};
use crate::program::Program;

const LONGEST_ENTRY: u64 = 32;

pub fn run(program: &Program, price: Price, graph: &mut Graph) {
    for id in graph.ids() {
        let count = graph[id].count as f64;
        for index in (0..graph[id].steps.len()).rev() {
            let Some((call, own_call)) = graph.call_in(&graph[id].steps[index]) else { continue };
            let Some(entry) =
                read_entry(program, call.target).filter(|_| program.makes_plain_call(&own_call))
            else {
                continue;
            };
            let size: u64 = entry.iter().map(|(insn, _)| u64::from(insn.len)).sum();
            if price.is_worth(count, size.saturating_sub(own_call.len.into())) {
                let (origin, frame) = (graph.origin(&graph[id].steps[index]), graph[id].steps[index].frame);
                let borrow = |(insn, operand): (Insn, _)| {
                    let origin = if insn.is_call() { origin } else { origin.as_new() };
                    graph.borrow(Borrowed::new(insn, operand, origin), frame)
                };
                let steps: Vec<Step> = entry.into_iter().map(borrow).collect();
                graph[id].steps.remove(index);
                graph[id].steps.insert_from_slice(index, &steps);
            }
        }
    }
}

/// The instructions of the entry at `address`, if there is one and all that it does is find its target.
fn read_entry(program: &Program, address: u64) -> Option<Vec<(Insn, Option<Operand>)>> {
    let section = program.image.section_at(address).filter(|section| section.is_plt())?;
    let (mut code, mut entry) = (Code::default(), Vec::new());
    program.arch.decode(program.image, address..section.range().end.min(address + LONGEST_ENTRY), &mut code);
    for insn in code.insns.iter().filter(|insn| !matches!(insn.flow, Flow::Mark | Flow::Nop)) {
        let operands = &code.operands[code.operands_of(insn.address)];
        can_borrow(program, insn, program.image.bytes_in(insn.range()), operands).then_some(())?;
        if insn.flow == Flow::IndirectJump {
            entry.push((Insn { flow: Flow::IndirectCall, ..*insn }, operands.first().copied()));
            return Some(entry);
        }
        entry.push((Some(*insn).filter(|insn| insn.flow == Flow::Next)?, operands.first().copied()));
    }
    None
}
