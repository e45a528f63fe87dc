//! The dispatches of a function that is copied, while its old code and tables stay.
//!
//! Nothing has to be found here: a jump that is not understood computes an old address, and goes on in the old code.
//! But that is slower, so the copy gets a table of its own wherever a dispatch has the shape that compilers give it.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::values::Value;
use super::{Dispatches, Findings, propagate};
use crate::arch::{Effects, Flow, Op, Operand, Usage, Width};
use crate::base::Reason;
use crate::ir::Liveness;
use crate::lift::Draft;
use crate::lift::table::{Formula, RawTable};

/// A dispatch that could use a copied table.
struct Candidate {
    table: RawTable,
    /// By instruction index.
    jumps: Vec<usize>,
    edits: Vec<(usize, [u8; 4])>,
}

pub(in crate::lift) fn copy_tables(draft: &mut Draft) -> Result<Dispatches, Reason> {
    // The copy computes old labels, so a named return address would not be one.
    let follows_call = |&label: &u64| {
        draft
            .code
            .index_of(label)
            .is_some_and(|index| draft.code.insns[..index].last().is_some_and(|insn| insn.is_call()))
    };
    let jumps: Vec<usize> = (0..draft.code.insns.len())
        .filter(|&index| draft.code.insns[index].flow == Flow::IndirectJump)
        .collect();
    if jumps.is_empty() {
        let has_named_return = draft.labels.iter().any(follows_call);
        draft.labels.clear();
        return if has_named_return { Err(Reason::InnerReference) } else { Ok(Dispatches::default()) };
    }

    let effects = draft.program.arch.effects(draft.program.image, &draft.code.insns);
    let mut read = HashMap::default();
    let findings = propagate(draft, &effects, &mut read);
    let mut candidates = relative(draft, &effects, &findings, &read);
    add_absolute(draft, &effects, &jumps, &mut candidates);
    for candidate in candidates.values() {
        candidate.table.targets[..candidate.table.likely_len]
            .iter()
            .flatten()
            .for_each(|&target| _ = draft.lead(target));
    }
    draft.labels.clear();
    candidates.retain(|&address, candidate| can_be_renamed(draft, &effects, address, candidate));
    if may_leave_with_a_wide_table(draft, &jumps, &candidates) {
        candidates.retain(|_, candidate| candidate.edits.is_empty());
    }

    let mut dispatches = Dispatches::default();
    for (number, Candidate { table, jumps, edits }) in candidates.into_values().enumerate() {
        dispatches.tables.push(table);
        dispatches.jumps.extend(jumps.into_iter().map(|index| (index, Some(number))));
        dispatches.edits.extend(edits);
    }
    Ok(dispatches)
}

/// By the table's address.
fn relative(
    draft: &Draft,
    effects: &[Effects],
    findings: &Findings,
    read: &HashMap<Formula, Option<RawTable>>,
) -> BTreeMap<u64, Candidate> {
    let mut by_table = BTreeMap::<u64, Vec<_>>::new();
    for (&addition, &(formula, load)) in &findings.additions {
        by_table.entry(formula.table).or_default().push((formula, load, addition));
    }
    let candidate = |uses: &[(Formula, usize, usize)]| {
        let formula = uses[0].0;
        uses.iter().all(|other| other.0 == formula).then_some(())?;
        let jumps: Vec<usize> = findings
            .jumps
            .iter()
            .filter(|jump| jump.1 == Value::Target(formula))
            .map(|jump| jump.0)
            .collect();
        // A sum that is not jumped to at once may be kept, and compared with an old label.
        let is_jumped_to = |&(_, _, addition): &(Formula, usize, usize)| {
            let jump = jumps.get(jumps.partition_point(|&jump| jump < addition));
            jump.is_some_and(|&jump| matches!(effects[jump].op, Op::JumpTo(_)))
        };
        uses.iter().all(is_jumped_to).then_some(())?;
        let mut edits = Vec::new();
        for &(_, load, addition) in uses.iter().filter(|_| formula.base != formula.table) {
            let bytes = |index: usize| draft.program.image.bytes_in(draft.code.insns[index].range());
            edits.extend(
                [load, addition]
                    .into_iter()
                    .zip(draft.program.arch.widen_dispatch(bytes(load), bytes(addition))?),
            );
        }
        Some(Candidate { table: read[&formula].clone()?, jumps, edits })
    };
    by_table.iter().filter_map(|(&address, uses)| Some((address, candidate(uses)?))).collect()
}

