//! The image that the host has made.

use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use memmap2::Mmap;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::FileHeader;

use crate::driver::files::{self, extent};

pub struct Image {
    memory: Mmap,
    range: Range<usize>,
    /// What the host was told to call its output.
    pub name: PathBuf,
}

impl Image {
    pub fn whole(file: &File, name: PathBuf) -> Result<Option<Self>> {
        let memory = map(file)?;
        Ok((!memory.is_empty()).then(|| Self { range: 0..memory.len(), memory, name }))
    }

    /// Parts a host's standard output into its image and the text around that.
    pub fn among_text(file: &File) -> Result<(Option<Self>, Vec<u8>)> {
        let memory = map(file)?;
        let Some(start) = memchr::memmem::find(&memory, &elf::ELFMAG) else {
            return Ok((None, memory.to_vec()));
        };
        let end = extent::of_image(&memory[start..]).map_or(memory.len(), |size| start + size);
        let text = [&memory[..start], &memory[end..]].concat();
        Ok((Some(Self { memory, range: start..end, name: "-".into() }), text))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }

    /// A file with symbol versions and no soname takes the output's name for its base version.
    pub fn holds_its_name(&self) -> bool {
        base_version(self.bytes()) == Some(self.name.as_os_str().as_bytes())
    }
}

fn base_version(image: &[u8]) -> Option<&[u8]> {
    let sections = FileHeader64::<LE>::parse(image).ok()?.sections(LE, image).ok()?;
    let (mut definitions, strings) = sections.gnu_verdef(LE, image).ok()??;
    let (_, mut names) = definitions.next().ok()??;
    names.next().ok()??.name(LE, sections.strings(LE, image, strings).ok()?).ok()
}

fn map(file: &File) -> Result<Mmap> {
    files::map_file(file).context("cannot map the linker's output")
}
