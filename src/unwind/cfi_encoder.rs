//! The call frame instructions that lead from one state to the next.

use std::collections::VecDeque;

use gimli::{CfaRule, UnwindExpression};

use super::cfi::{Prelude, Rule, UnwindState};
use super::pointer::{push_signed, push_unsigned};

/// No epilogue has more steps.
const MOST_EARLIER_STATES: usize = 32;

/// Writes the program of one FDE.
pub struct CfiEncoder<'a> {
    /// The input's section, which holds the expressions.
    section: &'a [u8],
    code_factor: u64,
    data_factor: i64,
    address: u64,
    state: UnwindState,
    /// The states that can still be remembered, each with the end of its instructions.
    earlier: VecDeque<(UnwindState, usize)>,
    pub bytes: Vec<u8>,
}

impl<'a> CfiEncoder<'a> {
    pub(super) fn new(section: &'a [u8], prelude: &Prelude, address: u64) -> Self {
        let Prelude { code_factor, data_factor, ref state, .. } = *prelude;
        CfiEncoder {
            section,
            code_factor,
            data_factor,
            address,
            state: state.clone(),
            earlier: VecDeque::new(),
            bytes: Vec::new(),
        }
    }

    /// Makes `state` hold from `address` on.
    pub fn set(&mut self, address: u64, state: &UnwindState) {
        if self.state == *state {
            return;
        }
        let end_of_old = self.bytes.len();
        self.advance(address);
        let (old, start) = (std::mem::replace(&mut self.state, state.clone()), self.bytes.len());
        self.change(&old, state);

        // Unwinders differ in whether they restore the size of the arguments.
        if old.arguments_size != 0 || state.arguments_size != 0 {
            return self.earlier.clear();
        }
        // After an epilogue, the frame is as it was before. Saying so takes two bytes. The epilogue itself is
        // spelled out, because only one state is remembered at a time.
        let is_long = self.bytes.len() - start > 2 && state.rules.len() >= old.rules.len();
        match is_long.then(|| self.earlier.iter().rfind(|earlier| earlier.0 == *state)).flatten() {
            Some(&(_, end)) => {
                self.bytes.truncate(start);
                self.bytes.insert(end, gimli::DW_CFA_remember_state.0);
                self.bytes.push(gimli::DW_CFA_restore_state.0);
                self.earlier.clear();
            }
            None => {
                self.earlier.drain(..self.earlier.len().saturating_sub(MOST_EARLIER_STATES));
                self.earlier.push_back((old, end_of_old));
            }
        }
    }

    fn change(&mut self, old: &UnwindState, state: &UnwindState) {
        if old.cfa != state.cfa {
            self.define_cfa(&old.cfa, &state.cfa);
        }
        for (register, rule) in old.rules.iter().filter(|(register, _)| state.rule(*register).is_none()) {
            match (rule, register.0) {
                (Rule::Constant(_), _) => self.op(gimli::DW_CFA_AARCH64_negate_ra_state, &[]),
                (_, number @ ..0x40) => self.bytes.push(gimli::DW_CFA_restore.0 | number as u8),
                (_, number) => self.op(gimli::DW_CFA_restore_extended, &[number.into()]),
            }
        }
        for (register, rule) in
            state.rules.iter().filter(|(register, rule)| old.rule(*register) != Some(rule))
        {
            self.define_register(register.0.into(), rule);
        }
        if old.arguments_size != state.arguments_size {
            self.op(gimli::DW_CFA_GNU_args_size, &[state.arguments_size]);
        }
    }

    fn op(&mut self, opcode: gimli::DwCfa, operands: &[u64]) {
        self.bytes.push(opcode.0);
        operands.iter().for_each(|&operand| push_unsigned(&mut self.bytes, operand));
    }

    fn factored_op(&mut self, opcode: gimli::DwCfa, register: u64, offset: i64) {
        self.op(opcode, &[register]);
        push_signed(&mut self.bytes, offset / self.data_factor);
    }

    fn expression(&mut self, expression: &UnwindExpression<usize>) {
        push_unsigned(&mut self.bytes, expression.length as u64);
        self.bytes.extend_from_slice(&self.section[expression.offset..][..expression.length]);
    }

