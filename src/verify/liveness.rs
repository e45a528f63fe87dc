//! Whether the old code needs the value of a register that the new code overwrites.
//!
//! No calling convention can answer that. A compiler that sees both sides of a call keeps values in any register
//! that the callee leaves alone, and an outlined function may be entered with all registers live. So the search
//! follows every path until the register is overwritten: into calls, back out of them, and from a function's own
//! return to each of its callers.

use std::collections::VecDeque;

use foldhash::HashSet;

use super::callers::{Callers, FunctionStart};
use super::isa::{Flow, Insn, InsnDecoder, Registers, each_register};
use super::rewrite::Rewrite;

/// How many instructions one search reads, and how many more for each direct caller of its function.
const BUDGET: usize = 2048;
const BUDGET_FOR_CALLER: usize = 64;

/// Later ones are graver.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Every path overwrites it first.
    Dead,
    /// Some path is too long, or meets an instruction that capstone does not know.
    Unknown,
    /// No path is seen to read it, but some lead where no search can follow.
    Escapes,
    Read,
}

/// Where the code on a path returns to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Caller {
    /// To any caller of a function.
    AnyOf(FunctionStart),
    /// To the end of a call that the path has made. `outer` is the index of its own caller.
    Known { end: u64, link: Registers, outer: usize },
}

struct Exploration<'e> {
    rewrite: &'e Rewrite<'e>,
    all_callers: &'e Callers<'e>,
    /// Each path has an index into this.
    callers: Vec<Caller>,
    /// The nearest instructions come first.
    pending: VecDeque<(u64, usize)>,
    seen: HashSet<(u64, Caller)>,
    /// The functions whose callers have been added, each with the register that it returned through.
    left: HashSet<(FunctionStart, Registers)>,
    budget: usize,
    need: Need,
}

/// The gravest answer for any of `registers`.
pub fn at(
    rewrite: &Rewrite,
    all_callers: &Callers,
    decoder: &mut dyn InsnDecoder,
    start: u64,
    registers: Registers,
) -> Need {
    let search = |register| {
        let (callers, pending) = (vec![Caller::AnyOf(all_callers.function_at(start))], [(start, 0)].into());
        let (seen, left) = Default::default();
        Exploration { rewrite, all_callers, callers, pending, seen, left, budget: BUDGET, need: Need::Dead }
            .run(decoder, register)
    };
    each_register(registers).map(search).max().unwrap_or(Need::Dead)
}

impl Exploration<'_> {
    fn run(mut self, decoder: &mut dyn InsnDecoder, register: Registers) -> Need {
        while let Some((address, caller)) = self.pending.pop_front() {
            if !self.seen.insert((address, self.callers[caller])) {
                continue;
            }
            let insn = decoder.decode(self.rewrite.images.old, address);
            match insn.flow {
                _ if insn.reads & register != 0 => return Need::Read,
                _ if (insn.writes | insn.scratch) & register != 0 => {}
                _ if self.seen.len() > self.budget => return self.need.max(Need::Unknown),
                Flow::Next | Flow::Nop | Flow::Mark | Flow::Probe => {
                    self.pending.push_back((insn.end(), caller))
                }
                Flow::Jump => self.pending.push_back((insn.target, caller)),
                Flow::Branch => self.pending.extend([(insn.target, caller), (insn.end(), caller)]),
                Flow::Call => {
                    self.go(insn.target, Caller::Known { end: insn.end(), link: insn.writes, outer: caller })
                }
                Flow::Return | Flow::IndirectJump => self.leave(&insn, caller),
                Flow::Unknown => self.need = self.need.max(Need::Unknown),
                Flow::Trap | Flow::IndirectCall => self.need = Need::Escapes,
            }
        }
        self.need
    }

    fn go(&mut self, address: u64, caller: Caller) {
        self.pending.push_back((address, self.callers.len()));
        self.callers.push(caller);
    }

    /// An indirect jump is a return if it goes through the link register of a call.
    fn leave(&mut self, exit: &Insn, caller: usize) {
        let undoes = |link: Registers| exit.flow == Flow::Return || exit.reads == link;
        // A call that ends its function does not come back.
        let tiles = &self.rewrite.tiles;
        match self.callers[caller] {
            Caller::Known { end, link, outer } if undoes(link) => {
                self.pending.extend((!tiles.ends_at(end)).then_some((end, outer)));
            }
            Caller::Known { .. } => self.need = Need::Escapes,
            Caller::AnyOf(function) if self.left.insert((function, exit.reads)) => {
                let mut incoming = self.all_callers.of(function);
                incoming.calls.retain(|call| undoes(call.link));
                if incoming.is_open || incoming.calls.is_empty() {
                    self.need = Need::Escapes;
                }
                self.budget += if caller == 0 { BUDGET_FOR_CALLER * incoming.calls.len() } else { 0 };
                for call in incoming.calls.iter().filter(|call| !tiles.ends_at(call.end)).take(self.budget) {
                    self.go(call.end, Caller::AnyOf(self.all_callers.function_at(call.end)));
                }
            }
            Caller::AnyOf(_) => {}
        }
    }
}
