//! The host's image, and undoing what `-o -` does to it.
//!
//! lld and mold write to a temporary file beside any output but `-`, so that is the only way to keep
//! the image in memory. It has two costs: maps, traces and version lines share the stream with the
//! image, and the name `-` can end up inside it.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use memmap2::{MmapMut, MmapOptions};
use object::LittleEndian as LE;
use object::elf::{self, Dyn64, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

pub struct Image {
    memory: MmapMut,
    range: Range<usize>,
    /// What the host was told to call its output.
    name: PathBuf,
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
        let end = size(&memory[start..]).map_or(memory.len(), |size| start + size);
        let text = [&memory[..start], &memory[end..]].concat();
        Ok((Some(Self { memory, range: start..end, name: "-".into() }), text))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }

    pub fn into_name(self) -> PathBuf {
        self.name
    }

    pub fn base_version_is_a_dash(&self) -> bool {
        base_version(self.bytes()) == Some(b"-")
    }

    pub fn without_soname(mut self) -> Result<Self> {
        let image = &mut self.memory[self.range.clone()];
        let entries = dynamic_entries(image).context("the linker's output has no dynamic section")?;
        if let Some(index) = entries.iter().position(|entry| entry.d_tag.get(LE) == elf::DT_SONAME) {
            // The last entry is DT_NULL, and is now there twice.
            entries.copy_within(index + 1.., index);
        }
        Ok(self)
    }
}

fn map(file: &File) -> Result<MmapMut> {
    // SAFETY: the file is ours alone, and the host that wrote it has ended.
    unsafe { MmapOptions::new().map_copy(file) }.context("cannot map the linker's output")
}

/// Where the image ends: after its section headers, or after any section that follows them.
fn size(bytes: &[u8]) -> Option<usize> {
    let header = FileHeader64::<LE>::parse(bytes).ok()?;
    let sections = header.section_headers(LE, bytes).ok().filter(|sections| !sections.is_empty())?;
    let in_file = sections.iter().filter(|section| section.sh_type.get(LE) != elf::SHT_NOBITS);
    let ends = in_file.map(|section| section.sh_offset.get(LE).saturating_add(section.sh_size.get(LE)));
    let end = ends.fold(header.e_shoff(LE) + size_of_val(sections) as u64, u64::max);
    Some(bytes.len().min(end as usize))
}

fn base_version(image: &[u8]) -> Option<&[u8]> {
    let sections = FileHeader64::<LE>::parse(image).ok()?.sections(LE, image).ok()?;
    let (mut definitions, strings) = sections.gnu_verdef(LE, image).ok()??;
    let (_, mut names) = definitions.next().ok()??;
    names.next().ok()??.name(LE, sections.strings(LE, image, strings).ok()?).ok()
}

fn dynamic_entries(image: &mut [u8]) -> Option<&mut [Dyn64<LE>]> {
    let segments = FileHeader64::<LE>::parse(&*image).ok()?.program_headers(LE, &*image).ok()?;
    let (start, size) = segments.iter().find(|segment| segment.p_type(LE) == elf::PT_DYNAMIC)?.file_range(LE);
    object::slice_from_all_bytes_mut(image.get_mut(start as usize..)?.get_mut(..size as usize)?).ok()
}
