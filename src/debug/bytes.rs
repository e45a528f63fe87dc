//! The few encodings that every DWARF section shares.

use std::ops::Range;

use gimli::leb128::write::Leb128;
use gimli::{Format, LittleEndian, Reader};

use super::fault::Result;
use crate::elf::integer;

pub type Slice<'a> = gimli::EndianSlice<'a, LittleEndian>;

/// Where a number lies in some bytes. Sections of 4 GiB are refused, so that these stay small.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub offset: u32,
    pub len: u8,
}

impl Field {
    pub fn new(offset: usize, len: impl Into<usize>) -> Field {
        Field { offset: offset as u32, len: len.into().min(8) as u8 }
    }

    pub fn range(self) -> Range<usize> {
        self.offset as usize..self.offset as usize + usize::from(self.len)
    }

    /// The same field, once its bytes follow `distance` others.
    pub fn after(self, distance: usize) -> Field {
        Field::new(self.offset as usize + distance, self.len)
    }

    pub fn get(self, bytes: &[u8]) -> Option<u64> {
        bytes.get(self.range()).map(|field| integer(field, false))
    }

    pub fn set(self, bytes: &mut [u8], value: u64) {
        store(&mut bytes[self.range()], value);
    }
}

/// Reads a section from `offset` on.
pub fn reader(section: &[u8], offset: usize) -> Result<Slice<'_>> {
    let mut reader = Slice::new(section, LittleEndian);
    reader.skip(offset)?;
    Ok(reader)
}

pub fn string_at(section: &[u8], offset: u64) -> Option<&[u8]> {
    Some(reader(section, offset as usize).ok()?.read_null_terminated_slice().ok()?.slice())
}

/// The size of a reference to an entry of any unit.
pub fn reference_len(encoding: gimli::Encoding) -> u8 {
    if encoding.version == 2 { encoding.address_size } else { encoding.format.word_size() }
}

/// The extent of the table at `offset`, which starts with its length.
pub fn table_at(section: &[u8], offset: usize) -> Result<(Range<usize>, Format)> {
    let mut reader = reader(section, offset)?;
    let (length, format) = reader.read_initial_length()?;
    reader.skip(length)?;
    Ok((offset..section.len() - reader.len(), format))
}

/// A section's tables, up to the first whose length is wrong.
pub fn tables(section: &[u8]) -> impl Iterator<Item = (Range<usize>, Format)> {
    std::iter::successors(table_at(section, 0).ok(), |(last, _)| table_at(section, last.end).ok())
}

/// Fills in the length at the start of a table.
pub fn set_length(table: &mut [u8], format: Format) {
    let (end, width) = (usize::from(format.initial_length_size()), usize::from(format.word_size()));
    let length = (table.len() - end) as u64;
    table[..end].fill(0xff);
    store(&mut table[end - width..end], length);
}

pub fn store(field: &mut [u8], value: u64) {
    field.copy_from_slice(&value.to_le_bytes()[..field.len()]);
}

/// Stores a LEB128 number that takes up all of `field`.
pub fn store_padded(field: &mut [u8], mut value: u64) {
    for byte in field.iter_mut() {
        *byte = value as u8 | 0x80;
        value >>= 7;
    }
    field[field.len() - 1] &= 0x7f;
}

pub fn unsigned_len(value: u64) -> usize {
    Leb128::unsigned(value).len()
}

pub trait Push {
    fn push_fixed(&mut self, value: u64, len: usize);
    fn push_unsigned(&mut self, value: u64);
    fn push_signed(&mut self, value: i64);
    fn push_string(&mut self, text: &[u8]);
}

impl Push for Vec<u8> {
    fn push_fixed(&mut self, value: u64, len: usize) {
        self.extend_from_slice(&value.to_le_bytes()[..len]);
    }

    fn push_unsigned(&mut self, value: u64) {
        match value {
            ..0x80 => self.push(value as u8),
            _ => self.extend_from_slice(Leb128::unsigned(value).bytes()),
        }
    }

    fn push_signed(&mut self, value: i64) {
        self.extend_from_slice(Leb128::signed(value).bytes());
    }

    fn push_string(&mut self, text: &[u8]) {
        self.extend_from_slice(text);
        self.push(0);
    }
}
