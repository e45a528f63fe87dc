//! What an instruction does to the set of dead registers.

use crate::arch::{Flow, Insn, RegisterUse, Registers};
use crate::program::Program;
use crate::runtime::Runtime;

/// How code maps the registers that are dead after it to those that are dead before it.
#[derive(Clone, Copy)]
pub struct Passage {
    /// Dead before it in any case.
    pub frees: Registers,
    /// Dead before it if dead after it.
    pub spares: Registers,
}

impl Passage {
    pub const EMPTY: Passage = Passage { frees: Registers::NONE, spares: Registers::ALL };

    pub fn apply(self, after: Registers) -> Registers {
        self.frees | (after & self.spares)
    }

    pub fn then(self, next: Passage) -> Passage {
        Passage { frees: self.apply(next.frees), spares: self.spares & next.spares }
    }
}

pub fn of_each(program: &Program, runtime: &Runtime, insns: &[Insn]) -> Vec<Passage> {
    let passage = |(RegisterUse { reads, writes }, insn): (_, &Insn)| match insn.flow {
        // A call may come out in another form than it had, and so does not count as writing anything.
        Flow::Call => Passage { frees: runtime.dead_at(program, insn.target), spares: Registers::NONE },
        Flow::Next | Flow::Nop | Flow::Mark | Flow::Jump | Flow::Branch => {
            Passage { frees: writes - reads, spares: Registers::ALL - reads }
        }
        _ => Passage { frees: writes - reads, spares: Registers::NONE },
    };
    program.arch.register_uses(program.image, insns).into_iter().zip(insns).map(passage).collect()
}
