//! The objects and shared libraries that a link can draw on, found as the host will find them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use memmap2::Mmap;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::archive::ArchiveFile;
use object::read::elf::{FileHeader, SectionTable, SymbolTable};
use rayon::prelude::*;

use super::line::{LinkLine, Linked};
use super::script;
use crate::driver::files;

/// Bare, and in its wrapper.
const BITCODE_MAGICS: [&[u8]; 2] = [b"BC\xc0\xde", b"\xde\xc0\x17\x0b"];

pub struct Inputs {
    /// In the order of the line.
    files: Vec<Mmap>,
    are_all_found: bool,
}

pub struct Contents<'a> {
    /// With every member of an archive, whether the link will need it or not.
    pub objects: Vec<ElfInput<'a>>,
    pub libraries: Vec<ElfInput<'a>>,
    /// Whether these hold every symbol. They do not if some code is still to be compiled.
    pub is_complete: bool,
}

pub struct ElfInput<'a> {
    pub bytes: &'a [u8],
    pub header: &'a FileHeader64<LE>,
    pub sections: SectionTable<'a, FileHeader64<LE>>,
    /// The dynamic ones, for a shared library.
    pub symbols: SymbolTable<'a, FileHeader64<LE>>,
    pub is_member: bool,
}

impl Inputs {
    pub fn find(line: &LinkLine) -> Inputs {
        let mut inputs = Inputs { files: Vec::new(), are_all_found: true };
        let mut seen = HashSet::default();
        // Such a word is the value of an option that hotlink does not know. Otherwise the link fails anyway.
        let is_stray = |linked: &&Linked| matches!(linked, Linked::Path(path) if !path.exists());
        line.linked
            .iter()
            .filter(|linked| !is_stray(linked))
            .for_each(|linked| inputs.add(line, linked, &mut seen));
        inputs
    }

    fn add(&mut self, line: &LinkLine, linked: &Linked, seen: &mut HashSet<PathBuf>) {
        let Some((bytes, path)) = locate(line, linked).and_then(|path| Some((files::map(&path).ok()?, path)))
        else {
            self.are_all_found = false;
            return;
        };
        if !seen.insert(path.canonicalize().unwrap_or_default()) {
            return;
        }
        let further = match ArchiveFile::parse(&*bytes) {
            Ok(archive) if archive.is_thin() => {
                let names = archive.members().map_while(Result::ok).map(|member| member.name());
                names
                    .map(|name| Linked::Path(files::folder_of(&path).join(OsStr::from_bytes(name))))
                    .collect()
            }
            _ if files::is_compiled(&path) || is_bitcode(&bytes) => return self.files.push(bytes),
            _ => script::inputs(&bytes).map(|name| named_in_script(line, &path, name)).collect::<Vec<_>>(),
        };
        further.iter().for_each(|linked| self.add(line, linked, seen));
    }

    pub fn contents(&self) -> Contents<'_> {
        let parts: Vec<_> = self.files.par_iter().flat_map_iter(|file| parts_of(file)).collect();
        let is_complete = self.are_all_found && !parts.par_iter().any(|&(bytes, _)| is_bitcode(bytes));
        let (objects, libraries) = (parts.into_par_iter())
            .filter_map(|(bytes, is_member)| ElfInput::parse(bytes, is_member))
            .partition(|input| input.header.e_type(LE) == elf::ET_REL);
        Contents { objects, libraries, is_complete }
    }
}

fn is_bitcode(bytes: &[u8]) -> bool {
    BITCODE_MAGICS.iter().any(|magic| bytes.starts_with(magic))
}

/// The file itself, or else its members, which are marked as such.
fn parts_of(file: &[u8]) -> Vec<(&[u8], bool)> {
    let Ok(archive) = ArchiveFile::parse(file) else { return vec![(file, false)] };
    archive.members().map_while(|member| Some((member.ok()?.data(file).ok()?, true))).collect()
}

fn locate(line: &LinkLine, linked: &Linked) -> Option<PathBuf> {
    let names = match linked {
        Linked::Path(path) if path.is_file() => return Some(path.clone()),
        Linked::Path(path) => vec![path.into()],
        Linked::Library { name, is_static } => match name.as_bytes().strip_prefix(b":") {
            Some(exact) => vec![OsStr::from_bytes(exact).to_owned()],
            None => {
                let endings = &[".so", ".a"][usize::from(*is_static)..];
                endings
                    .iter()
                    .map(|ending| ["lib".as_ref(), &**name, ending.as_ref()].join(OsStr::new("")))
                    .collect()
            }
        },
    };
    let mut places =
        line.library_folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    places.find(|path| path.is_file())
}

/// A script inside the sysroot names files within that.
fn named_in_script(line: &LinkLine, script: &Path, name: &[u8]) -> Linked {
    if let Some(library) = name.strip_prefix(b"-l") {
        return Linked::Library { name: OsStr::from_bytes(library).into(), is_static: false };
    }
    let path = Path::new(OsStr::from_bytes(name));
    let sysroot = line.sysroot.as_ref().filter(|sysroot| script.starts_with(sysroot));
    let rooted = sysroot.zip(path.strip_prefix("/").ok()).map(|(sysroot, rest)| sysroot.join(rest));
    Linked::Path(rooted.unwrap_or(path.into()))
}

impl<'a> ElfInput<'a> {
    /// The host reports what is wrong with a file.
    fn parse(bytes: &'a [u8], is_member: bool) -> Option<Self> {
        let header = FileHeader64::<LE>::parse(bytes).ok()?;
        let sections = header.sections(header.endian().ok()?, bytes).ok()?;
        let table = if header.e_type(LE) == elf::ET_REL { elf::SHT_SYMTAB } else { elf::SHT_DYNSYM };
        Some(ElfInput {
            bytes,
            header,
            sections,
            symbols: sections.symbols(LE, bytes, table).ok()?,
            is_member,
        })
    }

    pub fn name(&self, symbol: &elf::Sym64<LE>) -> &'a [u8] {
        self.symbols.symbol_name(LE, symbol).unwrap_or_default()
    }

    pub fn functions(&self) -> impl Iterator<Item = (object::SymbolIndex, &'a elf::Sym64<LE>)> {
        self.symbols.enumerate().filter(|(_, symbol)| symbol.st_type() == elf::STT_FUNC)
    }
}
