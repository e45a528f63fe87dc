//! Finds the function that each of a profile's names now stands for.
//!
//! The name is tried as it is, then without what a rebuild changes. A function that was renamed is found by its
//! hash, or else among the callees of a function that called it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use crate::arch::Arch;
use crate::elf::Image;
use crate::profile::model::Profile;
use crate::profile::model::names::{Names, Routine, is_made_up, stem};
use crate::profile::model::sketch::Sketch;

/// Of many functions with one stem, such as the instances of a generic, only the closest in size are compared.
const MOST_CANDIDATES: usize = 16;
/// Without a name to go by, this share of the blocks must be alike.
const LEAST_SIMILARITY: f64 = 0.6;
/// Smaller functions have equal hashes by chance.
const LEAST_DISTINCTIVE_SIZE: u32 = 32;

/// For each function of the profile, its address in the image.
pub fn find(
    profile: &Profile,
    weights: &[u64],
    names: &Names,
    image: &Image,
    arch: &dyn Arch,
) -> Vec<Option<u64>> {
    let mut homes: Vec<Option<u64>> =
        profile.functions.par_iter().map(|function| names.find(&function.name)).collect();
    // The numbers of locals shift when one of them comes or goes, so hashes have the last word on those.
    let is_open = |&number: &u32| {
        let function = &profile.functions[number as usize];
        let is_doubtful = function.shape.is_some() && names.has_namesakes(&function.name);
        (homes[number as usize].is_none() || is_doubtful) && weights[number as usize] > 0
    };
    let mut open: Vec<u32> = (0..homes.len() as u32).filter(is_open).collect();
    if open.is_empty() {
        return homes;
    }
    open.sort_by_key(|&number| Reverse(weights[number as usize]));
    let guesses: Vec<Option<u64>> = open.iter().map(|&number| homes[number as usize].take()).collect();
    let claimed = homes.iter().flatten().copied().collect();
    let mut search = Search { profile, names, image, arch, homes, claimed, sketches: HashMap::default() };
    search.by_stem(&open, &guesses);
    search.by_hash(&open);
    search.by_callers(weights);
    search.homes
}

struct Search<'a> {
    profile: &'a Profile,
    names: &'a Names<'a>,
    image: &'a Image<'a>,
    arch: &'a dyn Arch,
    homes: Vec<Option<u64>>,
    claimed: HashSet<u64>,
    sketches: HashMap<u64, Sketch>,
}

