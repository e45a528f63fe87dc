//! Takes both sides past jumps and padding, and decides whether the walk goes on there.

use super::Walker;
use crate::verify::image::Image;
use crate::verify::isa::{Flow, Insn, Registers};
use crate::verify::liveness::{self, Liveness};
use crate::verify::units::Unit;
use crate::verify::{Both, Claim, Fault};

fn does_nothing(insn: &Insn) -> bool {
    matches!(insn.flow, Flow::Nop | Flow::Mark | Flow::Jump | Flow::Probe)
}

/// The first real instruction from `insn` on, or `None` in an empty loop.
fn skip(mut decode: impl FnMut(u64) -> Insn, mut insn: Insn, passed: &mut Vec<Insn>) -> Option<Insn> {
    passed.clear();
    while does_nothing(&insn) {
        // Floyd's cycle test, on the list.
        if passed.get(passed.len() / 2).is_some_and(|earlier| earlier.address == insn.address) {
            return None;
        }
        passed.push(insn);
        insn = decode(if insn.flow == Flow::Jump { insn.target } else { insn.end() });
    }
    Some(insn)
}

impl Walker<'_, '_> {
    /// The next pair of instructions to compare, if there is one for this walk.
    pub(super) fn arrive(
        &mut self,
        claim: Claim,
        is_own: bool,
        previous: Option<Flow>,
    ) -> Result<Option<Both<Insn>>, Fault> {
        let (subject, first) = (self.subject, self.decode(claim.at));
        let is_plain = !does_nothing(&first.old) && !does_nothing(&first.new) && first.new.flow != Flow::Trap;
        if is_plain && claim.at.differ() && self.unit.contains(&claim.at.old) {
            return Ok(Some(first));
        }
        let Both { old, new } = self.skip(first);
        let ends = new.is_some_and(|new| new.flow == Flow::Trap) && self.runs_out(claim.at.old, previous);
        if ends || old.is_some_and(|old| self.is_filler(&old)) {
            return Ok(None);
        }
        let (old, new) = match (old, new) {
            (Some(old), Some(new)) => (old, new),
            (None, None) => return Ok(None),
            _ => return Err(Fault::at(claim.at, "only one side loops for ever").from(claim.from)),
        };
        let at = Both { old: old.address, new: new.address };
        self.check_passed(claim, is_own, at.old)?;

        if !at.differ() && (self.survey.is_in_place(subject, at.old) || subject.units.at(at.old).is_none()) {
            return Ok(None);
        }
        if !self.unit.contains(&at.old) {
            if self.survey.group_at(subject, at.old) != self.walk.group {
                self.found.claims.push(Claim { at, is_indirect: false, from: claim.from });
                return Ok(None);
            }
            self.unit = subject.units.at(at.old).map_or(0..0, |unit| unit.range.clone());
        }
        Ok((at == claim.at || self.walk.seen.insert(at)).then_some(Both { old, new }))
    }

    pub(super) fn skip(&mut self, first: Both<Insn>) -> Both<Option<Insn>> {
        let Walker { subject, decoder, passed, .. } = self;
        Both {
            old: skip(|address| decoder.decode(subject.images.old, address), first.old, &mut passed.old),
            new: skip(|address| subject.decode_new(*decoder, address), first.new, &mut passed.new),
        }
    }

    pub(super) fn is_end_of_code(&self, address: u64) -> bool {
        let units = &self.subject.units;
        units.is_island(address) || units.at(address - 1).is_none_or(|unit| unit.range.end == address)
    }

    /// Whether the old code has come to the end of its function, after a call that cannot have returned or
    /// through padding.
    fn runs_out(&self, start: u64, previous: Option<Flow>) -> bool {
        let follows_call = matches!(previous, Some(Flow::Call | Flow::IndirectCall));
        follows_call && self.is_end_of_code(start)
            || self.passed.old.iter().any(|insn| insn.flow == Flow::Nop && self.is_end_of_code(insn.end()))
    }

