//! Call frame information as a table of states.
//!
//! An FDE's program assumes the input's block order. So it is run once, and a new one is written from the
//! state that each piece of moved code had.

use std::ops::Range;
use std::sync::Arc;

use gimli::{
    CallFrameInstruction, CfaRule, CommonInformationEntry, Register, RegisterRule, UnwindContext,
    UnwindSection,
};

use super::frames::{Fde, Frames, Prelude};
use super::pointer::Slice;
use crate::base::sorted::overlapping;
use crate::base::spare;

pub(super) type Rule = RegisterRule<usize>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnwindState {
    pub(super) cfa: CfaRule<usize>,
    /// By register. Most rows change only the CFA, and share these.
    pub(super) rules: Arc<[(Register, Rule)]>,
    pub(super) arguments_size: u64,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub range: Range<u64>,
    pub state: UnwindState,
}

/// The rows of one function, by address.
#[derive(Default)]
pub struct Rows(Vec<Row>);

impl UnwindState {
    /// The state that a CIE sets up, if it only uses the instructions that compilers put there.
    pub(super) fn initial<'a>(
        section: &impl UnwindSection<Slice<'a>>,
        bases: &gimli::BaseAddresses,
        cie: &CommonInformationEntry<Slice<'a>>,
    ) -> Option<UnwindState> {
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
        (cie.data_alignment_factor() != 0).then(|| UnwindState {
            cfa,
            rules: rules.into_iter().collect(),
            arguments_size: 0,
        })
    }

    /// The state while inserted code holds `depth` more bytes on the stack.
    pub fn deeper(&self, stack_pointer: Register, depth: u16) -> UnwindState {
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

    pub(super) fn rule(&self, register: Register) -> Option<&Rule> {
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
                state: UnwindState { cfa: row.cfa().clone(), rules, arguments_size: row.saved_args_size() },
            });
        }
        Ok(())
    }

    /// One state throughout, unless that is the state of an outermost frame.
    pub(super) fn uniform(range: Range<u64>, state: &UnwindState) -> Option<Rows> {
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
