//! Replacing files whole. Each is written beside its destination, and renamed once all are complete.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, XattrFlags};

use super::inspect::{STANDARD_OUTPUT, folder_of, is_same, is_special, link_target};
use crate::driver::interrupt::{self, Temporary};
use crate::emit::OutputFile;

pub const EXECUTABLE: u32 = 0o777;
pub const DATA: u32 = 0o666;
const PRIVATE: u32 = 0o600;

pub trait Contents {
    fn bytes(&self) -> &[u8];

    /// Fills an empty regular file.
    fn write_to(&self, mut file: &File) -> io::Result<()> {
        file.write_all(self.bytes())
    }
}

impl<T: AsRef<[u8]>> Contents for T {
    fn bytes(&self) -> &[u8] {
        self.as_ref()
    }
}

impl Contents for OutputFile<'_> {
    fn bytes(&self) -> &[u8] {
        self.bytes()
    }

    fn write_to(&self, file: &File) -> io::Result<()> {
        self.write_to(file)
    }
}

/// Gives `path` the new contents or leaves it as it was, even if the process is killed.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let mut batch = Batch::default();
    batch.add(path, &contents, mode)?;
    batch.commit()
}

/// Files that belong together, such as a program and its split DWARF. Dropping it changes none of them.
#[derive(Default)]
pub struct Batch(Vec<(Temporary, PathBuf)>);

impl Batch {
    /// As with a linker, a program takes the place of a symbolic link, and data is written through one.
    pub fn add(&mut self, path: &Path, contents: &impl Contents, mode: u32) -> Result<()> {
        let target = if mode == DATA { link_target(path) } else { path.into() };
        self.stage(path, target, mode, contents, |_| Ok(()))
    }

    /// Adds a new version of the program `original`, which nobody may use who could not use that.
    pub fn add_version_of(&mut self, original: &Path, path: &Path, contents: &impl Contents) -> Result<()> {
        let old = File::open(original).with_context(|| format!("cannot read {}", original.display()))?;
        if !is_same(original, path) {
            let readers = old.metadata()?.mode() & 0o444;
            return self.add(path, contents, readers | readers >> 1 | readers >> 2);
        }
        // A link that was named as the input stays a link. Any other link to the input gives way.
        let inode = |path: &Path| path.symlink_metadata().map(|file| file.ino()).ok();
        let target = if inode(original) == inode(path) { link_target(path) } else { path.into() };
        self.stage(path, target, PRIVATE, contents, |new| copy_attributes(&old, new))
    }

    pub fn commit(self) -> Result<()> {
        interrupt::defer(|| {
            self.0.iter().try_for_each(|(staged, path)| {
                fs::create_dir_all(folder_of(path))
                    .and_then(|()| fs::rename(&**staged, path))
                    .with_context(|| cannot_write(path))
            })
        })
    }

    /// Like [`Self::add`], for data whose folder is made if it is missing.
    pub fn add_with_folder(&mut self, path: &Path, contents: &[u8]) -> Result<()> {
        let folder = folder_of(path);
        if folder.exists() {
            return self.add(path, &contents, DATA);
        }
        let nearest = folder.ancestors().find(|made| made.exists()).unwrap_or(Path::new("."));
        let staged = write_in(nearest, DATA, |mut file| file.write_all(contents));
        self.0.push((staged.with_context(|| cannot_write(path))?, path.into()));
        Ok(())
    }

    fn stage(
        &mut self,
        path: &Path,
        target: PathBuf,
        mode: u32,
        contents: &impl Contents,
        finish: impl Fn(&File) -> io::Result<()>,
    ) -> Result<()> {
        if path == STANDARD_OUTPUT {
            io::stdout().write_all(contents.bytes())
        } else if is_special(path) {
            fs::write(path, contents.bytes())
        } else {
            write_in(folder_of(&target), mode, |file| contents.write_to(file).and_then(|()| finish(file)))
                .map(|staged| self.0.push((staged, target)))
        }
        .with_context(|| cannot_write(path))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn write_in(folder: &Path, mode: u32, fill: impl Fn(&File) -> io::Result<()>) -> io::Result<Temporary> {
    let mut names = tempfile::Builder::new();
    names.prefix(".hotlink").disable_cleanup(true);
    // A file that gets its name only when it is whole leaves nothing behind, even after SIGKILL.
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    if let Ok(file) = rustix::fs::open(folder, flags, Mode::from(mode)).map(File::from) {
        fill(&file)?;
        let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
        let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &unnamed, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        if let Ok(named) = Temporary::new(|| Ok(names.make_in(folder, link)?.path().into())) {
            return Ok(named);
        }
    }
    // Network file systems have no such files.
    names.permissions(Permissions::from_mode(mode));
    let named = Temporary::new(|| Ok(names.tempfile_in(folder)?.path().into()))?;
    fill(&File::options().write(true).open(&*named)?)?;
    Ok(named)
}

/// The owner, the mode, and the extended attributes that hold access lists and capabilities. Only root may
/// copy all of them; what cannot be copied is left out in a way that grants nothing new.
fn copy_attributes(old: &File, new: &File) -> io::Result<()> {
    const SET_USER: u32 = 0o4000;
    const SET_GROUP: u32 = 0o2000;
    const LONGEST_ATTRIBUTE: usize = 1 << 16;
    let metadata = old.metadata()?;
    let mut mode = metadata.mode();
    if fchown(new, None, Some(metadata.gid())).is_err() {
        mode &= !SET_GROUP & (!0o070 | mode << 3);
    }
    if fchown(new, Some(metadata.uid()), None).is_err() {
        mode &= !SET_USER;
    }
    let (mut names, mut value) = (vec![0; LONGEST_ATTRIBUTE], vec![0; LONGEST_ATTRIBUTE]);
    let length = rustix::fs::flistxattr(old, &mut names[..]).unwrap_or(0);
    for name in names[..length].split(|&byte| byte == 0) {
        if let Ok(length) = rustix::fs::fgetxattr(old, name, &mut value[..]) {
            let _ = rustix::fs::fsetxattr(new, name, &value[..length], XattrFlags::empty());
        }
    }
    new.set_permissions(Permissions::from_mode(mode))
}
