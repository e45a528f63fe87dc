//! Range lists and location lists. They differ only in the expression that follows each range.

mod read;
mod write;

use std::ops::Range;

pub use read::Source;
pub use write::{Table, TableWriter, filler};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Ranges,
    Locations,
}

impl Kind {
    pub const ALL: [Kind; 2] = [Kind::Ranges, Kind::Locations];

    /// The root's attribute that says where the offsets of indexed lists are.
    pub fn base(self) -> gimli::DwAt {
        [gimli::DW_AT_rnglists_base, gimli::DW_AT_loclists_base][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Pairs of 8-byte offsets, before DWARF 5.
    Pairs,
    /// Locations in a split unit before DWARF 5: each has an address index and a length.
    GnuSplit,
    /// DWARF 5: each entry starts with its kind, and a table has a header.
    Tagged,
}

impl Dialect {
    pub fn new(kind: Kind, version: u16, is_split: bool) -> Dialect {
        match kind {
            _ if version >= 5 => Dialect::Tagged,
            Kind::Locations if is_split => Dialect::GnuSplit,
            _ => Dialect::Pairs,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Entry<'a> {
    /// [`EVERYWHERE`] for a default location.
    pub range: Range<u64>,
    pub expression: &'a [u8],
    /// gcc numbers the line rows at one address; these are the rows at which the range starts and ends.
    pub views: [u64; 2],
    /// The slot in `.debug_addr` that a split unit's location starts at. It keeps that form, because gdb 13
    /// misplaces offsets from a base there.
    pub slot: Option<u64>,
}

const EVERYWHERE: Range<u64> = u64::MAX..u64::MAX;

/// The size of a DWARF 5 table's header, which the offsets of its indexed lists follow.
fn header_len(format: gimli::Format) -> usize {
    usize::from(format.initial_length_size()) + 8
}
