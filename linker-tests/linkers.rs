//! Linkers that stand in for Debian's. `LINKERS` lists their paths.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::support::Host;

/// The compiler flags that choose a linker.
pub struct LinkerFlags {
    pub plain: Vec<String>,
    pub hosted: Vec<String>,
}

/// Whether tests with this host are wanted: all are, unless `LINKERS` asks for some.
pub fn is_wanted(host: Host, arch: &str) -> bool {
    env::var_os("LINKERS").is_none() || stand_in(host, arch).is_some()
}

/// A file's name tells its kind. GNU ld serves the one architecture that its name starts with.
fn stand_in(host: Host, arch: &str) -> Option<PathBuf> {
    let kind = |linker: &Path| {
        let name = linker.file_name()?.to_str()?;
        let others = [Host::Lld, Host::Mold].into_iter().find(|host| name.contains(host.name()));
        others.or(name.starts_with(arch).then_some(Host::Gnu))
    };
    env::var("LINKERS").ok()?.split_whitespace().map(PathBuf::from).find(|linker| kind(linker) == Some(host))
}

/// A compiler finds a stand-in through a symbolic link in `folder`.
pub fn flags(host: Host, arch: &str, folder: &Path) -> Result<LinkerFlags> {
    let Some(linker) = stand_in(host, arch) else {
        return Ok(LinkerFlags { plain: host.plain(), hosted: host.hosted() });
    };
    std::os::unix::fs::symlink(&linker, folder.join("ld"))?;
    let hosted = host.hosted().into_iter().filter(|flag| !flag.contains("--hotlink-linker"));
    Ok(LinkerFlags {
        plain: vec![format!("-B{}", folder.display())],
        hosted: hosted.chain([format!("-Wl,--hotlink-linker={}", linker.display())]).collect(),
    })
}
