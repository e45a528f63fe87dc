//! What the searches for dispatches have in common, in a function that is copied.

use crate::arch::{Effects, Register};
use crate::lift::Draft;
use crate::lift::table::RawTable;

/// A dispatch that could use a copied table. The numbers are instruction indices.
pub(super) struct Candidate {
    pub table: RawTable,
    pub jumps: Vec<usize>,
    pub loads: Vec<usize>,
    /// If the copy has wider entries.
    pub edits: Vec<(usize, [u8; 4])>,
}

/// The instruction that gives `register` the value that it has at `index`, on every path.
pub(super) fn last_to_write(
    draft: &Draft,
    effects: &[Effects],
    index: usize,
    register: Register,
) -> Option<usize> {
    (0..index)
        .rev()
        .take_while(|&before| !draft.leaders[before + 1])
        .find(|&before| effects[before].clobbers.contains(register))
}
