//! Walks the old and the new code of one function in step.
//!
//! Jumps and padding do nothing, so each side runs on to its next real instruction. Those two must be the
//! same, unwind the same and have the same handler. Then the walk goes on with each pair of successors.
//! Inverted, widened and threaded branches, trampolines, thunks and stubs thus need no rules of their own.

mod inlined;
mod labels;
mod transit;

use std::ops::Range;

use foldhash::HashSet;

use super::frames::Unwinder;
use super::isa::{Decoder, Flow, Insn, Registers};
use super::liveness::{self, Liveness};
use super::references::References;
use super::sweep::Survey;
use super::{Both, Claim, Fault, Findings, Subject};
use labels::Labels;

/// What is known of one group of units. It lasts from one round of claims to the next.
#[derive(Clone)]
pub struct Walk<'a> {
    group: usize,
    incoming: Vec<Claim>,
    seen: HashSet<Both<u64>>,
    references: References<'a>,
    labels: Labels,
}

/// A walk at work.
struct Walker<'w, 'a> {
    walk: &'w mut Walk<'a>,
    subject: &'w Subject<'a>,
    survey: &'w Survey,
    decoder: &'w mut dyn Decoder,
    unwinders: Both<Unwinder<'a>>,
    /// Each with whether the instruction that leads there is the walk's own.
    pending: Vec<(Claim, bool)>,
    found: Findings,
    /// The unit of the old instruction.
    unit: Range<u64>,
    /// The jumps and padding that each side has just passed.
    passed: Both<Vec<Insn>>,
}

impl<'a> Walk<'a> {
    pub fn new(survey: &Survey, group: usize) -> Self {
        let (incoming, seen, references) = Default::default();
        Walk { group, incoming, seen, references, labels: Labels::new(survey.jumps_indirectly(group)) }
    }

    pub(super) fn add(&mut self, claim: Claim) {
        if claim.is_indirect || !self.seen.contains(&claim.at) {
            self.incoming.push(claim);
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.incoming.is_empty()
    }

    /// Settles the claims that were added. `changed_objects` may be tables of distances between its labels.
    pub(super) fn run(
        &mut self,
        subject: &Subject<'a>,
        survey: &Survey,
        changed_objects: &[Range<u64>],
        decoder: &mut dyn Decoder,
    ) -> Result<Findings, Fault> {
        let incoming = std::mem::take(&mut self.incoming);
        let unwinders = Both {
            old: Unwinder::new(subject.images.old, subject.frames.old),
            new: Unwinder::new(subject.images.new, subject.frames.new),
        };
        let (pending, found, unit, passed) = Default::default();
        let mut walker =
            Walker { walk: self, subject, survey, decoder, unwinders, pending, found, unit, passed };
        incoming.into_iter().try_for_each(|claim| walker.push(claim, false))?;
        loop {
            walker.drain()?;
            let known = walker.walk.seen.len();
            walker.follow_tables(changed_objects)?;
            if walker.walk.seen.len() == known {
                return Ok(walker.found);
            }
        }
    }

    /// Checks what must hold once no claim is open. Returns how many checks stay undecided.
    pub(super) fn finish(&self, subject: &Subject) -> Result<usize, Fault> {
        self.labels.finish()?;
        self.references.finish(subject)
    }

    /// The changed objects that it has accounted for.
    pub fn label_tables(&self) -> impl Iterator<Item = u64> {
        self.labels.objects.iter().copied()
    }
}

/// Where two instructions go on that do the same. A branch may be the opposite of the other.
fn successors(old: &Insn, new: &Insn) -> impl Iterator<Item = Both<u64>> + use<> {
    let [taken, next] =
        if old.is_negated == new.is_negated { [new.target, new.end()] } else { [new.end(), new.target] };
    let taken = Some(Both { old: old.target, new: taken }).filter(|_| old.flow == Flow::Branch);
    taken.into_iter().chain([Both { old: old.end(), new: next }])
}

impl Walker<'_, '_> {
    fn decode(&mut self, at: Both<u64>) -> Both<Insn> {
        let old = self.decoder.decode(self.subject.images.old, at.old);
        Both { old, new: self.subject.decode_new(self.decoder, at.new) }
    }

