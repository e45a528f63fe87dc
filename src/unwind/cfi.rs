//! Call frame information as a table of states.
//!
//! An FDE's program assumes the input's block order. So it is run once, and a new one is written from the
//! state that each piece of moved code had.

use std::ops::Range;
use std::sync::Arc;

use gimli::{CallFrameInstruction, CfaRule, CommonInformationEntry, Register, RegisterRule, UnwindSection};

use super::pointer::Slice;
use crate::arch::Facts;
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

/// An index into one function's states. The default is the state that its CIE sets up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateId(u32);

#[derive(Clone, Debug)]
pub struct Row {
    pub range: Range<u64>,
    pub state: StateId,
}

/// The states of one function, and which of them each input address has.
#[derive(Clone)]
pub struct Rows {
    /// By address.
    rows: Vec<Row>,
    states: Vec<UnwindState>,
}

/// What a CIE sets up for the programs of its FDEs.
pub(super) struct Prelude {
    pub code_factor: u64,
    pub data_factor: i64,
    pub return_register: Register,
    pub state: UnwindState,
}

impl Prelude {
    pub fn new<'a>(
        section: &impl UnwindSection<Slice<'a>>,
        bases: &gimli::BaseAddresses,
        cie: &gimli::CommonInformationEntry<Slice<'a>>,
        facts: &Facts,
    ) -> Option<Prelude> {
        let can_advance = facts.instruction_alignment.is_multiple_of(cie.code_alignment_factor());
        Some(Prelude {
            code_factor: cie.code_alignment_factor(),
            data_factor: cie.data_alignment_factor(),
            return_register: cie.return_address_register(),
            state: UnwindState::initial(section, bases, cie).filter(|_| can_advance)?,
        })
    }
}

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

    /// Whether there is no caller to unwind to, as in `_start`.
    pub(super) fn is_outermost(&self) -> bool {
        self.rules.iter().any(|(_, rule)| *rule == Rule::Undefined)
    }

    pub fn has_saved(&self, register: Register) -> bool {
        matches!(self.rule(register), Some(Rule::Offset(_)))
    }

    pub(super) fn rule(&self, register: Register) -> Option<&Rule> {
        self.rules.iter().find(|(other, _)| *other == register).map(|(_, rule)| rule)
    }
}

impl Rows {
    pub(super) fn new(prelude: &Prelude) -> Rows {
        Rows { rows: Vec::new(), states: vec![prelude.state.clone()] }
    }

    /// Adds the rows of an FDE that ends at `end`.
    pub(super) fn append(&mut self, mut table: gimli::UnwindTable<Slice>, end: u64) -> gimli::Result<()> {
        let mut rules = Vec::new();
        while let Some(row) = table.next_row()? {
            let range = row.start_address()..row.end_address().min(end);
            if range.is_empty() {
                continue;
            }
            rules.clear();
            // A return address that is signed and then authenticated again is as it was at first.
            rules.extend(row.registers().filter(|(_, rule)| *rule != Rule::Constant(0)).cloned());
            rules.sort_by_key(|(register, _)| *register);
            let shared = self.recent().map(|(_, state)| &state.rules).find(|known| known[..] == rules[..]);
            let rules = shared.cloned().unwrap_or_else(|| rules[..].into());
            let state = self.add(UnwindState {
                cfa: row.cfa().clone(),
                rules,
                arguments_size: row.saved_args_size(),
            });
            self.rows.push(Row { range, state });
        }
        Ok(())
    }

    /// The states worth comparing a new one with. Looking at all of them would take quadratic time.
    fn recent(&self) -> impl Iterator<Item = (usize, &UnwindState)> {
        self.states.iter().enumerate().rev().take(24).chain([(0, &self.states[0])])
    }

    pub fn add(&mut self, state: UnwindState) -> StateId {
        let known = self.recent().find(|(_, known)| **known == state).map(|(index, _)| index);
        StateId(known.unwrap_or_else(|| {
            self.states.push(state);
            self.states.len() - 1
        }) as u32)
    }

    pub fn state(&self, id: StateId) -> &UnwindState {
        &self.states[id.0 as usize]
    }

    /// Whether some state has a register at this offset from the CFA.
    pub fn ever_saves(&self, register: Register, offset: i64) -> bool {
        self.states.iter().any(|state| state.rule(register) == Some(&Rule::Offset(offset)))
    }

    pub fn at(&self, address: u64) -> Option<StateId> {
        Some(self.overlapping(address..address + 1).first()?.state)
    }

    /// The last row that starts at or before `address`, and those after it. So padding past the end of an FDE has
    /// the state of its last instruction.
    pub fn starting_with(&self, address: u64) -> &[Row] {
        &self.rows[self.rows.partition_point(|row| row.range.start <= address).saturating_sub(1)..]
    }

    pub fn overlapping(&self, range: Range<u64>) -> &[Row] {
        overlapping(&self.rows, &range, |row| &row.range)
    }

    /// Gives code that has no rows the state at another address.
    pub fn inherit(&mut self, range: Range<u64>, from: u64) -> Option<()> {
        let state = self.at(from)?;
        self.rows
            .insert(self.rows.partition_point(|row| row.range.start < range.start), Row { range, state });
        Some(())
    }

    /// Keeps only the states, once every instruction carries its own.
    pub fn forget_addresses(&mut self) {
        self.rows = Vec::new();
        spare::release(&mut self.states);
    }
}
