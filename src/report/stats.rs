//! What the profiled run executes under a layout, in the terms of BOLT's dyno-stats. The figures cover the
//! functions that moved, and are derived from the profile's counts.

use serde::Serialize;

use crate::arch::{Flow, Insn, Transfer};
use crate::elf::Section;
use crate::ir::{Exit, Graph};
use crate::layout::{Body, Content, DataAddresses, Layout};
use crate::program::Program;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Stats {
    executed_instructions: u64,
    executed_branches: u64,
    taken_branches: u64,
    executed_forward_branches: u64,
    taken_forward_branches: u64,
    executed_backward_branches: u64,
    taken_backward_branches: u64,
    executed_unconditional_branches: u64,
    calls: u64,
    indirect_calls: u64,
}

fn add(total: &mut u64, count: u64) {
    *total = total.saturating_add(count);
}

impl Stats {
    pub fn instructions(&self) -> u64 {
        self.executed_instructions
    }

    /// What no layout changes: everything but direct transfers.
    pub fn of_blocks(program: &Program, graph: &Graph) -> Stats {
        // The PLT is left out of the input's figures too.
        let is_in_plt = |insn: &Insn| {
            !graph.borrowed.is_empty()
                && !insn.is_call()
                && program.image.section_at(insn.address).is_some_and(Section::is_plt)
        };
        let mut stats = Stats::default();
        for block in graph.blocks.iter().filter(|block| block.count > 0 && block.replacement.is_none()) {
            for insn in graph.insns(block).filter(|insn| insn.flow != Flow::Call && !is_in_plt(insn)) {
                add(&mut stats.executed_instructions, block.count);
                if insn.flow == Flow::IndirectCall {
                    add(&mut stats.calls, block.count);
                    add(&mut stats.indirect_calls, block.count);
                }
            }
        }
        stats
    }

    /// For a graph that no pass has touched.
    pub fn of_input(program: &Program, graph: &Graph) -> Stats {
        let mut stats = Stats::of_blocks(program, graph);
        for block in graph.blocks.iter().filter(|block| block.count > 0) {
            let taken = match block.exit {
                Exit::Branch { taken, .. } => taken.count,
                _ => block.count,
            };
            for insn in graph.insns(block).filter(|insn| insn.flow == Flow::Call).chain(&block.terminator) {
                let transfer = program.arch.transfer(program.image.bytes_in(insn.range()));
                stats.add_transfer(
                    program,
                    transfer,
                    insn.len.into(),
                    insn.target > insn.address,
                    block.count,
                    taken,
                );
            }
            let kept_end = graph.insns(block).next_back().map_or(block.range.start, |insn| insn.end());
            let padding =
                graph.code.insns[graph.code.insns.partition_point(|insn| insn.address < kept_end)..].iter();
            let count =
                padding.take_while(|insn| insn.address < block.range.end && insn.flow == Flow::Nop).count();
            add(&mut stats.executed_instructions, block.count.saturating_mul(count as u64));
        }
        stats
    }

    /// The direct transfers of a body in their final form.
    pub fn of_transfers(program: &Program, layout: &Layout, body: &Body) -> Stats {
        let mut stats = Stats::default();
        for weight in &body.weights {
            let item = body.item_at(weight.position);
            if let Content::Transfer { transfer, target, .. } = item.content {
                let is_forward = layout.addresses.resolve(&DataAddresses::default(), body, target)
                    > Some(body.part_at(weight.position).address_of(item));
                stats.add_transfer(
                    program,
                    transfer,
                    item.size as usize,
                    is_forward,
                    weight.executed,
                    weight.taken,
                );
            }
        }
        stats
    }

    fn add_transfer(
        &mut self,
        program: &Program,
        transfer: Transfer,
        size: usize,
        is_forward: bool,
        executed: u64,
        taken: u64,
    ) {
        let cost = program.arch.cost(transfer, size);
        match transfer {
            Transfer::Branch(_) if cost.detours => {
                self.add_branch(true, executed, executed.saturating_sub(taken));
                self.add_jump(taken, cost.instructions - 1);
            }
            Transfer::Branch(_) => self.add_branch(is_forward, executed, taken),
            Transfer::Jump | Transfer::UnmarkedJump => self.add_jump(executed, cost.instructions),
            Transfer::Call(_) => {
                add(&mut self.calls, executed);
                add(&mut self.executed_instructions, executed.saturating_mul(cost.instructions.into()));
            }
        }
    }

    fn add_branch(&mut self, is_forward: bool, executed: u64, taken: u64) {
        add(&mut self.executed_instructions, executed);
        add(&mut self.executed_branches, executed);
        add(&mut self.taken_branches, taken);
        add(
            if is_forward {
                &mut self.executed_forward_branches
            } else {
                &mut self.executed_backward_branches
            },
            executed,
        );
        add(
            if is_forward { &mut self.taken_forward_branches } else { &mut self.taken_backward_branches },
            taken,
        );
    }

    fn add_jump(&mut self, executed: u64, instructions: u8) {
        add(&mut self.executed_instructions, executed.saturating_mul(instructions.into()));
        add(&mut self.executed_branches, executed);
        add(&mut self.taken_branches, executed);
        add(&mut self.executed_unconditional_branches, executed);
    }

    fn fields(&mut self) -> [&mut u64; 10] {
        [
            &mut self.executed_instructions,
            &mut self.executed_branches,
            &mut self.taken_branches,
            &mut self.executed_forward_branches,
            &mut self.taken_forward_branches,
            &mut self.executed_backward_branches,
            &mut self.taken_backward_branches,
            &mut self.executed_unconditional_branches,
            &mut self.calls,
            &mut self.indirect_calls,
        ]
    }

    pub fn times(mut self, share: f64) -> Stats {
        self.fields().into_iter().for_each(|count| *count = (*count as f64 * share) as u64);
        self
    }

    pub fn plus(mut self, mut other: Stats) -> Stats {
        self.fields().into_iter().zip(other.fields()).for_each(|(total, count)| add(total, *count));
        self
    }
}
