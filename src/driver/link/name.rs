//! The names that linkers go by: `ld`, `ld.lld-22`, `aarch64-linux-gnu-ld.bfd` and so on.

use std::ffi::OsStr;
use std::path::Path;

/// The machines that hotlink serves: each one's GNU triple, and what linkers call it after `-m`.
pub const MACHINES: [(&str, &[&str]); 3] = [
    ("x86_64-linux-gnu", &["elf_x86_64", "elf_amd64"]),
    ("aarch64-linux-gnu", &["aarch64linux", "aarch64elf", "aarch64_elf64_le_vec"]),
    ("riscv64-linux-gnu", &["elf64lriscv", "elf64lriscv_lp64", "elf64lriscv_lp64f"]),
];

const STEMS: [(&str, Flavor); 5] = [
    ("ld", Flavor::Gnu),
    ("ld.bfd", Flavor::Gnu),
    ("ld.lld", Flavor::Lld),
    ("ld.mold", Flavor::Mold),
    ("ld.wild", Flavor::Gnu),
];

/// A compiler passes over a folder that lacks the name it wants, so the folder has names for releases to come.
const LLD_VERSIONS: std::ops::RangeInclusive<u32> = 11..=32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    Gnu,
    Lld,
    Mold,
}

impl Flavor {
    /// A linker of another name is driven as GNU ld is, which works for all.
    pub fn of(program: &Path) -> Self {
        match program.file_name().and_then(OsStr::to_str).unwrap_or_default() {
            name if name.contains("mold") => Flavor::Mold,
            name if name.contains("lld") => Flavor::Lld,
            _ => Flavor::Gnu,
        }
    }
}

/// `[TRIPLE-]STEM[-VERSION]`
#[derive(Clone, Copy)]
pub struct LinkerName<'a> {
    pub whole: &'a str,
    /// The same without the triple.
    pub native: &'a str,
    pub version: Option<&'a str>,
    pub flavor: Flavor,
}

impl<'a> LinkerName<'a> {
    pub fn parse(whole: &'a str) -> Option<Self> {
        let is_version = |text: &str| text.starts_with(|first: char| first.is_ascii_digit());
        let (unversioned, version) = match whole.rsplit_once('-') {
            Some((start, version)) if is_version(version) => (start, Some(version)),
            _ => (whole, None),
        };
        let start = unversioned.rfind('-').map_or(0, |dash| dash + 1);
        let &(_, flavor) = STEMS.iter().find(|(stem, _)| *stem == &unversioned[start..])?;
        Some(Self { whole, native: &whole[start..], version, flavor })
    }
}

/// The linkers that `hotlink linker-dir` stands in for. A link of any other such name works too.
pub fn usual_names() -> impl Iterator<Item = String> {
    let stems = STEMS.iter().map(|(stem, _)| stem.to_string());
    let cross = MACHINES.iter().flat_map(|(triple, _)| STEMS.map(|(stem, _)| format!("{triple}-{stem}")));
    stems.chain(cross).chain(LLD_VERSIONS.map(|version| format!("ld.lld-{version}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_a_name() {
        let name = LinkerName::parse("riscv64-unknown-linux-musl-ld.lld-19").unwrap();
        assert!(name.flavor == Flavor::Lld && (name.native, name.version) == ("ld.lld-19", Some("19")));
        assert!(usual_names().all(|name| LinkerName::parse(&name).is_some()));
        for other in ["hotlink", "hotlink-0.1", "old", "ld.gold", "llvm-bolt-22", "ld-hotlink"] {
            assert!(LinkerName::parse(other).is_none(), "{other}");
        }
    }
}
