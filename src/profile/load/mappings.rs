//! From a recording's file offsets to a binary's addresses.
//!
//! Copies of one binary share their addresses and their build ID, but not their offsets: `strip` closes gaps in the
//! file, and `patchelf` opens them. So a mapping is paired with a segment by its length, which holds in every copy.
//! Offsets decide only for a mapping that is no whole segment.

use std::cell::Cell;
use std::ops::Range;

use object::elf;

use crate::elf::{Image, Segment};
use crate::profile::format::Recorded;
use crate::profile::model::trace::{ELSEWHERE, Trace};

/// A recording that was not made by a kernel may not round at all.
const PAGE_SIZES: [u64; 4] = [1, 1 << 12, 1 << 14, 1 << 16];

/// Segments may share a page of the file, so only those that hold code count.
pub struct CodeSegments(Vec<Segment>);

impl CodeSegments {
    pub fn of(image: &Image) -> CodeSegments {
        CodeSegments(image.loads().filter(|segment| segment.has(elf::PF_X)).copied().collect())
    }

    /// Whether one of them was mapped from just where it lies in this copy.
    pub fn were_mapped_in(&self, recorded: &Recorded) -> bool {
        self.0.iter().any(|segment| was_mapped_in(segment, recorded))
    }

    /// The recorded file's trace by link-time address, unless some of it cannot be placed for sure.
    /// `has_its_offsets` says that the file that ran is known to be laid out as this copy.
    pub fn place(&self, recorded: &Recorded, has_its_offsets: bool) -> Option<Trace> {
        let pair = |&(offset, length): &(u64, u64)| {
            let (segment, pages) = self.segment_for(offset..offset.saturating_add(length), recorded)?;
            let start = offset.checked_add(segment.offset - pages.start)?;
            Some((offset..offset.saturating_add(length), Segment { offset: start, ..*segment }))
        };
        let paired: Vec<(Range<u64>, Segment)> = recorded.mappings.iter().filter_map(pair).collect();
        // The loader first maps all of a library as it does the first segment, which no tool moves.
        let first = self.0.first().filter(|segment| segment.offset == 0);

        let is_sure = Cell::new(true);
        let address_of = |offset: u64| {
            let mut segments = paired.iter().filter(|(mapped, _)| mapped.contains(&offset)).peekable();
            let address = match segments.peek() {
                Some(_) => segments.find_map(|(_, segment)| address_in(segment, offset)),
                None if has_its_offsets => self.0.iter().find_map(|segment| address_in(segment, offset)),
                None => {
                    let address = first.and_then(|segment| address_in(segment, offset));
                    is_sure.set(is_sure.get() && (address.is_some() || offset == ELSEWHERE));
                    address
                }
            };
            address.unwrap_or(ELSEWHERE)
        };
        let mut trace = Trace::default();
        trace.absorb(&recorded.trace, address_of);
        is_sure.get().then_some(trace)
    }

    /// The segment that a mapping is the whole of, and the pages of this copy that hold it.
    fn segment_for(&self, mapped: Range<u64>, recorded: &Recorded) -> Option<(&Segment, Range<u64>)> {
        let is_as_long = |pages: &Range<u64>| pages.end - pages.start == mapped.end - mapped.start;
        let mut candidates: Vec<_> = self
            .0
            .iter()
            .filter_map(|segment| Some((segment, pages_of(segment).find(is_as_long)?)))
            .collect();
        if let Some(exact) = candidates.iter().find(|(_, pages)| *pages == mapped) {
            return Some(exact.clone());
        }
        candidates.retain(|(segment, _)| !was_mapped_in(segment, recorded));
        candidates.pop().filter(|_| candidates.is_empty())
    }
}

fn pages_of(segment: &Segment) -> impl Iterator<Item = Range<u64>> {
    let Range { start, end } = segment.file_range();
    PAGE_SIZES.into_iter().map(move |size| start / size * size..end.next_multiple_of(size))
}

fn was_mapped_in(segment: &Segment, recorded: &Recorded) -> bool {
    pages_of(segment).any(|pages| recorded.mappings.contains(&(pages.start, pages.end - pages.start)))
}

fn address_in(segment: &Segment, offset: u64) -> Option<u64> {
    offset.checked_sub(segment.offset).filter(|&at| at < segment.file_size).map(|at| segment.address + at)
}
