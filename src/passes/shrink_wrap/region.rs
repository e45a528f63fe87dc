//! Finds the blocks that a fast path can have, and what each of their instructions does to the frame.
//!
//! While a register is saved, its name stands for a *variable*, which may live in any register. The register itself then
//! only has to hold its first value again in the end.

use std::rc::Rc;

use super::frame::{Frame, SlotDepths};
use crate::arch::{Effects, Facts, Flow, FrameOp, Insn, Operand, Register, Registers, Slots};
use crate::base::sorted::overlapping;
use crate::ir::{Block, BlockId, Destination, Exit, Graph, Step, StepKind};
use crate::program::Program;
use crate::unwind::Unwind;

const MOST_BLOCKS: usize = 48;
const MOST_STEPS: usize = 400;
/// One instruction steps over this much on every ISA, and no stack probe lies within it.
const DEEPEST: i64 = 2032;

#[derive(Clone, Copy)]
pub enum Action {
    /// It does nothing but change the frame.
    Reshape,
    Save(Registers),
    Restore(Registers),
    /// Gives up the slot of a register, which stays as it is.
    Release(Register),
    Copy {
        to: Register,
        from: Register,
    },
    SetFramePointer,
    Compute {
        reads: Registers,
        writes: Registers,
        clobbers: Registers,
        uses_stack: bool,
    },
}

#[derive(Clone, Copy)]
pub struct Line {
    pub step: Step,
    pub before: Frame,
    pub action: Action,
}

#[derive(Clone)]
pub struct ReadBlock {
    pub id: BlockId,
    pub lines: Rc<[Line]>,
    pub start: Frame,
    pub end: Frame,
    /// What its branch reads.
    pub tested: Registers,
    /// For each of its edges.
    pub ways: Vec<Way>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// To the region's block with this index.
    Within(usize),
    SideExit(BlockId),
    TailCall(u64),
}

/// The entry comes first. Each block can be reached from it, and leads out of the function.
#[derive(Clone)]
pub struct Region {
    pub blocks: Vec<ReadBlock>,
    pub slots: SlotDepths,
}

struct Reader<'r> {
    program: &'r Program<'r>,
    graph: &'r Graph,
    slots: SlotDepths,
    /// The registers whose pushes only take room.
    padding: Registers,
}

impl Line {
    pub fn uses_stack(&self) -> bool {
        matches!(self.action, Action::Compute { uses_stack: true, .. })
    }
}

impl ReadBlock {
    pub fn uses_stack(&self) -> bool {
        self.lines.iter().any(Line::uses_stack)
    }

    pub fn leaves(&self) -> bool {
        self.ways.is_empty() || self.ways.iter().any(|way| matches!(way, Way::TailCall(_)))
    }

    pub fn successors(&self) -> impl Iterator<Item = usize> {
        self.ways.iter().filter_map(|way| if let Way::Within(index) = *way { Some(index) } else { None })
    }
}

impl Region {
    pub fn read(program: &Program, graph: &Graph, may_take: impl Fn(BlockId) -> bool) -> Option<Region> {
        let (function, entry) = (program.function(graph.function), graph.entries[0]);
        let is_ordinary = graph.unwind.as_ref().is_none_or(|unwind| {
            unwind.is_ordinary() && unwind.has_no_frame_at(program.frames, function.address())
        });
        (is_ordinary
            && function.entries.len() == 1
            && function.markers.is_empty()
            && graph.alterations.has_room())
        .then_some(())?;
        let has_pairs = graph.code.has_pairs();
        let candidates = reachable(graph, |id| may_take(id) && can_copy(graph, &graph[id], has_pairs))?;

        let padding = padding(program, graph);
        let mut reader = Reader { program, graph, slots: SlotDepths::default(), padding };
        let (mut blocks, mut pending, mut next) = (Vec::new(), vec![(entry, Frame::default())], 0);
        while let Some(&(id, start)) = pending.get(next) {
            next += 1;
            let Some(block) = reader.block(id, start) else { continue };
            for to in graph[id].exit.edges().filter_map(|edge| edge.to.block()) {
                if candidates.contains(&to) && pending.iter().all(|known| known.0 != to) {
                    pending.push((to, block.end));
                }
            }
            blocks.push(block);
        }
        let starts: Vec<_> = blocks.iter().map(|block| (block.id, block.start)).collect();
        for block in &mut blocks {
            let within = |to| starts.iter().position(|&start| start == (to, block.end)).map(Way::Within);
            let way = |to| match to {
                Destination::Block(to) => within(to).unwrap_or(Way::SideExit(to)),
                Destination::Outside(address) => Way::TailCall(address),
            };
            block.ways = graph[block.id].exit.edges().map(|edge| way(edge.to)).collect();
        }
        Region { blocks, slots: reader.slots }.without(|_| false)
    }

