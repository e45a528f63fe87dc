//! Exception tables in the format of GCC's `.gcc_except_table`, which clang and rustc share.
//!
//! Only the call-site table depends on where code is. The actions and types must still be copied, because
//! the format puts them right behind it, and type numbers cannot change, because landing pads compare them.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::DwEhPe;

use super::frames::Fde;
use super::pointer::{self, Cursor, push_unsigned};
use crate::base::sorted::overlapping;
use crate::elf::Image;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSite {
    pub range: Range<u64>,
    pub pad: Option<u64>,
    /// One more than the offset of the first action; 0 for none.
    pub action: u64,
}

/// The tables of all of a function's fragments, as one.
#[derive(Clone, Default)]
pub struct Handlers {
    /// By address.
    pub sites: Vec<CallSite>,
    actions: Vec<u8>,
    type_encoding: Option<DwEhPe>,
    /// The pointer for each type number that an action uses.
    types: BTreeMap<u64, u64>,
    /// The lists of exception specifications, which follow the types.
    specifications: Vec<u8>,
}

/// Longer chains of actions are taken for cycles.
const LONGEST_CHAIN: usize = 1 << 16;

impl Handlers {
    pub fn read(image: &Image, fdes: &[&Fde]) -> Option<Handlers> {
        let mut handlers = Handlers::default();
        for fde in fdes {
            match fde.lsda {
                Some(lsda) => handlers.add_table(image, fde, lsda)?,
                // Without a table exceptions pass through; with one, an address that it lacks ends the program.
                None => handlers.sites.push(CallSite { range: fde.range.clone(), pad: None, action: 0 }),
            }
        }
        Some(handlers)
    }

    pub fn overlapping(&self, range: Range<u64>) -> &[CallSite] {
        overlapping(&self.sites, &range, |site| &site.range)
    }

    pub fn pads(&self) -> impl Iterator<Item = u64> {
        self.sites.iter().filter_map(|site| site.pad)
    }

    fn add_table(&mut self, image: &Image, fde: &Fde, address: u64) -> Option<()> {
        let mut cursor = Cursor::at(image, address);
        let pad_encoding = DwEhPe(cursor.byte()?);
        let pad_base =
            if pad_encoding.is_absent() { fde.range.start } else { cursor.pointer(pad_encoding)? };
        let type_encoding = DwEhPe(cursor.byte()?);
        let types_end = match type_encoding.is_absent() {
            true => None,
            false => Some(cursor.unsigned()?.checked_add(cursor.address())?),
        };
        let site_encoding = DwEhPe(cursor.byte()?);
        let actions_start = cursor.unsigned()?.checked_add(cursor.address())?;

        let (mut covered, mut actions_end) = (fde.range.start, actions_start);
        let mut seen = std::collections::BTreeSet::new();
        while cursor.address() < actions_start && covered < fde.range.end {
            let start = fde.range.start.checked_add(cursor.value(site_encoding)?)?;
            // With basic block sections, the other fragments' tables lie within this one's length.
            if !(covered..fde.range.end).contains(&start) {
                break;
            }
            covered = start.checked_add(cursor.value(site_encoding)?)?.min(fde.range.end);
            let (pad, action) = (cursor.value(site_encoding)?, cursor.unsigned()?);
            if action != 0 && seen.insert(action) {
                let first = actions_start.checked_add(action - 1)?;
                actions_end = actions_end.max(self.add_chain(
                    image,
                    actions_start,
                    first,
                    types_end.map(|end| (type_encoding, end)),
                )?);
            }
            if start < covered {
                let action = if action == 0 { 0 } else { action + self.actions.len() as u64 };
                self.sites.push(CallSite {
                    range: start..covered,
                    pad: (pad != 0).then(|| pad_base.wrapping_add(pad)),
                    action,
                });
            }
        }
        self.actions.extend_from_slice(
            image.bytes_from(actions_start).get(..(actions_end - actions_start) as usize)?,
        );
        Some(())
    }

