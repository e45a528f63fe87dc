//! The finished output, until its bytes are asked for.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, OnceLock};

use rayon::ThreadPool;
use rayon::prelude::*;

use super::new_id::{self, ChunkHash};
use super::patchwork::{CHUNK_SIZE, Patchwork};

/// A file that is complete but for its build ID, which is a digest of all the rest.
pub struct Blueprint {
    pub(super) patchwork: Patchwork,
    pub(super) build_id: Option<Range<u64>>,
}

pub struct OutputFile<'a> {
    blueprint: Blueprint,
    input: &'a [u8],
    threads: Arc<ThreadPool>,
    /// Once they have been looked at, as by the verifier, these very bytes are the ones that are written.
    bytes: OnceLock<Vec<u8>>,
}

impl<'a> OutputFile<'a> {
    pub fn new(blueprint: Blueprint, input: &'a [u8], threads: Arc<ThreadPool>) -> Self {
        OutputFile { blueprint, input, threads, bytes: OnceLock::new() }
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes.get_or_init(|| self.assemble())
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.bytes.take().unwrap_or_else(|| self.assemble())
    }

    /// `file` must be an empty regular file.
    pub fn write_to(&self, mut file: &File) -> io::Result<()> {
        if let Some(bytes) = self.bytes.get() {
            return file.write_all(bytes);
        }
        let end = self.blueprint.patchwork.end();
        // The kernel lets one thread write to a file at a time, and the others would spin.
        let turn = Mutex::new(());
        let write_chunk = |chunk: &mut Vec<u8>, index: u64| {
            let offset = index * CHUNK_SIZE;
            chunk.clear();
            chunk.resize((end - offset).min(CHUNK_SIZE) as usize, 0);
            let hash = self.fill(offset, chunk);
            let _turn = turn.lock();
            file.write_all_at(chunk, offset).map(|()| hash)
        };
        let chunks = (0..end.div_ceil(CHUNK_SIZE)).into_par_iter();
        let hashes: io::Result<Vec<_>> =
            self.threads.install(|| chunks.map_init(Vec::new, write_chunk).collect());
        self.build_id(&hashes?).map_or(Ok(()), |(offset, id)| file.write_all_at(&id, offset))
    }

    fn assemble(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.blueprint.patchwork.end() as usize];
        let chunks = bytes.par_chunks_mut(CHUNK_SIZE as usize).enumerate();
        let fill = |(index, chunk)| self.fill(index as u64 * CHUNK_SIZE, chunk);
        let hashes: Vec<_> = self.threads.install(|| chunks.map(fill).collect());
        if let Some((offset, id)) = self.build_id(&hashes) {
            bytes[offset as usize..][..id.len()].copy_from_slice(&id);
        }
        bytes
    }

    fn fill(&self, offset: u64, zeros: &mut [u8]) -> ChunkHash {
        self.blueprint.patchwork.read(self.input, offset, zeros);
        new_id::hash(zeros)
    }

    fn build_id(&self, hashes: &[ChunkHash]) -> Option<(u64, Vec<u8>)> {
        let Range { start, end } = self.blueprint.build_id.clone()?;
        Some((start, new_id::digest(hashes, (end - start) as usize)))
    }
}
