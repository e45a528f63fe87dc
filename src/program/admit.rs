//! The images that no rewrite would get right.

use super::extents::is_text;
use crate::base::stamp;
use crate::elf::{CODE_SECTION, Image};
use crate::{Error, Result};

pub fn admit(image: &Image) -> Result<()> {
    let has = |name| image.section_named(name).is_some();
    let cause = if has(CODE_SECTION) || has(stamp::SECTION) {
        "hotlink has already rewritten this file; start from the plain link"
    } else if has(".note.bolt_info") || has(".bolt.org.text") {
        "BOLT has already rewritten this file; start from the plain link"
    } else if has(".gopclntab") || has(".data.rel.ro.gopclntab") || has(".go.buildinfo") {
        "the Go runtime has its own tables of code addresses"
    } else if image.sections.is_empty() {
        "the file has no section headers, so its code cannot be told from its data; if it is packed, unpack it"
    } else if image.sections.iter().any(|section| is_text(section) && section.kind == object::elf::SHT_NOBITS)
    {
        "the file holds only debug information"
    } else if !image.has_emitted_relocations()
        && image.loaded_sections().any(|section| is_text(section) && section.has(object::elf::SHF_WRITE))
    {
        "its code is writable, so the program may unpack or change it while it runs"
    } else {
        return Ok(());
    };
    Err(Error::Declined(cause.into()))
}
