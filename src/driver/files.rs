//! Reading images without copying them, and replacing files whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

pub const EXECUTABLE: u32 = 0o777;
pub const DATA: u32 = 0o666;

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

/// Whether `path` is something like `/dev/null`, which must be written to and not replaced.
pub fn is_special(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Gives `path` the new contents or leaves it as it was, even if the process is killed.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    if is_special(path) { fs::write(path, contents) } else { write_and_rename(path, contents, mode) }
        .with_context(|| format!("cannot write {}", path.display()))
}

fn write_and_rename(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let folder = folder_of(path);
    let mut temporary = tempfile::Builder::new();
    temporary.prefix(".hotlink");
    // A file that gets its name only when it is whole leaves nothing behind after a kill.
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    if let Ok(mut file) = rustix::fs::open(folder, flags, Mode::from(mode)).map(File::from) {
        file.write_all(contents)?;
        let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
        let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &unnamed, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        if let Ok(named) = temporary.make_in(folder, link) {
            return Ok(named.persist(path)?);
        }
    }
    // Network file systems have no such files.
    let mut file = temporary.permissions(fs::Permissions::from_mode(mode)).tempfile_in(folder)?;
    file.write_all(contents)?;
    Ok(file.into_temp_path().persist(path)?)
}
