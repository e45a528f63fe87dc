//! Finds the files that hold a binary.
//!
//! Packaging splits a binary into a stripped file, which has the code, and a debug file, which has the symbols and
//! the table of origins. Either may be renamed or moved. Both keep the build ID, so that is how they are known.

use std::ops::Deref;
use std::path::{Path, PathBuf};

use crate::elf::Section;
use crate::program::DebugFile;
use crate::{Error, Result};

/// `perf` keeps this much of a build ID.
const RECORDED_ID_SIZE: usize = 20;

/// A whole binary, a stripped one or a debug file. Until it is known which, only its sections are read.
pub struct ElfFile(pub DebugFile);

impl Deref for ElfFile {
    type Target = DebugFile;
    fn deref(&self) -> &DebugFile {
        &self.0
    }
}

impl ElfFile {
    pub fn open(path: &Path) -> Result<ElfFile> {
        DebugFile::open(path).map(ElfFile).map_err(Error::io(path))
    }

    /// Unless it is empty.
    pub fn section(&self, name: &str) -> Option<Section<'_>> {
        self.sections()?
            .into_iter()
            .find(|section| section.name == name.as_bytes() && !section.bytes.is_empty())
    }

    pub fn lacks_code(&self) -> bool {
        self.sections().is_some_and(|sections| !sections.is_empty() && !sections.iter().any(Section::is_code))
    }

    pub fn has_build_id(&self, wanted: &[u8]) -> bool {
        self.build_id().is_some_and(|id| is_same_id(id, wanted))
    }

    /// Its path and build ID, as the subject of a sentence.
    pub fn identity(&self) -> String {
        let id = self.build_id().map_or("no build ID".into(), |id| format!("build ID {}", hex(id)));
        format!("{}, which has {id},", self.path.display())
    }
}

pub fn is_same_id(one: &[u8], other: &[u8]) -> bool {
    let as_recorded =
        |id: &[u8]| -> [u8; RECORDED_ID_SIZE] { std::array::from_fn(|at| *id.get(at).unwrap_or(&0)) };
    as_recorded(one) == as_recorded(other)
}

/// The files with a build ID that are beside one of `near`, or in `perf`'s cache. In such a folder, the candidates
/// are the namesakes of `near`, the debug files, and their namesakes without the extension.
pub fn with_build_id<'a>(id: &'a [u8], near: &'a [&Path]) -> impl Iterator<Item = ElfFile> + 'a {
    let folders = near.iter().filter_map(|path| Some(std::path::absolute(path).ok()?.parent()?.to_owned()));
    let beside = folders.flat_map(move |folder| {
        let namesakes = near.iter().filter_map(|path| Some(folder.join(path.file_name()?))).collect();
        [namesakes, debug_files_in(&folder)].concat()
    });
    let (first, rest) = id.split_at(id.len().min(1));
    let by_id = Path::new(".build-id").join(hex(first)).join(hex(rest));
    let cache = std::env::home_dir().map(|home| home.join(".debug").join(by_id));
    let cached = cache.into_iter().flat_map(|folder| ["elf", "debug"].map(|name| folder.join(name)));
    let paths = beside.chain(cached);
    paths.filter_map(|path| ElfFile::open(&path).ok()).filter(move |file| file.has_build_id(id))
}

fn debug_files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = (folder.read_dir().into_iter().flatten().flatten())
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "debug" || extension == "dbg"))
        .flat_map(|path| [path.with_extension(""), path])
        .collect();
    paths.sort();
    paths
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
