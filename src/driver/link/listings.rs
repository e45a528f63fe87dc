//! The files in which a host describes its output: the map, the dependency file and the import library.
//!
//! What the host says in them is true of its own image only. So it writes drafts, which are amended after the
//! rewrite, and replace the old files together with the output.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::host::rename;
use super::image::Image;
use super::line::LinkLine;
use super::scratch::Scratch;
use super::{dependency_file, import_library, map};
use crate::Output;
use crate::driver::files;
use crate::elf;
use crate::emit::OutputFile;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Map,
    Dependencies,
    ImportLibrary,
}

struct Listing<'a> {
    kind: Kind,
    option: &'static str,
    destination: &'a Path,
    draft: PathBuf,
}

pub struct Listings<'a> {
    line: &'a LinkLine,
    scratch: &'a Scratch,
    wanted: Vec<Listing<'a>>,
}

impl<'a> Listings<'a> {
    pub fn new(line: &'a LinkLine, scratch: &'a Scratch) -> Result<Self> {
        let mut wanted = Vec::new();
        for (kind, option, destination) in [
            (Kind::Map, "--Map", &line.map),
            (Kind::Dependencies, "--dependency-file", &line.dependency_file),
            (Kind::ImportLibrary, "--out-implib", &line.import_library),
        ] {
            if let Some(destination) = destination {
                wanted.push(Listing { kind, option, destination, draft: scratch.path(&option[2..])? });
            }
        }
        Ok(Self { line, scratch, wanted })
    }

    pub fn destinations(&self) -> impl Iterator<Item = &'a Path> {
        self.wanted.iter().map(|listing| listing.destination)
    }

    /// They follow the user's own, and so override those.
    pub fn arguments(&self) -> impl Iterator<Item = OsString> {
        (self.wanted.iter())
            .map(|listing| [listing.option.as_ref(), listing.draft.as_os_str()].join(OsStr::new("=")))
    }

    /// The map of a link that failed helps to find out why.
    pub fn salvage_map(&self) -> Result<()> {
        let map = self.wanted.iter().find(|listing| listing.kind == Kind::Map && listing.draft.exists());
        map.map_or(Ok(()), |map| files::replace(map.destination, &fs::read(&map.draft)?, files::DATA))
    }

    /// The contents of each destination, once `image` has become `output`.
    pub fn amend(&self, image: &Image, output: &Output<OutputFile>) -> Result<Vec<(&'a Path, Vec<u8>)>> {
        let amend = |listing: &Listing<'a>| {
            let draft = fs::read(&listing.draft)
                .with_context(|| format!("the linker wrote nothing for {}", listing.option))?;
            let before = || elf::Image::parse(image.bytes());
            let scratch = self.scratch.folder().unwrap_or(&listing.draft);
            let contents = match listing.kind {
                Kind::Map => {
                    let draft =
                        rename(&self.with_real_name(&draft, &image.name), scratch, Path::new(map::OURS));
                    let after = elf::Image::parse(output.image.bytes())?;
                    map::amend(&draft, &before()?, &after, &output.symbols, self.line.keeps_names_mangled)
                }
                Kind::Dependencies => {
                    let rules = dependency_file::without_files_in(&draft, scratch)?;
                    dependency_file::amend(&rules, &image.name, &self.line.output, &output.dependencies)?
                }
                Kind::ImportLibrary => import_library::amend(draft, &before()?, &output.symbols)?,
            };
            Ok((listing.destination, contents))
        };
        self.wanted.iter().map(amend).collect()
    }

    fn with_real_name(&self, map: &[u8], host_name: &Path) -> Vec<u8> {
        if host_name != OsStr::new("-") {
            return rename(map, host_name, &self.line.output);
        }
        // lld names the objects that LTO makes after its output.
        let mut real = self.line.output.file_name().unwrap_or_default().to_owned();
        real.push(".lto.");
        rename(map, Path::new("-.lto."), real.as_ref())
    }
}
