//! The output's build ID. The linker's ID describes the image before the rewrite, so it is computed again.

use object::elf;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

pub(super) type ChunkHash = [u8; 16];

pub(super) fn note(id: &[u8]) -> Vec<u8> {
    let mut note = [4, id.len() as u32, elf::NT_GNU_BUILD_ID.0].map(u32::to_le_bytes).concat();
    note.extend_from_slice(b"GNU\0");
    note.extend_from_slice(id);
    note
}

pub(super) fn hash(chunk: &[u8]) -> ChunkHash {
    xxh3_128(chunk).to_le_bytes()
}

/// A digest of `len` bytes. Chunks have one size, so it does not depend on the number of threads.
pub(super) fn digest(chunks: &[ChunkHash], len: usize) -> Vec<u8> {
    (0..).flat_map(|seed| xxh3_128_with_seed(chunks.as_flattened(), seed).to_le_bytes()).take(len).collect()
}
