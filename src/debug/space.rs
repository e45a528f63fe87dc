//! Two ways to put tables that grew back into their section without leaving the old ones behind.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use crate::base::sorted::merge;

/// Replaces parts of a section and shifts the rest. For sections whose references are all known.
pub struct Splice {
    /// In order: a part, its replacement, and where that ends in the output.
    parts: Vec<(Range<usize>, Vec<u8>, usize)>,
}

impl Splice {
    /// Of parts that overlap, the first counts.
    pub fn new(mut replacements: Vec<(Range<usize>, Vec<u8>)>) -> Splice {
        replacements.sort_by_key(|(range, _)| range.start);
        replacements.dedup_by(|(next, _), (kept, _)| next.start < kept.end);
        let (mut old_end, mut new_end) = (0, 0);
        let place = |(range, bytes): (Range<usize>, Vec<u8>)| {
            new_end += range.start - std::mem::replace(&mut old_end, range.end) + bytes.len();
            (range, bytes, new_end)
        };
        Splice { parts: replacements.into_iter().map(place).collect() }
    }

    pub fn removing(mut parts: Vec<Range<usize>>) -> Splice {
        merge(&mut parts);
        Splice::new(parts.into_iter().map(|part| (part, Vec::new())).collect())
    }

    /// The new value of an offset. One within a replaced part keeps its distance from the start of that.
    pub fn follow(&self, offset: u64) -> u64 {
        let before = &self.parts[..self.parts.partition_point(|(range, ..)| range.end as u64 <= offset)];
        before.last().map_or(offset, |(range, _, end)| (offset - range.end as u64).wrapping_add(*end as u64))
    }

    /// The new section, unless it is the old one.
    pub fn apply(&self, section: &[u8]) -> Option<Vec<u8>> {
        let (last, _, end) = self.parts.last()?;
        let (mut output, mut copied) = (Vec::with_capacity(end + section.len() - last.end), 0);
        for (range, bytes, _) in &self.parts {
            output.extend_from_slice(&section[copied..range.start]);
            output.extend_from_slice(bytes);
            copied = range.end;
        }
        output.extend_from_slice(&section[copied..]);
        Some(output)
    }
}

/// Room for any section's filler.
const SMALLEST_GAP: usize = 64;

/// Puts new tables where old ones were, or else at the end; nothing else moves. Gaps get a `filler` that
/// readers can step over. Returns the section and each table's offset.
pub fn pack(
    mut section: Vec<u8>,
    mut freed: Vec<Range<usize>>,
    tables: &[&[u8]],
    filler: impl Fn(&mut [u8]),
) -> (Vec<u8>, Vec<usize>) {
    merge(&mut freed);
    let end = freed.pop_if(|last| last.end == section.len()).map_or(section.len(), |last| last.start);
    let mut gaps: BTreeSet<(usize, usize)> =
        freed.iter().map(|gap| (gap.len(), gap.start)).filter(|&(len, _)| len >= SMALLEST_GAP).collect();
    section.truncate(end);
    section.reserve_exact(tables.iter().map(|table| table.len()).sum());

    let mut order: Vec<usize> = (0..tables.len()).filter(|&index| !tables[index].is_empty()).collect();
    order.sort_by_key(|&index| Reverse(tables[index].len()));
    let mut offsets = vec![0; tables.len()];
    for index in order {
        let table = tables[index];
        let exact = gaps.range((table.len(), 0)..(table.len() + 1, 0)).next();
        match exact.or_else(|| gaps.range((table.len() + SMALLEST_GAP, 0)..).next()).copied() {
            Some((len, start)) => {
                gaps.remove(&(len, start));
                gaps.extend((len > table.len()).then_some((len - table.len(), start + table.len())));
                section[start..][..table.len()].copy_from_slice(table);
                offsets[index] = start;
            }
            None => {
                offsets[index] = section.len();
                section.extend_from_slice(table);
            }
        }
    }
    for (len, start) in gaps {
        section[start..][..len].fill(0);
        filler(&mut section[start..][..len]);
    }
    (section, offsets)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_splice_moves_offsets_with_their_bytes() {
        let splice = Splice::new(vec![(6..6, b"++".into()), (1..4, b"X".into())]);
        assert_eq!([0, 1, 4, 5, 6].map(|offset| splice.follow(offset)), [0, 1, 2, 3, 6]);
        assert_eq!(splice.apply(b"abcdefg").unwrap(), b"aXef++g");
    }

    #[test]
    fn packing_reuses_gaps_and_moves_nothing_else() {
        let freed = vec![100..200, 10..100, 290..300];
        let (output, offsets) = pack(vec![1; 300], freed, &[&[2; 100], &[3; 180]], |gap| gap[0] = 9);
        assert_eq!(offsets, [10, 290]);
        assert_eq!(output, [&[1; 10][..], &[2; 100], &[9], &[0; 89], &[1; 90], &[3; 180]].concat());
    }
}
