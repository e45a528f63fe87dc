//! Finds registers that new code may clobber, by reading ahead in the input.
//!
//! The search follows calls and tail calls and stops at returns, so it needs no calling convention: a
//! register is dead only if every path overwrites it before reading it.

use arrayvec::ArrayVec;

use super::{BlockId, Graph};
use crate::arch::{Flow, Register, Registers};
use crate::program::Program;

/// How many instructions one search reads.
const BUDGET: usize = 192;

#[derive(Clone, Copy, Debug)]
pub struct Liveness {
    pub dead: Registers,
    /// Not seen to be read, though some path ended before it was overwritten.
    pub unread: Registers,
}

impl Liveness {
    /// What becomes of `candidates` from the instruction at `address` on.
    pub fn at(program: &Program, address: u64, candidates: Registers) -> Liveness {
        Liveness::search(program, address, candidates, false)
    }

    /// The same, except that it may stop at the first dead register. Most code soon overwrites one.
    fn of_any(program: &Program, address: u64, candidates: Registers) -> Liveness {
        Liveness::search(program, address, candidates, true)
    }

    fn search(program: &Program, address: u64, candidates: Registers, takes_any: bool) -> Liveness {
        let mut found = Liveness { dead: candidates, unread: candidates };
        // The start of each path, and the registers that still hold their first value there.
        let mut paths = ArrayVec::<(u64, Registers), 32>::from_iter([(address, candidates)]);
        let (mut next, mut budget) = (0, BUDGET);
        while let Some(&(mut address, mut open)) = paths.get(next) {
            next += 1;
            let mut bytes = program.image.bytes_from(address);
            let successors = loop {
                open = open & found.unread;
                if open.is_empty() || budget == 0 || bytes.is_empty() {
                    break None;
                }
                budget -= 1;
                let (insn, effects) = program.arch.describe(bytes, address);
                found.unread = found.unread - (open & effects.reads);
                let overwritten = open & found.unread & effects.writes;
                // Until the first path forks, what holds on it holds on all.
                if takes_any && next == 1 && !overwritten.is_empty() {
                    return Liveness { dead: overwritten, unread: overwritten };
                }
                open = open - effects.writes;
                match insn.flow {
                    Flow::Next | Flow::Nop | Flow::Mark => {}
                    Flow::Jump | Flow::Call => break Some([Some(insn.target), None]),
                    Flow::Branch => break Some([Some(insn.end()), Some(insn.target)]),
                    Flow::Trap | Flow::IndirectCall | Flow::IndirectJump | Flow::Return => break None,
                }
                (address, bytes) = (insn.end(), bytes.get(insn.len.into()..).unwrap_or_default());
            };
            let mut follow = |target: u64| {
                let is_covered =
                    paths.iter().any(|&(start, known)| start == target && (open - known).is_empty());
                is_covered || paths.try_push((target, open)).is_ok()
            };
            if !successors.is_some_and(|targets| targets.into_iter().flatten().all(&mut follow)) {
                found.dead = found.dead - open;
            }
        }
        Liveness { dead: found.dead & found.unread, ..found }
    }

    /// A register that a long jump to a block can go through.
    pub fn scratch_for_block(program: &Program, graph: &Graph, id: BlockId) -> Option<Register> {
        let (facts, address) = (program.arch.facts(), graph[id].code_address());
        let row = graph.unwind.as_ref().and_then(|unwind| unwind.rows.at(graph[id].range.start));
        let is_saved = |register: &Register| {
            row.is_some_and(|row| row.state.has_saved(gimli::Register(register.0.into())))
        };
        let saved = facts.jump_scratch_once_saved.iter().filter(is_saved).collect();
        Liveness::of_any(program, address, facts.jump_scratch | saved).dead.first()
    }

    /// Likewise for a jump to a function, on the way to which the ABI sets a register or two aside.
    pub fn scratch_for_function(program: &Program, address: u64) -> Option<Register> {
        let facts = program.arch.facts();
        let found = Liveness::of_any(program, address, facts.jump_scratch);
        found.dead.first().or((found.unread & facts.linkage_scratch).first())
    }
}
