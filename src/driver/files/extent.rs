//! Where an ELF image ends. A file can go on after that.

use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

/// The end of the last header, section or segment.
pub fn of_image(bytes: &[u8]) -> Option<usize> {
    let header = FileHeader64::<LE>::parse(bytes).ok()?;
    let sections = header.section_headers(LE, bytes).ok().filter(|sections| !sections.is_empty())?;
    let table = (header.e_shoff(LE), size_of_val(sections) as u64);
    let end = last_end(bytes, sections.iter().filter_map(|section| section.file_range(LE)).chain([table]));
    Some(end.max(of_segments(bytes)?))
}

/// The end of what the loader reads.
fn of_segments(bytes: &[u8]) -> Option<usize> {
    let header = FileHeader64::<LE>::parse(bytes).ok()?;
    let segments = header.program_headers(LE, bytes).ok()?;
    let table = (header.e_phoff(LE), size_of_val(segments) as u64);
    Some(last_end(bytes, segments.iter().map(|segment| segment.file_range(LE)).chain([table])))
}

/// `-z nosectionheader`: cuts off all that the loader does not read.
pub fn without_section_headers(image: &[u8]) -> Vec<u8> {
    let mut image = image[..of_segments(image).unwrap_or(image.len())].to_vec();
    if let Ok((header, _)) = object::from_bytes_mut::<FileHeader64<LE>>(&mut image) {
        (header.e_shoff, header.e_shentsize, header.e_shnum, header.e_shstrndx) = Default::default();
    }
    image
}

fn last_end(bytes: &[u8], ranges: impl Iterator<Item = (u64, u64)>) -> usize {
    bytes.len().min(ranges.map(|(start, size)| start.saturating_add(size)).max().unwrap_or(0) as usize)
}