    /// `None` if no way from the entry out of the function is left.
    pub fn without(&self, is_dropped: impl Fn(&ReadBlock) -> bool) -> Option<Region> {
        let allowed: Vec<bool> = self.blocks.iter().map(|block| !is_dropped(block)).collect();
        let mut leads_out = vec![false; allowed.len()];
        while let Some(index) = (0..allowed.len()).rev().find(|&index| {
            let block = &self.blocks[index];
            allowed[index]
                && !leads_out[index]
                && (block.leaves() || block.successors().any(|to| leads_out[to]))
        }) {
            leads_out[index] = true;
        }
        let (mut order, mut next) = (leads_out.first()?.then_some(vec![0])?, 0);
        while let Some(&index) = order.get(next) {
            next += 1;
            for to in self.blocks[index].successors().filter(|&to| leads_out[to]) {
                order.extend(Some(to).filter(|to| !order.contains(to)));
            }
        }
        let renumber = |way: &Way| match *way {
            Way::Within(to) => order
                .iter()
                .position(|&index| index == to)
                .map_or(Way::SideExit(self.blocks[to].id), Way::Within),
            other => other,
        };
        let keep = |block: &ReadBlock| ReadBlock {
            ways: block.ways.iter().map(renumber).collect(),
            ..block.clone()
        };
        Some(Region {
            blocks: order.iter().map(|&index| keep(&self.blocks[index])).collect(),
            slots: self.slots.clone(),
        })
    }

    pub fn lines(&self) -> impl Iterator<Item = &Line> {
        self.blocks.iter().flat_map(|block| block.lines.iter())
    }

    pub fn uses_stack(&self) -> bool {
        self.blocks.iter().any(ReadBlock::uses_stack)
    }

    /// If not, only side exits have to set it.
    pub fn reads_frame_pointer(&self, facts: &Facts) -> bool {
        self.lines().any(|line| match line.action {
            Action::Compute { reads, .. } => {
                line.before.pointer.is_some() && reads.contains(facts.frame_pointer())
            }
            _ => false,
        })
    }

    /// The saves that could stay, to make room for variables. Profilers follow a frame pointer, so that holds none.
    pub fn keepable(&self, facts: &Facts) -> impl Iterator<Item = Register> + use<> {
        let has_frame_pointer = self.lines().any(|line| matches!(line.action, Action::SetFramePointer));
        let reserved = if has_frame_pointer { facts.frame_pointer().into() } else { Registers::NONE };
        self.slots.in_order(self.slots.registers() & (facts.preserved - reserved)).into_iter()
    }
}

/// The nearest blocks that the entry leads to. `None` if none of them leaves the function.
fn reachable(graph: &Graph, may_take: impl Fn(BlockId) -> bool) -> Option<Vec<BlockId>> {
    let mut found = may_take(graph.entries[0]).then(|| vec![graph.entries[0]])?;
    let mut steps = graph[graph.entries[0]].steps.len();
    // Those that ran get the room first.
    for least_count in [1, 0] {
        let mut next = 0;
        while let Some(&id) = found.get(next) {
            next += 1;
            for to in graph[id].exit.edges().filter_map(|edge| edge.to.block()) {
                let has_room = found.len() < MOST_BLOCKS && steps + graph[to].steps.len() <= MOST_STEPS;
                if has_room && graph[to].count >= least_count && !found.contains(&to) && may_take(to) {
                    steps += graph[to].steps.len();
                    found.push(to);
                }
            }
        }
    }
    let leaves = |id: &BlockId| {
        let block = &graph[*id];
        (block.count > 0 || graph[graph.entries[0]].count == 0)
            && (matches!(block.exit, Exit::Leave) || block.exit.edges().any(|edge| edge.to.block().is_none()))
    };
    (steps <= MOST_STEPS && found.iter().any(leaves)).then_some(found)
}

fn can_copy(graph: &Graph, block: &Block, has_pairs: bool) -> bool {
    let can_copy = |step: &Step| {
        let can_move = match graph.operands(step) {
            [] => true,
            [Operand { anchor, is_short, .. }] => !is_short && (*anchor == 0 || !has_pairs),
            _ => false,
        };
        let insn = graph.insn(step).filter(|_| !matches!(step.kind, StepKind::Edited(..)));
        can_move && insn.is_some_and(|insn| !insn.may_not_return())
    };
    !matches!(block.exit, Exit::Unreachable | Exit::Dispatch { .. })
        && !block.is_glued
        && block.steps.iter().all(can_copy)
        && graph.tables.iter().all(|table| table.base != block.range.start)
        && graph.pads_of(block).next().is_none()
        && graph.labels.binary_search_by_key(&block.range.start, |label| label.0).is_err()
        && overlapping(&graph.code.atomics, &block.range, |range| range).is_empty()
}

