//! A frame that hotlink has built in place of a function's own. Each unwind table describes it in its own terms.

use gimli::{CfaRule, Register};
use smallvec::SmallVec;

use super::cfi::{Rule, UnwindState};
use crate::arch::Facts;

const SIGNING_STATE: Register = gimli::AArch64::RA_SIGN_STATE;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewFrame {
    /// How far the stack pointer lies below the caller's.
    pub size: i32,
    /// The registers that the function's own frame saves. Each has its offset from the caller's stack pointer, if this
    /// frame saves it too.
    pub saves: SmallVec<[(Register, Option<i32>); 6]>,
    /// Whether the return address is signed.
    pub is_signed: bool,
}

impl NewFrame {
    pub fn offset_of(&self, register: Register) -> Option<i32> {
        self.saves.iter().find(|save| save.0 == register)?.1
    }
}

impl UnwindState {
    /// Whether it only says where on the stack things are, so that another frame can take the place of its own.
    pub(super) fn is_ordinary(&self) -> bool {
        matches!(self.cfa, CfaRule::RegisterAndOffset { .. })
            && self.rules.iter().all(|(_, rule)| matches!(rule, Rule::Offset(_) | Rule::Constant(_)))
    }

    /// Rules for other registers, such as floating-point ones, stay as they are.
    pub fn with_frame(&self, facts: &Facts, frame: &NewFrame) -> UnwindState {
        let is_replaced =
            |register| register == SIGNING_STATE || frame.saves.iter().any(|save| save.0 == register);
        let kept = self.rules.iter().filter(|(register, _)| !is_replaced(*register)).cloned();
        let saved = frame
            .saves
            .iter()
            .filter_map(|&(register, offset)| Some((register, Rule::Offset(offset?.into()))));
        let signing = frame.is_signed.then_some((SIGNING_STATE, Rule::Constant(1)));
        let mut rules: Vec<_> = kept.chain(saved).chain(signing).collect();
        rules.sort_by_key(|(register, _)| *register);
        let cfa =
            CfaRule::RegisterAndOffset { register: facts.dwarf_stack_pointer, offset: frame.size.into() };
        UnwindState { cfa, rules: rules.into(), arguments_size: self.arguments_size }
    }
}
