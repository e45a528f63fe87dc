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

/// Sorts ranges, and joins those that touch.
pub fn merge<T: Ord + Copy>(ranges: &mut Vec<Range<T>>) {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
}

/// Sorted addresses, with a table that narrows a search to a few of them.
#[derive(Default)]
pub struct Starts {
    addresses: Vec<u64>,
    /// By stretch of `1 << shift` bytes from the first address on, how many come before it.
    counts: Vec<u32>,
    shift: u32,
}

impl Starts {
    pub fn new(addresses: Vec<u64>) -> Starts {
        let (Some(&first), Some(&last)) = (addresses.first(), addresses.last()) else {
            return Starts::default();
        };
        let shift = (last.saturating_sub(first) / addresses.len() as u64).max(1).ilog2();
        let mut counts = Vec::new();
        for (count, address) in (0..).zip(&addresses) {
            let stretch = ((*address).min(last).saturating_sub(first) >> shift) as usize;
            counts.resize(counts.len().max(stretch + 1), count);
        }
        counts.push(addresses.len() as u32);
        Starts { addresses, counts, shift }
    }

    /// The index of the last one that is not above `address`.
    pub fn last_up_to(&self, address: u64) -> Option<usize> {
        let stretch = (address.checked_sub(*self.addresses.first()?)? >> self.shift) as usize;
        let stretch = stretch.min(self.counts.len() - 2);
        let (start, end) = (self.counts[stretch] as usize, self.counts[stretch + 1] as usize);
        (start + self.addresses[start..end].partition_point(|&other| other <= address)).checked_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::Starts;

    #[test]
    fn the_table_finds_what_a_plain_search_does() {
        for seed in 0..500u64 {
            let draw = |index: u64| xxh3_64(&(seed << 32 | index).to_le_bytes()) >> (seed % 64);
            let mut addresses: Vec<u64> = (0..seed % 40).map(draw).collect();
            addresses.sort_unstable();
            let starts = Starts::new(addresses.clone());
            for near in (0..60).map(draw).chain([0]) {
                for address in [near.wrapping_sub(1), near, near.wrapping_add(1)] {
                    let expected = addresses.iter().rposition(|&start| start <= address);
                    assert_eq!(starts.last_up_to(address), expected, "{seed} {address}");
                }
            }
        }
    }
}
