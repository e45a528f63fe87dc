//! An object's new table of range lists or of location lists.

use std::ops::Range;

use foldhash::HashMap;
use gimli::constants::*;
use gimli::{Encoding, Format};

use super::addresses::Pool;
use super::buffer::Buffer;
use super::expression::Expressions;
use crate::debug::bytes::{Push, set_length};
use crate::debug::entry::{EVERYWHERE, ListKind, Location, Reference};
use crate::debug::read::lists::Dialect;

pub struct ListWriter {
    kind: ListKind,
    dialect: Dialect,
    format: Format,
    /// Whether items may name slots of `.debug_addr`. GNU `addr2line` gives up on a range list that does, but a
    /// split unit has no other way.
    may_use_pool: bool,
    pub lists: Buffer,
    /// The offset in `lists` of each indexed list.
    index: Vec<usize>,
    /// Nested scopes often have equal ranges, and then share a list.
    by_hash: HashMap<u64, usize>,
    /// The input's bytes that this table succeeds.
    pub replaces: Vec<Range<usize>>,
}

#[derive(Default)]
pub struct NewLists {
    pub bytes: Vec<u8>,
    pub first_list: usize,
    pub references: Vec<Reference>,
    pub replaces: Vec<Range<usize>>,
}

impl ListWriter {
    pub fn new(kind: ListKind, Encoding { version, format, .. }: Encoding, is_split: bool) -> Self {
        let (dialect, may_use_pool) =
            (Dialect::new(kind, version, is_split), is_split || kind == ListKind::Locations);
        let (lists, index, by_hash, replaces) = Default::default();
        ListWriter { kind, dialect, format, may_use_pool, lists, index, by_hash, replaces }
    }

    /// Gives a list the next index.
    pub fn add_index(&mut self, list: usize) -> u64 {
        self.index.push(list);
        self.index.len() as u64 - 1
    }

    /// Like the next two, returns the offset from the first list.
    pub fn add_views(&mut self, list: &[Location]) -> usize {
        let start = self.lists.bytes.len();
        list.iter().flat_map(|location| location.views).for_each(|view| self.lists.bytes.push_unsigned(view));
        start
    }

    pub fn add_ranges(&mut self, ranges: &[Range<u64>], mut base: Option<u64>, pool: &mut Pool) -> usize {
        let start = self.lists.bytes.len();
        for (index, range) in ranges.iter().enumerate() {
            self.push_range(range, ranges.get(index + 1), &mut base, pool);
        }
        self.end_list();
        let (before, list) = self.lists.bytes.split_at(start);
        let earlier = *self.by_hash.entry(xxhash_rust::xxh3::xxh3_64(list)).or_insert(start);
        if !before[earlier..].starts_with(list) {
            return start;
        }
        self.lists.bytes.truncate(start);
        earlier
    }

    pub fn add_locations(
        &mut self,
        list: &[Location],
        mut base: Option<u64>,
        expressions: &mut Expressions,
    ) -> usize {
        let (start, is_tagged) = (self.lists.bytes.len(), self.dialect == Dialect::Tagged);
        for (index, Location { range, expression, starts_at_slot, .. }) in list.iter().enumerate() {
            if *starts_at_slot || self.dialect == Dialect::GnuSplit {
                self.push_from_slot(range, expressions.pool);
            } else {
                self.push_range(
                    range,
                    list.get(index + 1).map(|next| &next.range),
                    &mut base,
                    expressions.pool,
                );
            }
            let push_len = |bytes: &mut Vec<u8>, len| {
                if is_tagged { bytes.push_unsigned(len) } else { bytes.push_fixed(len, 2) }
            };
            expressions.push(expression, &mut self.lists, push_len);
        }
        self.end_list();
        start
    }

    fn end_list(&mut self) {
        self.lists.bytes.extend_from_slice(&[0; 16][..if self.dialect == Dialect::Pairs { 16 } else { 1 }]);
    }

