//! A stack frame at one point, and the code that turns one frame into another.

use crate::arch::{Arch, Bytes, Facts, FrameOp, Register, Registers, Slots};
use crate::unwind::NewFrame;

/// Depths count bytes down from the stack pointer at the function's entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    pub depth: i64,
    /// The registers whose first values lie in their slots.
    pub saved: Registers,
    pub is_signed: bool,
    /// The depth that the frame pointer points to.
    pub pointer: Option<i64>,
}

/// The depth at which a function saves each register. A new frame has the same slots.
#[derive(Clone, Default)]
pub struct SlotDepths([Option<i64>; Register::COUNT]);

/// How much of the old frame a fast path builds.
#[derive(Clone, Copy)]
pub struct Economy {
    pub kept: Registers,
    /// Whether it has the old size, because other things lie in it too.
    pub is_whole_size: bool,
}

impl SlotDepths {
    /// Returns false if the register has another slot already.
    pub fn claim(&mut self, register: Register, depth: i64) -> bool {
        *self.0[usize::from(register.0)].get_or_insert(depth) == depth
    }

    pub fn of(&self, register: Register) -> i64 {
        self.0[usize::from(register.0)].expect("a saved register has a slot")
    }

    pub fn registers(&self) -> Registers {
        Registers::ALL.iter().filter(|register| self.0[usize::from(register.0)].is_some()).collect()
    }

    /// From the top of the frame down.
    pub fn in_order(&self, registers: Registers) -> Vec<Register> {
        let mut registers: Vec<_> = registers.iter().collect();
        registers.sort_by_key(|&register| self.of(register));
        registers
    }

    /// Whether the byte at a depth lies in the slot of one of `registers`.
    pub fn covers(&self, registers: Registers, depth: i64) -> bool {
        registers.iter().any(|register| (0..8).contains(&(self.of(register) - depth)))
    }

    pub fn describe(&self, facts: &Facts, frame: &Frame) -> NewFrame {
        let is_restored = |register| (frame.saved - facts.stack_padding).contains(register);
        let save = |register| {
            let offset = is_restored(register).then(|| -(facts.call_depth() + self.of(register)) as i32);
            (facts.dwarf_number(register), offset)
        };
        let saves = self.registers().iter().map(save).collect();
        NewFrame { size: (facts.call_depth() + frame.depth) as i32, saves, is_signed: frame.is_signed }
    }
}

impl Economy {
    pub fn has_no_frame(self) -> bool {
        self.kept.is_empty() && !self.is_whole_size
    }

    /// What stands for a frame of the old code.
    pub fn shrink(self, facts: &Facts, slots: &SlotDepths, old: &Frame) -> Frame {
        let saved = old.saved & self.kept;
        let needed = saved.iter().map(|register| slots.of(register)).max().unwrap_or(0) as u64;
        let aligned = needed.next_multiple_of(facts.stack_alignment as u64) as i64;
        let depth = if self.is_whole_size { old.depth } else { aligned.min(old.depth) };
        // A signature depends on the stack pointer, so it cannot be made up for once that has moved.
        Frame { depth, saved, is_signed: old.is_signed && !self.has_no_frame(), pointer: None }
    }
}

/// Writes the instructions between two frames.
pub struct Builder<'b> {
    pub arch: &'b dyn Arch,
    pub slots: &'b SlotDepths,
    pub frame: Frame,
    /// Each with the frame before it.
    pub code: Vec<(Bytes, Frame)>,
}

impl Builder<'_> {
    /// Leaves the frame pointer alone.
    pub fn reach(&mut self, goal: &Frame) -> Option<()> {
        self.restore(goal)?;
        if self.frame.is_signed != goal.is_signed {
            self.step_to(0)?;
            self.emit(if goal.is_signed { FrameOp::Sign } else { FrameOp::Authenticate })?;
        }
        self.save(goal)?;
        self.step_to(goal.depth)
    }

    pub fn emit(&mut self, op: FrameOp) -> Option<()> {
        self.code.push((self.arch.encode_frame_op(op)?, self.frame));
        match op {
            FrameOp::Step(step) | FrameOp::Load { step, .. } => self.frame.depth -= step,
            FrameOp::Store { step, slots } => {
                (self.frame.depth, self.frame.saved) =
                    (self.frame.depth - step, self.frame.saved | slots.registers());
            }
            FrameOp::Sign | FrameOp::Authenticate => self.frame.is_signed = op == FrameOp::Sign,
            FrameOp::Point { .. } | FrameOp::Copy { .. } => {}
        }
        Some(())
    }

    fn step_to(&mut self, depth: i64) -> Option<()> {
        if self.frame.depth == depth { Some(()) } else { self.emit(FrameOp::Step(self.frame.depth - depth)) }
    }

    /// The deepest of some registers, with the one above it if the ISA has pairs, while the stack pointer is at `depth`.
    fn deepest(&self, registers: Registers, depth: i64) -> Option<Slots> {
        let in_order = self.slots.in_order(registers);
        let (&first, above) = in_order.split_last()?;
        let one = Slots::one(first, depth - self.slots.of(first));
        let second =
            above.last().copied().filter(|&second| self.slots.of(second) + 8 == self.slots.of(first));
        let pair = Slots { second, ..one };
        Some(if self.arch.encode_frame_op(FrameOp::Store { step: 0, slots: pair }).is_some() {
            pair
        } else {
            one
        })
    }

    fn save(&mut self, goal: &Frame) -> Option<()> {
        let has_pushes = self.arch.facts().call_depth() > 0;
        let slots = self.slots.in_order(goal.saved - self.frame.saved);
        for register in slots.into_iter().filter(|_| has_pushes) {
            if self.slots.of(register) > self.frame.depth {
                self.step_to(self.slots.of(register) - 8)?;
                self.emit(FrameOp::Store { step: -8, slots: Slots::one(register, 0) })?;
            }
        }
        while let Some(slots) = self.deepest(goal.saved - self.frame.saved, goal.depth) {
            if self.emit(FrameOp::Store { step: self.frame.depth - goal.depth, slots }).is_none() {
                self.step_to(goal.depth)?;
                self.emit(FrameOp::Store { step: 0, slots })?;
            }
        }
        Some(())
    }

    fn restore(&mut self, goal: &Frame) -> Option<()> {
        let has_pushes = self.arch.facts().call_depth() > 0;
        while let Some(slots) = self.deepest(self.frame.saved - goal.saved, self.frame.depth) {
            let (depth, rest) = (self.slots.of(slots.first), self.frame.saved - slots.registers());
            if has_pushes && depth > goal.depth {
                self.step_to(depth)?;
                self.emit(FrameOp::Load { slots: Slots::one(slots.first, 0), step: 8 })?;
            } else {
                let is_last = (rest - goal.saved).is_empty();
                let closing = FrameOp::Load { slots, step: (self.frame.depth - goal.depth).max(0) };
                is_last
                    .then(|| self.emit(closing))
                    .flatten()
                    .or_else(|| self.emit(FrameOp::Load { slots, step: 0 }))?;
            }
            self.frame.saved = rest;
        }
        Some(())
    }
}
