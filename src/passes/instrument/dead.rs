//! Which registers and flags are dead before each instruction of a function.

use crate::arch::{Effects, Flow, Insn, Registers};
use crate::ir::{Block, BlockId, Destination, Exit, Graph};
use crate::program::Program;
use crate::runtime::Runtime;

/// How code maps the registers that are dead after it to those that are dead before it.
#[derive(Clone, Copy)]
struct Passage {
    /// Dead before it in any case.
    frees: Registers,
    /// Dead before it if dead after it.
    spares: Registers,
}

impl Passage {
    const EMPTY: Passage = Passage { frees: Registers::NONE, spares: Registers::ALL };

    fn apply(self, after: Registers) -> Registers {
        self.frees | (after & self.spares)
    }

    fn then(self, next: Passage) -> Passage {
        Passage { frees: self.apply(next.frees), spares: self.spares & next.spares }
    }
}

pub struct Dead {
    /// By instruction index.
    passages: Vec<Passage>,
    /// By block: at its start, and after its last step.
    at_start: Vec<Registers>,
    after_steps: Vec<Registers>,
    /// By block: what its landing pads do not need, should an instruction fault.
    unwound: Vec<Registers>,
}

impl Dead {
    pub fn new(program: &Program, runtime: &Runtime, graph: &Graph) -> Dead {
        let passage = |(insn, effects): (&Insn, Effects)| {
            let (frees, spares) = (effects.writes - effects.reads, Registers::ALL - effects.reads);
            match insn.flow {
                Flow::Next | Flow::Nop | Flow::Mark | Flow::Jump | Flow::Branch => Passage { frees, spares },
                Flow::Call => {
                    Passage { frees: frees | runtime.dead_at(program, insn.target), spares: Registers::NONE }
                }
                Flow::Trap | Flow::IndirectCall | Flow::IndirectJump | Flow::Return => {
                    Passage { frees, spares: Registers::NONE }
                }
            }
        };
        let effects = program.arch.effects(program.image, &graph.code.insns);
        let passages: Vec<Passage> = graph.code.insns.iter().zip(effects).map(passage).collect();
        let all = vec![Registers::ALL; graph.blocks.len()];
        let mut dead = Dead { passages, at_start: all.clone(), after_steps: all.clone(), unwound: all };
        let bodies: Vec<Passage> = graph
            .blocks
            .iter()
            .map(|block| dead.of_steps(block).fold(Passage::EMPTY, Passage::then))
            .collect();
        // A long jump's own scratch register does not count: the jump may come out short.
        let exits: Vec<Registers> = graph
            .blocks
            .iter()
            .map(|block| {
                block
                    .terminator
                    .and_then(|insn| graph.code.index_of(insn.address))
                    .map_or(Registers::ALL, |index| dead.passages[index].spares)
            })
            .collect();

        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for id in graph.ids().rev() {
                let (block, index) = (&graph[id], id.index());
                let onward = match block.exit {
                    Exit::Goto(_) | Exit::Branch { .. } => Registers::ALL,
                    _ => Registers::NONE,
                };
                let onward = block
                    .exit
                    .direct_edges()
                    .fold(onward, |all, edge| all & dead.at(program, runtime, edge.to));
                dead.unwound[index] = graph
                    .pads_of(block)
                    .fold(Registers::ALL, |all, (_, pad)| all & dead.at_start[pad.index()]);
                dead.after_steps[index] = onward & exits[index];
                let at_start = bodies[index].apply(dead.after_steps[index]) & dead.unwound[index];
                has_changed |= std::mem::replace(&mut dead.at_start[index], at_start) != at_start;
            }
        }
        dead
    }

    fn of_steps<'b>(&'b self, block: &'b Block) -> impl DoubleEndedIterator<Item = Passage> + 'b {
        block.steps.iter().filter_map(|step| Some(self.passages[step.input()?]))
    }

    pub fn at(&self, program: &Program, runtime: &Runtime, to: Destination) -> Registers {
        match to {
            Destination::Block(id) => self.at_start[id.index()],
            Destination::Outside(address) => runtime.dead_at(program, address),
        }
    }

    /// Before each step of a block, and after the last.
    pub fn within(&self, graph: &Graph, id: BlockId) -> Vec<Registers> {
        let mut all = vec![self.after_steps[id.index()]; graph[id].steps.len() + 1];
        for (index, passage) in (0..all.len() - 1).rev().zip(self.of_steps(&graph[id]).rev()) {
            all[index] = passage.apply(all[index + 1]);
        }
        all.iter_mut().for_each(|dead| *dead = *dead & self.unwound[id.index()]);
        all
    }

    /// Whether the instruction at an index overwrites some register.
    pub fn defines(&self, insn: usize) -> bool {
        !self.passages[insn].frees.is_empty()
    }
}
