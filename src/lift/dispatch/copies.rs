//! The dispatches of a function that is copied, while its old code and tables stay.
//!
//! Nothing has to be found here: a jump that is not understood computes an old address, and goes on in the old code.
//! But that is slower, so the copy gets a table of its own wherever a dispatch has the shape that compilers give it.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::candidate::{Candidate, last_to_write};
use super::values::{Join, Value};
use super::{Dispatches, Findings, Propagation, absolute, propagate};
use crate::arch::{Effects, Flow, Insn, Op, Operand, Usage};
use crate::base::Reason;
use crate::lift::Draft;
use crate::lift::table::{Formula, RawTable};

pub(in crate::lift) fn copy_tables(draft: &mut Draft) -> Result<Dispatches, Reason> {
    let is_jump = |&index: &usize| draft.code.insns[index].flow == Flow::IndirectJump;
    let jumps: Vec<usize> = (0..draft.code.insns.len()).filter(is_jump).collect();
    if jumps.is_empty() {
        // The copy computes old labels, so one that is a return address would no longer be.
        let follows_call = |label| {
            draft
                .code
                .index_of(label)
                .is_some_and(|index| draft.code.insns[..index].last().is_some_and(Insn::is_call))
        };
        let has_named_return = std::mem::take(&mut draft.labels).into_iter().any(follows_call);
        return if has_named_return { Err(Reason::InnerReference) } else { Ok(Dispatches::default()) };
    }

    let effects = draft.program.arch.effects(draft.program.image, &draft.code.insns);
    let mut read = HashMap::default();
    let findings = propagate(draft, &effects, &mut read);
    let mut candidates = relative(draft, &effects, &findings, &read);
    keep_sure_widenings(draft, &effects, &jumps, &mut candidates);
    // A case may start between a check and its jump, so the cases that a first look finds must be known to the second.
    let first_look = absolute::candidates(draft, &effects, &jumps, &HashSet::default());
    let cases =
        first_look.iter().chain(&candidates).flat_map(|candidate| candidate.table.targets.iter().flatten());
    let cases: HashSet<u64> = cases.copied().collect();
    first_look
        .iter()
        .flat_map(|candidate| candidate.table.targets.iter().flatten())
        .for_each(|&case| _ = draft.lead(case));
    let mut second_look = absolute::candidates(draft, &effects, &jumps, &cases);
    second_look
        .iter_mut()
        .flat_map(|candidate| &mut candidate.table.targets)
        .for_each(|case| *case = case.filter(|case| cases.contains(case)));
    forget_other_readers(draft, &second_look);
    candidates.extend(second_look);
    candidates.sort_by_key(|candidate| candidate.table.address);
    candidates.dedup_by_key(|candidate| candidate.table.address);
    draft.labels.clear();

    let mut dispatches = Dispatches::default();
    for (number, Candidate { table, jumps, edits, .. }) in candidates.into_iter().enumerate() {
        dispatches.tables.push(table);
        dispatches.jumps.extend(jumps.into_iter().map(|index| (index, Some(number))));
        dispatches.edits.extend(edits);
    }
    Ok(dispatches)
}

/// Whatever else reads a table of addresses must go on reading the old one, and get old labels.
fn forget_other_readers(draft: &mut Draft, candidates: &[Candidate]) {
    let tables: HashSet<u64> = candidates.iter().map(|candidate| candidate.table.address).collect();
    let loads = candidates.iter().flat_map(|candidate| &candidate.loads);
    let readers: HashSet<u64> = loads.map(|&load| draft.code.insns[load].address).collect();
    for operand in &mut draft.code.operands {
        if tables.contains(&operand.target) && !readers.contains(&operand.insn) {
            // Such an operand never follows what it names.
            operand.usage = Usage::Access;
        }
    }
}