/// Compilers align the stack with a push. It is one of those if nothing else in the function can get at its value.
fn padding(program: &Program, graph: &Graph) -> Registers {
    let (arch, facts) = (program.arch, program.arch.facts());
    let op = |address| arch.frame_op(program.image.bytes_from(address));
    let is_pushed = || {
        let mut pushes = graph.code.insns.iter().filter(|insn| insn.len == 1 && insn.flow == Flow::Next);
        pushes.any(|insn| {
            matches!(op(insn.address), Some(FrameOp::Store { slots, .. }) if facts.stack_padding.contains(slots.first))
        })
    };
    if facts.stack_padding.is_empty() || graph.unwind.is_none() || !is_pushed() {
        return Registers::NONE;
    }
    let effects = arch.effects(program.image, &graph.code.insns);
    let is_blind = |(index, (insn, effects)): (usize, (&Insn, &Effects))| {
        let ends_function = || {
            let rest = graph.code.insns[index..].iter();
            let mut rest =
                rest.skip_while(|insn| matches!(op(insn.address), Some(FrameOp::Load { step: 8, .. })));
            rest.next().is_some_and(|insn| insn.flow == Flow::Return)
        };
        match insn.flow {
            Flow::Next if effects.reads.contains(facts.stack_pointer()) => match op(insn.address) {
                Some(FrameOp::Step(_) | FrameOp::Store { step: -8, .. }) => true,
                Some(FrameOp::Load { slots, step: 8 }) => {
                    facts.preserved.contains(slots.first)
                        || !facts.stack_padding.contains(slots.first) && ends_function()
                }
                _ => false,
            },
            Flow::IndirectCall | Flow::IndirectJump => {
                let memory = arch.traffic(program.image.bytes_in(insn.range())).reads;
                memory.is_none_or(|memory| memory.base != Some(facts.stack_pointer()))
            }
            _ => true,
        }
    };
    if graph.code.insns.iter().zip(&effects).enumerate().all(is_blind) {
        facts.stack_padding
    } else {
        Registers::NONE
    }
}

