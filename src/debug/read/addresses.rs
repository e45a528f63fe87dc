//! One object's table in `.debug_addr`.

use std::ops::Range;

use gimli::{Encoding, Reader};

use crate::debug::bytes::{Field, reader, table_at};
use crate::debug::fault::{Fault, Result};

/// It is empty for an object that has none.
#[derive(Clone, Default)]
pub struct Addresses<'a> {
    pub extent: Range<usize>,
    /// Before DWARF 5 there is none.
    pub header: &'a [u8],
    slots: &'a [u8],
}

impl<'a> Addresses<'a> {
    /// Where the table starts whose first slot is at `base`.
    pub fn start(base: u64, encoding: Encoding) -> usize {
        let header_len = if encoding.version < 5 { 0 } else { encoding.format.initial_length_size() + 4 };
        (base as usize).saturating_sub(header_len.into())
    }

    /// `starts` are those of all tables, in order: one without a header ends where the next starts.
    pub fn at(section: &'a [u8], base: u64, encoding: Encoding, starts: &[usize]) -> Result<Self> {
        let start = Self::start(base, encoding);
        let next = starts.get(starts.partition_point(|&other| other <= start));
        let end = match encoding.version {
            ..5 => next.map_or(section.len(), |&next| next),
            _ => table_at(section, start)?.0.end,
        };
        let slots = section.get(base as usize..end);
        let slots = slots.ok_or(Fault::Malformed("its table of addresses is cut short"))?;
        Ok(Addresses { extent: start..end, header: &section[start..base as usize], slots })
    }

    /// Where the section has a slot.
    pub fn field(&self, index: usize) -> Option<Field> {
        (index < self.slots.len() / 8)
            .then(|| Field::new(self.extent.start + self.header.len() + 8 * index, 8u8))
    }

    pub fn get(&self, index: u64) -> Result<u64> {
        Ok(reader(self.slots, index.saturating_mul(8) as usize)?.read_u64()?)
    }
}