impl Search<'_> {
    fn by_stem(&mut self, open: &[u32], guesses: &[Option<u64>]) {
        let profile = self.profile;
        let stem_of = |number: u32| stem(&profile.functions[number as usize].name);
        let mut groups: HashMap<_, Vec<u64>> =
            open.iter().map(|&number| (stem_of(number), Vec::new())).collect();
        let symbols: Vec<_> = self.names.all().collect();
        let stems = symbols.into_par_iter().map(|(name, address)| (stem(name), address));
        for (stem, address) in stems.filter(|(stem, _)| groups.contains_key(stem)).collect::<Vec<_>>() {
            groups.entry(stem).or_default().push(address);
        }
        // By size. Two versions of a function may both be in the profile, so a sole candidate is never used up.
        let unclaimed = |(stem, addresses): (_, Vec<u64>)| {
            let is_sole = addresses.len() == 1;
            let free = addresses.into_iter().filter(|address| is_sole || !self.claimed.contains(address));
            (stem, (is_sole, free.map(|address| (self.size_at(address), address)).collect()))
        };
        let mut groups: HashMap<_, (bool, BTreeSet<(u64, u64)>)> =
            groups.into_iter().map(unclaimed).collect();
        for (&number, &guess) in open.iter().zip(guesses) {
            let Some((is_sole, group)) = groups.get_mut(&stem_of(number)) else { continue };
            let size = self.old_size(number);
            let smaller = group.range(..(size, 0)).rev().take(MOST_CANDIDATES);
            let mut nearest: Vec<_> = smaller.chain(group.range((size, 0)..).take(MOST_CANDIDATES)).collect();
            nearest.sort_by_key(|&&(other, address)| (other.abs_diff(size), address));
            let others = nearest.into_iter().map(|&(_, address)| address);
            let others = others
                .filter(|address| Some(*address) != guess && (*is_sole || !self.claimed.contains(address)));
            self.claim_likest(number, guess.into_iter().chain(others).collect(), 0.0);
            if let Some(home) = self.homes[number as usize].filter(|_| !*is_sole) {
                group.remove(&(self.size_at(home), home));
            }
        }
    }

    fn by_hash(&mut self, open: &[u32]) {
        let shape_of =
            |number: u32| self.profile.functions[number as usize].shape.as_ref().map(|shape| (number, shape));
        let wanted: Vec<_> = open
            .iter()
            .filter(|&&number| self.homes[number as usize].is_none())
            .filter_map(|&number| shape_of(number))
            .collect();
        let sizes: HashSet<u64> = wanted.iter().map(|(_, shape)| shape.size.into()).collect();
        let candidates = self.names.routines.par_iter().rev().filter(|Routine { range, .. }| {
            sizes.contains(&(range.end - range.start)) && !self.claimed.contains(&range.start)
        });
        let mut by_hash = HashMap::<u64, Vec<&Routine>>::default();
        for (hash, routine) in
            candidates.map(|it| (self.draw(it.range.start).shape.hash, it)).collect::<Vec<_>>()
        {
            by_hash.entry(hash).or_default().push(routine);
        }
        for (number, shape) in wanted {
            let Some(alike) = by_hash.get_mut(&shape.hash) else { continue };
            // Where one side is stripped, the names say nothing against a match.
            let old_name = &self.profile.functions[number as usize].name;
            let is_only_nameless =
                matches!(alike[..], [only] if is_made_up(only.name) || is_made_up(old_name));
            if shape.size >= LEAST_DISTINCTIVE_SIZE || is_only_nameless {
                self.homes[number as usize] = alike.pop().map(|routine| routine.range.start);
                self.claimed.extend(self.homes[number as usize]);
            }
        }
    }

    fn by_callers(&mut self, weights: &[u64]) {
        let mut tried = HashSet::default();
        for call in &self.profile.branches {
            let home = |function: u32| self.homes.get(function as usize).copied();
            if let (Some(Some(caller)), Some(None)) = (home(call.from.function), home(call.to.function))
                && weights[call.to.function as usize] > 0
                && tried.insert((caller, call.to.function))
            {
                let transfers = self.sketch(caller).insns.iter().filter(|insn| insn.is_direct());
                let mut callees: Vec<u64> = transfers.map(|insn| insn.target).collect();
                callees
                    .retain(|&callee| self.names.starts_routine(callee) && !self.claimed.contains(&callee));
                let size = self.old_size(call.to.function);
                callees.sort_by_cached_key(|&callee| (self.size_at(callee).abs_diff(size), callee));
                callees.dedup();
                self.claim_likest(call.to.function, callees, LEAST_SIMILARITY);
            }
        }
    }

    /// Of equal candidates the first wins.
    fn claim_likest(&mut self, number: u32, candidates: Vec<u64>, least: f64) {
        let scored = candidates
            .into_iter()
            .take(MOST_CANDIDATES)
            .map(|address| (self.similarity(number, address), address));
        let best = scored.filter(|&(similarity, _)| similarity >= least).min_by(|a, b| b.0.total_cmp(&a.0));
        self.homes[number as usize] = best.map(|(_, address)| address);
        self.claimed.extend(self.homes[number as usize]);
    }

    /// From 0 to 1, or 2 for the very same code.
    fn similarity(&mut self, number: u32, address: u64) -> f64 {
        let profile = self.profile;
        let new = &self.sketch(address).shape;
        let Some(old) = &profile.functions[number as usize].shape else {
            let jumps = || profile.branches_from(number).iter().filter(|branch| branch.is_local());
            let starts_block =
                |offset: u32| new.blocks.binary_search_by_key(&offset, |block| block.offset).is_ok();
            return jumps().filter(|jump| starts_block(jump.to.offset)).count() as f64
                / (jumps().count() + 1) as f64;
        };
        if old.hash == new.hash {
            return 2.0;
        }
        let mut unused: HashMap<u16, u32> = HashMap::default();
        new.blocks.iter().for_each(|block| *unused.entry(block.loose).or_default() += 1);
        let mut take =
            |loose| unused.get_mut(&loose).filter(|left| **left > 0).map(|left| *left -= 1).is_some();
        let found = old.blocks.iter().filter(|block| take(block.loose)).count() as f64
            / old.blocks.len().max(1) as f64;
        found * f64::from(old.block_count.min(new.block_count))
            / f64::from(old.block_count.max(new.block_count).max(1))
    }

    /// The size, or failing that the last offset that the profile mentions.
    fn old_size(&self, number: u32) -> u64 {
        let known = self.profile.functions[number as usize].shape.as_ref().map_or(0, |shape| shape.size);
        let last_branch = self.profile.branches_from(number).last().map_or(0, |branch| branch.from.offset);
        let last_sample = self.profile.samples_in(number).last().map_or(0, |sample| sample.at.offset);
        known.max(last_branch).max(last_sample).into()
    }

    fn size_at(&self, address: u64) -> u64 {
        self.names.extent_from(address).end - address
    }

    fn draw(&self, address: u64) -> Sketch {
        Sketch::new(self.arch, self.image.bytes_in(self.names.extent_from(address)), address, [])
    }

    fn sketch(&mut self, address: u64) -> &Sketch {
        if !self.sketches.contains_key(&address) {
            self.sketches.insert(address, self.draw(address));
        }
        &self.sketches[&address]
    }
}
