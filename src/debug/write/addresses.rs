//! An object's new table in `.debug_addr`. An object that had none gets none.

use std::collections::BTreeMap;

use gimli::Format;

use crate::debug::bytes::{Push, set_length};
use crate::debug::read::addresses::Addresses;

pub struct Pool {
    pub exists: bool,
    header_len: usize,
    table: Vec<u8>,
    /// By address.
    slots: BTreeMap<u64, u64>,
}

impl Pool {
    pub fn new(old: Option<&Addresses>) -> Pool {
        let table = old.map_or(Vec::new(), |old| old.header.into());
        Pool { exists: old.is_some(), header_len: table.len(), table, slots: BTreeMap::new() }
    }

    pub fn slot(&mut self, address: u64) -> u64 {
        self.slot_below(address, 0).1
    }

    /// The value and index of a slot that is at most `reach` below `address`. It is added if there is none.
    pub fn slot_below(&mut self, address: u64, reach: u64) -> (u64, u64) {
        if let Some((&base, &index)) = self.slots.range(address.saturating_sub(reach)..=address).next_back() {
            return (base, index);
        }
        let index = self.slots.len() as u64;
        self.table.push_fixed(address, 8);
        self.slots.insert(address, index);
        (address, index)
    }

    /// The table, and the offset of its first slot.
    pub fn finish(mut self, format: Format) -> (Vec<u8>, usize) {
        if self.header_len >= format.initial_length_size().into() {
            set_length(&mut self.table, format);
        }
        (self.table, self.header_len)
    }
}
