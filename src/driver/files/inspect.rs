//! Reading a file, and finding out what a path stands for.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;

pub const STANDARD_OUTPUT: &str = "/dev/stdout";

pub fn map(path: &Path) -> Result<Mmap> {
    let context = || format!("cannot read {}", path.display());
    ensure!(fs::metadata(path).with_context(context)?.is_file(), "{} is not a regular file", path.display());
    File::open(path).and_then(|file| map_file(&file)).with_context(context)
}

pub fn map_file(file: &File) -> io::Result<Mmap> {
    // SAFETY: as every linker does, we rely on inputs staying unchanged while we run. Our own outputs
    // are renamed into place, so rewriting a file onto itself does not touch the mapped one.
    unsafe { Mmap::map(file) }
}

/// Whether `path` is a device, a pipe or an open descriptor, which must be written to and not replaced.
pub fn is_special(path: &Path) -> bool {
    [STANDARD_OUTPUT, "/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|start| path.starts_with(start))
        || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
}

/// Whether `path` holds an ELF file, an archive or LLVM bitcode.
pub fn is_compiled(path: &Path) -> bool {
    let mut start = [0; 4];
    !is_special(path)
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && [b"\x7fELF", b"!<ar", b"!<th", b"BC\xc0\xde"].contains(&&start)
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether two paths lead to one file, through any links. The file need not exist yet.
pub fn is_same(one: &Path, other: &Path) -> bool {
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// Fails if writing one of `written` would destroy one of `read`, or another of `written`.
pub fn refuse_overwriting(written: &[impl AsRef<Path>], read: &[impl AsRef<Path>]) -> Result<()> {
    let mut taken = foldhash::HashMap::default();
    for path in written.iter().map(AsRef::as_ref).filter(|path| !is_special(path)) {
        if let Some(other) = identity(path).and_then(|identity| taken.insert(identity, path)) {
            bail!("the outputs {} and {} are one file; choose another name", other.display(), path.display());
        }
    }
    // Nothing is lost by a new name, so most links need not look at their inputs.
    taken.retain(|identity, _| matches!(identity, Identity::File { .. }));
    for input in read.iter().map(AsRef::as_ref).take_while(|_| !taken.is_empty()) {
        if let Some(path) = identity(input).and_then(|identity| taken.get(&identity)) {
            let (path, input) = (path.display(), input.display());
            bail!("writing {path} would overwrite the input {input}; choose another name");
        }
    }
    Ok(())
}

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    File { device: u64, inode: u64 },
    Unborn(PathBuf),
}

fn identity(path: &Path) -> Option<Identity> {
    match fs::metadata(path) {
        Ok(file) => Some(Identity::File { device: file.dev(), inode: file.ino() }),
        Err(_) => {
            let path = link_target(path);
            Some(Identity::Unborn(folder_of(&path).canonicalize().ok()?.join(path.file_name()?)))
        }
    }
}

/// The file that opening `path` would write to, even if it does not exist yet.
pub(super) fn link_target(path: &Path) -> PathBuf {
    const LONGEST_CHAIN: usize = 40;
    let follow = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    std::iter::successors(Some(path.into()), follow).take(LONGEST_CHAIN).last().unwrap_or_default()
}
