//! Reads lists. Unlike `gimli`'s iterators this keeps empty ranges, and tells which bytes a list took up.

use std::ops::Range;

use gimli::constants::*;
use gimli::{Format, Reader};

use super::{Dialect, EVERYWHERE, Entry, Kind, header_len};
use crate::debug::bytes::reader;
use crate::debug::pool::Addresses;
use crate::debug::unit::{Attribute, Unit};
use crate::debug::{Fault, Result};
use crate::layout::AddressMap;

/// Where one unit's lists of one kind are.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub kind: Kind,
    pub dialect: Dialect,
    pub section: &'a [u8],
    format: Format,
    is_split: bool,
    /// Where the offsets of indexed lists are.
    index: usize,
    /// What plain offsets count from.
    pub origin: usize,
}

impl<'a> Source<'a> {
    pub fn new(kind: Kind, unit: &Unit, section: &'a [u8], is_split: bool) -> Self {
        let gimli::Encoding { version, format, .. } = unit.encoding();
        let index = unit.root_value(&[kind.base()]).map_or(header_len(format), |base| base as usize);
        Source {
            kind,
            dialect: Dialect::new(kind, version, is_split),
            section,
            format,
            is_split,
            index,
            origin: 0,
        }
    }

    /// The offset of the list that an attribute names.
    pub fn locate(&self, attribute: &Attribute) -> Result<usize> {
        let value = attribute.value as usize;
        if !matches!(attribute.form, DW_FORM_rnglistx | DW_FORM_loclistx) {
            return Ok(self.origin.saturating_add(value));
        }
        let slot = value.saturating_mul(self.format.word_size().into()).saturating_add(self.index);
        Ok(reader(self.section, slot)?.read_offset(self.format)?.saturating_add(self.index))
    }

    /// Returns the extents of the list and its views. Of discarded code, only ranges from address 0 are kept.
    pub fn read(
        &self,
        (offset, views_offset): (usize, Option<usize>),
        unit_base: u64,
        addresses: &Addresses,
        entries: &mut Vec<Entry<'a>>,
    ) -> Result<[Range<usize>; 2]> {
        entries.clear();
        let mut list = reader(self.section, offset)?;
        let mut views = views_offset.map(|offset| reader(self.section, offset)).transpose()?;
        // Offsets from discarded code can look like addresses, so such a base is `None`.
        let mut base = Some(unit_base);
        let live = |address| Some(address).filter(|&address| AddressMap::is_live(address));
        let from = |base: Option<u64>, start: u64, end: u64| {
            base.map_or(0..0, |base| base.wrapping_add(start)..base.wrapping_add(end))
        };
        loop {
            let mut slot = None;
            let range = match self.dialect {
                Dialect::Pairs => match (list.read_u64()?, list.read_u64()?) {
                    (0, 0) => break,
                    (u64::MAX, address) => {
                        base = live(address).or((address == 0).then_some(0));
                        continue;
                    }
                    (start, end) => from(base, start, end),
                },
                _ => match self.kind.entry_kind(list.read_u8()?) {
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
                        let start = addresses.get(*slot.insert(list.read_uleb128()?))?;
                        let is_fixed = self.dialect == Dialect::GnuSplit;
                        from(
                            Some(start),
                            0,
                            if is_fixed { list.read_u32()?.into() } else { list.read_uleb128()? },
                        )
                    }
                    DW_LLE_start_end => list.read_u64()?..list.read_u64()?,
                    DW_LLE_start_length => from(Some(list.read_u64()?), 0, list.read_uleb128()?),
                    DW_LLE_default_location => EVERYWHERE,
                    _ => return Err(Fault::Malformed("a list has an entry of an unknown kind")),
                },
            };
            let expression_len = match (self.kind, self.dialect) {
                (Kind::Ranges, _) => 0,
                (_, Dialect::Tagged) => list.read_uleb128()? as usize,
                _ => list.read_u16()?.into(),
            };
            let expression = list.split(expression_len)?.slice();
            let views = match &mut views {
                Some(views) => [views.read_uleb128()?, views.read_uleb128()?],
                None => [0, 0],
            };
            let is_default =
                range == EVERYWHERE && self.kind == Kind::Locations && self.dialect == Dialect::Tagged;
            let is_at_zero = range.start == 0 && range.end > 0 && self.kind == Kind::Ranges;
            if is_default || is_at_zero || (AddressMap::is_live(range.start) && range.start <= range.end) {
                let slot = slot.filter(|_| self.is_split && self.kind == Kind::Locations);
                entries.push(Entry { range, expression, views, slot });
            }
        }
        let views =
            views_offset.zip(views).map_or(0..0, |(start, rest)| start..self.section.len() - rest.len());
        Ok([views, offset..self.section.len() - list.len()])
    }
}

impl Kind {
    /// Ranges have no default entry, so their later kinds are numbered one lower.
    fn entry_kind(self, byte: u8) -> DwLle {
        DwLle(byte.saturating_add((self == Kind::Ranges && byte >= DW_LLE_default_location.0).into()))
    }
}
