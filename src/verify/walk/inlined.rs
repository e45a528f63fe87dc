//! Follows a call that the new code does not make, because it has the callee's instructions in its place.
//!
//! The old side is then in the callee, with a return address that the new side lacks. So no instruction may use
//! the stack pointer or the link register, and each must unwind as the call did. It ends where the callee
//! returns, or where the new side makes a call after all: from there on the two agree again.

use foldhash::HashSet;

use super::compare::INSTRUCTIONS_DIFFER;
use super::state::{Walker, successors};
use crate::verify::both::Both;
use crate::verify::claim::{Claim, MovedCall, Way};
use crate::verify::isa::{Flow, Insn};
use crate::verify::liveness::Need;
use crate::verify::mismatch::Mismatch;

impl Walker<'_, '_> {
    pub fn follow_inlined(&mut self, call: Insn, start: u64) -> Result<(), Mismatch> {
        let (mut pending, mut seen) = (vec![Both { old: call.target, new: start }], HashSet::default());
        while let Some(at) = pending.pop() {
            if seen.insert(at) {
                pending.extend(self.step_inlined(&call, at)?);
            }
        }
        Ok(())
    }

    /// Returns where the callee goes on.
    fn step_inlined(&mut self, call: &Insn, start: Both<u64>) -> Result<Vec<Both<u64>>, Mismatch> {
        let first = self.decode(start);
        let (old, new) = match self.skip(first) {
            Both { old: Some(old), .. } if old.flow == Flow::Return => {
                if !self.decoder.undoes_call(self.rewrite.images.old, call, &old) {
                    return Err(Mismatch::at(start, "the callee does not return as it was called"));
                }
                let link = call.writes & !self.decoder.stack_pointer();
                if self.need(call.end(), link) == Need::Read {
                    return Err(Mismatch::at(start, "the caller needs its return address"));
                }
                self.check_anonymous(&old, start.new)?;
                self.found.calls.push(MovedCall::new(self.decoder, call, start.new, 0));
                return self.resume(call, start.new, start.new);
            }
            Both { old: Some(old), new: Some(new) } => (old, new),
            Both { old: None, new: None } => return Ok(Vec::new()),
            _ => return Err(Mismatch::at(start, "only one side loops for ever")),
        };
        let at = Both { old: old.address, new: new.address };
        for passed in std::mem::take(&mut self.passed.new) {
            self.check_scratch(passed.scratch, 0, Both { old: at.old, new: passed.address })?;
            self.check_frame(call, &passed)?;
        }
        self.check_frame(call, &new)?;
        if let Some(frame) = self.unwinders.old.frame(at.old)
            && let [Some(first), Some(here)] = [frame.range.start, at.old].map(|address| frame.rules(address))
            && first.registers != here.registers
        {
            return Err(Mismatch::at(at, "the callee has unwind rules of its own"));
        }
        if new.flow == Flow::Call && (new.shape, new.scratch) == (call.shape, 0) {
            let at = Both { old: start.old, new: new.target };
            self.found.claims.push(Claim::direct(at, Both { old: old.address, new: new.address }));
            return self.resume_after(call, &new, start.old);
        }
        self.check_anonymous(&old, new.address)?;

        let new = self.widened(&old, new);
        let is_same = match (old.flow, new.flow) {
            (Flow::IndirectJump, Flow::IndirectCall) => {
                self.decoder.is_call_for(self.rewrite.images, &old, &new)
            }
            (Flow::Next | Flow::Unknown | Flow::Branch, _) => (old.shape, old.flow) == (new.shape, new.flow),
            _ => false,
        };
        if !is_same {
            return Err(Mismatch::at(at, INSTRUCTIONS_DIFFER));
        }
        if (old.reads | old.writes | old.updates) & (self.decoder.stack_pointer() | call.writes) != 0 {
            return Err(Mismatch::at(at, "the callee needs its return address"));
        }
        self.compare_operands(Both { old: &old, new: &new })?;
        self.count(&old);
        match new.flow {
            Flow::IndirectCall => self.resume_after(call, &new, old.address),
            _ => Ok(successors(&old, &new).collect()),
        }
    }

    /// A program that computes the address of some code may patch it, or compare it with that of a fault.
    /// A PLT entry only stands for a function, which is still called.
    fn check_anonymous(&self, old: &Insn, new: u64) -> Result<(), Mismatch> {
        let mut copied = self.passed.old.iter().chain([old]).map(|insn| insn.address);
        let known = copied
            .find(|address| self.callers.computed.contains(address) && !self.rewrite.is_in_plt(*address));
        known.map_or(Ok(()), |old| {
            Err(Mismatch::at(Both { old, new }, "a function is inlined although its address is taken"))
        })
    }

    /// Goes on after the call that the new code makes in the end, to the code at `callee`.
    fn resume_after(&mut self, call: &Insn, new: &Insn, callee: u64) -> Result<Vec<Both<u64>>, Mismatch> {
        self.found.calls.push(MovedCall::new(
            self.decoder,
            &Insn { target: callee, ..*call },
            new.address,
            new.end(),
        ));
        self.resume(call, new.address, new.end())
    }

    /// Goes on after the old call, unless that ends its function and so cannot return.
    fn resume(&mut self, call: &Insn, from: u64, to: u64) -> Result<Vec<Both<u64>>, Mismatch> {
        let is_trap = self.rewrite.decode_new(self.decoder, to).flow == Flow::Trap;
        if is_trap && self.rewrite.tiles.ends_at(call.end()) {
            return Ok(Vec::new());
        }
        let (at, from) = (Both { old: call.end(), new: to }, Both { old: call.address, new: from });
        let way = if self.is_resumed(call.end()) { Way::Indirect } else { Way::Direct };
        self.push(Claim { at, way, from }, true).map(|()| Vec::new())
    }

    /// An unwinder must find at `new` what it found for the caller while the callee ran.
    fn check_frame(&mut self, call: &Insn, new: &Insn) -> Result<(), Mismatch> {
        let flow = if new.is_direct() && !new.is_call() { Flow::Branch } else { new.flow };
        self.check_unwinding(Both { old: &Insn { address: call.end() - 1, len: 1, flow, ..*call }, new })
    }
}
