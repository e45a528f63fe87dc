//! Where an instruction comes from, and how its frame unwinds.
//!
//! A pass that copies an instruction copies these with it. Lines, scopes, exception tables, probes and address
//! translation are all derived from origins later, so no pass knows about them.

use std::num::NonZeroU16;
use std::ops::Range;

use super::AlterationId;
use crate::arch::Insn;
use crate::program::FunctionId;
use crate::unwind::StateId;

/// The input's bytes that some code stands for. It is packed because each item of a layout has one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, packed(4))]
pub struct Origin {
    pub address: u64,
    /// 0 for new code, which belongs to the instruction at `address`.
    pub len: u16,
    /// The innermost call that it was inlined through. If there is one, `address` lies in that call's callee.
    pub inlined: Option<InlineId>,
}

/// One of a function's [`InlinedCalls`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InlineId(NonZeroU16);

#[derive(Clone, Copy, Debug)]
pub struct InlinedCall {
    /// The call or the tail call that is gone. It may itself have been inlined.
    pub call: Origin,
    pub callee: FunctionId,
    /// Where in the callee the copy starts. That is past its entry if a prologue is gone.
    pub start: u64,
}

/// The calls that one function has had inlined. Each comes after the one that it lies in.
#[derive(Clone, Debug, Default)]
pub struct InlinedCalls(Vec<InlinedCall>);

/// How to unwind from an instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameState {
    /// It means nothing in a function without unwind information.
    pub rules: StateId,
    /// How many bytes of stack new code holds, beyond those that the rules know of.
    pub depth: u16,
    /// The rules have its frame already.
    pub alteration: Option<AlterationId>,
}

impl Origin {
    pub fn of(insn: &Insn) -> Origin {
        Origin { address: insn.address, len: insn.len.into(), inlined: None }
    }

    /// Of new code that belongs to the function's own instruction at `address`.
    pub fn new_at(address: u64) -> Origin {
        Origin { address, len: 0, inlined: None }
    }

    /// Of new code that belongs to this instruction.
    pub fn as_new(self) -> Origin {
        Origin { len: 0, ..self }
    }

    pub fn is_new(&self) -> bool {
        self.len == 0
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address + u64::from(self.len)
    }
}

impl InlinedCalls {
    pub fn is_full(&self) -> bool {
        self.0.len() >= usize::from(u16::MAX)
    }

    pub fn add(&mut self, call: InlinedCall) -> InlineId {
        self.0.push(call);
        InlineId(u16::try_from(self.0.len()).ok().and_then(NonZeroU16::new).expect("the list was not full"))
    }

    pub fn get(&self, id: InlineId) -> &InlinedCall {
        &self.0[usize::from(id.0.get()) - 1]
    }

    /// The calls that an origin was inlined through, from the innermost out.
    pub fn around(&self, origin: Origin) -> impl Iterator<Item = &InlinedCall> {
        let parent = |origin: Origin| origin.inlined.map(|id| self.get(id));
        std::iter::successors(parent(origin), move |inlined| parent(inlined.call))
    }

    /// The origin as the function's own tables see it. To them inlined code is new code in the last byte of a
    /// call, because that is where an unwinder looks a caller up.
    pub fn outermost(&self, origin: Origin) -> Origin {
        self.around(origin).last().map_or(origin, |inlined| Origin::new_at(inlined.call.range().end - 1))
    }
}
