//! Finds the build ID note.

use super::{Image, Section, integer};

pub const SECTION: &str = ".note.gnu.build-id";

/// The size of the note before the ID: three words and `GNU\0`.
pub const HEADER_SIZE: usize = 16;

/// The note's section and the ID's length.
pub fn find<'i, 'a>(image: &'i Image<'a>) -> Option<(&'i Section<'a>, usize)> {
    let section = image.section_named(SECTION).filter(|section| section.is_allocated())?;
    let len = integer(section.bytes.get(4..8)?, false) as usize;
    (HEADER_SIZE + len <= section.bytes.len()).then_some((section, len))
}

impl<'a> Image<'a> {
    pub fn build_id(&self) -> Option<&'a [u8]> {
        find(self).map(|(section, len)| &section.bytes[HEADER_SIZE..][..len])
    }
}
