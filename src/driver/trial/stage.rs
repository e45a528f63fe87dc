//! Where a command finds the version of a file that is being tried.
//!
//! Every run gets a fresh copy. The pages that hold a file in the kernel's cache decide which of its lines
//! collide in the processor's, so one of two equal files can be faster for as long as both stay cached. Fresh
//! copies turn that bias into noise. They also keep the original out of the command's reach.

use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use anyhow::{Context, Result};

use super::kernel;
use crate::driver::files;
use crate::driver::interrupt::Temporary;
use crate::driver::messages::warn;

pub struct Stage {
    /// As the user named it, but absolute. Some programs act by the name of a link to them.
    original: PathBuf,
    /// Two, so that two versions can run at once.
    copies: [PathBuf; 2],
    is_in_place: bool,
    scratch: Temporary,
}

impl Stage {
    /// Commands see the copy at the original's own path. Containers often forbid that, and get [`Self::aside`].
    pub fn in_place(original: &Path) -> Result<Self> {
        let mut probe = Command::new(std::env::current_exe()?);
        kernel::cover(probe.arg("--version").stdout(Stdio::null()), original, original)?;
        if let Err(cause) = probe.status() {
            warn(&format!(
                "cannot test {} in place, since this system allows no mount namespace ({cause}); only {{}} leads \
                 to the file under test",
                original.display()
            ));
            return Self::aside(original);
        }
        Self::new(original, true, |folder| Ok(folder.into()))
    }

    /// The copy has a path of its own, among links to everything around the original.
    pub fn aside(original: &Path) -> Result<Self> {
        Self::new(original, false, |folder| mirror(original, folder))
    }

    /// The copy has the path that the user chose.
    pub fn at(original: &Path, copy: &Path) -> Result<Self> {
        Self::new(original, false, |_| std::path::absolute(copy))
    }

    fn new(original: &Path, is_in_place: bool, place: impl Fn(&Path) -> io::Result<PathBuf>) -> Result<Self> {
        let scratch = Temporary::folder()?;
        let copy =
            |name| place(&scratch.join(name)).with_context(|| format!("cannot write {}", scratch.display()));
        let copies = [copy("0")?, copy("1")?];
        Ok(Stage { original: std::path::absolute(original)?, copies, is_in_place, scratch })
    }

    /// A folder that lasts as long as the stage.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub fn is_original(&self, path: &Path) -> bool {
        files::is_same(path, &self.original)
    }

    /// The path by which a command reaches the copy in `slot`, given one by which it would reach the original.
    pub(super) fn path_for(&self, slot: usize, original: Option<&Path>) -> io::Result<PathBuf> {
        std::path::absolute(if self.is_in_place {
            original.unwrap_or(&self.original)
        } else {
            &self.copies[slot]
        })
    }

    /// Writes a fresh copy for `command`, and returns its real path.
    pub(super) fn set(&self, slot: usize, contents: &[u8], command: &mut Command) -> Result<&Path> {
        let copy = &self.copies[slot];
        if self.is_in_place {
            kernel::cover(command, &self.original, copy)?;
        }
        // ext4 starts writing a file to disk when it is renamed over another, which would disturb the run.
        if copy.is_file() {
            fs::remove_file(copy).with_context(|| format!("cannot write {}", copy.display()))?;
        }
        files::replace(copy, contents, fs::metadata(&self.original)?.mode() & 0o777 | 0o700)?;
        Ok(copy)
    }
}

/// Rebuilds the folders from `/` down to `original` under `root`, with links to all else that they hold, so that
/// a path like `$ORIGIN/../lib` still leads somewhere. Returns the place of `original`, which is left empty.
fn mirror(original: &Path, root: &Path) -> io::Result<PathBuf> {
    let path = original.canonicalize()?.with_file_name(original.file_name().unwrap_or_default());
    let (mut real, mut mirrored) = (PathBuf::from("/"), root.to_owned());
    for name in path.iter().skip(1) {
        fs::create_dir(&mirrored)?;
        // A folder may let us pass and not list it.
        for entry in fs::read_dir(&real).into_iter().flatten().flatten() {
            if entry.file_name() != name {
                symlink(entry.path(), mirrored.join(entry.file_name()))?;
            }
        }
        real.push(name);
        mirrored.push(name);
    }
    Ok(mirrored)
}
