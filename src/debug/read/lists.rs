//! Range lists and location lists. They differ only in the expression that follows each range.

use std::ops::Range;

use gimli::constants::*;
use gimli::{Encoding, Format, Reader};

use super::addresses::Addresses;
use super::form::RawAttribute;
use crate::debug::bytes::reader;
use crate::debug::entry::{EVERYWHERE, ListKind, Location};
use crate::debug::fault::{Fault, Result};
use crate::layout::AddressMap;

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
    pub fn new(kind: ListKind, version: u16, is_split: bool) -> Dialect {
        match kind {
            _ if version >= 5 => Dialect::Tagged,
            ListKind::Locations if is_split => Dialect::GnuSplit,
            _ => Dialect::Pairs,
        }
    }
}

/// The size of a DWARF 5 table's header, which the offsets of its indexed lists follow.
fn header_len(format: Format) -> usize {
    usize::from(format.initial_length_size()) + 8
}

/// Where one unit's lists of one kind are.
#[derive(Clone, Copy)]
pub struct Lists<'a> {
    kind: ListKind,
    dialect: Dialect,
    format: Format,
    is_split: bool,
    pub section: &'a [u8],
    /// Where the offsets of indexed lists are.
    pub index: usize,
    /// What plain offsets count from.
    pub origin: usize,
}

impl<'a> Lists<'a> {
    pub fn new(
        kind: ListKind,
        Encoding { version, format, .. }: Encoding,
        section: &'a [u8],
        is_split: bool,
    ) -> Self {
        let dialect = Dialect::new(kind, version, is_split);
        Lists { kind, dialect, format, is_split, section, index: header_len(format), origin: 0 }
    }

    /// The offset of the list that an attribute names.
    pub fn locate(&self, attribute: &RawAttribute) -> Result<usize> {
        let value = attribute.number as usize;
        if !matches!(attribute.form, DW_FORM_rnglistx | DW_FORM_loclistx) {
            return Ok(self.origin.saturating_add(value));
        }
        let slot = value.saturating_mul(self.format.word_size().into()).saturating_add(self.index);
        Ok(reader(self.section, slot)?.read_offset(self.format)?.saturating_add(self.index))
    }

    /// Visits each item with the offset at which it ends, and returns the list's extent. Discarded code gets
    /// whatever range the linker left it, or an empty one at 0.
    pub fn read(
        &self,
        offset: usize,
        unit_base: u64,
        addresses: &Addresses,
        mut visit: impl FnMut(Location<'a>, usize),
    ) -> Result<Range<usize>> {
        let mut list = reader(self.section, offset)?;
        // Offsets from discarded code can look like addresses, so such a base is `None`.
        let mut base = Some(unit_base);
        let live = |address| Some(address).filter(|&address| AddressMap::is_live(address));
        let from = |base: Option<u64>, start: u64, end: u64| {
            base.map_or(0..0, |base| base.wrapping_add(start)..base.wrapping_add(end))
        };
        loop {
            let mut starts_at_slot = false;
            let range = match self.dialect {
                Dialect::Pairs => match (list.read_u64()?, list.read_u64()?) {
                    (0, 0) => break,
                    (u64::MAX, address) => {
                        base = live(address).or((address == 0).then_some(0));
                        continue;
                    }
                    (start, end) => from(base, start, end),
                },
                _ => match self.item_kind(list.read_u8()?) {
                    DW_LLE_end_of_list => break,
                    DW_LLE_base_addressx => {
                        base = live(addresses.get(list.read_uleb128()?)?);
                        continue;
                    }
                    DW_LLE_base_address => {
                        base = live(list.read_u64()?);
                        continue;
                    }
                    DW_LLE_offset_pair => from(base, list.read_uleb128()?, list.read_uleb128()?),
                    DW_LLE_startx_endx => {
                        addresses.get(list.read_uleb128()?)?..addresses.get(list.read_uleb128()?)?
                    }
                    DW_LLE_startx_length => {
                        starts_at_slot = self.is_split && self.kind == ListKind::Locations;
                        let start = addresses.get(list.read_uleb128()?)?;
                        let is_fixed = self.dialect == Dialect::GnuSplit;
                        let len = if is_fixed { list.read_u32()?.into() } else { list.read_uleb128()? };
                        from(Some(start), 0, len)
                    }
                    DW_LLE_start_end => list.read_u64()?..list.read_u64()?,
                    DW_LLE_start_length => from(Some(list.read_u64()?), 0, list.read_uleb128()?),
                    DW_LLE_default_location => EVERYWHERE,
                    _ => return Err(Fault::Malformed("a list has an entry of an unknown kind")),
                },
            };
            let expression_len = match (self.kind, self.dialect) {
                (ListKind::Ranges, _) => 0,
                (_, Dialect::Tagged) => list.read_uleb128()? as usize,
                _ => list.read_u16()?.into(),
            };
            let expression = list.split(expression_len)?.slice().into();
            visit(
                Location { range, expression, views: [0, 0], starts_at_slot },
                self.section.len() - list.len(),
            );
        }
        Ok(offset..self.section.len() - list.len())
    }

    /// Gives the items of a list their views, and returns the extent of those.
    pub fn read_views(&self, offset: usize, list: &mut [Location]) -> Result<Range<usize>> {
        let mut views = reader(self.section, offset)?;
        for location in list {
            location.views = [views.read_uleb128()?, views.read_uleb128()?];
        }
        Ok(offset..self.section.len() - views.len())
    }

    /// Whether an item is of any use. A root goes on covering the discarded functions at address 0, or
    /// `llvm-dwarfdump --verify` complains of them.
    pub fn matters(&self, range: &Range<u64>, is_root: bool) -> bool {
        let is_default =
            *range == EVERYWHERE && (self.kind, self.dialect) == (ListKind::Locations, Dialect::Tagged);
        let is_at_zero = range.start == 0 && range.end > 0;
        is_default
            || (is_root && is_at_zero)
            || (AddressMap::is_live(range.start) && range.start <= range.end)
    }

    /// Ranges have no default entry, so their later kinds are numbered one lower.
    fn item_kind(&self, byte: u8) -> DwLle {
        DwLle(
            byte.saturating_add((self.kind == ListKind::Ranges && byte >= DW_LLE_default_location.0).into()),
        )
    }
}
