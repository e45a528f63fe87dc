//! The one in-memory form of a profile.
//!
//! Serialized, these types are the `.hlprof` format: a change to a field needs a new format version.

pub mod identity;
pub mod names;
pub mod sketch;
pub mod trace;

use std::collections::BTreeSet;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// Counts keyed by function name and input offset. Merging two profiles is a sum.
///
/// A profile from [`Profile::sum`] is canonical: every list is sorted and free of repeats, so the order in
/// which profiles were merged leaves no trace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub functions: Vec<Function>,
    /// Jumps, fall-throughs and calls.
    pub branches: Vec<Branch>,
    /// Where a timer or an event counter found the program.
    pub samples: Vec<Sample>,
    /// What was sampled, as `perf` names it.
    pub events: BTreeSet<String>,
    /// Whether a jump's source may be the start of its block, rather than the jump itself.
    pub coarse_sources: bool,
    /// Only an instrumented program records these. It is last, because version 1 of the format lacks it.
    pub first_entries: Vec<FirstEntry>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Function {
    /// The symbol as BOLT spells it, unescaped: `name`, or for a local `name/N` or `name/file/N`.
    pub name: Box<[u8]>,
    /// What the code looked like, if the format tells. One name with two shapes is two functions.
    pub shape: Option<Shape>,
}

/// What is needed to recognise a function's blocks after its source has changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shape {
    /// Equal for functions whose instructions differ only in the addresses that they hold.
    pub hash: u64,
    /// In bytes; zero if unknown.
    pub size: u32,
    pub block_count: u32,
    /// By offset. Some formats leave out the blocks that never ran.
    pub blocks: Vec<BlockShape>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BlockShape {
    /// BOLT's number for the block.
    pub index: u32,
    pub offset: u32,
    /// Zero if unknown.
    pub instructions: u32,
    /// Of the set of mnemonics.
    pub loose: u16,
    /// Of the instructions in order, with their operands.
    pub strict: u16,
    /// Of the neighbours' mnemonics.
    pub predecessors: u8,
    pub successors: u8,
}

impl Shape {
    /// Whether an older shape's offsets still hold. BOLT's function hashes cannot be repeated, so for those
    /// each block that is listed has to be in its place.
    pub fn has_blocks_of(&self, old: &Shape) -> bool {
        let is_in_place = |old: &BlockShape| {
            let new = self.block_at(old.offset).map(|index| &self.blocks[index]);
            new.is_some_and(|new| (new.offset, new.loose) == (old.offset, old.loose))
        };
        self.hash == old.hash
            || (old.size == 0 && self.block_count == old.block_count && old.blocks.iter().all(is_in_place))
    }

    /// The last block that starts at or before `offset`, as an index into [`Shape::blocks`].
    pub fn block_at(&self, offset: u32) -> Option<usize> {
        self.blocks.partition_point(|block| block.offset <= offset).checked_sub(1)
    }
}

impl BlockShape {
    /// BOLT's 64-bit block hash, which has room for only the low half of the offset.
    pub fn packed(&self) -> u64 {
        u64::from(self.offset as u16)
            | u64::from(self.loose) << 16
            | u64::from(self.strict) << 32
            | u64::from(self.predecessors) << 48
            | u64::from(self.successors) << 56
    }