impl Reader<'_> {
    fn block(&mut self, id: BlockId, start: Frame) -> Option<ReadBlock> {
        let (block, mut frame) = (&self.graph[id], start);
        // Some compilers leave a frame's rules in force after it is gone. Such a block alone shows nothing to check new rules by.
        let has_stale_rules =
            |unwind: &Unwind| !unwind.has_no_frame_at(self.program.frames, block.range.start);
        (start != Frame::default() || !self.graph.unwind.as_ref().is_some_and(has_stale_rules))
            .then_some(())?;
        let mut lines = Vec::with_capacity(block.steps.len());
        for &step in &block.steps {
            let before = frame;
            lines.push(Line { step, before, action: self.action(&step, &mut frame)? });
            let is_inside = |register| self.slots.of(register) <= frame.depth;
            ((0..=DEEPEST).contains(&frame.depth) && frame.saved.iter().all(is_inside)).then_some(())?;
        }
        let facts = self.program.arch.facts();
        let tested = match block.exit {
            Exit::Branch { condition, .. } => self.program.arch.tested(condition),
            _ => Registers::NONE,
        };
        let leaves =
            matches!(block.exit, Exit::Leave) || block.exit.edges().any(|edge| edge.to.block().is_none());
        let looks_at_frame = tested.overlaps(facts.call_registers)
            || frame.pointer.is_some() && tested.contains(facts.frame_pointer());
        (!looks_at_frame && (!leaves || frame == Frame::default())).then_some(())?;
        Some(ReadBlock { id, lines: lines.into(), start, end: frame, tested, ways: Vec::new() })
    }

    /// Also brings `frame` up to date.
    fn action(&mut self, step: &Step, frame: &mut Frame) -> Option<Action> {
        let (facts, bytes) = (self.program.arch.facts(), self.graph.bytes(self.program, step));
        let (savable, frame_pointer) = (facts.preserved | facts.link_register(), facts.frame_pointer());
        let is_saved = |slots: Slots| {
            let is_there = |(register, offset)| self.slots.of(register) == frame.depth - offset;
            (slots.registers() - frame.saved).is_empty() && slots.iter().all(is_there)
        };
        let op = self.program.arch.frame_op(bytes).filter(|_| self.graph.operands(step).is_empty());
        Some(match op {
            Some(FrameOp::Step(step)) => {
                frame.depth -= step;
                let pushed = frame.saved & facts.stack_padding;
                let released = pushed.iter().find(|&register| self.slots.of(register) > frame.depth);
                frame.saved = frame.saved - released.into_iter().collect();
                released.map_or(Action::Reshape, Action::Release)
            }
            Some(FrameOp::Store { step: -8, slots }) if self.padding.contains(slots.first) => {
                frame.depth += 8;
                Action::Save(slots.registers())
            }
            Some(FrameOp::Store { step, slots })
                if (slots.registers() - (savable - frame.saved)).is_empty()
                    && slots.offset >= 0
                    && self.is_described(slots, frame.depth - step)
                    || step == -8 && (facts.stack_padding - frame.saved).contains(slots.first) =>
            {
                frame.depth -= step;
                for (register, offset) in slots.iter() {
                    let depth = frame.depth - offset;
                    let is_free = depth >= 8 && depth % 8 == 0 && !self.slots.covers(frame.saved, depth);
                    (is_free && self.slots.claim(register, depth)).then_some(())?;
                    frame.saved |= register.into();
                }
                Action::Save(slots.registers())
            }
            Some(FrameOp::Load { slots, step }) if is_saved(slots) => {
                (frame.depth, frame.saved) = (frame.depth - step, frame.saved - slots.registers());
                frame.pointer = frame.pointer.filter(|_| frame.saved.contains(frame_pointer));
                Action::Restore(slots.registers())
            }
            Some(FrameOp::Load { slots, step: 8 })
                if !self.padding.is_empty() && !savable.contains(slots.first) =>
            {
                frame.depth -= 8;
                Action::Reshape
            }
            Some(op @ (FrameOp::Sign | FrameOp::Authenticate)) => {
                (frame.depth == 0 && frame.is_signed == (op == FrameOp::Authenticate)).then_some(())?;
                frame.is_signed = !frame.is_signed;
                Action::Reshape
            }
            Some(FrameOp::Point { to, offset })
                if to == frame_pointer && frame.saved.contains(to) && frame.pointer.is_none() =>
            {
                frame.pointer = Some(frame.depth - offset);
                Action::SetFramePointer
            }
            _ => self.computation(step, bytes, op, frame)?,
        })
    }

    /// Whether the unwind rules know these slots. With `preserve_none`, such a register is an argument like any other.
    fn is_described(&self, slots: Slots, depth: i64) -> bool {
        let facts = self.program.arch.facts();
        self.graph.unwind.as_ref().is_none_or(|unwind| {
            slots.iter().all(|(register, offset)| {
                unwind.rows.ever_saves(facts.dwarf_number(register), offset - depth - facts.call_depth())
            })
        })
    }

    fn computation(
        &self,
        step: &Step,
        bytes: &[u8],
        op: Option<FrameOp>,
        frame: &mut Frame,
    ) -> Option<Action> {
        let (arch, facts) = (self.program.arch, self.program.arch.facts());
        if self.graph.insn(step)?.flow == Flow::Return {
            let (reads, writes, clobbers) = Default::default();
            let action = Action::Compute { reads, writes, clobbers, uses_stack: false };
            return facts.plain_returns.contains(&bytes).then_some(action);
        }
        arch.rename(bytes, &|register| register)?;
        let (_, effects) = arch.describe(bytes, 0);
        let (writes, clobbers) = (effects.writes, effects.clobbers);
        let reads = effects.reads | (clobbers - writes);
        let forbidden = facts.call_registers | (facts.preserved - frame.saved);
        (!clobbers.overlaps(forbidden) && !reads.overlaps(facts.link_register())).then_some(())?;

        // The slots of saved registers stay empty, so nothing may look at them.
        let bases = [(facts.stack_pointer(), Some(frame.depth)), (facts.frame_pointer(), frame.pointer)];
        let mut uses_stack = false;
        for (base, depth) in bases.into_iter().filter(|base| reads.contains(base.0)) {
            let Some(depth) = depth else { continue };
            let offset = match op {
                Some(FrameOp::Point { offset, .. }) => offset,
                _ => arch.offset_from(bytes, base)?,
            };
            uses_stack = true;
            (!self.slots.covers(frame.saved, depth - offset)).then_some(())?;
        }
        frame.pointer = frame.pointer.filter(|_| !clobbers.contains(facts.frame_pointer()));
        Some(match op {
            // That may be the lower half of an address.
            Some(FrameOp::Copy { to, from }) if to == from => return None,
            Some(FrameOp::Copy { to, from }) if !uses_stack => Action::Copy { to, from },
            _ => Action::Compute { reads, writes, clobbers, uses_stack },
        })
    }
}
