//! Reads all the old code once, and finds out which units are still in place.
//!
//! A unit is in place if its instructions differ only in what they refer to. Any other is vacated: nothing is
//! assumed about its bytes, and each reference into it is a claim that a walk must settle.

use rayon::prelude::*;

use super::image::Image;
use super::isa::{Decoder, Flow, Insn};
use super::references::References;
use super::units::Unit;
use super::{Both, Claim, Fault, Findings, Pointer, Subject};

pub struct Survey {
    /// By unit.
    is_vacated: Vec<bool>,
    /// By unit. The fragments of one function form a group, which is named by one of them.
    groups: Vec<usize>,
    /// By group.
    jumps_indirectly: Vec<bool>,
    /// The data addresses that code takes, each with the unit that does, in order.
    pub taken: Vec<(u64, usize)>,
}

#[derive(Default)]
struct Scan {
    is_changed: bool,
    is_vacated: bool,
    jumps_indirectly: bool,
    found: Findings,
    callees: Vec<u64>,
    /// Where its jumps lead outside it.
    exits: Vec<u64>,
    taken: Vec<u64>,
}

impl Survey {
    pub(super) fn new(subject: &Subject, found: &mut Findings) -> Result<Survey, Fault> {
        let units = &subject.units;
        let scans = subject.each(units.all.iter().collect(), |decoder, unit| scan(subject, decoder, unit));
        let scans = Fault::first(scans)?;
        let (groups, jumps_indirectly) = (groups(subject, &scans), vec![false; scans.len()]);
        let mut survey = Survey { is_vacated: Vec::new(), groups, jumps_indirectly, taken: Vec::new() };

        // A small cold fragment may be overwritten with code that happens to look like its own.
        let mut has_moved = vec![false; scans.len()];
        scans.iter().zip(&survey.groups).for_each(|(scan, &group)| has_moved[group] |= scan.is_vacated);
        let mut entries = Vec::new();
        for (index, scan) in scans.into_iter().enumerate() {
            let is_doubtful = scan.is_changed
                && has_moved[survey.groups[index]]
                && units.is_cold_fragment(units.all[index].range.start);
            survey.is_vacated.push(scan.is_vacated || is_doubtful);
            survey.jumps_indirectly[survey.groups[index]] |= scan.jumps_indirectly;
            survey.taken.extend(scan.taken.iter().map(|&address| (address, index)));
            entries.extend(scan.callees);
            if !survey.is_vacated[index] {
                found.absorb(scan.found);
            }
        }
        survey.taken.par_sort_unstable();

        // An old entry must still work, for callers that nobody knows of. Without it, the known ones must do.
        entries.extend(
            units.functions.iter().filter(|symbol| !symbol.is_local).map(|symbol| symbol.range.start),
        );
        entries.par_sort_unstable();
        entries.dedup();
        let is_entry =
            |&address: &u64| units.function_at(address).is_some() && !subject.is_lost_entry(address);
        let stubs =
            entries.into_iter().filter(is_entry).chain(subject.frames.old.personalities()).map(Both::same);
        found.claims.extend(stubs.map(|at| Claim { at, is_indirect: true, from: at }));
        survey.check_frames(subject)?;
        Ok(survey)
    }

    /// Code that is in place must unwind as it did.
    fn check_frames(&self, subject: &Subject) -> Result<(), Fault> {
        let Both { old, new } = subject.frames;
        if !new.has_right_search_table(subject.images.new) {
            let start =
                |image: &Image| image.section_named(b".eh_frame_hdr").map_or(0, |table| table.range.start);
            return Err(Fault::at(subject.images.map(start), "the search table does not match .eh_frame"));
        }
        let starts: Vec<u64> = old.ranges().map(|range| range.start).collect();
        let has_changed = |&start: &u64| self.is_in_place(subject, start) && !old.is_kept_in(new, start);
        let first = starts.into_par_iter().find_first(has_changed);
        first.map_or(Ok(()), |start| Err(Fault::at(Both::same(start), "the unwind rules differ")))
    }

