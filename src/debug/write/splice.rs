//! Replaces parts of a section and shifts the rest.

use std::ops::Range;

pub struct Splice {
    /// In order: a part, its replacement, and where that ends in the output.
    parts: Vec<(Range<usize>, Vec<u8>, usize)>,
    /// Where each replacement starts in the output, in the order in which they were given.
    pub starts: Vec<usize>,
}

impl Splice {
    /// A part that overlaps an earlier one starts where that ends.
    pub fn new(replacements: impl IntoIterator<Item = (Range<usize>, Vec<u8>)>) -> Splice {
        let mut replacements: Vec<_> = replacements.into_iter().enumerate().collect();
        replacements.sort_by_key(|(_, (range, _))| range.start);
        let (mut starts, mut old_end, mut new_end) = (vec![0; replacements.len()], 0, 0);
        let place = |(index, (range, bytes)): (usize, (Range<usize>, Vec<u8>))| {
            let range = range.start.max(old_end)..range.end.max(old_end);
            starts[index] = new_end + range.start - old_end;
            (old_end, new_end) = (range.end, starts[index] + bytes.len());
            (range, bytes, new_end)
        };
        Splice { parts: replacements.into_iter().map(place).collect(), starts }
    }

    /// The new value of an offset. One within a replaced part keeps its distance from the start of that.
    pub fn follow(&self, offset: u64) -> u64 {
        let before = &self.parts[..self.parts.partition_point(|(range, ..)| range.end as u64 <= offset)];
        before.last().map_or(offset, |(range, _, end)| (offset - range.end as u64).wrapping_add(*end as u64))
    }

    /// Returns the new section, and gives up the replacements. Offsets can still be followed.
    pub fn apply(&mut self, section: &[u8]) -> Vec<u8> {
        let (mut output, mut copied) = (Vec::with_capacity(self.follow(section.len() as u64) as usize), 0);
        for (range, bytes, _) in &mut self.parts {
            output.extend_from_slice(&section[copied..range.start]);
            output.extend(std::mem::take(bytes));
            copied = range.end;
        }
        output.extend_from_slice(&section[copied..]);
        output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_splice_moves_offsets_with_their_bytes() {
        let mut splice = Splice::new([(6..6, b"++".into()), (1..4, b"X".into()), (2..3, b"Y".into())]);
        assert_eq!(splice.apply(b"abcdefg"), b"aXYef++g");
        assert_eq!([0, 1, 4, 5, 6].map(|offset| splice.follow(offset)), [0, 1, 3, 4, 7]);
        assert_eq!(splice.starts, [5, 1, 2]);
    }
}
