//! Follows a claim along straight-line code, up to the next branch.

use super::state::{Walker, successors};
use crate::verify::both::Both;
use crate::verify::claim::{Claim, MovedCall};
use crate::verify::isa::Flow;
use crate::verify::mismatch::Mismatch;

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

    fn follow(&mut self, mut claim: Claim, mut is_own: bool) -> Result<(), Mismatch> {
        let (origin, mut previous) = (claim.from, None);
        loop {
            let Some(insns) = self.arrive(claim, is_own, previous)? else { return Ok(()) };
            let is_inlined = insns.old.flow == Flow::Call && insns.new.flow != Flow::Call;
            if is_inlined {
                return self
                    .follow_inlined(insns.old, insns.new.address)
                    .map_err(|mismatch| mismatch.from(origin));
            }
            let insns = self.compare(insns).map_err(|mismatch| mismatch.from(origin))?;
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
