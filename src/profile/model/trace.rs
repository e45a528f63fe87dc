//! Counts by address, as hardware and `perf` give them, before a binary has put names to them.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::total;

/// Stands for any address in another file.
pub const ELSEWHERE: u64 = u64::MAX;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// Taken branches, by source and target. Calls and returns are among them.
    pub branches: HashMap<(u64, u64), Taken>,
    /// Stretches without a taken branch, by their first and last instruction.
    pub runs: HashMap<(u64, u64), u64>,
    pub samples: HashMap<u64, u64>,
    pub events: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Taken {
    pub count: u64,
    pub mispredicted: u64,
}

impl Trace {
    pub fn add_branch(&mut self, from: u64, to: u64, count: u64, mispredicted: u64) {
        let taken = self.branches.entry((from, to)).or_default();
        taken.count = taken.count.saturating_add(count);
        taken.mispredicted = taken.mispredicted.saturating_add(mispredicted);
    }

    /// Interrupts and lost records make impossible runs; those are dropped.
    pub fn add_run(&mut self, first: u64, last: u64, count: u64) {
        if first <= last && last != ELSEWHERE {
            let sum = self.runs.entry((first, last)).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    pub fn add_sample(&mut self, address: u64, count: u64) {
        let sum = self.samples.entry(address).or_default();
        *sum = sum.saturating_add(count);
    }

    pub fn weight(&self) -> u64 {
        let branches = self.branches.values().map(|taken| &taken.count);
        total(branches.chain(self.runs.values()).chain(self.samples.values()).copied())
    }

    /// Adds another trace, whose addresses `relocate` turns into this one's.
    pub fn absorb(&mut self, other: &Trace, relocate: impl Fn(u64) -> u64) {
        for (&(from, to), taken) in &other.branches {
            self.add_branch(relocate(from), relocate(to), taken.count, taken.mispredicted);
        }
        for (&(first, last), &count) in &other.runs {
            self.add_run(relocate(first), relocate(last), count);
        }
        for (&address, &count) in &other.samples {
            self.add_sample(relocate(address), count);
        }
        self.events.extend(other.events.iter().cloned());
    }
}