/// The dispatches that add an entry to a base.
fn relative(
    draft: &Draft,
    effects: &[Effects],
    findings: &Findings,
    read: &HashMap<Formula, Option<RawTable>>,
) -> Vec<Candidate> {
    let mut uses = BTreeMap::<u64, Vec<(Formula, usize, usize)>>::new();
    for (&addition, &(formula, load)) in &findings.additions {
        uses.entry(formula.table).or_default().push((formula, load, addition));
    }
    let mut jumps = HashMap::<Formula, Vec<usize>>::default();
    for &(index, value) in &findings.jumps {
        if let Value::Target(formula) = value {
            jumps.entry(formula).or_default().push(index);
        }
    }
    let is_doubtful = |operand: &&Operand| {
        operand.usage == Usage::Guess
            && uses.contains_key(&operand.target)
            && !is_sure_half(draft, effects, operand)
    };
    let doubtful: HashSet<u64> =
        draft.code.operands.iter().filter(is_doubtful).map(|operand| operand.target).collect();

    let candidate = |own: &Vec<(Formula, usize, usize)>| {
        let formula = own[0].0;
        let is_plain = own.iter().all(|other| other.0 == formula) && !doubtful.contains(&formula.table);
        let mut table =
            read[&formula].clone().filter(|_| is_plain && findings.explains_takers(formula.table))?;
        let mut edits = Vec::new();
        if formula.base != formula.table {
            let bytes = |index: usize| draft.program.image.bytes_in(draft.code.insns[index].range());
            for &(_, load, addition) in own {
                edits.extend(
                    [load, addition]
                        .into_iter()
                        .zip(draft.program.arch.widen_dispatch(bytes(load), bytes(addition))?),
                );
            }
        } else if let Some((next, _)) =
            uses.range(formula.table + 1..).find(|(next, _)| read[&uses[next][0].0].is_some())
        {
            table.truncate(((next - formula.table) / 4) as usize);
        }
        let loads = own.iter().map(|&(_, load, _)| load).collect();
        Some(Candidate { table, jumps: jumps.remove(&formula)?, loads, edits })
    };
    uses.values().filter_map(candidate).collect()
}

/// A guessed lower half is replaced by both halves, so it must have that one upper half on every path.
fn is_sure_half(draft: &Draft, effects: &[Effects], lower: &Operand) -> bool {
    let upper = || {
        let index = draft.code.index_of(lower.insn)?;
        let (Op::AddImmediate { from, .. } | Op::Move { from, .. }) = effects[index].op else { return None };
        let upper = draft.code.insns[last_to_write(draft, effects, index, from)?].address;
        draft.code.operands[draft.code.operands_of(upper)].first()
    };
    upper().is_some_and(|upper| upper.usage == Usage::Page)
}

/// A widened load must never meet the old table, and the old load never the wide one. Both hold if the table's address
/// is taken just before the load. Otherwise every path must be known to bring that address, and no other jump may carry
/// it into the old code.
fn keep_sure_widenings(draft: &Draft, effects: &[Effects], jumps: &[usize], candidates: &mut Vec<Candidate>) {
    let has_no_frame = |&index: &usize| {
        let address = draft.code.insns[index].address;
        draft.unwind.as_ref().is_some_and(|unwind| unwind.has_no_frame_at(draft.program.frames, address))
    };
    let is_taken_in_place = |candidate: &Candidate| {
        candidate.loads.iter().all(|&load| {
            let Op::Load { from, .. } = effects[load].op else { return false };
            let taker = from.base.and_then(|base| last_to_write(draft, effects, load, base));
            let operands =
                taker.map_or(0..0, |taker| draft.code.operands_of(draft.code.insns[taker].address));
            draft.code.operands[operands].iter().any(|operand| operand.target == candidate.table.address)
        })
    };
    let needs_proof = |candidate: &Candidate| !candidate.edits.is_empty() && !is_taken_in_place(candidate);
    let strict =
        LazyCell::new(|| Propagation::run(draft, effects, &mut HashMap::default(), Join::Strict).additions);
    candidates.retain(|candidate| {
        !needs_proof(candidate) || candidate.edits.chunks(2).all(|pair| strict.contains_key(&pair[1].0))
    });

    let understood: HashSet<usize> =
        candidates.iter().flat_map(|candidate| candidate.jumps.iter().copied()).collect();
    let mut others = jumps.iter().filter(|jump| !understood.contains(jump));
    // Where all dispatches have a frame, a jump without one leaves the function altogether.
    let can_tell_tail_calls = !understood.iter().any(has_no_frame);
    if others.any(|jump| !(can_tell_tail_calls && has_no_frame(jump))) {
        candidates.retain(|candidate| !needs_proof(candidate));
    }
}