    pub(super) fn is_in_place(&self, subject: &Subject, address: u64) -> bool {
        subject.units.index_at(address).is_some_and(|index| !self.is_vacated[index])
    }

    /// Addresses outside the code form a group of their own.
    pub(super) fn group_at(&self, subject: &Subject, address: u64) -> usize {
        subject.units.index_at(address).map_or(usize::MAX, |index| self.groups[index])
    }

    /// The last address that code takes at or before `address`.
    pub fn taken_up_to(&self, address: u64) -> Option<u64> {
        Some(self.taken[..self.taken.partition_point(|taken| taken.0 <= address)].last()?.0)
    }

    pub fn group_of(&self, unit: usize) -> usize {
        self.groups[unit]
    }

    pub fn jumps_indirectly(&self, group: usize) -> bool {
        self.jumps_indirectly.get(group) == Some(&true)
    }

    /// Takes the claims and pointers that need a walk, each with its group.
    pub(super) fn open_claims(&self, subject: &Subject, found: &mut Findings) -> Vec<(usize, Claim)> {
        // A pointer to a gap is the end of something, and nothing calls it.
        let is_callable = |pointer: &Pointer| {
            let address = subject.past_padding(pointer.value.old);
            pointer.value.differ() || subject.units.at(address).is_some_and(|unit| !unit.is_gap)
        };
        let pointers = found.pointers.drain(..).filter(is_callable);
        let mut claims = std::mem::take(&mut found.claims);
        claims.extend(pointers.map(|Pointer { value, site }| Claim {
            at: value,
            is_indirect: true,
            from: site,
        }));
        let unchanged = claims.par_iter_mut().filter(|claim| !claim.at.differ());
        unchanged.for_each(|claim| claim.at = Both::same(subject.past_padding(claim.at.old)));
        claims.par_sort_unstable();
        claims.dedup_by_key(|claim| (claim.at, claim.is_indirect));
        let is_vacated =
            |address| subject.units.index_at(address).is_some_and(|index| self.is_vacated[index]);
        let open = claims.into_par_iter().filter(|claim| claim.at.differ() || is_vacated(claim.at.old));
        open.map(|claim| (self.group_at(subject, claim.at.old), claim)).collect()
    }
}

/// Joins each unit with those whose middle, or whose cold code, it jumps to.
fn groups(subject: &Subject, scans: &[Scan]) -> Vec<usize> {
    fn root(parents: &mut [usize], mut index: usize) -> usize {
        while parents[index] != index {
            parents[index] = parents[parents[index]];
            index = parents[index];
        }
        index
    }
    let mut parents: Vec<usize> = (0..scans.len()).collect();
    for (index, scan) in scans.iter().enumerate() {
        let inner = scan.exits.iter().filter(|&&exit| !subject.is_entry(exit));
        for other in inner.filter_map(|&exit| subject.units.index_at(exit)) {
            let (one, other) = (root(&mut parents, index), root(&mut parents, other));
            parents[one] = other;
        }
    }
    (0..scans.len()).map(|index| root(&mut parents, index)).collect()
}

impl Subject<'_> {
    /// Whether a function started at `address`, and the output says that it has no stub.
    pub(super) fn is_lost_entry(&self, address: u64) -> bool {
        self.images.new.has_reclaimed(address) && self.units.function_at(address).is_some()
    }

    /// Padding may be no-ops. They lead on as before, unless the entry after them is lost.
    fn past_padding(&self, address: u64) -> u64 {
        let end = self.units.at(address).filter(|unit| unit.is_gap).map(|gap| gap.range.end);
        end.filter(|&end| self.is_lost_entry(end)).unwrap_or(address)
    }

    /// Whether `address` starts a function, or lies where the PLT and other code without symbols does.
    pub(super) fn is_entry(&self, address: u64) -> bool {
        let is_plt = self
            .images
            .old
            .section_at(address)
            .is_some_and(|section| memchr::memmem::find(section.name, b"plt").is_some());
        self.is_function(address) || is_plt || self.units.at(address).is_none_or(|unit| unit.is_gap)
    }
}

