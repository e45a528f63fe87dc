//! Finding the linker that the compiler would have run, had hotlink's folder not come first.

use std::env;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::name::{Flavor, LinkerName};
use crate::driver::files;

/// `triple` is that of the machine that the link is for.
pub fn namesake(name: LinkerName, triple: Option<&str>) -> Result<PathBuf> {
    // gcc lists its own tool folders in COMPILER_PATH; a cross gcc's GNU ld is there as plain `ld`.
    let in_toolchain = |name| in_folders("COMPILER_PATH", name);
    let in_path = |name: &str| in_folders("PATH", name);
    let anywhere = |name| in_toolchain(name).or_else(|| in_path(name));
    let LinkerName { whole, native, version, flavor } = name;
    // lld and mold serve every machine under one name.
    let universal = || anywhere(whole).or_else(|| anywhere(native));
    let found = match flavor {
        _ if native == "ld.wild" => universal().or_else(|| in_path("wild")),
        Flavor::Gnu => in_toolchain(whole)
            .or_else(|| in_path(&format!("{}-{whole}", triple?)))
            .or_else(|| in_path(whole)),
        _ if version.is_some() => universal(),
        Flavor::Mold => universal().or_else(|| in_path("mold")),
        // rustc puts the folder of its rust-lld on PATH.
        Flavor::Lld => universal().or_else(newest_lld).or_else(|| in_path("rust-lld")),
    };
    found.with_context(|| {
        format!("cannot find the linker {whole}; install it, or name a linker with --hotlink-linker=PATH")
    })
}

pub fn by_name(name: &Path) -> Result<PathBuf> {
    let is_bare = name.parent() == Some(Path::new(""));
    let path = if is_bare { in_folders("PATH", name) } else { name.is_file().then(|| name.into()) };
    let path = path.with_context(|| format!("--hotlink-linker: cannot find {}", name.display()))?;
    ensure!(
        !is_hotlink(&path),
        "--hotlink-linker: {} is hotlink itself; name lld, mold or ld",
        path.display()
    );
    Ok(path)
}

/// Debian's `lld-22` package has only `ld.lld-22`.
fn newest_lld() -> Option<PathBuf> {
    let files =
        folders("PATH").into_iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
    let version =
        |file: &fs::DirEntry| file.file_name().to_str()?.strip_prefix("ld.lld-")?.parse::<u32>().ok();
    let versions = files.filter_map(|file| Some((version(&file)?, file.path())));
    let (_, path) =
        versions.filter(|(_, path)| is_host(path)).min_by_key(|(version, _)| u32::MAX - version)?;
    Some(path)
}

fn in_folders(variable: &str, name: impl AsRef<Path>) -> Option<PathBuf> {
    folders(variable).into_iter().map(|folder| folder.join(&name)).find(|path| is_host(path))
}

fn folders(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map(|list| env::split_paths(&list).collect()).unwrap_or_default()
}

fn is_host(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0) && !is_hotlink(path)
}

/// This program under any name, or a link to another installation, which would call us back.
fn is_hotlink(path: &Path) -> bool {
    env::current_exe().is_ok_and(|program| files::is_same(&program, path))
        || fs::canonicalize(path).is_ok_and(|target| target.ends_with("hotlink"))
}
