//! Follows a claim along straight-line code, up to the next branch.

use super::compare::LIVE_REGISTER;
use super::state::{Walker, successors};
use crate::verify::both::Both;
use crate::verify::claim::{Claim, MovedCall};
use crate::verify::isa::Flow;
use crate::verify::mismatch::Mismatch;
use crate::verify::unwinding::{RULES_DIFFER, STACK_TRACE_DIFFERS};

impl Walker<'_, '_> {
    pub fn drain(&mut self) -> Result<(), Mismatch> {
        while let Some((claim, is_own)) = self.pending.pop() {
            self.follow(claim, is_own)?;
        }
        Ok(())
    }

    /// Follows claims that are only a guess. If they fail, all is as before.
    pub fn try_out(&mut self, claims: &[Claim]) -> bool {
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

    /// Follows a run of pairs again, which has ended in a mismatch. The later ones are no longer on their way to a proof.
    fn start_over(&mut self, run: &[Both<u64>], mismatch: Mismatch) -> Result<(), Mismatch> {
        run.iter().filter(|&&at| at != run[0]).for_each(|at| _ = self.walk.seen.remove(at));
        self.follow_apart(run[0], Some(mismatch))
    }

    fn follow(&mut self, mut claim: Claim, mut is_own: bool) -> Result<(), Mismatch> {
        // The pairs since the last call or trap. A prologue may start as it did, and go on differently.
        let (origin, mut previous, mut run) = (claim.from, None, Vec::new());
        loop {
            let insns = match self.arrive(claim, is_own, previous) {
                Ok(Some(insns)) => insns,
                Err(mismatch)
                    if mismatch.cause == LIVE_REGISTER
                        || is_own && [RULES_DIFFER, STACK_TRACE_DIFFERS].contains(&mismatch.cause) =>
                {
                    run.push(claim.at);
                    return self.start_over(&run, mismatch);
                }
                ended => return ended.map(drop),
            };
            let here = insns.map(|insn| insn.address);
            run.push(here);
            if insns.old.flow == Flow::Call && insns.new.flow != Flow::Call {
                return self.follow_apart(here, None).map_err(|mismatch| mismatch.from(origin));
            }
            let insns = match self.compare(insns) {
                Ok(insns) => insns,
                Err(mismatch) => {
                    return self.start_over(&run, mismatch).map_err(|mismatch| mismatch.from(origin));
                }
            };
            let (Both { old, new }, site, next) =
                (insns, insns.map(|insn| insn.address), insns.map(|insn| insn.end()));
            match old.flow {
                Flow::Branch => {
                    return successors(&old, &new)
                        .try_for_each(|at| self.push(Claim::direct(at, site), true));
                }
                Flow::Call => self.found.claims.push(Claim::direct(insns.map(|insn| insn.target), site)),
                Flow::IndirectJump => self.walk.labels.add_jump(old, new.address),
                _ => {}
            }
            if !old.continues() || old.flow == Flow::Trap && self.is_last(&old) {
                return Ok(());
            }
            (claim, is_own, previous) = (Claim::direct(next, site), true, Some(old.flow));
            if old.is_call() || old.flow == Flow::Trap {
                run.clear();
            }
            if old.is_call() {
                self.found.calls.push(MovedCall::new(self.decoder, &old, new.address, new.end()));
                if self.is_resumed(next.old) {
                    self.check_mark(claim)?;
                }
            }
            self.walk.labels.add_edge(old.address, next.old);
            if self.walk.seen.contains(&next) {
                return Ok(());
            }
        }
    }
}
