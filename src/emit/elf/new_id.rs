//! The output's build ID. The linker's ID describes the image before the rewrite, so it is computed again.

use object::elf;
use rayon::prelude::*;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

pub(super) fn note(id: &[u8]) -> Vec<u8> {
    let mut note = [4, id.len() as u32, elf::NT_GNU_BUILD_ID.0].map(u32::to_le_bytes).concat();
    note.extend_from_slice(b"GNU\0");
    note.extend_from_slice(id);
    note
}

/// A digest of `len` bytes that does not depend on the number of threads.
pub(super) fn digest(file: &[u8], len: usize) -> Vec<u8> {
    let chunks: Vec<u8> =
        file.par_chunks(1 << 20).flat_map_iter(|chunk| xxh3_128(chunk).to_le_bytes()).collect();
    (0..).flat_map(|seed| xxh3_128_with_seed(&chunks, seed).to_le_bytes()).take(len).collect()
}
