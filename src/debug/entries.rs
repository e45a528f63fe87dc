//! Updates the entries of units: their addresses, their scopes and their lists.

use std::ops::Range;

use gimli::Encoding;
use gimli::constants::*;

use super::abbreviations::{Twins, Variant};
use super::bytes::unsigned_len;
use super::edits::{Conversion, Edits, Value};
use super::lists::{Entry, Kind, Source, TableWriter};
use super::pool::Pool;
use super::sites::{List, Scope, Sites, is_root};
use super::unit::Attribute;
use super::{Fault, Result};
use crate::layout::AddressMap;

const TOO_SMALL: Fault = Fault::Unsupported("an entry too small for DW_AT_ranges");

/// The base address of a unit's lists. The output's root may have had no room to keep one.
#[derive(Clone, Copy, Default)]
pub struct Base {
    pub old: u64,
    pub new: Option<u64>,
}

/// The changes to the units of one object that lie in one file: the image, or a `.dwo` file.
pub struct Changes {
    pub edits: Edits,
    pub twins: Twins,
    /// By [`Kind`].
    pub tables: [TableWriter; 2],
    /// By [`Kind`]: where the first list lies in its section, once the table has a place.
    pub first_lists: [usize; 2],
    encoding: Encoding,
    is_split: bool,
}

pub struct Updater<'u, 'a> {
    pub map: &'u AddressMap<'u>,
    pub pool: &'u mut Pool<'a>,
    pub changes: &'u mut Changes,
}

/// A scope that has a list now.
pub struct Listed {
    conversion: Conversion,
    ranges: Vec<Range<u64>>,
    base: Option<u64>,
}

impl Changes {
    pub fn new(twins: Twins, encoding: Encoding, is_split: bool) -> Self {
        Changes {
            edits: Edits::default(),
            twins,
            tables: Kind::ALL.map(|kind| TableWriter::new(kind, encoding, is_split)),
            first_lists: [0; 2],
            encoding,
            is_split,
        }
    }

    pub fn apply(&self, info: &mut [u8]) {
        self.edits.apply(info, self.first_lists);
    }

    /// The form and size of a new `DW_AT_ranges`. In a package, readers disagree on what an offset counts from.
    fn ranges_form(&self) -> (DwForm, u8) {
        match (self.encoding.version, self.encoding.format.word_size()) {
            (5.., _) if self.is_split => (DW_FORM_rnglistx, 4),
            (4.., size) => (DW_FORM_sec_offset, size),
            (_, 4) => (DW_FORM_data4, 4),
            _ => (DW_FORM_data8, 8),
        }
    }
}

impl Updater<'_, '_> {
    /// Returns the scopes that [`Self::convert`] must finish.
    pub fn update(&mut self, sites: &Sites, sources: &[Source; 2], base: &mut Base) -> Result<Vec<Listed>> {
        let map = self.map;
        // A debugger finds a call site only by its exact address, so those claim their slots first.
        self.translate(&sites.returns, |address| map.end(address))?;
        self.translate(&sites.points, |address| map.start(address))?;
        let mut listed = Vec::new();
        for scope in &sites.scopes {
            listed.extend(self.update_scope(scope, base)?);
        }
        self.translate(&sites.pointers, |address| map.pointer(address))?;
        let mut entries = Vec::new();
        for list in &sites.lists {
            self.update_list(list, &sources[list.kind as usize], *base, &mut entries)?;
        }
        Ok(listed)
    }

    /// Comes after all units are updated, because new lists take the indices after the input's.
    pub fn convert(&mut self, mut listed: Vec<Listed>) -> Result<()> {
        listed.sort_by_key(|listed| listed.conversion.ranges_len);
        let (form, _) = self.changes.ranges_form();
        let table = &mut self.changes.tables[Kind::Ranges as usize];
        for Listed { conversion, ranges, base } in listed {
            let list = table.add(&ranges.into_iter().map(bare).collect::<Vec<_>>(), base, self.pool);
            let ranges = match form {
                DW_FORM_rnglistx => Value::Leb128(table.add_index(list)),
                _ => Value::List(Kind::Ranges, list as u64),
            };
            if matches!(ranges, Value::Leb128(index) if unsigned_len(index) > conversion.ranges_len.into()) {
                return Err(TOO_SMALL);
            }
            self.changes.edits.conversions.push(Conversion { ranges, ..conversion });
        }
        Ok(())
    }

