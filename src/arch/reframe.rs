//! What it takes to give code another stack frame and other registers.

use super::{Bytes, Condition, Register, Registers};

/// An instruction of the kinds that prologues and epilogues are made of. All work on whole registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameOp {
    /// Adds to the stack pointer. Encoded, it spares the flags.
    Step(i64),
    /// Steps, and then stores.
    Store {
        step: i64,
        slots: Slots,
    },
    /// Loads, and then steps.
    Load {
        slots: Slots,
        step: i64,
    },
    /// Points a register above the stack pointer.
    Point {
        to: Register,
        offset: i64,
    },
    Copy {
        to: Register,
        from: Register,
    },
    /// Signs the return address with the stack pointer.
    Sign,
    Authenticate,
}

/// One register or two, in words that follow each other from `offset` above the stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    pub first: Register,
    pub second: Option<Register>,
    pub offset: i64,
}

impl Slots {
    pub fn one(first: Register, offset: i64) -> Slots {
        Slots { first, second: None, offset }
    }

    /// Each register with its offset.
    pub fn iter(self) -> impl Iterator<Item = (Register, i64)> {
        [self.first].into_iter().chain(self.second).zip([self.offset, self.offset + 8])
    }

    pub fn registers(self) -> Registers {
        self.iter().map(|(register, _)| register).collect()
    }
}

pub type Rename<'r> = &'r dyn Fn(Register) -> Register;

pub trait Reframe {
    fn frame_op(&self, insn: &[u8]) -> Option<FrameOp>;

    /// `None` if no one instruction does that.
    fn encode_frame_op(&self, op: FrameOp) -> Option<Bytes>;

    /// An instruction with other registers. `None` if it has no such form, or is not one of the common ones whose
    /// registers are all known. An address operand stays as far from its end as it was.
    fn rename(&self, insn: &[u8], rename: Rename) -> Option<Bytes>;

    /// The constant that an instruction adds to `base` to get an address, if it has no other use for `base`.
    fn offset_from(&self, insn: &[u8], base: Register) -> Option<i64>;

    /// What a branch reads.
    fn tested(&self, condition: Condition) -> Registers;

    fn rename_condition(&self, condition: Condition, rename: Rename) -> Condition;
}
