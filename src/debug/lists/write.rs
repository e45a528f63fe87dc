//! Writes one object's new table of lists.

use std::ops::Range;

use foldhash::HashMap;
use gimli::constants::*;
use gimli::{Encoding, Format};

use super::{Dialect, EVERYWHERE, Entry, Kind, header_len};
use crate::debug::bytes::{Push, set_length, store};
use crate::debug::edits::Value;
use crate::debug::pool::Pool;

pub struct TableWriter {
    kind: Kind,
    pub dialect: Dialect,
    format: Format,
    /// Whether entries may name slots of `.debug_addr`. GNU `addr2line` gives up on a range list that does, but a
    /// split unit has no other way.
    may_use_pool: bool,
    lists: Vec<u8>,
    /// The offset in `lists` of each indexed list.
    index: Vec<Option<usize>>,
    /// Nested scopes often have equal ranges, and then share a list.
    by_hash: HashMap<u64, usize>,
    /// The input's bytes that this table succeeds.
    freed: Vec<Range<usize>>,
}

#[derive(Default)]
pub struct Table {
    pub bytes: Vec<u8>,
    pub first_list: usize,
    pub freed: Vec<Range<usize>>,
}

impl TableWriter {
    pub fn new(kind: Kind, Encoding { version, format, .. }: Encoding, is_split: bool) -> Self {
        let (dialect, may_use_pool) =
            (Dialect::new(kind, version, is_split), is_split || kind == Kind::Locations);
        let (lists, index, by_hash, freed) = Default::default();
        TableWriter { kind, dialect, format, may_use_pool, lists, index, by_hash, freed }
    }

    pub fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    pub fn free(&mut self, extent: Range<usize>) {
        match self.freed.last_mut() {
            _ if extent.is_empty() => {}
            Some(last) if last.end == extent.start => last.end = extent.end,
            _ => self.freed.push(extent),
        }
    }

    pub fn set_index(&mut self, index: usize, list: usize) {
        self.index.resize(self.index.len().max(index + 1), None);
        self.index[index] = Some(list);
    }

    /// Gives a list the next index. All of the input's indices must be set by then.
    pub fn add_index(&mut self, list: usize) -> u64 {
        self.index.push(Some(list));
        self.index.len() as u64 - 1
    }

    /// Where the offsets of indexed lists are, once all of them are known.
    pub fn index_position(&self) -> Value {
        Value::List(
            self.kind,
            ((self.index.len() * usize::from(self.format.word_size())) as u64).wrapping_neg(),
        )
    }

    pub fn add_views(&mut self, entries: &[Entry]) -> usize {
        let start = self.lists.len();
        entries.iter().flat_map(|entry| entry.views).for_each(|view| self.lists.push_unsigned(view));
        start
    }

    /// Returns the list's offset from the first one.
    pub fn add(&mut self, entries: &[Entry], mut base: Option<u64>, pool: &mut Pool) -> usize {
        let start = self.lists.len();
        for (index, Entry { range, expression, slot, .. }) in entries.iter().enumerate() {
            match self.dialect {
                Dialect::Pairs => self.push_pair(range, &mut base),
                Dialect::Tagged if slot.is_none() || !self.may_use_pool => {
                    self.push_tagged(range, entries.get(index + 1), &mut base, pool)
                }
                _ => self.push_indexed(range, *slot, pool),
            }
            match (self.kind, self.dialect) {
                (Kind::Ranges, _) => continue,
                (_, Dialect::Tagged) => self.lists.push_unsigned(expression.len() as u64),
                _ => self.lists.push_fixed(expression.len() as u64, 2),
            }
            self.lists.extend_from_slice(expression);
        }
        self.lists.extend_from_slice(&[0; 16][..if self.dialect == Dialect::Pairs { 16 } else { 1 }]);
        if self.kind == Kind::Locations {
            return start;
        }
        let list = &self.lists[start..];
        let earlier = *self.by_hash.entry(xxhash_rust::xxh3::xxh3_64(list)).or_insert(start);
        if earlier == start || !self.lists[earlier..start].starts_with(list) {
            return start;
        }
        self.lists.truncate(start);
        earlier
    }

