//! A package's index, which gives each unit a part of each section. `gimli` reads these but does not write them.

use std::ops::Range;

use foldhash::HashMap;
use gimli::Reader;

use super::bytes::{Push, reader, store};
use super::fault::{Fault, Result};
use crate::elf::integer;

/// The columns that matter here. Version 2 numbers the first four alike, and keeps ranges in the image.
pub const INFO: u32 = gimli::DW_SECT_INFO.0;
pub const ABBREVIATIONS: u32 = gimli::DW_SECT_ABBREV.0;
pub const LOCATIONS: u32 = gimli::DW_SECT_LOCLISTS.0;
pub const STRING_OFFSETS: u32 = gimli::DW_SECT_STR_OFFSETS.0;
pub const RANGES: u32 = gimli::DW_SECT_RNGLISTS.0;

#[derive(Clone, Default)]
pub struct Index<'a> {
    /// The header and the hash table.
    head: &'a [u8],
    columns: Vec<u32>,
    rows: Vec<Vec<Range<usize>>>,
    row_by_id: HashMap<u64, usize>,
}

impl<'a> Index<'a> {
    pub fn parse(section: &'a [u8]) -> Result<Self> {
        let mut rest = reader(section, 4)?;
        let [columns, rows, slots] =
            [rest.read_u32()?, rest.read_u32()?, rest.read_u32()?].map(|n| n as usize);
        let (ids, numbers) = (rest.split(8 * slots)?.slice(), rest.split(4 * slots)?.slice());
        let head = &section[..section.len() - rest.len()];
        if columns > 8 || (columns == 0 && rows > 0) {
            return Err(Fault::Malformed("its index has a wrong number of columns"));
        }
        let mut words =
            |count: usize| -> Result<Vec<u32>> { (0..count).map(|_| Ok(rest.read_u32()?)).collect() };
        let (kinds, offsets, sizes) = (words(columns)?, words(rows * columns)?, words(rows * columns)?);
        let cell = |index: usize| offsets[index] as usize..offsets[index] as usize + sizes[index] as usize;
        let slot =
            |(id, number)| Some((integer(id, false), (integer(number, false) as usize).checked_sub(1)?));
        Ok(Index {
            head,
            columns: kinds,
            rows: (0..rows).map(|row| (row * columns..(row + 1) * columns).map(cell).collect()).collect(),
            row_by_id: ids
                .chunks(8)
                .zip(numbers.chunks(4))
                .filter_map(slot)
                .filter(|&(_, row)| row < rows)
                .collect(),
        })
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn row_of(&self, id: u64) -> Option<usize> {
        self.row_by_id.get(&id).copied()
    }

    pub fn get(&self, row: usize, column: u32) -> Range<usize> {
        self.columns.iter().position(|&other| other == column).map_or(0..0, |at| self.rows[row][at].clone())
    }

    pub fn set(&mut self, row: usize, column: u32, part: Range<usize>) {
        if !self.columns.contains(&column) && !part.is_empty() {
            self.columns.push(column);
            self.rows.iter_mut().for_each(|row| row.push(0..0));
        }
        if let Some(at) = self.columns.iter().position(|&other| other == column) {
            self.rows[row][at] = part;
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.head.to_vec();
        store(&mut bytes[4..8], self.columns.len() as u64);
        let cells = || self.rows.iter().flatten();
        let columns = self.columns.iter().map(|&column| column as usize);
        for word in columns.chain(cells().map(|part| part.start)).chain(cells().map(Range::len)) {
            bytes.push_fixed(word as u64, 4);
        }
        bytes
    }
}
