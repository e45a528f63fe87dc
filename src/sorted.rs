//! Searches in slices that are sorted by address.

use std::ops::Range;

/// The items whose address lies in a range.
pub fn starting_in<'a, T>(items: &'a [T], range: &Range<u64>, address: impl Fn(&T) -> u64) -> &'a [T] {
    let rest = &items[items.partition_point(|item| address(item) < range.start)..];
    &rest[..rest.iter().take_while(|item| address(item) < range.end).count()]
}

/// The items whose extent overlaps a range. The extents must not overlap each other.
pub fn overlapping<'a, T>(items: &'a [T], range: &Range<u64>, extent: impl Fn(&T) -> &Range<u64>) -> &'a [T] {
    let rest = &items[items.partition_point(|item| extent(item).end <= range.start)..];
    &rest[..rest.iter().take_while(|item| extent(item).start < range.end).count()]
}
