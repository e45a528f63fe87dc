//! Chooses the tests that run by default. The choice follows the commit, so that all are run over time.

use std::hash::{BuildHasher, Hash};
use std::{env, fmt};

use anyhow::{Context, Result};

use crate::support::{self, PROJECT, Run};

/// One test in this many runs. A mode has as many: two compilers times four hosts.
const SHARE: usize = 8;

pub struct Round(u32);

impl Round {
    /// `ROUND` repeats an earlier choice. Outside a Git checkout, the round is 0.
    pub fn of_this_commit() -> Result<Round> {
        if let Ok(number) = env::var("ROUND") {
            return Ok(Round(number.parse().context("ROUND")?));
        }
        let commit = support::command("git").args(["-C", PROJECT, "rev-parse", "HEAD"]).succeed();
        Ok(Round(commit.map_or(Ok(0), |commit| u32::from_str_radix(&commit[..4], 16))?))
    }

    /// Whether to run the test at `position` among the `count` of a group. Each group has at least one that runs,
    /// and any eight rounds in a row run all.
    pub fn chooses(&self, group: impl Hash, position: usize, count: usize) -> bool {
        let head_start = foldhash::quality::FixedState::default().hash_one(group) as u16;
        let (first, turn) = (position / SHARE * SHARE, self.0 as usize + usize::from(head_start));
        // Each eight start three further on, so that the modes of a case get different compilers and hosts.
        (turn + 3 * (position / SHARE)) % SHARE.min(count - first) == position - first
    }
}

impl fmt::Display for Round {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "ROUND={}", self.0)
    }
}