    fn advance(&mut self, address: u64) {
        let delta = (address - std::mem::replace(&mut self.address, address)) / self.code_factor;
        let (opcode, size) = match delta {
            0 => return,
            1..0x40 => (gimli::DW_CFA_advance_loc.0 | delta as u8, 0),
            0x40..0x100 => (gimli::DW_CFA_advance_loc1.0, 1),
            0x100..0x1_0000 => (gimli::DW_CFA_advance_loc2.0, 2),
            _ => (gimli::DW_CFA_advance_loc4.0, 4),
        };
        self.bytes.push(opcode);
        self.bytes.extend_from_slice(&delta.to_le_bytes()[..size]);
    }

    fn define_cfa(&mut self, old: &CfaRule<usize>, new: &CfaRule<usize>) {
        match (old, new) {
            (_, CfaRule::Expression(expression)) => {
                self.op(gimli::DW_CFA_def_cfa_expression, &[]);
                self.expression(expression);
            }
            (_, &CfaRule::RegisterAndOffset { register, offset: offset @ ..0 }) => {
                self.factored_op(gimli::DW_CFA_def_cfa_sf, register.0.into(), offset);
            }
            (
                CfaRule::RegisterAndOffset { register: base, .. },
                &CfaRule::RegisterAndOffset { register, offset },
            ) if *base == register => {
                self.op(gimli::DW_CFA_def_cfa_offset, &[offset as u64]);
            }
            (_, &CfaRule::RegisterAndOffset { register, offset }) => {
                self.op(gimli::DW_CFA_def_cfa, &[register.0.into(), offset as u64]);
            }
        }
    }

    fn define_register(&mut self, register: u64, rule: &Rule) {
        match rule {
            &Rule::Offset(offset) if register < 0x40 && offset / self.data_factor >= 0 => {
                self.op(
                    gimli::DwCfa(gimli::DW_CFA_offset.0 | register as u8),
                    &[(offset / self.data_factor) as u64],
                );
            }
            &Rule::Offset(offset) => self.factored_op(gimli::DW_CFA_offset_extended_sf, register, offset),
            &Rule::ValOffset(offset) => self.factored_op(gimli::DW_CFA_val_offset_sf, register, offset),
            Rule::Register(source) => self.op(gimli::DW_CFA_register, &[register, source.0.into()]),
            Rule::Expression(expression) => {
                self.op(gimli::DW_CFA_expression, &[register]);
                self.expression(expression);
            }
            Rule::ValExpression(expression) => {
                self.op(gimli::DW_CFA_val_expression, &[register]);
                self.expression(expression);
            }
            Rule::SameValue => self.op(gimli::DW_CFA_same_value, &[register]),
            Rule::Undefined | Rule::Architectural => self.op(gimli::DW_CFA_undefined, &[register]),
            // Only the signing state of the return address is a constant.
            Rule::Constant(_) => self.op(gimli::DW_CFA_AARCH64_negate_ra_state, &[]),
        }
    }
}

#[cfg(test)]
mod tests {
    use gimli::Register;

    use super::*;

    #[test]
    fn the_frame_after_an_epilogue_is_restored() {
        let state = |offset, rules: &[_]| UnwindState {
            cfa: CfaRule::RegisterAndOffset { register: Register(7), offset },
            rules: rules.into(),
            arguments_size: 0,
        };
        let (entry, framed) = (state(8, &[]), state(16, &[(Register(3), Rule::Offset(-16))]));
        let prelude =
            Prelude { code_factor: 1, data_factor: -8, return_register: Register(16), state: entry.clone() };
        let mut cfi = CfiEncoder::new(&[], &prelude, 0);
        for (address, state) in [(1, &framed), (5, &entry), (6, &framed)] {
            cfi.set(address, state);
        }
        let (prologue, epilogue) = ([0x41, 0x0e, 16, 0x83, 2], [0x44, 0x0e, 8, 0xc3]);
        let (remember, restore) = (gimli::DW_CFA_remember_state.0, gimli::DW_CFA_restore_state.0);
        assert_eq!(cfi.bytes, [&prologue[..], &[remember], &epilogue, &[0x41, restore]].concat());
    }
}