    /// Notes the types that a chain of actions uses. Returns the end of its last record.
    fn add_chain(
        &mut self,
        image: &Image,
        lowest: u64,
        mut record: u64,
        types: Option<(DwEhPe, u64)>,
    ) -> Option<u64> {
        let mut end = record;
        for _ in 0..LONGEST_CHAIN {
            let mut cursor = Cursor::at(image, Some(record).filter(|&record| record >= lowest)?);
            match cursor.signed()? {
                0 => {}
                number @ 1.. => self.add_type(image, types?, number as u64)?,
                filter => self.add_specification(image, types?, !filter as u64)?,
            }
            let (origin, distance) = (cursor.address(), cursor.signed()?);
            end = end.max(cursor.address());
            if distance == 0 {
                return Some(end);
            }
            record = origin.checked_add_signed(distance)?;
        }
        None
    }

    fn add_type(&mut self, image: &Image, (encoding, types_end): (DwEhPe, u64), number: u64) -> Option<()> {
        let distance = number.checked_mul(pointer::size(encoding)? as u64)?;
        let address = types_end.checked_sub(distance).filter(|_| distance <= 1 << 20)?;
        let target = Cursor::at(image, address).pointer(encoding)?;
        let agrees = *self.type_encoding.get_or_insert(encoding) == encoding
            && *self.types.entry(number).or_insert(target) == target;
        (agrees && pointer::is_movable(encoding, image)).then_some(())
    }

    fn add_specification(&mut self, image: &Image, types: (DwEhPe, u64), offset: u64) -> Option<()> {
        self.type_encoding.get_or_insert(types.0);
        let mut cursor = Cursor::at(image, types.1.checked_add(offset)?);
        while let number @ 1.. = cursor.unsigned()? {
            self.add_type(image, types, number)?;
        }
        let lists = image.bytes_from(types.1).get(..(cursor.address() - types.1) as usize)?;
        if lists.starts_with(&self.specifications) {
            self.specifications = lists.to_vec();
        }
        self.specifications.starts_with(lists).then_some(())
    }

    /// The table for code that starts at `start`. `sites` hold output addresses.
    pub fn encode(&self, start: u64, sites: &[CallSite]) -> EncodedHandlers {
        let mut entries = Vec::new();
        for site in sites {
            let pad = site.pad.map_or(0, |pad| pad - start);
            for value in [site.range.start - start, site.range.end - site.range.start, pad, site.action] {
                push_unsigned(&mut entries, value);
            }
        }
        let mut body = vec![gimli::DW_EH_PE_uleb128.0];
        push_unsigned(&mut body, entries.len() as u64);
        body.extend(entries);

        // No landing pad base: compiler-rt's personality routine ignores one.
        let mut table = EncodedHandlers { bytes: vec![gimli::DW_EH_PE_omit.0; 2], types: Vec::new() };
        let has_actions = sites.iter().any(|site| site.action != 0);
        if has_actions {
            body.extend_from_slice(&self.actions);
        }
        let Some(encoding) = self.type_encoding.filter(|_| has_actions) else {
            table.bytes.extend(body);
            return table;
        };
        let size = pointer::size(encoding).unwrap_or(0);
        body.resize(
            body.len() + size * self.types.last_key_value().map_or(0, |(&number, _)| number as usize),
            0,
        );
        table.bytes[1] = encoding.0;
        push_unsigned(&mut table.bytes, body.len() as u64);
        table.bytes.extend(body);
        let types_end = table.bytes.len();
        table.types.extend(
            self.types
                .iter()
                .map(|(&number, &target)| (types_end - size * number as usize, encoding, target)),
        );
        table.bytes.extend_from_slice(&self.specifications);
        table
    }
}

/// An encoded table that does not know its address yet.
pub struct EncodedHandlers {
    bytes: Vec<u8>,
    types: Vec<(usize, DwEhPe, u64)>,
}

impl EncodedHandlers {
    /// Appends it to a section that starts at `base`, and returns its address.
    pub fn append_to(&self, section: &mut Vec<u8>, base: u64) -> u64 {
        let start = section.len();
        section.extend_from_slice(&self.bytes);
        for &(offset, encoding, target) in &self.types {
            pointer::store(&mut section[start + offset..], encoding, base + (start + offset) as u64, target);
        }
        base + start as u64
    }
}
