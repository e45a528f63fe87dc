//! The bytes of the output file.

use std::ops::Range;

use rayon::prelude::*;

/// Zeros that have not been written to cost neither time nor memory, so the buffer starts at an ample size.
pub(super) struct Buffer {
    bytes: Vec<u8>,
    /// Of the file so far.
    end: u64,
}

impl Buffer {
    pub fn new(capacity: u64) -> Buffer {
        Buffer { bytes: vec![0; capacity as usize], end: 0 }
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn extend_to(&mut self, end: u64) {
        self.end = self.end.max(end);
        if self.bytes.len() < self.end as usize {
            self.bytes.resize(self.end as usize, 0);
        }
    }

    pub fn get_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        self.extend_to(range.end);
        &mut self.bytes[range.start as usize..range.end as usize]
    }

    /// Most of the time of a large copy goes into page faults, which cores can take side by side.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        const CHUNK: usize = 1 << 20;
        let place = self.get_mut(offset..offset + bytes.len() as u64);
        if bytes.len() <= CHUNK {
            return place.copy_from_slice(bytes);
        }
        place
            .par_chunks_mut(CHUNK)
            .zip(bytes.par_chunks(CHUNK))
            .for_each(|(to, from)| to.copy_from_slice(from));
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.bytes.truncate(self.end as usize);
        self.bytes
    }
}
