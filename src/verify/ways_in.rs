//! Claims the old addresses that control may still come to, although no reference to them was updated.

use foldhash::HashSet;
use object::elf;
use rayon::prelude::*;

use super::both::Both;
use super::claim::{Claim, Obligations};
use super::data::DataUses;
use super::isa::{InsnDecoder, Usage};
use super::read::{Relocation, Section, Unwinder};
use super::rewrite::Rewrite;
use super::survey::Survey;
use super::tables::EntryFormat;

pub fn claim_all(rewrite: &Rewrite, survey: &Survey, data: &DataUses, found: &mut Obligations) {
    found.claims.extend(old_entries(rewrite, survey));
    if rewrite.images.new.reclaims() {
        found.claims.extend(into_reclaimed_code(rewrite, survey, data));
    }
    found.claims.extend(under_entry_jumps(rewrite, survey));
}

/// An old entry must still work, for callers that nobody knows of. Without it, the known ones must do.
fn old_entries(rewrite: &Rewrite, survey: &Survey) -> impl Iterator<Item = Claim> {
    let global =
        rewrite.tiles.functions.iter().filter(|symbol| !symbol.is_local).map(|symbol| symbol.range.start);
    let mut entries: Vec<_> = survey.calls.iter().map(|call| call.target).chain(global).collect();
    entries.par_sort_unstable();
    entries.dedup();
    entries
        .retain(|&address| rewrite.tiles.function_at(address).is_some() && !rewrite.is_lost_entry(address));
    entries
        .into_iter()
        .chain(rewrite.frames.old.personalities())
        .map(|address| Claim::unchanged(address, address))
}

/// Whatever may name a function in a way that cannot be updated needs that function's old entry.
fn into_reclaimed_code(rewrite: &Rewrite, survey: &Survey, data: &DataUses) -> Vec<Claim> {
    const TABLE_SIZE: u64 = 64 << 10;
    let mut claims: Vec<_> =
        rewrite.images.old.absolute_symbols().map(|value| Claim::unchanged(value, value)).collect();
    // RISC-V has a relocation for each end of a distance. One within a function is no way into it.
    let is_within_function = |ends: &[Relocation]| {
        matches!(ends, [to, from] if to.names_code && from.names_code
            && rewrite.tiles.at(from.target).is_some_and(|tile| tile.range.contains(&to.target)))
    };
    let distances = data.distances.chunk_by(|one, other| one.site == other.site);
    for &Relocation { site, target, names_code, names_function, .. } in
        distances.filter(|ends| !is_within_function(ends)).flatten()
    {
        // With no function's name to go by, it may be a distance from the nearest address that code takes.
        let base =
            survey.taken_up_to(site).filter(|base| names_code && !names_function && site - base < TABLE_SIZE);
        let targets = base.map(|base| target.wrapping_sub(site - base)).into_iter().chain([target]);
        claims.extend(targets.map(|target| Claim::unchanged(target, site)));
    }
    claims.extend(
        rewrite.each(survey.misread.clone(), |decoder, tile| from_any_byte(rewrite, decoder, tile)).concat(),
    );
    // The driver adds a room only to a link that has no script.
    if rewrite.images.old.room.is_none() {
        claims.extend(stored_by_script(rewrite, survey, data));
    }
    claims.retain(|claim| rewrite.is_lost_entry(claim.at.old));
    claims
}

