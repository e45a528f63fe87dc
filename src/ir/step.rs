//! What a block is made of: the input's instructions, and those that passes add.

use super::{FrameState, Origin};
use crate::arch::micro::Micro;
use crate::arch::{Bytes, Insn, Operand, Register};

/// An instruction that is not one of the function's own as it stands: a callee's, a PLT entry's, or one with new bytes.
#[derive(Clone, Debug)]
pub struct Borrowed {
    /// Its flow is that of a call where the callee made a tail call.
    pub insn: Insn,
    pub operand: Option<Operand>,
    pub origin: Origin,
    /// In place of the input's bytes.
    pub bytes: Option<Bytes>,
    /// For a call that enters its target by one of that function's side entries.
    pub side_entry: Option<u8>,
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

impl Borrowed {
    pub fn new(insn: Insn, operand: Option<Operand>, origin: Origin) -> Self {
        Borrowed { insn, operand, origin, bytes: None, side_entry: None }
    }

    /// An operand stays as far from the end as it was.
    pub fn recoded(self, bytes: Bytes) -> Self {
        let len = bytes.len() as u8;
        let moved = |operand: Operand| {
            let (start, size) = operand.field;
            Operand { field: ((start + len).saturating_sub(self.insn.len), size), ..operand }
        };
        Borrowed {
            insn: Insn { len, ..self.insn },
            operand: self.operand.map(moved),
            bytes: Some(bytes),
            ..self
        }
    }
}
