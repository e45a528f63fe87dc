//! The report's lists: what moved, and what was left and why.

use std::cmp::Reverse;

use serde::Serialize;

use super::account::Account;
use crate::elf::Section;
use crate::layout::{Layout, Part};
use crate::program::{FunctionId, Program};

#[derive(Serialize)]
pub struct Functions {
    #[serde(rename = "functions")]
    totals: Totals,
    /// In output order.
    moved: Vec<Moved>,
    /// The functions that should have moved, heaviest first.
    pub left: Vec<Left>,
}

#[derive(Serialize)]
struct Totals {
    total: usize,
    moved: usize,
    split: usize,
    left: usize,
    /// For calls that do not reach.
    thunks: usize,
}

/// A function as the input has it.
#[derive(Serialize)]
pub struct Subject {
    #[serde(skip)]
    pub id: FunctionId,
    pub name: String,
    address: u64,
    size: u64,
    pub weight: u64,
}

#[derive(Serialize)]
struct Extent {
    address: u64,
    size: u64,
}

#[derive(Serialize)]
struct Moved {
    #[serde(flatten)]
    subject: Subject,
    hot: Extent,
    cold: Option<Extent>,
}

#[derive(Serialize)]
pub struct Left {
    #[serde(flatten)]
    pub subject: Subject,
    reason: &'static str,
    pub advice: &'static str,
}

impl Functions {
    pub fn new(program: &Program, layout: &Layout, account: &Account) -> Functions {
        let subject = |id: FunctionId| {
            let (address, size) = (program.function(id).address(), program.function(id).size());
            let name = String::from_utf8_lossy(&program.name(id)).into_owned();
            Subject { id, name, address, size, weight: account.weight_of(id) }
        };
        let extent = |part: &Part| Extent { address: part.address, size: part.size() };
        let moved: Vec<_> = (layout.bodies.iter())
            .filter_map(|body| {
                let cold = Some(extent(&body.cold)).filter(|cold| cold.size > 0);
                Some(Moved { subject: subject(body.function?), hot: extent(&body.hot), cold })
            })
            .collect();

        // The linker makes these, and nobody can change them.
        let is_plt =
            |id| program.image.section_at(program.function(id).address()).is_some_and(Section::is_plt);
        let mut left: Vec<_> = (account.left.iter())
            .filter(|&&(id, _)| !is_plt(id))
            .map(|&(id, reason)| {
                let (reason, advice) = reason.describe();
                Left { subject: subject(id), reason, advice }
            })
            .collect();
        left.sort_by_key(|left| Reverse(left.subject.weight));

        let totals = Totals {
            total: program.functions.len(),
            moved: moved.len(),
            split: moved.iter().filter(|moved| moved.cold.is_some()).count(),
            left: left.len(),
            thunks: layout.thunk_count,
        };
        Functions { totals, moved, left }
    }
}
