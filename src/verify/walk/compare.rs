//! The checks on one pair of instructions.

use super::labels::Rebuilt;
use super::state::Walker;
use crate::verify::both::Both;
use crate::verify::claim::Claim;
use crate::verify::isa::{Flow, Insn, Move, Operand, Registers, Usage};
use crate::verify::liveness::Need;
use crate::verify::mismatch::Mismatch;
use crate::verify::unwinding::{RULES_DIFFER, STACK_TRACE_DIFFERS};

pub const INSTRUCTIONS_DIFFER: &str = "the instructions differ";
pub const LIVE_REGISTER: &str = "a live register is overwritten";

impl Walker<'_, '_> {
    /// Checks a pair of real instructions. Returns them, with a widened form as one.
    pub fn compare(&mut self, insns: Both<Insn>) -> Result<Both<Insn>, Mismatch> {
        let (old, new) = (insns.old, self.widened(&insns.old, insns.new));
        let (Both { old: before, new: after }, at) = (self.rewrite.images, insns.map(|insn| insn.address));
        if (old.shape, old.flow) != (new.shape, new.flow) {
            if !self.decoder.is_dispatch_edit((before, at.old), (after, at.new)) {
                return Err(Mismatch::at(at, INSTRUCTIONS_DIFFER));
            }
            self.walk.labels.add_edit(at);
        }
        let insns = Both { old: &old, new: &new };
        self.compare_operands(insns)?;
        let resumes = if old.flow == Flow::Call { old.target } else { old.end() };
        if new.scratch != 0 {
            self.check_scratch(new.scratch & !old.scratch, 0, Both { old: resumes, new: at.new })?;
        }
        self.check_unwinding(insns)?;
        self.count(&old);
        Ok(Both { old, new })
    }

    pub fn compare_operands(&mut self, insns: Both<&Insn>) -> Result<(), Mismatch> {
        match (insns.old.operands[0], insns.new.operand(Usage::Address)) {
            (None, _) => {}
            (Some(Operand { usage: Usage::Low, .. }), Some(value)) => {
                self.walk.labels.rebuilt.push(Rebuilt { low: *insns.old, site: insns.new.address, value });
            }
            _ => self.walk.operands.compare(self.rewrite, self.decoder, insns)?,
        }
        Ok(())
    }

    pub fn count(&mut self, old: &Insn) {
        self.found.summary.instructions += 1;
        self.found.summary.undecoded += usize::from(old.flow == Flow::Unknown);
    }

    /// `new`, or the longer form of `old` that starts with it.
    pub fn widened(&mut self, old: &Insn, new: Insn) -> Insn {
        let may_be_longer = match old.operands[0].map(|operand| operand.usage) {
            Some(Usage::Anchor) => self.rewrite.keeps_old_code && !self.adds_zero_next(old),
            Some(Usage::Low) => self.rewrite.keeps_old_code && old.shape != new.shape,
            usage => usage.is_some() && old.shape != new.shape,
        };
        may_be_longer
            .then(|| self.decoder.widened(self.rewrite.images.new, new.address, old))
            .flatten()
            .unwrap_or(new)
    }

    /// An upper half that the next instruction completes with 0 looks, once both are changed, like a widened one.
    fn adds_zero_next(&mut self, high: &Insn) -> bool {
        let next = self.decoder.decode(self.rewrite.images.old, high.end());
        next.operand(Usage::Low) == Some(0)
            && self.decoder.text(self.rewrite.images.old, next.address).is_some_and(|text| {
                self.decoder.moves(&text) == [Move::Add { to: high.writes, from: high.writes, amount: 0 }]
            })
    }

    /// The old code must not need `overwritten` at `at.old`. For those `set_aside` by the ABI it is enough that
    /// no code is seen to read them.
    pub fn check_scratch(
        &mut self,
        overwritten: Registers,
        set_aside: Registers,
        at: Both<u64>,
    ) -> Result<(), Mismatch> {
        // A signal may need the stack, even if the code is about to overwrite its pointer.
        if overwritten & self.decoder.stack_pointer() != 0 {
            return Err(Mismatch::at(at, "the stack pointer is overwritten"));
        }
        match self.need(at.old, overwritten) {
            Need::Dead => {}
            Need::Unknown | Need::Escapes if overwritten & !set_aside == 0 => self.found.summary.assumed += 1,
            Need::Unknown => self.found.summary.undecided += 1,
            Need::Read if overwritten & !set_aside == 0 && self.reads_only_junk(overwritten, at.old) => {
                self.found.summary.assumed += 1;
            }
            Need::Escapes | Need::Read => return Err(Mismatch::at(at, LIVE_REGISTER)),
        }
        Ok(())
    }

    /// Probes rely on liveness over the whole function, which a bounded search cannot always confirm.
    pub fn check_probe(&mut self, overwritten: Registers, at: Both<u64>) -> Result<(), Mismatch> {
        match self.need(at.old, overwritten) {
            Need::Dead => {}
            Need::Unknown | Need::Escapes => self.found.summary.undecided += 1,
            Need::Read => return Err(Mismatch::at(at, LIVE_REGISTER)),
        }
        Ok(())
    }

    fn check_unwinding(&mut self, insns: Both<&Insn>) -> Result<(), Mismatch> {
        let (at, last) = (insns.map(|insn| insn.address), insns.map(|insn| insn.end() - 1));
        let traces = self.rewrite.stack_traces;
        if traces.old.rule(at.old).is_some_and(|rule| Some(rule) != traces.new.rule(at.new)) {
            return Err(Mismatch::at(at, STACK_TRACE_DIFFERS));
        }
        let Some(old) = self.unwinders.old.frame(at.old) else { return Ok(()) };
        let new = self.unwinders.new.frame(at.new).filter(|frame| frame.range.contains(&last.new));
        let new = new.ok_or(Mismatch::at(at, "the unwind rules are missing"))?;
        let rules = old.rules(at.old);
        self.found.summary.undecided += usize::from(rules.is_none());
        if rules.is_some() && (rules != new.rules(at.new) || old.rules(last.old) != new.rules(last.new)) {
            return Err(Mismatch::at(at, RULES_DIFFER));
        }
        self.check_handler(insns)
    }

    pub fn check_handler(&mut self, insns: Both<&Insn>) -> Result<(), Mismatch> {
        let (at, last) = (insns.map(|insn| insn.address), insns.map(|insn| insn.end() - 1));
        let Some((old, new)) = self.unwinders.old.frame(at.old).zip(self.unwinders.new.frame(at.new)) else {
            return Ok(());
        };
        if old.sites.is_none() && new.sites.is_none() || insns.old.flow == Flow::Branch {
            return Ok(());
        }
        let has_same_routine = old.sites.is_none() || old.personality == new.personality;
        match (old.handler(last.old), new.handler(last.new)) {
            (None, None) | (Some(None), Some(None)) if has_same_routine => Ok(()),
            (Some(Some(old)), Some(Some(new))) if has_same_routine && old.actions == new.actions => {
                self.push(Claim::indirect(Both { old: old.pad, new: new.pad }, at), true)
            }
            _ => Err(Mismatch::at(at, "an exception is handled differently")),
        }
    }
}