    fn push_pair(&mut self, range: &Range<u64>, base: &mut Option<u64>) {
        // An empty range at the base would read as the end of the list.
        if !base.is_some_and(|base| base <= range.start && base < range.end) {
            self.lists.push_fixed(u64::MAX, 8);
            self.lists.push_fixed(*base.insert(0), 8);
        }
        for address in [range.start, range.end] {
            self.lists.push_fixed(address - base.unwrap_or(0), 8);
        }
    }

    fn push_indexed(&mut self, range: &Range<u64>, slot: Option<u64>, pool: &mut Pool) {
        let slot = slot.filter(|&slot| pool.claim(slot, range.start) == range.start);
        self.lists.push(DW_LLE_startx_length.0);
        self.lists.push_unsigned(slot.unwrap_or_else(|| pool.base_for(range.start, 0).1));
        match self.dialect {
            Dialect::GnuSplit => self.lists.push_fixed(range.end - range.start, 4),
            _ => self.lists.push_unsigned(range.end - range.start),
        }
    }

    fn push_tagged(
        &mut self,
        range: &Range<u64>,
        next: Option<&Entry>,
        base: &mut Option<u64>,
        pool: &mut Pool,
    ) {
        // Offsets may take two bytes where a new base takes three, and three where it takes nine.
        let uses_pool = self.may_use_pool && pool.exists();
        let reach = if uses_pool { 1 << 14 } else { 1 << 21 };
        let reaches = |base: u64, address: u64| address.wrapping_sub(base) < reach;
        if *range == EVERYWHERE {
            return self.push_kind(DW_LLE_default_location);
        }
        let known = base.filter(|&base| reaches(base, range.start));
        let (from, slot) = match known {
            Some(base) => (base, None),
            None if uses_pool => {
                let (address, index) = pool.base_for(range.start, reach - 1);
                (address, Some(index))
            }
            None => (range.start, None),
        };
        if known.is_none() {
            let is_alone = from == range.start && next.is_none_or(|next| !reaches(from, next.range.start));
            self.push_kind(match (is_alone, slot) {
                (true, Some(_)) => DW_LLE_startx_length,
                (true, None) => DW_LLE_start_length,
                (false, Some(_)) => DW_LLE_base_addressx,
                (false, None) => DW_LLE_base_address,
            });
            match slot {
                Some(index) => self.lists.push_unsigned(index),
                None => self.lists.push_fixed(from, 8),
            }
            if is_alone {
                return self.lists.push_unsigned(range.end - from);
            }
            *base = Some(from);
        }
        self.push_kind(DW_LLE_offset_pair);
        self.lists.push_unsigned(range.start - from);
        self.lists.push_unsigned(range.end - from);
    }

    fn push_kind(&mut self, kind: DwLle) {
        self.lists.push(kind.0 - u8::from(self.kind == Kind::Ranges && kind > DW_LLE_default_location));
    }

    pub fn take(&mut self) -> Table {
        let (lists, freed) = (std::mem::take(&mut self.lists), std::mem::take(&mut self.freed));
        if self.dialect != Dialect::Tagged || lists.is_empty() {
            return Table { bytes: lists, first_list: 0, freed };
        }
        let word = usize::from(self.format.word_size());
        let mut bytes = vec![0; header_len(self.format)];
        for list in &self.index {
            // The last byte ends a list, so it is also an empty one.
            bytes.push_fixed((self.index.len() * word + list.unwrap_or(lists.len() - 1)) as u64, word);
        }
        let first_list = bytes.len();
        bytes.extend_from_slice(&lists);
        set_header(&mut bytes, self.format, self.index.len());
        Table { bytes, first_list, freed }
    }
}

fn set_header(table: &mut [u8], format: Format, index_len: usize) {
    set_length(table, format);
    let header = &mut table[format.initial_length_size().into()..header_len(format)];
    header[..4].copy_from_slice(&[5, 0, 8, 0]);
    store(&mut header[4..], index_len as u64);
}

/// Turns zeros into lists that say nothing, for the tools that read a section from end to end.
pub fn filler(kind: Kind, dialect: Dialect, gap: &mut [u8]) {
    match (kind, dialect) {
        (_, Dialect::Tagged) => set_header(gap, Format::Dwarf32, 0),
        (Kind::Locations, Dialect::Pairs) => {
            // One entry for discarded code takes up the bytes that terminators of 16 leave over.
            let len = (gap.len() - 18) % 16;
            (gap[0], gap[8], gap[16]) = (1, 1, len as u8);
            gap[18..][..len].fill(DW_OP_nop.0);
        }
        _ => {}
    }
}
