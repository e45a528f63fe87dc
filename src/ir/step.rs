//! What a block is made of: the input's instructions, and those that passes add.

use super::{FrameState, Origin};
use crate::arch::micro::Micro;
use crate::arch::{Insn, Operand, Register};

/// An instruction from outside the function: a callee's, or a PLT entry's.
#[derive(Clone, Copy, Debug)]
pub struct Borrowed {
    /// Its flow is that of a call where the callee made a tail call.
    pub insn: Insn,
    pub operand: Option<Operand>,
    pub origin: Origin,
}

/// Most blocks are short enough to need no allocation.
pub type Steps = smallvec::SmallVec<[Step; 6]>;

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub kind: StepKind,
    pub frame: FrameState,
}

#[derive(Clone, Copy, Debug)]
pub enum StepKind {
    /// An index into the graph's instructions.
    Input(u32),
    /// That instruction with other bytes.
    Edited(u32, [u8; 4]),
    /// An index into the graph's inserted code.
    Inserted(u32),
    /// An index into the graph's borrowed instructions.
    Borrowed(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Inserted {
    pub code: NewCode,
    /// The input address before which it runs.
    pub origin: u64,
    /// How many bytes of stack new code holds when it starts.
    pub depth: u16,
}

#[derive(Clone, Copy, Debug)]
pub enum NewCode {
    Literal(&'static [u8]),
    Micro(Micro, Option<RuntimeSymbol>),
    /// Code that the runtime assembled.
    Snippet {
        index: u8,
        size: u16,
    },
    /// Loads the target of the indirect transfer at its origin, which has this length.
    Capture {
        len: u8,
        to: Register,
    },
}

/// An address that the runtime provides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeSymbol {
    /// One of the function's own.
    Counter(u32),
    /// How many functions this process has entered. Their ranks follow it.
    Clock,
    Slab,
    State,
    Header,
    ImageStart,
    /// The bounds of the huge pages that hold hot code.
    HotStart,
    HotEnd,
}

impl Step {
    /// The index of the input's instruction behind it.
    pub fn input(&self) -> Option<usize> {
        match self.kind {
            StepKind::Input(index) | StepKind::Edited(index, _) => Some(index as usize),
            StepKind::Inserted(_) | StepKind::Borrowed(_) => None,
        }
    }
}