/// Adds the jumps through `table[index]`, where the table's address is a constant in the jump or in the load before it.
fn add_absolute(
    draft: &Draft,
    effects: &[Effects],
    jumps: &[usize],
    candidates: &mut BTreeMap<u64, Candidate>,
) {
    let program = draft.program;
    for &jump in jumps {
        let (reader, target) = match effects[jump].op {
            Op::JumpTo(register) => (last_to_write(draft, effects, jump, register), Some(register)),
            _ => (Some(jump), None),
        };
        let Some(address) = reader.and_then(|reader| indexed_table(draft, effects, reader)) else { continue };
        let formula = Formula { table: address, entry: Width::WORD, base: 0, shift: 0 };
        let Some(table) =
            candidates.get(&address).map(|known| known.table.clone()).or_else(|| formula.read(draft))
        else {
            continue;
        };
        // The program must not look at the new label that the register now holds.
        let is_private = target.is_none_or(|register| {
            let is_unread =
                |&case: &u64| Liveness::at(program, case, register.into()).unread.contains(register);
            let between = &effects[reader.unwrap_or(jump) + 1..jump];
            between.iter().all(|effects| !effects.reads.contains(register))
                && table.targets.iter().flatten().all(is_unread)
        });
        if is_private {
            candidates
                .entry(address)
                .or_insert(Candidate { table, jumps: Vec::new(), edits: Vec::new() })
                .jumps
                .push(jump);
        }
    }
}

fn indexed_table(draft: &Draft, effects: &[Effects], index: usize) -> Option<u64> {
    let insn = &draft.code.insns[index];
    let memory = draft.program.arch.traffic(draft.program.image.bytes_in(insn.range())).reads?;
    let reads_word =
        insn.flow == Flow::IndirectJump || matches!(effects[index].op, Op::Load { width: Width::WORD, .. });
    let operand = draft.code.operands[draft.code.operands_of(insn.address)].first()?;
    (reads_word && memory.base.is_none() && memory.index.is_some() && operand.usage == Usage::Guess)
        .then_some(operand.target)
}

/// The instruction that gives `register` the value that it has at `index`, on every path.
fn last_to_write(
    draft: &Draft,
    effects: &[Effects],
    index: usize,
    register: crate::arch::Register,
) -> Option<usize> {
    let is_joined = |index: usize| {
        let address = draft.code.insns[index].address;
        draft.leaders[index] || draft.function.guessed_targets.binary_search(&address).is_ok()
    };
    let before = (0..index).rev().take_while(|&before| !is_joined(before + 1));
    before.into_iter().find(|&before| effects[before].clobbers.contains(register))
}

/// Whether every instruction that names a table can name its copy instead.
fn can_be_renamed(draft: &Draft, effects: &[Effects], address: u64, candidate: &Candidate) -> bool {
    let can_be_renamed = |operand: &Operand| {
        let Some(index) = draft.code.index_of(operand.insn) else { return false };
        match (operand.usage, effects[index].op) {
            // A lower half is replaced by both halves, so it must have had that one upper half.
            (Usage::Guess, Op::AddImmediate { from, .. } | Op::Move { from, .. }) if operand.is_short => {
                let upper = last_to_write(draft, effects, index, from).map(|upper| draft.code.insns[upper].address);
                upper.is_some_and(|upper| draft.code.operands[draft.code.operands_of(upper)].iter().any(|upper| upper.usage == Usage::Page))
            }
            // Any other reader of a table of addresses would get new labels.
            (Usage::Guess, op) => candidate.jumps.iter().any(|&jump| {
                jump == index || matches!(op, Op::Load { to, .. } if last_to_write(draft, effects, jump, to) == Some(index))
            }),
            _ => candidate.table.base != 0,
        }
    };
    draft
        .code
        .operands
        .iter()
        .filter(|operand| operand.target == address && operand.usage != Usage::Page)
        .all(can_be_renamed)
}

/// The old dispatch cannot read a table whose entries have grown. So the address of one must not be left in a
/// register when some other jump goes on in the old code. A jump without a frame leaves the function altogether.
fn may_leave_with_a_wide_table(
    draft: &Draft,
    jumps: &[usize],
    candidates: &BTreeMap<u64, Candidate>,
) -> bool {
    let has_no_frame = |index: usize| {
        let address = draft.code.insns[index].address;
        draft.unwind.as_ref().is_some_and(|unwind| unwind.has_no_frame_at(draft.program.frames, address))
    };
    let is_understood = |jump: &&usize| candidates.values().any(|candidate| candidate.jumps.contains(jump));
    let (understood, others): (Vec<usize>, Vec<usize>) = jumps.iter().partition(is_understood);
    let is_named_in_place = |(&address, candidate): (&u64, &Candidate)| {
        let takers = draft
            .code
            .operands
            .iter()
            .filter(|operand| operand.target == address && operand.usage != Usage::Page);
        let blocks: Vec<_> = takers.filter_map(|operand| draft.code.index_of(operand.insn)).collect();
        candidate.jumps.iter().all(|&jump| {
            blocks.iter().any(|&taker| taker < jump && !draft.leaders[taker + 1..=jump].contains(&true))
        })
    };
    let are_tail_calls =
        others.iter().all(|&jump| has_no_frame(jump)) && !understood.iter().any(|&jump| has_no_frame(jump));
    !others.is_empty()
        && !are_tail_calls
        && !candidates.iter().filter(|(_, candidate)| !candidate.edits.is_empty()).all(is_named_in_place)
}
