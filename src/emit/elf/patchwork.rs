//! The output file as a list of writes.
//!
//! Most of it is the input's bytes, and a fresh page of memory costs more than copying one does. So the file is not
//! built in memory. It is put together a chunk at a time, in the cache, on its way to the disk.

use std::ops::Range;

pub(super) const CHUNK_SIZE: u64 = 1 << 20;

/// Bytes that nothing was written to are zeros.
#[derive(Default)]
pub struct Patchwork {
    /// For each chunk, what was written to it, in that order.
    chunks: Vec<Vec<Piece>>,
    stores: Vec<Vec<u8>>,
    /// The bytes of the writes that brought no store.
    loose: Vec<u8>,
    patterns: Vec<&'static [u8]>,
    len: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Input,
    Loose,
    Store(u32),
    /// It repeats without end.
    Pattern(u32),
}

struct Piece {
    /// In its chunk.
    place: Range<u32>,
    source: Source,
    /// In that source.
    start: u64,
}

impl Patchwork {
    pub(super) fn end(&self) -> u64 {
        self.len
    }

    pub(super) fn extend_to(&mut self, end: u64) {
        if end > self.len {
            self.len = end;
            self.chunks.resize_with(end.div_ceil(CHUNK_SIZE) as usize, Vec::new);
        }
    }

    pub(super) fn keep(&mut self, bytes: Vec<u8>) -> Source {
        self.stores.push(bytes);
        Source::Store(self.stores.len() as u32 - 1)
    }

    pub(super) fn repeat(&mut self, pattern: &'static [u8]) -> Source {
        self.patterns.push(pattern);
        Source::Pattern(self.patterns.len() as u32 - 1)
    }

    /// Puts a range of a source at `offset`.
    pub(super) fn copy(&mut self, mut offset: u64, source: Source, Range { mut start, end }: Range<u64>) {
        self.extend_to(offset + (end - start));
        while start < end {
            let first = offset % CHUNK_SIZE;
            let len = (end - start).min(CHUNK_SIZE - first);
            let place = first as u32..(first + len) as u32;
            self.chunks[(offset / CHUNK_SIZE) as usize].push(Piece { place, source, start });
            (offset, start) = (offset + len, start + len);
        }
    }

    pub(super) fn write(&mut self, offset: u64, bytes: &[u8]) {
        let start = self.loose.len() as u64;
        self.loose.extend_from_slice(bytes);
        self.copy(offset, Source::Loose, start..self.loose.len() as u64);
    }

    pub(super) fn write_owned(&mut self, offset: u64, bytes: Vec<u8>) {
        let (range, source) = (0..bytes.len() as u64, self.keep(bytes));
        self.copy(offset, source, range);
    }

    pub(super) fn clear(&mut self, offset: u64, len: u64) {
        let zeros = self.repeat(&[0]);
        self.copy(offset, zeros, 0..len);
    }

    /// Puts what was written from `offset` on into `zeros`.
    pub(super) fn read(&self, input: &[u8], offset: u64, zeros: &mut [u8]) {
        let end = offset + zeros.len() as u64;
        for chunk in offset / CHUNK_SIZE..end.div_ceil(CHUNK_SIZE) {
            for piece in self.chunks.get(chunk as usize).into_iter().flatten() {
                let [first, last] =
                    [piece.place.start, piece.place.end].map(|at| chunk * CHUNK_SIZE + u64::from(at));
                let shared = first.max(offset)..last.min(end);
                if !shared.is_empty() {
                    let place = &mut zeros[(shared.start - offset) as usize..(shared.end - offset) as usize];
                    self.fetch(input, piece.source, (piece.start + (shared.start - first)) as usize, place);
                }
            }
        }
    }

    fn fetch(&self, input: &[u8], source: Source, start: usize, place: &mut [u8]) {
        let bytes = match source {
            Source::Input => input,
            Source::Loose => &self.loose,
            Source::Store(index) => &self.stores[index as usize],
            Source::Pattern(index) => return fill(place, self.patterns[index as usize], start),
        };
        place.copy_from_slice(&bytes[start..][..place.len()]);
    }
}

fn fill(place: &mut [u8], pattern: &[u8], start: usize) {
    if let &[byte] = pattern {
        return place.fill(byte);
    }
    let mut filled = pattern.len().min(place.len());
    for (index, byte) in (start..).zip(&mut place[..filled]) {
        *byte = pattern[index % pattern.len()];
    }
    while filled < place.len() {
        let more = filled.min(place.len() - filled);
        place.copy_within(..more, filled);
        filled += more;
    }
}

#[cfg(test)]
mod tests {
    use super::{CHUNK_SIZE, Patchwork, Source};
    use crate::base::random;

    #[test]
    fn reads_as_a_buffer_with_the_same_writes_does() {
        const PATTERN: &[u8] = b"trap";
        let input: Vec<u8> = (0..400).map(|index| random(0, index, 0) as u8).collect();
        for seed in 0..50 {
            // Everything happens around the border of two chunks.
            let (base, mut plain, mut patchwork) = (CHUNK_SIZE - 300, [0; 800], Patchwork::default());
            for turn in 0..20 {
                let draw = |purpose, bound| (random(seed, turn, purpose) % bound) as usize;
                let (at, start, len) = (draw(0, 600), draw(1, 200), draw(2, 200));
                let (offset, range) = (base + at as u64, start as u64..(start + len) as u64);
                let mut bytes = input[start..][..len].to_vec();
                match draw(3, 4) {
                    0 => patchwork.copy(offset, Source::Input, range),
                    1 => patchwork.write(offset, &bytes),
                    2 => patchwork.write_owned(offset, bytes.clone()),
                    _ => {
                        let source = patchwork.repeat(PATTERN);
                        patchwork.copy(offset, source, range);
                        bytes = PATTERN.iter().copied().cycle().skip(start).take(len).collect();
                    }
                }
                plain[at..][..len].copy_from_slice(&bytes);

                let (from, mut read) = (draw(4, 400), vec![0; draw(5, 400)]);
                patchwork.read(&input, base + from as u64, &mut read);
                assert_eq!(read, plain[from..][..read.len()], "{seed} {turn}");
            }
        }
    }
}
