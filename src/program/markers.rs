//! Tables of code addresses that are not loaded. They are read without their relocations, because lld erases
//! those when it relaxes RISC-V code or shortcuts branches.

use gimli::Reader;
use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;

use crate::elf::{Section, integer};

/// The address of an instruction, in a section that is not loaded.
#[derive(Clone, Copy, Debug)]
pub struct Marker {
    pub section: usize,
    pub offset: u64,
    pub target: u64,
}

/// `None` if the table is not of a known kind, or is malformed.
pub(super) fn read(section: &Section) -> Option<Vec<Marker>> {
    let mut markers = Vec::new();
    let mut add = |rest: &[u8]| {
        let offset = (rest.as_ptr().addr() - section.bytes.as_ptr().addr()) as u64;
        markers.push(Marker { section: section.index, offset, target: integer(rest.get(..8)?, false) });
        Some(())
    };
    match section.name {
        b".note.stapsdt" => {
            let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, 4, section.bytes).ok()?;
            while let Some(note) = notes.next().ok()? {
                add(note.desc())?;
            }
        }
        b".stack_sizes" => {
            let mut rest = gimli::EndianSlice::new(section.bytes, gimli::LittleEndian);
            while !rest.is_empty() {
                add(rest.split(8).ok()?.slice())?;
                rest.skip_leb128().ok()?;
            }
        }
        _ => return None,
    }
    Some(markers)
}
