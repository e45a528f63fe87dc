//! Call frame information as a table of states, and the instructions that lead from one state to another.
//!
//! An FDE's program assumes the input's block order. So it is run once, and a new one is written from the
//! state that each piece of moved code had.

use std::ops::Range;
use std::sync::Arc;

use gimli::{
    CallFrameInstruction, CfaRule, CommonInformationEntry, Register, RegisterRule, UnwindContext,
    UnwindExpression, UnwindSection,
};

use super::frames::{Fde, Frames, Prelude};
use super::pointer::{Slice, push_signed, push_unsigned};
use crate::layout::Part;
use crate::sorted::overlapping;
use crate::spare;

type Rule = RegisterRule<usize>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    pub(super) cfa: CfaRule<usize>,
    /// By register. Most rows change only the CFA, and share these.
    rules: Arc<[(Register, Rule)]>,
    arguments_size: u64,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub range: Range<u64>,
    pub state: State,
}

/// The rows of one function, by address.
#[derive(Default)]
pub struct Rows(Vec<Row>);

impl State {
    /// The state that a CIE sets up, if it only uses the instructions that compilers put there.
    pub(super) fn initial<'a>(
        section: &impl UnwindSection<Slice<'a>>,
        bases: &gimli::BaseAddresses,
        cie: &CommonInformationEntry<Slice<'a>>,
    ) -> Option<State> {
        let (mut register, mut offset, mut rules) = (None, 0, std::collections::BTreeMap::new());
        let mut instructions = cie.instructions(section, bases);
        while let Some(instruction) = instructions.next().ok()? {
            match instruction {
                CallFrameInstruction::DefCfa { register: base, offset: new } => {
                    (register, offset) = (Some(base), new)
                }
                CallFrameInstruction::DefCfaRegister { register: base } => register = Some(base),
                CallFrameInstruction::DefCfaOffset { offset: new } => offset = new,
                CallFrameInstruction::Undefined { register } => drop(rules.insert(register, Rule::Undefined)),
                CallFrameInstruction::Offset { register, factored_offset } => {
                    let offset = (factored_offset as i64).checked_mul(cie.data_alignment_factor())?;
                    rules.insert(register, Rule::Offset(offset));
                }
                CallFrameInstruction::Nop => {}
                _ => return None,
            }
        }
        let cfa = CfaRule::RegisterAndOffset { register: register?, offset: offset as i64 };
        (cie.data_alignment_factor() != 0).then(|| State {
            cfa,
            rules: rules.into_iter().collect(),
            arguments_size: 0,
        })
    }

    /// The state while inserted code holds `depth` more bytes on the stack.
    pub(super) fn deeper(&self, stack_pointer: Register, depth: u16) -> State {
        let mut state = self.clone();
        if let CfaRule::RegisterAndOffset { register, offset } = &mut state.cfa
            && *register == stack_pointer
        {
            *offset += i64::from(depth);
        }
        state
    }

    pub fn has_saved(&self, register: Register) -> bool {
        matches!(self.rule(register), Some(Rule::Offset(_)))
    }

    fn rule(&self, register: Register) -> Option<&Rule> {
        self.rules.iter().find(|(other, _)| *other == register).map(|(_, rule)| rule)
    }
}

impl Rows {
    pub(super) fn read(frames: &Frames, fdes: &[&Fde]) -> gimli::Result<Rows> {
        let (bases, mut context) = (frames.bases(), UnwindContext::new());
        let mut rows = Rows::default();
        for fde in fdes {
            let prelude =
                frames.cies[fde.cie].prelude.as_ref().ok_or(gimli::Error::NoUnwindInfoForAddress)?;
            let entry = frames.section.fde_from_offset(
                &bases,
                fde.record.start.into(),
                gimli::EhFrame::cie_from_offset,
            )?;
            rows.append(entry.rows(&frames.section, &bases, &mut context)?, fde.range.end, prelude)?;
        }
        spare::release(&mut rows.0);
        Ok(rows)
    }

    /// Adds the rows of an FDE that ends at `end`.
    pub(super) fn append(
        &mut self,
        mut table: gimli::UnwindTable<Slice>,
        end: u64,
        prelude: &Prelude,
    ) -> gimli::Result<()> {
        let (rows, mut rules) = (&mut self.0, Vec::new());
        while let Some(row) = table.next_row()? {
            let range = row.start_address()..row.end_address().min(end);
            if range.is_empty() {
                continue;
            }
            rules.clear();
            // A return address that is signed and then authenticated again is as it was at first.
            rules.extend(row.registers().filter(|(_, rule)| *rule != Rule::Constant(0)).cloned());
            rules.sort_by_key(|(register, _)| *register);
            let recent = rows.iter().rev().take(8).map(|row| &row.state.rules);
            let rules = recent
                .chain([&prelude.state.rules])
                .find(|known| known[..] == rules[..])
                .cloned()
                .unwrap_or_else(|| rules[..].into());
            rows.push(Row {
                range,
                state: State { cfa: row.cfa().clone(), rules, arguments_size: row.saved_args_size() },
            });
        }
        Ok(())
    }

    /// One state throughout, unless that is the state of an outermost frame.
    pub(super) fn uniform(range: Range<u64>, state: &State) -> Option<Rows> {
        state
            .rules
            .iter()
            .all(|(_, rule)| *rule != Rule::Undefined)
            .then(|| Rows(vec![Row { range, state: state.clone() }]))
    }

    pub fn at(&self, address: u64) -> Option<&Row> {
        self.overlapping(address..address + 1).first()
    }

    pub fn overlapping(&self, range: Range<u64>) -> &[Row] {
        overlapping(&self.0, &range, |row| &row.range)
    }

    /// Gives code that has no rows the state at another address.
    pub fn inherit(&mut self, range: Range<u64>, from: u64) -> Option<()> {
        let state = self.at(from)?.state.clone();
        self.0.insert(self.0.partition_point(|row| row.range.start < range.start), Row { range, state });
        Some(())
    }
}

/// Writes the program of one FDE.
pub(super) struct Program<'a> {
    /// The input's section, which holds the expressions.
    section: &'a [u8],
    code_factor: u64,
    data_factor: i64,
    address: u64,
    state: State,
    pub bytes: Vec<u8>,
}

impl<'a> Program<'a> {
    pub fn new(section: &'a [u8], prelude: &Prelude, address: u64) -> Self {
        let Prelude { code_factor, data_factor, ref state, .. } = *prelude;
        Program { section, code_factor, data_factor, address, state: state.clone(), bytes: Vec::new() }
    }

    /// Gives each piece of a part the state that it had.
    pub fn describe(&mut self, part: &Part, rows: &Rows, stack_pointer: Register) {
        for span in part.spans() {
            for row in rows.overlapping(span.origins()) {
                let address = span.project(&row.range).start;
                match span.depth {
                    0 => self.set(address, &row.state),
                    depth => self.set(address, &row.state.deeper(stack_pointer, depth)),
                }
            }
        }
    }

    /// Makes `state` hold from `address` on.
    fn set(&mut self, address: u64, state: &State) {
        if self.state == *state {
            return;
        }
        self.advance(address);
        let old = std::mem::replace(&mut self.state, state.clone());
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