fn scan(subject: &Subject, decoder: &mut dyn Decoder, unit: &Unit) -> Result<Scan, Fault> {
    let is_changed = subject.images.map(|image| image.bytes(&unit.range)).differ();
    // Another function there may happen to look the same.
    if !subject.images.new.has_reclaimed(unit.range.start)
        && let Some(scan) = compare(subject, decoder, unit, is_changed)?
    {
        return Ok(Scan { is_changed, ..scan });
    }
    let old = compare(subject, decoder, unit, false)?.unwrap_or_default();
    Ok(Scan { is_changed, is_vacated: true, found: Findings::default(), ..old })
}

/// Gives `None` if the unit is not in place.
fn compare(
    subject: &Subject,
    decoder: &mut dyn Decoder,
    unit: &Unit,
    is_changed: bool,
) -> Result<Option<Scan>, Fault> {
    let Both { old: before, new: after } = subject.images;
    let (mut scan, mut references) = (Scan::default(), References::default());
    let mut runs_on = false;
    // What cannot be decoded may be data, and so may what follows it.
    let mut is_surely_code = !unit.is_gap;
    for part in subject.units.code_in(&unit.range) {
        let mut address = part.start;
        while address < part.end {
            let old = decoder.decode(before, address);
            let within = address..old.end().min(part.end);
            let differs = is_changed && before.bytes(&within) != after.bytes(&within);
            let new = if differs { &decoder.decode(after, address) } else { &old };
            if differs && !is_alike(&old, new) {
                return Ok(None);
            }
            is_surely_code &= old.flow != Flow::Unknown || old.len > 1;
            let values = old.operands.iter().flatten().map(|operand| operand.value);
            let matters =
                is_surely_code || values.chain([old.target]).any(|address| subject.is_lost_entry(address));
            if old.is_direct() && (matters || differs) {
                scan.add_transfer(unit, Both { old: &old, new });
            }
            if old.operands[0].is_some() && (matters || is_changed) {
                let outcome = references.compare(subject, decoder, Both { old: &old, new });
                if is_changed && outcome.is_err() {
                    return Ok(None);
                }
            }
            scan.jumps_indirectly |= old.flow == Flow::IndirectJump;
            if old.flow != Flow::Nop {
                // A last call seldom returns, but an entry is not given up on that hope.
                let returns = old.flow == Flow::Call
                    && old.end() == part.end
                    && subject.is_lost_entry(subject.past_padding(part.end));
                runs_on = returns || matches!(old.flow, Flow::Next | Flow::Branch) && old.end() <= part.end;
            }
            address = old.end();
        }
        if runs_on && is_surely_code && address == unit.range.end {
            let at = Both::same(address);
            scan.found.claims.push(Claim { at, is_indirect: false, from: Both::same(unit.range.start) });
        }
    }
    for pointer in references.take_pointers() {
        subject.check_pointer(pointer, &mut scan.found)?;
        scan.taken.push(pointer.value.old);
    }
    scan.found.summary.undecided += references.finish(subject)?;
    Ok(Some(scan))
}

fn is_alike(old: &Insn, new: &Insn) -> bool {
    let traits = |insn: &Insn| (insn.len, insn.flow, insn.shape, insn.is_negated, insn.scratch);
    traits(old) == traits(new)
}

impl Scan {
    fn add_transfer(&mut self, unit: &Unit, insns: Both<&Insn>) {
        let at = insns.map(|insn| insn.target);
        let leaves = !unit.range.contains(&at.old);
        if leaves {
            if insns.old.flow == Flow::Call { &mut self.callees } else { &mut self.exits }.push(at.old);
        }
        if leaves || at.differ() {
            self.found.summary.references += usize::from(at.differ());
            self.found.claims.push(Claim { at, is_indirect: false, from: Both::same(insns.old.address) });
        }
    }
}