    pub fn unpacked(index: u32, hash: u64) -> BlockShape {
        BlockShape {
            index,
            offset: u32::from(hash as u16),
            instructions: 0,
            loose: (hash >> 16) as u16,
            strict: (hash >> 32) as u16,
            predecessors: (hash >> 48) as u8,
            successors: (hash >> 56) as u8,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Location {
    /// An index into [`Profile::functions`], or [`Location::OUTSIDE`]'s.
    pub function: u32,
    pub offset: u32,
}

impl Location {
    /// Somewhere in another object.
    pub const OUTSIDE: Location = Location { function: u32::MAX, offset: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    pub from: Location,
    pub to: Location,
    pub count: u64,
    pub mispredicted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    pub at: Location,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FirstEntry {
    pub function: u32,
    /// 1 for the first function that a process entered, and so on. Of several runs, the least counts.
    pub rank: u32,
}

impl Branch {
    /// Whether this stays inside one function. A jump to a function's own start counts as a call.
    pub fn is_local(&self) -> bool {
        self.from.function == self.to.function && self.to.offset != 0
    }
}

impl Profile {
    pub fn is_empty(&self) -> bool {
        self.branches.is_empty() && self.samples.is_empty()
    }

    /// The branches that leave a function's instructions. The profile must be canonical.
    pub fn branches_from(&self, function: u32) -> &[Branch] {
        run_of(&self.branches, function, |branch| branch.from.function)
    }

    /// The profile must be canonical.
    pub fn samples_in(&self, function: u32) -> &[Sample] {
        run_of(&self.samples, function, |sample| sample.at.function)
    }

    /// The profile must be canonical.
    pub fn rank_of(&self, function: u32) -> Option<u32> {
        Some(run_of(&self.first_entries, function, |entry| entry.function).first()?.rank)
    }

    /// How much each function ran: the calls to it, the branches and calls in it, and its samples. BOLT also
    /// lists the stubs that lead to other files, which weigh nothing.
    pub fn weights(&self) -> Vec<u64> {
        let mut weights = self.entry_counts();
        let branches = self.branches.iter().map(|branch| (branch.from, branch.count));
        for (at, count) in branches.chain(self.samples.iter().map(|sample| (sample.at, sample.count))) {
            weights.get_mut(at.function as usize).into_iter().for_each(|weight| increase(weight, count));
        }
        let is_stub = |name: &[u8]| name.ends_with(b"@PLT") || name.starts_with(b"__BOLT_PSEUDO_");
        let weight = |(function, weight): (&Function, u64)| if is_stub(&function.name) { 0 } else { weight };
        self.functions.iter().zip(weights).map(weight).collect()
    }

    /// For each function, how often its start was reached.
    pub fn entry_counts(&self) -> Vec<u64> {
        let mut counts = vec![0u64; self.functions.len()];
        for call in self.branches.iter().filter(|branch| branch.to.offset == 0) {
            if let Some(count) = counts.get_mut(call.to.function as usize) {
                *count = count.saturating_add(call.count);
            }
        }
        counts
    }

    /// Multiplies every count, rounding up so that code that ran is not taken for code that did not.
    pub fn scale(&mut self, weight: f64) {
        let branches =
            self.branches.iter_mut().flat_map(|branch| [&mut branch.count, &mut branch.mispredicted]);
        for count in branches.chain(self.samples.iter_mut().map(|sample| &mut sample.count)) {
            *count = count
                .saturating_mul(weight as u64)
                .saturating_add((*count as f64 * weight.fract()).ceil() as u64);
        }
    }

    /// Adds profiles, which need not be canonical themselves. Counts saturate.
    pub fn sum(mut parts: Vec<Profile>) -> Profile {
        let mut numbers: Vec<Vec<u32>> = parts.iter().map(|part| vec![0; part.functions.len()]).collect();
        let mut functions = Vec::new();
        for (part, profile) in parts.iter_mut().enumerate() {
            functions
                .extend(profile.functions.drain(..).enumerate().map(|(old, function)| (function, part, old)));
        }
        functions.par_sort_unstable();

        let mut sum = Profile::default();
        for (function, part, old) in functions {
            if sum.functions.last() != Some(&function) {
                sum.functions.push(function);
            }
            numbers[part][old] = sum.functions.len() as u32 - 1;
        }
        for (mut part, numbers) in parts.into_iter().zip(numbers) {
            let moved = |old: Location| match numbers.get(old.function as usize) {
                Some(&function) => Location { function, ..old },
                None => Location::OUTSIDE,
            };
            for branch in &mut part.branches {
                (branch.from, branch.to) = (moved(branch.from), moved(branch.to));
            }
            part.samples.iter_mut().for_each(|sample| sample.at = moved(sample.at));
            sum.first_entries.extend(part.first_entries.iter().filter_map(|entry| {
                Some(FirstEntry { function: *numbers.get(entry.function as usize)?, ..*entry })
            }));
            // Their order is settled below, so the longer list can stay where it is.
            if part.branches.len() > sum.branches.len() {
                std::mem::swap(&mut sum.branches, &mut part.branches);
            }
            sum.branches.append(&mut part.branches);
            sum.samples.append(&mut part.samples);
            sum.events.append(&mut part.events);
            sum.coarse_sources |= part.coarse_sources;
        }
        sum.branches.retain(|branch| branch.count > 0);
        sum.samples.retain(|sample| sample.count > 0);
        sum.first_entries.sort_unstable();
        sum.first_entries.dedup_by_key(|entry| entry.function);

        sum.branches.par_sort_unstable_by_key(|branch| (branch.from, branch.to));
        sum.branches.dedup_by(|next, kept| {
            let same = (next.from, next.to) == (kept.from, kept.to);
            if same {
                kept.count = kept.count.saturating_add(next.count);
                kept.mispredicted = kept.mispredicted.saturating_add(next.mispredicted);
            }
            same
        });
        sum.samples.par_sort_unstable_by_key(|sample| sample.at);
        sum.samples.dedup_by(|next, kept| {
            let same = next.at == kept.at;
            if same {
                kept.count = kept.count.saturating_add(next.count);
            }
            same
        });
        sum
    }
}

fn run_of<T>(sorted: &[T], function: u32, function_of: impl Fn(&T) -> u32) -> &[T] {
    let rest = &sorted[sorted.partition_point(|item| function_of(item) < function)..];
    &rest[..rest.partition_point(|item| function_of(item) == function)]
}

/// Adds counts without overflow.
pub fn total(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}

pub fn increase(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count);
}
