//! Finds the function that each relative jump table belongs to.
//!
//! An entry is `target - table`, but most ISAs relocate it as `target + (site - table) - site`, so its target
//! is only known once the table's start is. That is an address which a function with an indirect jump takes,
//! and from which the entries lead into that function.

use super::Grouper;
use crate::base::Reason;
use crate::base::sorted::starting_in;
use crate::program::{Offset, Scan};

/// The data addresses that fragments take, in order, each with that fragment.
type Anchors = [(u64, usize)];

fn anchors_at(anchors: &Anchors, address: u64) -> &Anchors {
    starting_in(anchors, &(address..address.saturating_add(1)), |anchor| anchor.0)
}

/// The entry as it reads if a table starts at `start`.
fn rebased(offset: &Offset, start: u64) -> Offset {
    match offset.base == offset.site {
        true => Offset { base: start, target: offset.target.wrapping_sub(offset.site - start), ..*offset },
        false => *offset,
    }
}

impl Grouper<'_> {
    pub(super) fn add_tables(&mut self, scans: &[Scan], offsets: &[Offset]) {
        for index in (0..scans.len()).filter(|&index| scans[index].jumps_indirectly) {
            let root = self.root(index);
            self.notes[root].dispatches = true;
        }
        let anchors = self.dispatch_anchors();

        let is_implicit = |offset: &Offset| offset.base == offset.site;
        let continues = |last: &Offset, next: &Offset| {
            next.site == last.site + 4
                && (next.base == last.base
                    || (is_implicit(next) && anchors_at(&anchors, next.site).is_empty()))
        };
        let mut previous: Option<(u64, usize)> = None;
        for run in offsets.chunk_by(continues) {
            let (start, end) = (run[0].site, run[run.len() - 1].site + 4);
            let entries: Vec<Offset> = run.iter().map(|offset| rebased(offset, start)).collect();
            // A table of label differences is relative to code instead.
            let takers: Vec<usize> = match self.code_at(entries[0].base) {
                Some(index) => vec![index],
                None => anchors_at(&anchors, entries[0].base).iter().map(|anchor| anchor.1).collect(),
            };
            let owner =
                takers.into_iter().find(|&taker| entries.iter().any(|entry| self.leads_into(entry, taker)));
            match owner {
                Some(owner) => self.add_table(owner, &entries),
                None => {
                    // It may be the rest of the table before it, which a stray pointer seemed to cut short.
                    if let Some((_, owner)) =
                        previous.filter(|&(end, _)| end == start && is_implicit(&run[0]))
                    {
                        self.pin(owner, Reason::IndirectJump);
                    }
                    for offset in run.iter().chain(&entries) {
                        self.take_address(offset.target, false);
                    }
                    let guessed = run.iter().filter(|offset| is_implicit(offset));
                    self.baseless_targets.extend(guessed.map(|offset| offset.target));
                }
            }
            previous = owner.map(|owner| (end, owner));
        }
    }

    /// The data addresses that functions with an indirect jump take, in order, each with the fragment that does.
    pub(super) fn dispatch_anchors(&mut self) -> Vec<(u64, usize)> {
        let mut anchors = Vec::new();
        for (index, scan) in self.scans.iter().enumerate() {
            if self.dispatches(index) {
                anchors.extend(scan.anchors.iter().map(|&address| (address, index)));
            }
        }
        anchors.sort_unstable();
        anchors
    }

    pub(super) fn dispatches(&mut self, index: usize) -> bool {
        let root = self.root(index);
        self.notes[root].dispatches
    }

    /// Whether an entry leads into `owner`'s function, or to the end of one of its fragments: compilers give
    /// a case that cannot happen an empty block, which may be the last.
    fn leads_into(&mut self, entry: &Offset, owner: usize) -> bool {
        [entry.target, entry.target.wrapping_sub(1)].into_iter().any(|address| {
            self.program.extents.index_at(address).is_some_and(|index| self.are_joined(index, owner))
        })
    }

    fn add_table(&mut self, owner: usize, entries: &[Offset]) {
        for entry in entries {
            let is_own = self.leads_into(entry, owner);
            match self.code_at(entry.target) {
                Some(index) if self.are_joined(index, owner) || self.is_named_cold(index) => {
                    self.join_at(owner, index, entry.target)
                }
                _ if is_own => {}
                _ => {
                    self.pin(owner, Reason::IndirectJump);
                    self.take_address(entry.target, false);
                }
            }
        }
        self.notes[owner].offsets.extend(entries);
    }
}
