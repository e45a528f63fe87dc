//! Code whose addresses a language's runtime looks up, as a garbage collector does with each return address.
//!
//! A return address inside a function is one of its labels, and lifting keeps it right after its call. This file is
//! about those that are not inside: the end of a function whose last instruction is a call.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::Grouper;
use crate::base::Reason;
use crate::base::sorted::starting_in;
use crate::program::Pointer;

/// How far apart the return addresses in a collector's table may lie.
const LARGEST_RECORD: u64 = 64;

impl Grouper<'_> {
    /// The fragment whose last instruction is a call that returns to `address`.
    fn calling_last(&self, address: u64) -> Option<usize> {
        let index = self.program.extents.index_at(address.checked_sub(1)?)?;
        (self.range(index).end == address && self.scans[index].ends_in_call).then_some(index)
    }

    /// Where another function starts at that address, it is what a pointer means.
    pub(super) fn note_final_return(&mut self, address: u64) {
        if let Some(index) = self.calling_last(address).filter(|_| self.code_at(address).is_none()) {
            self.pin(index, Reason::InnerReference);
        }
    }

    pub(super) fn add_final_returns(&mut self, pointers: &[Pointer]) {
        let finals: Vec<_> = pointers
            .par_iter()
            .filter_map(|pointer| Some((pointer, self.calling_last(pointer.target)?)))
            .collect();
        let is_label = |pointer: &&Pointer| {
            self.program
                .extents
                .index_at(pointer.target)
                .is_some_and(|index| self.range(index).start != pointer.target)
        };
        let labels: BTreeSet<u64> =
            pointers.par_iter().filter(is_label).map(|pointer| pointer.word).collect();
        for (pointer, index) in finals {
            // A jump table leads there for a case that cannot happen.
            let neighbours =
                [pointer.word.wrapping_sub(pointer.size.into()), pointer.word + u64::from(pointer.size)];
            if self.dispatches(index) && neighbours.iter().any(|word| labels.contains(word)) {
                continue;
            }
            // Among other return addresses it is one too, even if the next function starts there.
            let nearby = pointer.word.saturating_sub(LARGEST_RECORD)..pointer.word + LARGEST_RECORD;
            match labels.range(nearby).next() {
                Some(_) => self.pin(index, Reason::InnerReference),
                None => self.note_final_return(pointer.target),
            }
        }
    }

    /// OCaml knows its own code by a pair of symbols around each module, when it serializes a closure or turns a
    /// fault into `Stack_overflow`.
    pub(super) fn pin_bounded_code(&mut self) {
        let program = self.program;
        let named = |suffix: &'static [u8]| {
            let symbols = program.extents.ocaml_labels.iter();
            symbols.filter_map(move |symbol| {
                Some((program.image.symbols.name(symbol).strip_suffix(suffix)?, symbol.address))
            })
        };
        let ends: foldhash::HashMap<&[u8], u64> = named(b"code_end").collect();
        for bounds in named(b"code_begin").filter_map(|(module, start)| Some(start..*ends.get(module)?)) {
            for fragment in starting_in(program.fragments(), &bounds, |fragment| fragment.range.start) {
                let index =
                    program.extents.index_at(fragment.range.start).expect("a fragment holds its start");
                self.pin(index, Reason::OutsideText);
            }
        }
    }
}
