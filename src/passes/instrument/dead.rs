//! Which registers and flags are dead before each instruction of a function.

use super::passage::Passage;
use crate::arch::Registers;
use crate::ir::{Block, BlockId, Destination, Exit, Graph, Step};
use crate::program::Program;
use crate::runtime::Runtime;

pub struct Dead {
    /// By instruction index.
    passages: Vec<Passage>,
    before: Vec<Registers>,
    /// By block: at its start, and after its last step.
    at_start: Vec<Registers>,
    after_steps: Vec<Registers>,
    /// By block: what its landing pads do not need, should an instruction fault.
    unwound: Vec<Registers>,
}

impl Dead {
    pub fn new(program: &Program, runtime: &Runtime, graph: &Graph, passages: Vec<Passage>) -> Dead {
        let all = vec![Registers::ALL; graph.blocks.len()];
        let before = vec![Registers::NONE; passages.len()];
        let mut dead =
            Dead { passages, before, at_start: all.clone(), after_steps: all.clone(), unwound: all };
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
        graph.ids().for_each(|id| dead.fill_in(graph, id));
        dead
    }

    fn fill_in(&mut self, graph: &Graph, id: BlockId) {
        let mut dead = self.after_steps[id.index()];
        for insn in graph[id].steps.iter().rev().filter_map(Step::input) {
            dead = self.passages[insn].apply(dead);
            self.before[insn] = dead;
        }
    }

    fn of_steps<'b>(&'b self, block: &'b Block) -> impl Iterator<Item = Passage> + 'b {
        block.steps.iter().filter_map(|step| Some(self.passages[step.input()?]))
    }

    pub fn at(&self, program: &Program, runtime: &Runtime, to: Destination) -> Registers {
        match to {
            Destination::Block(id) => self.at_start[id.index()],
            Destination::Outside(address) => runtime.dead_at(program, address),
        }
    }

    /// Before the step at a position of a block, or after the last.
    pub fn within(&self, graph: &Graph, id: BlockId, position: usize) -> Registers {
        let insn = graph[id].steps.get(position).and_then(Step::input);
        insn.map_or(self.after_steps[id.index()], |insn| self.before[insn]) & self.unwound[id.index()]
    }

    /// Whether the instruction at an index overwrites some register.
    pub fn defines(&self, insn: usize) -> bool {
        !self.passages[insn].frees.is_empty()
    }
}
