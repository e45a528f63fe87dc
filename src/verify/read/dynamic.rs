//! The dynamic array, and the relocations that it names, as the loader reads them.

use object::elf;

use super::file::ElfFile;
use super::numbers::little_endian;

pub const RELOCATION_SIZE: usize = 24;

pub struct DynamicArray(Vec<(elf::DynamicTag, u64)>);

impl DynamicArray {
    pub fn read(image: &ElfFile, start: u64) -> DynamicArray {
        let entries = image
            .memory(start)
            .chunks_exact(16)
            .map(|entry| (little_endian(&entry[..8]), little_endian(&entry[8..])));
        let used = entries.take_while(|&(tag, _)| tag != 0);
        DynamicArray(used.map(|(tag, value)| (elf::DynamicTag(tag as i64), value)).collect())
    }

    /// The last entry with a tag counts. A missing one is 0.
    pub fn get(&self, wanted: elf::DynamicTag) -> u64 {
        self.0.iter().rfind(|&&(tag, _)| tag == wanted).map_or(0, |&(_, value)| value)
    }

    pub fn without(&self, tags: &[elf::DynamicTag]) -> impl Iterator<Item = &(elf::DynamicTag, u64)> {
        self.0.iter().filter(|(tag, _)| !tags.contains(tag))
    }

    pub fn relocations<'a>(&self, image: &ElfFile<'a>) -> Option<&'a [u8]> {
        let start = self.get(elf::DT_RELA);
        let whole = start..start.checked_add(self.get(elf::DT_RELASZ))?;
        // Some linkers count the PLT's relocations in. The loader applies those apart.
        let end = Some(self.get(elf::DT_JMPREL)).filter(|plt| whole.contains(plt)).unwrap_or(whole.end);
        image.bytes(&(start..end))
    }
}

/// The site, the symbol and type, and the addend of each relocation.
pub fn relocation_records(table: &[u8]) -> impl ExactSizeIterator<Item = [u64; 3]> + Clone {
    table
        .chunks(RELOCATION_SIZE)
        .map(|record| [0, 8, 16].map(|offset| record.get(offset..offset + 8).map_or(0, little_endian)))
}
