//! Finds the separate debug file of a stripped file, where gdb would.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::FileHeader;

use crate::base::map_file;
use crate::elf::{Image, Section, SymbolTable, integer, parse_sections};

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// Only its sections are read. Its program headers may describe bytes that it no longer has.
pub struct DebugFile {
    pub path: PathBuf,
    bytes: Mmap,
}

impl DebugFile {
    pub fn open(path: &Path) -> std::io::Result<DebugFile> {
        Ok(DebugFile { path: path.into(), bytes: map_file(path)? })
    }

    /// One with symbols for `image`, by its build ID or its debug link. `path` is where the image is, if that is known.
    pub fn find(image: &Image, path: Option<&Path>) -> Option<DebugFile> {
        let link = debug_link(image);
        let by_link = link.zip(path).into_iter().flat_map(|((name, _), path)| places_of(name, path));
        let is_its_own = |file: &DebugFile| match image.build_id() {
            Some(id) => file.build_id() == Some(id),
            None => link.is_some_and(|(_, checksum)| file.checksum() == checksum),
        };
        let candidates = image.build_id().and_then(path_for_id).into_iter().chain(by_link);
        candidates
            .filter_map(|path| DebugFile::open(&path).ok())
            .find(|file| is_its_own(file) && file.symbols().is_some())
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        let note = self.sections()?.into_iter().find(|section| section.name == b".note.gnu.build-id")?.bytes;
        note.get(16..)?.get(..integer(note.get(4..8)?, false) as usize)
    }

    pub fn sections(&self) -> Option<Vec<Section<'_>>> {
        parse_sections(FileHeader64::<LE>::parse(&self.bytes[..]).ok()?, &self.bytes).ok()
    }

    pub(super) fn symbols(&self) -> Option<SymbolTable<'_>> {
        SymbolTable::parse(&self.sections()?, elf::SHT_SYMTAB).ok().filter(|table| !table.is_empty())
    }

    fn checksum(&self) -> u32 {
        let mut crc = flate2::Crc::new();
        crc.update(&self.bytes);
        crc.sum()
    }
}

/// The name of the file, and the checksum of its contents.
fn debug_link<'a>(image: &Image<'a>) -> Option<(&'a Path, u32)> {
    let (text, checksum) = image.section_named(".gnu_debuglink")?.bytes.split_last_chunk()?;
    let name = Path::new(OsStr::from_bytes(text.split(|&byte| byte == 0).next()?)).file_name()?;
    Some((name.as_ref(), u32::from_le_bytes(*checksum)))
}

fn path_for_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(format!("{SYSTEM_FOLDER}/.build-id/{first:02x}/{rest}.debug").into())
}

fn places_of(name: &Path, image: &Path) -> Vec<PathBuf> {
    let Some(folder) = image.canonicalize().ok().and_then(|path| Some(path.parent()?.to_owned())) else {
        return Vec::new();
    };
    let in_system = Path::new(SYSTEM_FOLDER).join(folder.strip_prefix("/").unwrap_or(&folder));
    [folder.join(name), folder.join(".debug").join(name), in_system.join(name)].into()
}
