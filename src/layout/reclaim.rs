//! Takes back stretches of the old code whole, so that new code can go there and the file need not grow.
//!
//! The functions in such a stretch keep no stubs. So each has one entry, and every reference to it can be updated.

use std::ops::Range;

use foldhash::HashSet;
use rayon::prelude::*;

use super::{Body, Fate};
use crate::arch::Code;
use crate::program::{Fragment, Program, Scan};

/// Lists the stretches for the verifier, each as two 64-bit addresses.
pub const RECLAIMED_SECTION: &str = ".hotlink.reclaimed";

/// No distance in an image is larger.
const ANYWHERE: u64 = 1 << 31;

/// A smaller stretch than this part of all hot code would scatter it for little gain.
const LEAST_SHARE: u64 = 256;

/// Returns the stretches by address, and takes the stubs and homes of their functions away.
pub(super) fn reclaim(program: &Program, bodies: &mut [Body]) -> Vec<Range<u64>> {
    if program.arch.facts().jump_reach < ANYWHERE {
        return Vec::new();
    }
    let (fragments, stuck) = (program.fragments(), stuck_targets(program));
    let mut body_of = vec![None; program.functions.len()];
    for (index, id) in bodies.iter().enumerate().filter_map(|(index, body)| Some((index, body.function?))) {
        body_of[id.index()] = Some(index);
    }
    let owner = |fragment: &Fragment| {
        let function = program.function(fragment.function);
        let [entry] = function.entries[..] else { return None };
        let is_free =
            entry.address == fragment.range.start && !entry.keeps_address && !function.may_be_entered_unseen;
        body_of[fragment.function.index()].filter(|_| is_free && !stuck.contains(&entry.address))
    };
    let follows = |before: &Fragment, fragment: &Fragment| {
        let section = program.image.section_at(before.range.start);
        before.padded_end == fragment.range.start
            && section.is_some_and(|section| section.range().contains(&fragment.range.start))
    };

    let mut runs: Vec<(Range<u64>, Vec<usize>)> = Vec::new();
    for ((before, scan), fragment) in fragments.iter().zip(&program.scans).zip(fragments.iter().skip(1)) {
        let Some(body) = owner(fragment).filter(|_| follows(before, fragment)) else { continue };
        match runs.last_mut().filter(|(range, _)| range.end == fragment.range.start) {
            Some((range, members)) => {
                range.end = fragment.padded_end;
                members.push(body);
            }
            None if scan.may_run_on => {}
            None => runs.push((fragment.range.start..fragment.padded_end, vec![body])),
        }
    }
    let least = bodies.iter().map(|body| body.hot.size()).sum::<u64>() / LEAST_SHARE;
    runs.retain(|(range, _)| range.end - range.start >= least);
    for &index in runs.iter().flat_map(|(_, members)| members) {
        let body = &mut bodies[index];
        (body.fate, body.stubs, body.cold.home) = (Fate::Reclaimed, Vec::new(), None);
    }
    runs.into_iter().map(|(range, _)| range).collect()
}

/// What is named by something that could not be pointed just anywhere: calls and jumps that are short or not
/// patched, personality pointers, and absolute symbols.
fn stuck_targets(program: &Program) -> HashSet<u64> {
    let Program { arch, image, .. } = program;
    let of_fragments = program.scans.par_iter().flat_map_iter(|scan: &Scan| {
        scan.transfers.iter().filter(|insn| {
            let far = insn.address + ANYWHERE - 1;
            scan.flaw.is_some() || arch.redirect(image.bytes_in(insn.range()), insn.address, far).is_none()
        })
    });
    let of_gaps = program.gap_scans.par_iter().flat_map_iter(|scan| &scan.transfers);
    let mut targets: HashSet<u64> = of_fragments.chain(of_gaps).map(|insn| insn.target).collect();
    let flawed = program.fragments().iter().zip(&program.scans).filter(|(_, scan)| scan.flaw.is_some());
    for range in flawed.map(|(fragment, _)| &fragment.range).chain(program.gaps()) {
        add_hidden_targets(program, range, &mut targets);
    }
    targets.extend(program.frames.personalities());
    targets
        .extend(image.symbols.iter().filter(|symbol| symbol.section.is_none()).map(|symbol| symbol.address));
    targets
}

/// Data among instructions can hide one at any byte, and a call within a section has no relocation to show it.
fn add_hidden_targets(program: &Program, range: &Range<u64>, targets: &mut HashSet<u64>) {
    const LONGEST_INSTRUCTION: u64 = 15;
    let mut code = Code::default();
    for start in range.clone() {
        code.clear();
        program.arch.decode(program.image, start..range.end.min(start + LONGEST_INSTRUCTION), &mut code);
        targets.extend(code.insns.first().map(|insn| insn.target));
        targets.extend(code.operands.first().map(|operand| operand.target));
    }
}

/// Hands out the reclaimed stretches in order of address, and then the new segment.
pub(super) struct Space<'s> {
    /// The first is in use.
    stretches: &'s [Range<u64>],
    segment_start: u64,
    free: u64,
}

impl<'s> Space<'s> {
    pub fn new(stretches: &'s [Range<u64>], segment_start: u64) -> Self {
        Space { stretches, segment_start, free: stretches.first().map_or(segment_start, |first| first.start) }
    }

    /// `place` puts code at or after an address, and returns its end. It is called until the code fits.
    pub fn take(&mut self, mut place: impl FnMut(u64) -> u64) {
        loop {
            let end = place(self.free);
            match self.stretches {
                [current, rest @ ..] if end > current.end => *self = Space::new(rest, self.segment_start),
                _ => return self.free = end,
            }
        }
    }

    pub fn segment_end(&self) -> u64 {
        self.free.max(self.segment_start)
    }
}