    fn push(&mut self, claim: Claim, is_own: bool) -> Result<(), Fault> {
        if claim.is_indirect {
            self.check_mark(claim)?;
        }
        if is_own {
            self.walk.labels.add_edge(claim.from.old, claim.at.old);
        }
        if self.walk.seen.insert(claim.at) {
            self.pending.push((claim, is_own));
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<(), Fault> {
        while let Some((claim, is_own)) = self.pending.pop() {
            self.follow(claim, is_own)?;
        }
        Ok(())
    }

    /// Follows claims that are only a guess. If they fail, all is as before.
    fn try_out(&mut self, claims: &[Claim]) -> bool {
        let before = (self.walk.clone(), std::mem::take(&mut self.pending), std::mem::take(&mut self.found));
        let holds =
            claims.iter().try_for_each(|&claim| self.push(claim, false)).and_then(|()| self.drain()).is_ok();
        self.pending = before.1;
        let more = std::mem::replace(&mut self.found, before.2);
        if holds {
            self.found.absorb(more)
        } else {
            *self.walk = before.0
        }
        holds
    }

    fn check_mark(&mut self, claim: Claim) -> Result<(), Fault> {
        let insns = self.decode(claim.at);
        match insns.old.accepts & !insns.new.accepts {
            0 => Ok(()),
            _ => Err(Fault::at(claim.at, "the mark for indirect branches is missing").from(claim.from)),
        }
    }

    /// Compares straight-line code.
    fn follow(&mut self, mut claim: Claim, mut is_own: bool) -> Result<(), Fault> {
        let origin = claim.from;
        let mut previous = None;
        loop {
            let Some(insns) = self.arrive(claim, is_own, previous)? else { return Ok(()) };
            if insns.old.flow == Flow::Call && insns.new.flow != Flow::Call {
                return self.follow_inlined(insns.old, insns.new.address).map_err(|fault| fault.from(origin));
            }
            let Both { old, new } = self.compare(insns).map_err(|fault| fault.from(origin))?;
            let from = Both { old: old.address, new: new.address };
            let (target, next) =
                (Both { old: old.target, new: new.target }, Both { old: old.end(), new: new.end() });
            let direct = |at| Claim { at, is_indirect: false, from };
            match old.flow {
                Flow::Branch => return successors(&old, &new).try_for_each(|at| self.push(direct(at), true)),
                Flow::Call => self.found.claims.push(direct(target)),
                Flow::IndirectJump => self.walk.labels.add_jump(old, new.address),
                _ => {}
            }
            if !old.continues() || old.flow == Flow::Trap && self.is_last(&old) {
                return Ok(());
            }
            (claim, is_own, previous) = (direct(next), true, Some(old.flow));
            if old.is_call() && self.is_resumed(next.old) {
                self.check_mark(claim)?;
            }
            self.walk.labels.add_edge(old.address, next.old);
            if self.walk.seen.contains(&next) {
                return Ok(());
            }
        }
    }

    /// Whether `longjmp` may come back to `address`, which follows a call, with an indirect jump.
    fn is_resumed(&mut self, address: u64) -> bool {
        let is_mark = self.decoder.decode(self.subject.images.old, address).flow == Flow::Mark;
        // Where the function jumps indirectly, the mark may be for that, and is checked with its tables.
        is_mark
            && !self.survey.jumps_indirectly(self.walk.group)
            && self.unit.contains(&address)
            && !self.subject.is_function(address)
            && {
                let sites = self.unwinders.old.frame(address).and_then(|frame| frame.sites.as_ref());
                !sites
                    .into_iter()
                    .flatten()
                    .any(|site| site.handler.is_some_and(|handler| handler.pad == address))
            }
    }

    /// Checks a pair of real instructions. Returns them, with a widened form as one.
    fn compare(&mut self, Both { old, mut new }: Both<Insn>) -> Result<Both<Insn>, Fault> {
        let (subject, at) = (self.subject, Both { old: old.address, new: new.address });
        if old.shape != new.shape
            && let Some(operand) = old.operands[0]
        {
            new = self.decoder.widened(subject.images.new, at.new, operand.usage).unwrap_or(new);
        }
        if (old.shape, old.flow) != (new.shape, new.flow) {
            if !self.decoder.is_dispatch_edit((subject.images.old, at.old), (subject.images.new, at.new)) {
                return Err(Fault::at(at, "the instructions differ"));
            }
            self.walk.labels.add_edit(at);
        }
        let insns = Both { old: &old, new: &new };
        if old.operands[0].is_some() {
            self.walk.references.compare(subject, self.decoder, insns)?;
        }
        let resumes = if old.flow == Flow::Call { old.target } else { old.end() };
        if new.scratch != 0 {
            self.check_scratch(new.scratch & !old.scratch, 0, Both { old: resumes, new: at.new })?;
        }
        self.check_unwinding(insns)?;
        self.found.summary.instructions += 1;
        self.found.summary.undecoded += usize::from(old.flow == Flow::Unknown);
        Ok(Both { old, new })
    }

    /// The old code must not need `overwritten` at `at.old`. Those `set_aside` by the ABI need only be unread.
    fn check_scratch(
        &mut self,
        overwritten: Registers,
        set_aside: Registers,
        at: Both<u64>,
    ) -> Result<(), Fault> {
        // A signal may need the stack, even if the code is about to overwrite its pointer.
        let takes_stack = overwritten & self.decoder.probes().stack_pointer != 0;
        match liveness::at(self.decoder, self.subject.images.old, at.old, overwritten) {
            _ if takes_stack => return Err(Fault::at(at, "the stack pointer is overwritten")),
            Liveness::Dead => {}
            Liveness::Unread | Liveness::Unknown if overwritten & !set_aside == 0 => {}
            Liveness::Unknown => self.found.summary.undecided += 1,
            Liveness::Unread | Liveness::Read => return Err(Fault::at(at, "a live register is overwritten")),
        }
        Ok(())
    }

    fn check_unwinding(&mut self, insns: Both<&Insn>) -> Result<(), Fault> {
        let (at, last) = (insns.map(|insn| insn.address), insns.map(|insn| insn.end() - 1));
        let Some(old) = self.unwinders.old.frame(at.old) else { return Ok(()) };
        let new = self.unwinders.new.frame(at.new).filter(|frame| frame.range.contains(&last.new));
        let new = new.ok_or(Fault::at(at, "the unwind rules are missing"))?;
        let rules = old.rules(at.old);
        self.found.summary.undecided += usize::from(rules.is_none());
        if rules.is_some() && (rules != new.rules(at.new) || old.rules(last.old) != new.rules(last.new)) {
            return Err(Fault::at(at, "the unwind rules differ"));
        }
        if old.sites.is_none() && new.sites.is_none() || insns.old.flow == Flow::Branch {
            return Ok(());
        }
        let has_same_routine = old.sites.is_none() || old.personality == new.personality;
        match (old.handler(last.old), new.handler(last.new)) {
            (None, None) | (Some(None), Some(None)) if has_same_routine => Ok(()),
            (Some(Some(old)), Some(Some(new))) if has_same_routine && old.actions == new.actions => self
                .push(Claim { at: Both { old: old.pad, new: new.pad }, is_indirect: true, from: at }, true),
            _ => Err(Fault::at(at, "an exception is handled differently")),
        }
    }
}
