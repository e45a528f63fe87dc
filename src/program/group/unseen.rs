//! Finds the functions that something may enter without naming them. Their old entries must go on working.

use super::Grouper;
use crate::base::sorted::starting_in;

/// How far an entry in a table of distances may lie after the table's base, and before it.
const AFTER_BASE: u64 = 64 << 10;
const BEFORE_BASE: u64 = 4 << 10;

impl Grouper<'_> {
    /// As [`Self::code_at`], for an address that something names. Padding may be no-ops that lead on.
    pub(super) fn named_code(&mut self, address: u64) -> Option<usize> {
        let code = self.code_at(address);
        if let (None, Some(index)) = (code, self.program.extents.index_at(address)) {
            self.note_named_padding(index);
        }
        code
    }

    pub(super) fn note_named_padding(&mut self, after: usize) {
        self.notes[after..].iter_mut().take(2).for_each(|notes| notes.borders_named_padding = true);
    }

    pub(super) fn may_be_entered_unseen(&self, index: usize) -> bool {
        let start = self.range(index).start;
        let near = start.saturating_sub(BEFORE_BASE)..start.saturating_add(AFTER_BASE);
        self.notes[index].borders_named_padding
            || !starting_in(&self.baseless_targets, &near, |&target| target).is_empty()
    }
}
