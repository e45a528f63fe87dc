//! Follows a call that the new code does not make, because it has the callee's instructions in its place.
//!
//! The old side is then in the callee, with a return address that the new side lacks. So no instruction may use
//! the stack pointer or the link register, and each must unwind as the call did. It ends where the callee
//! returns, or where the new side makes a call after all: from there on the two agree again.

use foldhash::HashSet;

use super::Walker;
use crate::verify::isa::{Flow, Insn};
use crate::verify::liveness::{self, Liveness};
use crate::verify::{Both, Claim, Fault};

impl Walker<'_, '_> {
    pub(super) fn follow_inlined(&mut self, call: Insn, start: u64) -> Result<(), Fault> {
        let (mut pending, mut seen) = (vec![Both { old: call.target, new: start }], HashSet::default());
        while let Some(at) = pending.pop() {
            if seen.insert(at) {
                pending.extend(self.step_inlined(&call, at)?);
            }
        }
        Ok(())
    }

    /// Returns where the callee goes on.
    fn step_inlined(&mut self, call: &Insn, start: Both<u64>) -> Result<Vec<Both<u64>>, Fault> {
        let first = self.decode(start);
        let (old, new) = match self.skip(first) {
            Both { old: Some(old), .. } if old.flow == Flow::Return => {
                if !self.decoder.undoes_call(self.subject.images.old, call, &old) {
                    return Err(Fault::at(start, "the callee does not return as it was called"));
                }
                let link = call.writes & !self.decoder.probes().stack_pointer;
                if liveness::at(self.decoder, self.subject.images.old, call.end(), link) == Liveness::Read {
                    return Err(Fault::at(start, "the caller needs its return address"));
                }
                return self.resume(call, start.new, start.new);
            }
            Both { old: Some(old), new: Some(new) } => (old, new),
            Both { old: None, new: None } => return Ok(Vec::new()),
            _ => return Err(Fault::at(start, "only one side loops for ever")),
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
            return Err(Fault::at(at, "the callee has unwind rules of its own"));
        }
        if new.flow == Flow::Call && (new.shape, new.scratch) == (call.shape, 0) {
            let at = Both { old: start.old, new: new.target };
            self.found.claims.push(Claim {
                at,
                is_indirect: false,
                from: Both { old: old.address, new: new.address },
            });
            return self.resume(call, new.address, new.end());
        }

        let is_same = match (old.flow, new.flow) {
            (Flow::IndirectJump, Flow::IndirectCall) => {
                self.decoder.is_call_for(self.subject.images, &old, &new)
            }
            (Flow::Next | Flow::Unknown | Flow::Branch, _) => (old.shape, old.flow) == (new.shape, new.flow),
            _ => false,
        };
        let widened = || self.decoder.widened(self.subject.images.new, at.new, old.operands[0]?.usage);
        let new =
            Some(new).filter(|_| is_same).or_else(widened).filter(|new| is_same || new.shape == old.shape);
        let new = new.ok_or(Fault::at(at, "the instructions differ"))?;
        if (old.reads | old.writes | old.updates) & (self.decoder.probes().stack_pointer | call.writes) != 0 {
            return Err(Fault::at(at, "the callee needs its return address"));
        }
        self.walk.references.compare(self.subject, self.decoder, Both { old: &old, new: &new })?;
        self.found.summary.instructions += 1;
        self.found.summary.undecoded += usize::from(old.flow == Flow::Unknown);
        match new.flow {
            Flow::IndirectCall => self.resume(call, new.address, new.end()),
            _ => Ok(super::successors(&old, &new).collect()),
        }
    }

    /// Goes on after the old call, unless that ends its function and so cannot return.
    fn resume(&mut self, call: &Insn, from: u64, to: u64) -> Result<Vec<Both<u64>>, Fault> {
        let is_trap = self.subject.decode_new(self.decoder, to).flow == Flow::Trap;
        if is_trap && self.is_end_of_code(call.end()) {
            return Ok(Vec::new());
        }
        let (at, from) = (Both { old: call.end(), new: to }, Both { old: call.address, new: from });
        let is_indirect = self.is_resumed(call.end());
        self.push(Claim { at, is_indirect, from }, true).map(|()| Vec::new())
    }

    /// An unwinder must find at `new` what it found for the caller while the callee ran.
    fn check_frame(&mut self, call: &Insn, new: &Insn) -> Result<(), Fault> {
        let flow = if new.is_direct() && !new.is_call() { Flow::Branch } else { new.flow };
        self.check_unwinding(Both { old: &Insn { address: call.end() - 1, len: 1, flow, ..*call }, new })
    }
}
