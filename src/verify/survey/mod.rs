//! Reads all the old code once, and finds out what has become of each tile.
//!
//! A tile is in place if its instructions differ only in what they refer to, or lie under a jump to a copy. Any
//! other is vacated: nothing is assumed about its bytes, and each reference into it is a claim.

mod inspect;
mod overwritten;

use rayon::prelude::*;

pub use inspect::{DirectCall, Exit};
pub use overwritten::Overwritten;

use super::both::Both;
use super::claim::{Claim, Obligations, PointerPair};
use super::mismatch::Mismatch;
use super::rewrite::Rewrite;
use inspect::Inspection;

#[derive(Default)]
pub struct Survey {
    /// By tile.
    is_vacated: Vec<bool>,
    /// By tile. The fragments of one function form a group, which is named by one of them.
    groups: Vec<usize>,
    /// By group.
    jumps_indirectly: Vec<bool>,
    /// By address.
    pub overwritten: Vec<Overwritten>,
    /// The addresses that code takes, each with the tile that does, in order.
    pub taken: Vec<(u64, usize)>,
    /// The GOT slots that code loads into a register.
    pub loaded_slots: Vec<u64>,
    pub calls: Vec<DirectCall>,
    pub exits: Vec<Exit>,
    /// The tiles in place that may hold data, so that an instruction may start at any byte.
    pub misread: Vec<usize>,
}

impl Survey {
    pub fn new(rewrite: &Rewrite, found: &mut Obligations) -> Result<Survey, Mismatch> {
        let tiles = &rewrite.tiles;
        let all =
            rewrite.each(tiles.all.iter().collect(), |decoder, tile| inspect::tile(rewrite, decoder, tile));
        let all = Mismatch::first(all)?;
        let mut survey = Survey {
            groups: groups(rewrite, &all),
            jumps_indirectly: vec![false; all.len()],
            ..Survey::default()
        };

        // A small cold fragment may be overwritten with code that happens to look like its own.
        let mut has_moved = vec![false; all.len()];
        all.iter().zip(&survey.groups).for_each(|(tile, &group)| has_moved[group] |= tile.is_vacated);
        for (index, tile) in all.into_iter().enumerate() {
            let is_doubtful = tile.is_changed
                && has_moved[survey.groups[index]]
                && !tiles.is_function(tiles.all[index].range.start);
            survey.is_vacated.push(tile.is_vacated || is_doubtful);
            survey.jumps_indirectly[survey.groups[index]] |= tile.jumps_indirectly;
            survey.taken.extend(tile.taken.iter().map(|&address| (address, index)));
            survey.exits.extend(tile.exits);
            survey.loaded_slots.extend(tile.loaded_slots);
            survey.calls.extend(tile.calls);
            survey.overwritten.extend(tile.overwritten);
            if !survey.is_vacated[index] {
                tile.fault.map_or(Ok(()), Err)?;
                survey.misread.extend(tile.may_hold_data.then_some(index));
                found.absorb(tile.found);
            }
        }
        survey.taken.par_sort_unstable();
        Ok(survey)
    }

    pub fn is_vacated(&self, rewrite: &Rewrite, address: u64) -> bool {
        rewrite.tiles.index_at(address).is_some_and(|index| self.is_vacated[index])
    }

    pub fn overwritten_at(&self, address: u64) -> Option<&Overwritten> {
        let index = self.overwritten.partition_point(|stretch| stretch.range.end <= address);
        self.overwritten.get(index).filter(|stretch| stretch.range.contains(&address))
    }

    /// Whether the old instruction at `address` is still there.
    pub fn is_in_place(&self, rewrite: &Rewrite, address: u64) -> bool {
        rewrite.tiles.index_at(address).is_some_and(|index| !self.is_vacated[index])
            && self.overwritten_at(address).is_none()
    }

    /// Addresses outside the code form a group of their own.
    pub fn group_at(&self, rewrite: &Rewrite, address: u64) -> usize {
        rewrite.tiles.index_at(address).map_or(usize::MAX, |index| self.groups[index])
    }

    pub fn group_of(&self, tile: usize) -> usize {
        self.groups[tile]
    }

    pub fn jumps_indirectly(&self, group: usize) -> bool {
        self.jumps_indirectly.get(group) == Some(&true)
    }

    /// The last address that code takes at or before `address`.
    pub fn taken_up_to(&self, address: u64) -> Option<u64> {
        Some(self.taken[..self.taken.partition_point(|taken| taken.0 <= address)].last()?.0)
    }

    /// Data without a size ends at the next address that has a symbol or that code takes.
    pub fn end_of_object(&self, rewrite: &Rewrite, start: u64) -> u64 {
        let (taken, objects) = (&self.taken, &rewrite.tiles.objects);
        let ends = [
            taken.get(taken.partition_point(|&(address, _)| address <= start)).map(|&(address, _)| address),
            objects.get(objects.partition_point(|object| object.start <= start)).map(|object| object.start),
            Some(rewrite.images.old.section_at(start).map_or(start, |section| section.range.end)),
        ];
        ends.into_iter().flatten().min().unwrap_or(start)
    }

    /// Takes the claims and pointers that need a walk, each with its group.
    pub fn open_claims(&self, rewrite: &Rewrite, found: &mut Obligations) -> Vec<(usize, Claim)> {
        // A pointer to a gap is the end of something, and nothing calls it.
        let is_callable = |pointer: &PointerPair| {
            let address = rewrite.past_padding(pointer.value.old);
            pointer.value.differ() || rewrite.tiles.at(address).is_some_and(|tile| !tile.is_gap)
        };
        let pointers = found.pointers.drain(..).filter(is_callable);
        let mut claims = std::mem::take(&mut found.claims);
        claims.extend(pointers.map(|PointerPair { value, site }| Claim::indirect(value, site)));
        let unchanged = claims.par_iter_mut().filter(|claim| !claim.at.differ());
        unchanged.for_each(|claim| claim.at = Both::same(rewrite.past_padding(claim.at.old)));
        claims.par_sort_unstable();
        claims.dedup_by_key(|claim| (claim.at, claim.way));
        let is_gone = |address| self.is_vacated(rewrite, address) || self.overwritten_at(address).is_some();
        let open = claims.into_par_iter().filter(|claim| claim.at.differ() || is_gone(claim.at.old));
        open.map(|claim| (self.group_at(rewrite, claim.at.old), claim)).collect()
    }
}

/// Joins each tile with those whose middle, or whose cold code, it jumps to.
fn groups(rewrite: &Rewrite, all: &[Inspection]) -> Vec<usize> {
    fn root(parents: &mut [usize], mut index: usize) -> usize {
        while parents[index] != index {
            parents[index] = parents[parents[index]];
            index = parents[index];
        }
        index
    }
    let mut parents: Vec<usize> = (0..all.len()).collect();
    for (index, tile) in all.iter().enumerate() {
        let inner = tile.exits.iter().filter(|exit| !rewrite.is_entry(exit.target));
        for other in inner.filter_map(|exit| rewrite.tiles.index_at(exit.target)) {
            let (one, other) = (root(&mut parents, index), root(&mut parents, other));
            parents[one] = other;
        }
    }
    (0..all.len()).map(|index| root(&mut parents, index)).collect()
}
