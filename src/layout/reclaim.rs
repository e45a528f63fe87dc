//! Takes the stubs away from moved functions, so that their old bytes join into long stretches for new code.
//!
//! A stub may go only where no way into it can exist: the function has one entry, and every reference to that is updated.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::home::{reusable, vacating};
use super::relax::further;
use super::{Addresses, Body, Fate, Part, ways_in};
use crate::arch::Insn;
use crate::base::sorted::merge;
use crate::program::{FunctionId, Program};

pub(super) struct Reclaimer<'p> {
    program: &'p Program<'p>,
    /// The entries that something leads to which cannot follow them.
    held: HashSet<u64>,
    /// The stubs that were taken away, in case they are needed after all.
    taken: HashMap<FunctionId, Vec<Part>>,
    /// How much further than it must a call has to reach, once some have fallen short.
    margin: u64,
}

impl<'p> Reclaimer<'p> {
    pub fn new(program: &'p Program<'p>, may_have_script: bool) -> Self {
        let held = ways_in::fixed_targets(program, may_have_script);
        Reclaimer { program, held, taken: HashMap::default(), margin: 32 << 10 }
    }

    /// Whether a function can do without a stub, given which other functions give up their old code.
    pub fn can_spare_stub(&self, id: FunctionId, vacates: impl Fn(FunctionId) -> bool) -> bool {
        let (program, function) = (self.program, self.program.function(id));
        let [entry] = function.entries[..] else { return false };
        let index = program.fragments_below(entry.address);
        let starts_fragment =
            program.fragments().get(index).is_some_and(|fragment| fragment.range.start == entry.address);
        // A call that seems not to return may do so, and run on into the next function.
        let is_safe_from = |before: usize| {
            let fragment = &program.fragments()[before];
            let section = program.image.section_at(fragment.range.start);
            fragment.padded_end == entry.address
                && section.is_some_and(|section| section.range().contains(&entry.address))
                && (!program.scans[before].may_run_on || vacates(fragment.function))
        };
        starts_fragment
            && !entry.keeps_address
            && !function.may_be_entered_unseen
            && !self.held.contains(&entry.address)
            && index.checked_sub(1).is_some_and(is_safe_from)
    }

    pub fn take_stubs(&mut self, bodies: &mut [Body]) {
        let vacating = vacating(self.program, bodies);
        let take = |body: &mut Body| {
            let id = body.function.filter(|&id| self.can_spare_stub(id, |other| vacating[other.index()]))?;
            body.fate = Fate::Reclaimed;
            Some((id, std::mem::take(&mut body.stubs)))
        };
        let taken: Vec<_> =
            bodies.par_iter_mut().filter(|body| body.fate == Fate::Stubbed).filter_map(take).collect();
        self.taken.extend(taken);
    }

    pub fn return_stubs(&mut self, bodies: &mut [Body]) {
        for body in bodies {
            if let Some(stubs) = body.function.and_then(|id| self.taken.remove(&id)) {
                (body.fate, body.stubs) = (Fate::Stubbed, stubs);
            }
        }
    }

    /// Checks that the code which stays reaches each function that has no stub. If not, returns `false`, and from then
    /// on those functions keep theirs. So do the near misses, because the next layout will differ a little.
    pub fn confirm_reach(&mut self, bodies: &[Body], addresses: &Addresses) -> bool {
        let unreached = self.unreached(bodies, addresses, 0);
        if unreached.is_empty() {
            return true;
        }
        let near_misses = self.unreached(bodies, addresses, self.margin);
        self.held.extend(unreached.into_iter().chain(near_misses));
        self.margin = (2 * self.margin).min(1 << 26);
        false
    }

    fn unreached(&self, bodies: &[Body], addresses: &Addresses, margin: u64) -> Vec<u64> {
        let (program, vacating) = (self.program, vacating(self.program, bodies));
        let code = program.image.loaded_sections().filter(|section| section.is_code());
        let ends = code
            .flat_map(|section| [section.address, section.range().end])
            .chain(addresses.entries.iter().copied());
        let (lowest, highest) = ends.fold((u64::MAX, 0), |(low, high), end| (end.min(low), end.max(high)));
        // Every call goes at least as far as the longest plain jump.
        let do_calls_reach = highest - lowest + margin < program.arch.facts().jump_reach / 2;
        let is_at_risk = |insn: &&Insn| !(do_calls_reach && insn.is_call());
        let falls_short = |insn: &&Insn| {
            let entry =
                program.entry_at(insn.target).filter(|entry| self.taken.contains_key(&entry.function));
            entry.is_some_and(|entry| {
                let target = further(insn.address, addresses.entry(entry.id), margin);
                program.arch.redirect(program.image.bytes_in(insn.range()), insn.address, target).is_none()
            })
        };
        let scans = program.fragments().par_iter().zip(&program.scans);
        let staying = scans.filter(|(fragment, _)| !vacating[fragment.function.index()]);
        staying
            .flat_map_iter(|(_, scan)| scan.transfers.iter().filter(is_at_risk).filter(falls_short))
            .map(|insn| insn.target)
            .collect()
    }
}

/// The old code of the functions that have no stub, by address.
pub(super) fn reclaimed_bytes(program: &Program, bodies: &[Body]) -> Vec<Range<u64>> {
    let reclaimed =
        bodies.par_iter().filter(|body| body.fate == Fate::Reclaimed).filter_map(|body| body.function);
    let vacating = vacating(program, bodies);
    let mut stretches = reclaimed
        .flat_map_iter(|id| reusable(program, &vacating, id))
        .filter(|range| !range.is_empty())
        .collect();
    merge(&mut stretches);
    stretches
}
