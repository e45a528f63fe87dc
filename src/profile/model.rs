//! The one in-memory form of a profile.

use foldhash::HashMap;
use rayon::prelude::*;

/// Counts keyed by function name and input offset. Merging two profiles is a sum.
///
/// A profile from [`Profile::sum`] is canonical: every list is sorted and free of repeats, so the order in
/// which profiles were merged leaves no trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    pub functions: Vec<Function>,
    /// Jumps, fall-throughs and calls.
    pub branches: Vec<Branch>,
    /// Where a timer or an event counter found the program.
    pub samples: Vec<Sample>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Function {
    /// The symbol as BOLT spells it, unescaped: `name`, or for a local `name/N` or `name/file/N`.
    pub name: Box<[u8]>,
    /// What the code looked like, if the format tells. One name with two shapes is two functions.
    pub shape: Option<Shape>,
}

/// What is needed to recognise a function's blocks after its source has changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shape {
    /// Equal for functions whose instructions differ only in the addresses that they hold.
    pub hash: u64,
    /// By offset.
    pub blocks: Vec<BlockShape>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockShape {
    pub offset: u32,
    pub instructions: u32,
    /// Of the set of mnemonics.
    pub loose: u16,
    /// Of the instructions in order, with their operands.
    pub strict: u16,
    /// Of the neighbours' mnemonics.
    pub predecessors: u8,
    pub successors: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    /// An index into [`Profile::functions`], or [`Location::OUTSIDE`]'s.
    pub function: u32,
    pub offset: u32,
}

impl Location {
    /// Somewhere in another object.
    pub const OUTSIDE: Location = Location { function: u32::MAX, offset: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub from: Location,
    pub to: Location,
    pub count: u64,
    pub mispredicted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub at: Location,
    pub count: u64,
}

impl Profile {
    /// Adds profiles, which need not be canonical themselves. Counts saturate.
    pub fn sum(parts: Vec<Profile>) -> Profile {
        let mut functions: Vec<&Function> = parts.iter().flat_map(|part| &part.functions).collect();
        functions.par_sort_unstable();
        functions.dedup();
        let numbers: HashMap<&Function, u32> = functions.iter().copied().zip(0..).collect();

        let mut sum = Profile { functions: functions.into_iter().cloned().collect(), ..Profile::default() };
        for part in &parts {
            let renumbered: Vec<u32> = part.functions.iter().map(|function| numbers[function]).collect();
            let moved = |old: Location| match renumbered.get(old.function as usize) {
                Some(&function) => Location { function, ..old },
                None => Location::OUTSIDE,
            };
            let branches = part.branches.iter().filter(|branch| branch.count > 0);
            sum.branches.extend(branches.map(|old| Branch {
                from: moved(old.from),
                to: moved(old.to),
                ..*old
            }));
            let samples = part.samples.iter().filter(|sample| sample.count > 0);
            sum.samples.extend(samples.map(|old| Sample { at: moved(old.at), ..*old }));
        }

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
