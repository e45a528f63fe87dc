//! One object's table in `.debug_addr`.
//!
//! Entries name addresses by an index whose size is fixed, so slots change in place. But one slot may serve
//! as the end of a call and as the start of a scope, which can now lie apart. The first to claim it decides.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::constants::*;
use gimli::{Format, Reader};

use super::bytes::{reader, set_length, store, table_at};
use super::unit::{Attribute, Unit};
use super::{Fault, Result};

pub const BASE: &[DwAt] = &[DW_AT_addr_base, DW_AT_GNU_addr_base];

/// A table of the input.
#[derive(Clone, Default)]
pub struct Addresses<'a> {
    extent: Range<usize>,
    /// Before DWARF 5 there is none.
    header: Option<(&'a [u8], Format)>,
    slots: &'a [u8],
}

pub struct Pool<'a> {
    pub old: Addresses<'a>,
    claims: Vec<Option<u64>>,
    /// The slots that lists may count from, by their new value.
    bases: BTreeMap<u64, u64>,
}

/// Where a unit's table starts.
pub fn start_of(unit: &Unit) -> Option<usize> {
    let gimli::Encoding { version, format, .. } = unit.encoding();
    let header_len = if version < 5 { 0 } else { format.initial_length_size() + 4 };
    (unit.root_value(BASE)? as usize).checked_sub(header_len.into())
}

impl<'a> Addresses<'a> {
    /// `starts` are those of all tables, in order: one without a header ends where the next starts.
    pub fn of(unit: &Unit, section: &'a [u8], starts: &[usize]) -> Result<Self> {
        let Some((start, base)) = start_of(unit).zip(unit.root_value(BASE)) else {
            return Ok(Self::default());
        };
        let end = match unit.encoding().version {
            ..5 => starts
                .get(starts.partition_point(|&other| other <= start))
                .map_or(section.len(), |&next| next),
            _ => table_at(section, start)?.0.end,
        };
        let slots = section.get(base as usize..end).filter(|slots| slots.len() % 8 == 0);
        let slots = slots.ok_or(Fault::Malformed("its table of addresses is cut short"))?;
        let header = Some(&section[start..base as usize]).filter(|header| !header.is_empty());
        Ok(Addresses {
            extent: start..end,
            header: header.map(|header| (header, unit.encoding().format)),
            slots,
        })
    }

    pub fn get(&self, index: u64) -> Result<u64> {
        Ok(reader(self.slots, index.saturating_mul(8) as usize)?.read_u64()?)
    }

    pub fn resolve(&self, attribute: &Attribute) -> Result<u64> {
        if attribute.is_indexed_address() { self.get(attribute.value) } else { Ok(attribute.value) }
    }

    /// The range that a pair of `DW_AT_low_pc` and `DW_AT_high_pc` gives.
    pub fn range(&self, low: &Attribute, high: &Attribute) -> Result<Range<u64>> {
        let start = self.resolve(low)?;
        Ok(start..if high.is_address() { self.resolve(high)? } else { start.saturating_add(high.value) })
    }
}

impl<'a> Pool<'a> {
    pub fn new(old: Addresses<'a>) -> Self {
        Pool { claims: vec![None; old.slots.len() / 8], old, bases: BTreeMap::new() }
    }

    pub fn exists(&self) -> bool {
        !self.old.extent.is_empty()
    }

    /// Asks for a slot that was read to hold `address`, and returns what it will hold.
    pub fn claim(&mut self, index: u64, address: u64) -> u64 {
        *self.claims[index as usize].get_or_insert(address)
    }

    pub fn offer_as_base(&mut self, index: u64) {
        self.bases.extend(self.claims[index as usize].map(|address| (address, index)));
    }

    /// The value and index of a slot that is at most `reach` below `address`. It is added if there is none.
    pub fn base_for(&mut self, address: u64, reach: u64) -> (u64, u64) {
        if let Some((&base, &index)) = self.bases.range(address.saturating_sub(reach)..=address).next_back() {
            return (base, index);
        }
        let index = self.claims.len() as u64;
        self.claims.push(Some(address));
        self.bases.insert(address, index);
        (address, index)
    }

    /// A number that differs between layouts.
    pub fn digest(&self) -> u64 {
        let digest = |seed, address: &u64| xxhash_rust::xxh3::xxh3_64_with_seed(&address.to_le_bytes(), seed);
        self.claims.iter().flatten().fold(0, digest)
    }

    /// The old table's extent, and the new table.
    pub fn finish(self) -> Option<(Range<usize>, Vec<u8>)> {
        let header = self.old.header.map_or(&[][..], |(header, _)| header);
        let mut table = [header, self.old.slots].concat();
        table.resize(header.len() + 8 * self.claims.len(), 0);
        for (slot, claim) in table[header.len()..].chunks_exact_mut(8).zip(&self.claims) {
            claim.inspect(|&address| store(slot, address));
        }
        self.old.header.inspect(|&(_, format)| set_length(&mut table, format));
        self.exists().then_some((self.old.extent, table))
    }
}