    fn translate(&mut self, attributes: &[Attribute], rule: impl Fn(u64) -> u64) -> Result<()> {
        for attribute in attributes {
            let new = rule(self.pool.old.resolve(attribute)?);
            self.set_address(attribute, new);
        }
        Ok(())
    }

    /// Returns whether the attribute will have that value.
    fn set_address(&mut self, attribute: &Attribute, address: u64) -> bool {
        if attribute.is_indexed_address() {
            return self.pool.claim(attribute.value, address) == address;
        }
        if attribute.value != address {
            self.changes.edits.set(attribute.field, Value::Fixed(address));
        }
        true
    }

    /// Returns whether the range fits.
    fn set_range(&mut self, Scope { low, high, .. }: &Scope, range: &Range<u64>) -> bool {
        if high.is_address() {
            return self.set_address(low, range.start) && self.set_address(high, range.end);
        }
        let len = range.end.saturating_sub(range.start);
        let (value, bits) =
            if high.form == DW_FORM_udata { (Value::Leb128(len), 7) } else { (Value::Fixed(len), 8) };
        let fits = len == high.value || len.checked_shr(bits * u32::from(high.field.len)).unwrap_or(0) == 0;
        let is_set = fits && self.set_address(low, range.start);
        if is_set && len != high.value {
            self.changes.edits.set(high.field, value);
        }
        is_set
    }

    fn update_scope(&mut self, scope: &Scope, base: &mut Base) -> Result<Option<Listed>> {
        let (tag, old) = (scope.abbreviation.tag(), self.pool.old.range(&scope.low, &scope.high)?);
        if !AddressMap::is_live(old.start) {
            return Ok(None);
        }
        let ranges = self.new_ranges(tag, std::slice::from_ref(&old));
        let whole = match &ranges[..] {
            [] => Some(self.map.start(old.start)).map(|start| start..start),
            [only] => Some(only.clone()),
            _ => None,
        };
        let (low, conversion) = match whole.filter(|whole| self.set_range(scope, whole)) {
            Some(whole) => (Some(whole.start), None),
            None => {
                // A root keeps its base, which is below all of its code.
                let low = ranges.first().filter(|_| !is_root(tag)).map_or(old.start, |first| first.start);
                let conversion = self.plan_conversion(scope, low)?;
                (conversion.dropped.is_none().then_some(low), Some(conversion))
            }
        };
        if is_root(tag) {
            base.new = low;
        } else if tag == DW_TAG_subprogram && scope.low.is_indexed_address() {
            self.pool.offer_as_base(scope.low.value);
        }
        // GNU `addr2line` reads a root's list before it can resolve an indexed base.
        let base = base.new.filter(|_| !(is_root(tag) && scope.low.is_indexed_address()));
        Ok(conversion.map(|conversion| Listed { conversion, ranges, base }))
    }

    /// `DW_AT_low_pc` stays with the value `low` if there is room: as a root's base, or else as the entry.
    fn plan_conversion(&mut self, scope: &Scope, low: u64) -> Result<Conversion> {
        let &Scope { abbreviation, code, high, .. } = scope;
        let (form, ranges_len) = self.changes.ranges_form();
        let has_entry = abbreviation.attributes().iter().any(|attribute| attribute.name() == DW_AT_entry_pc);
        let name = if is_root(abbreviation.tag()) {
            Some(DW_AT_low_pc)
        } else {
            (!has_entry).then_some(DW_AT_entry_pc)
        };
        let ample = [(name, false), (name, true), (None, false), (None, true)].map(|form| (form, ranges_len));
        // Where both addresses are short indices, as on RISC-V, the list's index has to be short too.
        let tight = (1..ranges_len).filter(|_| form == DW_FORM_rnglistx).map(|len| ((None, false), len));
        for ((name, is_padded), ranges_len) in ample.into_iter().chain(tight) {
            let (variant, dropped) =
                (Variant { low: name, is_padded }, name.is_none().then_some(scope.low.field));
            let new_code = self.changes.twins.code(abbreviation, variant);
            let room: usize =
                [code, high.field].into_iter().chain(dropped).map(|field| field.range().len()).sum();
            let spare = room.checked_sub(unsigned_len(new_code) + usize::from(ranges_len));
            if let Some(spare) = spare.filter(|&spare| (spare > 0) == is_padded)
                && (dropped.is_some() || self.set_address(&scope.low, low))
            {
                self.changes.twins.add(abbreviation, variant, form);
                let (high, ranges, spare) = (high.field, Value::Fixed(0), spare as u8);
                return Ok(Conversion { code, new_code, dropped, high, ranges, ranges_len, spare });
            }
        }
        Err(TOO_SMALL)
    }

