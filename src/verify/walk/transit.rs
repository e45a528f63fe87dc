//! Takes both sides past jumps and padding, and decides whether the walk goes on there.

use super::state::Walker;
use crate::verify::both::Both;
use crate::verify::claim::{Claim, Passage, Way};
use crate::verify::isa::{Flow, Insn};
use crate::verify::mismatch::Mismatch;
use crate::verify::read::{ElfFile, Tile};
use crate::verify::unwinding::{RULES_DIFFER, STACK_TRACE_DIFFERS};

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
    pub fn arrive(
        &mut self,
        claim: Claim,
        is_own: bool,
        previous: Option<Flow>,
    ) -> Result<Option<Both<Insn>>, Mismatch> {
        let (rewrite, first) = (self.rewrite, self.decode(claim.at));
        let is_plain = !does_nothing(&first.old) && !does_nothing(&first.new) && first.new.flow != Flow::Trap;
        if is_plain && is_own && claim.at.differ() && self.tile.contains(&claim.at.old) {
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
            _ => return Err(Mismatch::at(claim.at, "only one side loops for ever").from(claim.from)),
        };
        let at = Both { old: old.address, new: new.address };
        self.check_passed(claim, is_own, at)?;

        if !at.differ() && (self.survey.is_in_place(rewrite, at.old) || rewrite.tiles.at(at.old).is_none()) {
            return Ok(None);
        }
        if !self.tile.contains(&at.old) {
            if !self.is_own(at.old) {
                self.found.claims.push(Claim { at, way: Way::HandedOver, from: claim.from });
                return Ok(None);
            }
            self.tile = rewrite.tiles.at(at.old).map_or(0..0, |tile| tile.range.clone());
        }
        Ok((at == claim.at || self.walk.seen.insert(at)).then_some(Both { old, new }))
    }

    pub fn skip(&mut self, first: Both<Insn>) -> Both<Option<Insn>> {
        let Walker { rewrite, decoder, passed, .. } = self;
        Both {
            old: skip(|address| decoder.decode(rewrite.images.old, address), first.old, &mut passed.old),
            new: skip(|address| rewrite.decode_new(*decoder, address), first.new, &mut passed.new),
        }
    }

    /// Whether the old code has come to the end of its function, after a call that cannot have returned or
    /// through padding.
    fn runs_out(&self, start: u64, previous: Option<Flow>) -> bool {
        let follows_call = matches!(previous, Some(Flow::Call | Flow::IndirectCall));
        follows_call && self.rewrite.tiles.ends_at(start)
            || self
                .passed
                .old
                .iter()
                .any(|insn| insn.flow == Flow::Nop && self.rewrite.tiles.ends_at(insn.end()))
    }

    /// Whether only padding follows an old instruction in its function.
    pub fn is_last(&mut self, insn: &Insn) -> bool {
        let mut address = insn.end();
        while !self.rewrite.tiles.ends_at(address) {
            let next = self.decoder.decode(self.rewrite.images.old, address);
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
            .rewrite
            .images
            .old
            .memory(insn.address)
            .iter()
            .take(1 << 16)
            .take_while(|&&byte| byte == 0)
            .count();
        let is_trap = insn.flow == Flow::Trap;
        let fills = |tile: &Tile| tile.is_gap && (is_trap || insn.address + zeros as u64 >= tile.range.end);
        (is_trap || zeros > 0) && self.rewrite.tiles.at(insn.address).is_some_and(fills)
    }

    /// Notes how the new side has come into each function on the old side's way whose address the program computes.
    pub fn note_passages(&mut self, claim: Claim, is_own: bool, arrival: Both<u64>) {
        let old_route = self.passed.old.iter().map(|insn| insn.address).chain([arrival.old]);
        for entry in old_route.filter(|address| self.callers.computed.contains(address)) {
            if claim.way != Way::HandedOver
                && self.rewrite.tiles.is_function(entry)
                && !(is_own && self.is_own(entry))
            {
                let route = self.passed.new.iter().map(|insn| insn.address).chain([arrival.new]).collect();
                self.found.passages.push(Passage { entry, route, from: claim.from });
            }
        }
    }

    /// Checks what the new side has passed on its way to `arrival`.
    fn check_passed(&mut self, claim: Claim, is_own: bool, arrival: Both<u64>) -> Result<(), Mismatch> {
        self.note_passages(claim, is_own, arrival);
        let (rewrite, passed) = (self.rewrite, std::mem::take(&mut self.passed));
        let old_route = || passed.old.iter().map(|insn| insn.address).chain([arrival.old]);
        old_route().zip(old_route().skip(1)).for_each(|(from, to)| self.walk.labels.add_edge(from, to));

        let inserted: Vec<_> =
            passed.new.iter().filter(|insn| !self.survey.is_in_place(rewrite, insn.address)).collect();
        let (mut peers, source, mut follows_mark) = (Vec::new(), claim.from.old, false);
        if !inserted.is_empty() {
            // A function that is one jump has a stub that looks like a patched reference.
            let is_peer = is_own
                || rewrite.images.old.is_code(source)
                    && self.decoder.decode(rewrite.images.old, source).flow == Flow::Jump;
            peers.extend(old_route().chain(is_peer.then_some(source)));
            // An entry jump that follows a landing mark unwinds as the entry does.
            let entry = rewrite.tiles.at(claim.at.old).map(|tile| tile.range.start);
            let first = entry.map(|entry| self.decoder.decode(rewrite.images.old, entry));
            let mark =
                first.filter(|first| does_nothing(first) && first.continues() && first.end() == claim.at.old);
            peers.extend(mark.map(|mark| mark.address));
            follows_mark = mark.is_some();
        }
        let is_start =
            rewrite.runtime_data.is_some() && claim.from == rewrite.images.map(ElfFile::entry_point);
        let already_lost = passed.old.iter().fold(0, |all, old| all | old.scratch);
        for insn in inserted {
            let at = Both { old: arrival.old, new: insn.address };
            let overwritten = insn.scratch & !already_lost;
            if insn.flow == Flow::Probe {
                self.check_probe(overwritten, at)?;
            } else if overwritten != 0 {
                let enters = follows_mark
                    || old_route()
                        .any(|address| rewrite.is_entry(address) || rewrite.tiles.starts_at(address));
                self.check_scratch(
                    overwritten,
                    if enters { self.decoder.linkage_registers() } else { 0 },
                    at,
                )?;
            }
            if insn.needs_mark
                && rewrite.images.new.guards_jumps()
                && self.decoder.decode(rewrite.images.new, insn.target).accepts == 0
            {
                return Err(Mismatch::at(at, "the mark for indirect branches is missing"));
            }
            self.check_passed_frame(insn, &peers, is_start)
                .map_err(|cause| Mismatch::at(at, cause).from(claim.from))?;
        }
        self.passed = passed;
        Ok(())
    }

    /// Compilers' rules differ in harmless ways between a jump and its target. So a new jump may unwind as any of
    /// the old instructions on its way, its `peers`.
    fn check_passed_frame(&mut self, insn: &Insn, peers: &[u64], is_start: bool) -> Result<(), &'static str> {
        let traces = self.rewrite.stack_traces;
        let trace = traces.new.rule(insn.address);
        if trace.is_some()
            && !peers.iter().any(|&peer| traces.old.rule(peer).is_none_or(|old| Some(old) == trace))
        {
            return Err(STACK_TRACE_DIFFERS);
        }
        // The start-up code of an executable has no caller to unwind to.
        if is_start {
            return Ok(());
        }
        // A long jump is several instructions, and under it an old FDE may move on to its next row.
        let is_long = insn.flow == Flow::Jump && self.decoder.alignment() > 1 && insn.len > 4;
        let last = if is_long { insn.end() - 4 } else { insn.address };
        for address in [insn.address, last] {
            let rules = self.unwinders.new.rules(address).map(|rules| rules.caller);
            if !peers
                .iter()
                .any(|&peer| self.unwinders.old.rules(peer).is_none_or(|old| Some(old.caller) == rules))
            {
                return Err(RULES_DIFFER);
            }
        }
        Ok(())
    }
}