/// A linker script stores a value with no relocation, as in `QUAD(f)` or `LONG(f - .)`, and at any alignment.
fn stored_by_script(rewrite: &Rewrite, survey: &Survey, data: &DataUses) -> Vec<Claim> {
    let image = rewrite.images.old;
    let lowest = image.segment(elf::PT_LOAD).map_or(0, |load| load.range.start);
    let claim = |site: u64, size: u8, target: u64| {
        let is_unexplained = || {
            !Both {
                old: image.unsigned(site, size),
                new: rewrite.images.new.unsigned(rewrite.follow(site).new, size),
            }
            .differ()
                && image.relocations_in(site..site + 1).is_empty()
                && data.words_in(site..site + 1).is_empty()
        };
        (rewrite.is_lost_entry(target) && is_unexplained()).then(|| Claim::unchanged(target, site))
    };
    let in_section = |section: &Section| {
        let (start, sites) = (section.range.start, section.range.start..section.range.end.saturating_sub(3));
        let at = |site| {
            let word = image.signed(site, 4).filter(|&word| word != 0)?;
            [0, lowest, start, site].into_iter().find_map(|base| claim(site, 4, base.wrapping_add(word)))
        };
        sites.into_par_iter().filter_map(at).collect::<Vec<_>>()
    };
    let sections = image.sections.iter().filter(|section| section.is_program_data());
    // Between functions, padding would look like all kinds of distances.
    let gaps = survey.misread.iter().map(|&tile| &rewrite.tiles.all[tile]).filter(|tile| tile.is_gap);
    let in_gaps = gaps
        .flat_map(|gap| gap.range.start..gap.range.end.saturating_sub(7))
        .filter_map(|site| claim(site, 8, image.unsigned(site, 8)?));
    sections.flat_map(in_section).chain(in_gaps).collect()
}

/// Data among instructions can hide one at any byte, and a call within a section has no relocation to show it.
fn from_any_byte(rewrite: &Rewrite, decoder: &mut dyn InsnDecoder, tile: usize) -> Vec<Claim> {
    let mut claims = Vec::new();
    for site in rewrite.tiles.all[tile].range.clone().step_by(decoder.alignment()) {
        let insn = decoder.decode(rewrite.images.old, site);
        let is_unchanged = !rewrite.images.map(|image| image.bytes(&(site..insn.end()))).differ();
        let target = Some(insn.target).filter(|_| insn.is_direct()).or(insn.operand(Usage::Address));
        let target = target.filter(|&target| is_unchanged && rewrite.is_lost_entry(target));
        claims.extend(target.map(|target| Claim::direct(Both::same(target), Both::same(site))));
    }
    claims
}

/// The survey has claimed the targets of branches. This adds those of a function's tables and exceptions.
fn under_entry_jumps(rewrite: &Rewrite, survey: &Survey) -> Vec<Claim> {
    let starts = || survey.overwritten.iter().map(|stretch| stretch.range.start);
    let groups: HashSet<usize> = starts().map(|start| survey.group_at(rewrite, start)).collect();
    let mut claims = Vec::new();
    let mut add = |group, target, site| {
        if survey.overwritten_at(target).is_some() && survey.group_at(rewrite, target) == group {
            claims.push(Claim::unchanged(target, site));
        }
    };
    for &(address, tile) in &survey.taken {
        let group = survey.group_of(tile);
        if groups.contains(&group) && survey.jumps_indirectly(group) {
            add(group, address, rewrite.tiles.all[tile].range.start);
            let format = EntryFormat::guess(rewrite, survey, address, group);
            let targets = format.into_iter().flat_map(|format| format.targets(rewrite, survey, address));
            targets.for_each(|target| add(group, target, address));
        }
    }
    for range in rewrite.frames.old.ranges().filter(|_| !groups.is_empty()) {
        let group = survey.group_at(rewrite, range.start);
        let mut unwinder = Unwinder::new(rewrite.images.old, rewrite.frames.old);
        if let Some(frame) = groups.contains(&group).then(|| unwinder.frame(range.start)).flatten() {
            frame.landing_pads().for_each(|pad| add(group, pad, range.start));
        }
    }
    let jumps = survey
        .overwritten
        .iter()
        .filter(|stretch| !stretch.is_padding)
        .map(|stretch| Both::same(stretch.range.start));
    claims.extend(jumps.map(|at| Claim::direct(at, at)));
    claims
}