    /// The range with the entry comes first, because debuggers take its start for the entry.
    fn new_ranges(&self, tag: DwTag, old: &[Range<u64>]) -> Vec<Range<u64>> {
        if !old.iter().any(|range| self.map.touches(range)) {
            return old.to_vec();
        }
        let mut ranges = self.map.cover(old.iter().cloned(), is_root(tag) || tag == DW_TAG_subprogram);
        let entry = self.map.start(old[0].start);
        if let Some(index) = ranges.iter().position(|range| range.contains(&entry)).filter(|_| !is_root(tag))
        {
            if tag == DW_TAG_subprogram && ranges[index].start < entry {
                ranges.push(ranges[index].start..entry);
                ranges[index].start = entry;
            }
            ranges[..=index].rotate_right(1);
        }
        ranges
    }

    fn new_locations<'e>(&self, old: &[Entry<'e>]) -> Vec<Entry<'e>> {
        let mut new = Vec::new();
        for entry in old {
            let (start, end) = (self.map.start(entry.range.start), self.map.end(entry.range.end));
            // An empty range at a function's entry gives the value that a parameter came with.
            if entry.range.is_empty() {
                new.push(Entry { range: start..start, ..*entry });
            }
            new.extend(self.map.cover([entry.range.clone()], false).into_iter().map(|range| {
                let views = [
                    entry.views[0] * u64::from(range.start == start),
                    entry.views[1] * u64::from(range.end == end),
                ];
                Entry { range, views, ..*entry }
            }));
        }
        new.sort_by_key(|entry| entry.range.start);
        new.dedup_by(|next, kept| {
            let joins = next.range.start == kept.range.end && next.expression == kept.expression;
            if joins {
                (kept.range.end, kept.views[1]) = (next.range.end, next.views[1]);
            }
            joins
        });
        new
    }

    fn update_list<'s>(
        &mut self,
        List { kind, tag, attribute, views }: &List,
        source: &Source<'s>,
        base: Base,
        entries: &mut Vec<Entry<'s>>,
    ) -> Result<()> {
        let offsets = (source.locate(attribute)?, views.map(|views| views.value as usize));
        let extents = source.read(offsets, base.old, &self.pool.old, entries)?;
        // A root goes on covering its discarded functions, or `llvm-dwarfdump --verify` complains of them.
        let discarded: Vec<_> = entries.extract_if(.., |entry| entry.range.start == 0).collect();
        if entries.iter().any(|entry| self.map.touches(&entry.range)) {
            *entries = match kind {
                Kind::Locations => self.new_locations(entries),
                Kind::Ranges => {
                    let old: Vec<_> = entries.drain(..).map(|entry| entry.range).collect();
                    self.new_ranges(*tag, &old).into_iter().map(bare).collect()
                }
            };
        }
        entries.extend(discarded.into_iter().filter(|_| is_root(*tag)));
        let Changes { edits, tables, .. } = self.changes;
        let table = &mut tables[*kind as usize];
        extents.into_iter().for_each(|extent| table.free(extent));
        if let Some(views) = views {
            edits.set(views.field, Value::List(*kind, table.add_views(entries) as u64));
        }
        let list = table.add(entries, base.new, self.pool);
        match attribute.form {
            DW_FORM_rnglistx | DW_FORM_loclistx => table.set_index(attribute.value as usize, list),
            _ => edits.set(attribute.field, Value::List(*kind, list as u64)),
        }
        Ok(())
    }
}

fn bare(range: Range<u64>) -> Entry<'static> {
    Entry { range, ..Entry::default() }
}