    /// Whether only padding follows an old instruction in its function.
    pub(super) fn is_last(&mut self, insn: &Insn) -> bool {
        let mut address = insn.end();
        while !self.is_end_of_code(address) {
            let next = self.decoder.decode(self.subject.images.old, address);
            if !matches!(next.flow, Flow::Nop | Flow::Trap) {
                return false;
            }
            address = next.end();
        }
        true
    }

    /// Whether an old instruction is a trap or mold's zeros between functions, where only undefined behaviour leads.
    fn is_filler(&self, insn: &Insn) -> bool {
        let zeros = self
            .subject
            .images
            .old
            .memory(insn.address)
            .iter()
            .take(1 << 16)
            .take_while(|&&byte| byte == 0)
            .count();
        let is_trap = insn.flow == Flow::Trap;
        let fills = |unit: &Unit| unit.is_gap && (is_trap || insn.address + zeros as u64 >= unit.range.end);
        (is_trap || zeros > 0) && self.subject.units.at(insn.address).is_some_and(fills)
    }

    /// Probes rely on liveness over the whole function, which a bounded search cannot always confirm.
    fn check_probe(&mut self, overwritten: Registers, at: Both<u64>) -> Result<(), Fault> {
        match liveness::at(self.decoder, self.subject.images.old, at.old, overwritten) {
            Liveness::Dead => {}
            Liveness::Unknown | Liveness::Unread => self.found.summary.undecided += 1,
            Liveness::Read => return Err(Fault::at(at, "a live register is overwritten")),
        }
        Ok(())
    }

    /// Checks what the new side has passed on its way to the counterpart of `arrival`.
    fn check_passed(&mut self, claim: Claim, is_own: bool, arrival: u64) -> Result<(), Fault> {
        let subject = self.subject;
        let passed = std::mem::take(&mut self.passed);
        let route = || passed.old.iter().map(|insn| insn.address).chain([arrival]);
        route().zip(route().skip(1)).for_each(|(from, to)| self.walk.labels.add_edge(from, to));
        for insn in passed.new.iter().filter(|insn| !self.survey.is_in_place(subject, insn.address)) {
            let at = Both { old: arrival, new: insn.address };
            let overwritten = passed.old.iter().fold(insn.scratch, |rest, old| rest & !old.scratch);
            if insn.flow == Flow::Probe {
                self.check_probe(overwritten, at)?;
            } else if overwritten != 0 {
                let enters =
                    route().any(|address| subject.is_entry(address) || subject.units.starts_at(address));
                self.check_scratch(
                    overwritten,
                    if enters { self.decoder.linkage_registers() } else { 0 },
                    at,
                )?;
            }
            if insn.needs_mark
                && subject.images.new.guards_jumps()
                && self.decoder.decode(subject.images.new, insn.target).accepts == 0
            {
                return Err(Fault::at(at, "the mark for indirect branches is missing"));
            }
            // Compilers' rules differ in harmless ways between a jump and its target, so either will do.
            let rules = self.unwinders.new.rules(insn.address).map(|rules| rules.caller);
            if rules.is_none()
                && subject.runtime_data.is_some()
                && claim.from == subject.images.map(Image::entry_point)
            {
                // The start-up code of an instrumented executable has no caller to unwind to.
                continue;
            }
            // A function that is one jump has a stub that looks like a patched reference.
            let source = claim.from.old;
            let jumps_here = self.unwinders.old.rules(source).is_some()
                && self.decoder.decode(subject.images.old, source).flow == Flow::Jump;
            let mut candidates = route().chain(Some(source).filter(|_| is_own || jumps_here));
            if !candidates
                .any(|address| self.unwinders.old.rules(address).is_none_or(|old| Some(old.caller) == rules))
            {
                return Err(Fault::at(at, "the unwind rules differ").from(claim.from));
            }
        }
        self.passed = passed;
        Ok(())
    }
}