    fn push_range(
        &mut self,
        range: &Range<u64>,
        next: Option<&Range<u64>>,
        base: &mut Option<u64>,
        pool: &mut Pool,
    ) {
        match self.dialect {
            Dialect::Pairs => self.push_pair(range, base),
            _ if *range == EVERYWHERE => self.push_kind(DW_LLE_default_location),
            _ => self.push_tagged(range, next, base, pool),
        }
    }

    fn push_pair(&mut self, range: &Range<u64>, base: &mut Option<u64>) {
        let bytes = &mut self.lists.bytes;
        // An empty range at the base would read as the end of the list.
        if !base.is_some_and(|base| base <= range.start && base < range.end) {
            bytes.push_fixed(u64::MAX, 8);
            bytes.push_fixed(*base.insert(0), 8);
        }
        for address in [range.start, range.end] {
            bytes.push_fixed(address - base.unwrap_or(0), 8);
        }
    }

    fn push_from_slot(&mut self, range: &Range<u64>, pool: &mut Pool) {
        let bytes = &mut self.lists.bytes;
        bytes.push(DW_LLE_startx_length.0);
        bytes.push_unsigned(pool.slot(range.start));
        match self.dialect {
            Dialect::GnuSplit => bytes.push_fixed(range.end - range.start, 4),
            _ => bytes.push_unsigned(range.end - range.start),
        }
    }

    fn push_tagged(
        &mut self,
        range: &Range<u64>,
        next: Option<&Range<u64>>,
        base: &mut Option<u64>,
        pool: &mut Pool,
    ) {
        // Offsets may take two bytes where a new base takes three, and three where it takes nine.
        let uses_pool = self.may_use_pool && pool.exists;
        let reach = if uses_pool { 1 << 14 } else { 1 << 21 };
        let reaches = |base: u64, address: u64| address.wrapping_sub(base) < reach;
        let known = base.filter(|&base| reaches(base, range.start));
        let (from, slot) = match known {
            Some(base) => (base, None),
            None if uses_pool => {
                let (address, index) = pool.slot_below(range.start, reach - 1);
                (address, Some(index))
            }
            None => (range.start, None),
        };
        if known.is_none() {
            let is_alone = from == range.start && next.is_none_or(|next| !reaches(from, next.start));
            self.push_kind(match (is_alone, slot) {
                (true, Some(_)) => DW_LLE_startx_length,
                (true, None) => DW_LLE_start_length,
                (false, Some(_)) => DW_LLE_base_addressx,
                (false, None) => DW_LLE_base_address,
            });
            match slot {
                Some(index) => self.lists.bytes.push_unsigned(index),
                None => self.lists.bytes.push_fixed(from, 8),
            }
            if is_alone {
                return self.lists.bytes.push_unsigned(range.end.wrapping_sub(from));
            }
            *base = Some(from);
        }
        self.push_kind(DW_LLE_offset_pair);
        self.lists.bytes.push_unsigned(range.start.wrapping_sub(from));
        self.lists.bytes.push_unsigned(range.end.wrapping_sub(from));
    }

    fn push_kind(&mut self, kind: DwLle) {
        self.lists
            .bytes
            .push(kind.0 - u8::from(self.kind == ListKind::Ranges && kind > DW_LLE_default_location));
    }

    pub fn finish(self) -> NewLists {
        let ListWriter { format, mut lists, index, replaces, .. } = self;
        if self.dialect != Dialect::Tagged || lists.bytes.is_empty() {
            return NewLists { bytes: lists.bytes, first_list: 0, references: lists.references, replaces };
        }
        let (word, mut table) = (usize::from(format.word_size()), Buffer::default());
        table.bytes.resize(format.initial_length_size().into(), 0);
        // The version, the size of an address, that of a segment, and the number of indexed lists.
        table.bytes.extend([5, 0, 8, 0]);
        table.bytes.push_fixed(index.len() as u64, 4);
        index.iter().for_each(|list| table.bytes.push_fixed((index.len() * word + list) as u64, word));
        let first_list = table.bytes.len();
        table.append(&mut lists);
        set_length(&mut table.bytes, format);
        NewLists { bytes: table.bytes, first_list, references: table.references, replaces }
    }
}
