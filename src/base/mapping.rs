//! Reads a large file without copying it.

use std::fs::File;
use std::io;
use std::path::Path;

use memmap2::Mmap;

pub fn map_file(path: &Path) -> io::Result<Mmap> {
    // The path may come from a file or a recording, and opening a device can block or have effects.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    // SAFETY: as every linker does, we rely on inputs staying unchanged while we run.
    unsafe { Mmap::map(&File::open(path)?) }
}
