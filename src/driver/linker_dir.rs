//! `hotlink linker-dir`: a folder of links to this program, for a compiler's `-B` or for `PATH`.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{files, link};

fn names() -> impl Iterator<Item = String> {
    link::usual_names().chain(["llvm-bolt", "perf2bolt", "merge-fdata"].map(String::from))
}

/// The folder that `scripts/install` made, or else one in the user's cache.
pub fn find() -> Result<PathBuf> {
    let program = env::current_exe()?.canonicalize()?;
    let installed = files::folder_of(files::folder_of(&program)).join("libexec/hotlink");
    if is_complete(&installed, &program) {
        return Ok(installed);
    }
    let name = format!("hotlink-{:016x}", xxhash_rust::xxh3::xxh3_64(program.as_os_str().as_bytes()));
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|cache| cache.is_absolute());
    if let Some(cache) = cache.or_else(|| Some(env::home_dir()?.join(".cache")))
        && let Ok(folder) = make(cache.join(&name), &program)
    {
        return Ok(folder);
    }
    // Build sandboxes and service accounts often have no home to write in.
    let folder = env::temp_dir().join(format!("{name}-{}", rustix::process::geteuid().as_raw()));
    make(folder.clone(), &program)
        .with_context(|| format!("cannot make {}; set XDG_CACHE_HOME to a writable folder", folder.display()))
}

fn make(folder: PathBuf, program: &Path) -> Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o755).create(&folder)?;
    // Whoever can write here chooses the linker.
    let owner = fs::symlink_metadata(&folder)?.uid();
    ensure!(owner == rustix::process::geteuid().as_raw(), "it belongs to another user");
    for name in names() {
        match symlink(program, folder.join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
    }
    ensure!(is_complete(&folder, program), "it holds links to another program");
    Ok(folder)
}

fn is_complete(folder: &Path, program: &Path) -> bool {
    names().all(|name| folder.join(name).canonicalize().is_ok_and(|target| target == program))
}
