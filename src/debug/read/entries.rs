//! Turns the bytes of entries into values, with their addresses resolved and their lists read.

use std::ops::Range;

use gimli::constants::*;
use smallvec::SmallVec;

use super::abbreviations::Abbreviation;
use super::form::{Class, RawAttribute};
use super::unit::{ADDRESS_BASE, Cursor, Home, Unit};
use crate::debug::entry::{Entry, Id, ListKind, Location, Target, Value};
use crate::debug::fault::{Fault, Result};

/// Trees are updated and written by recursion.
const DEEPEST: usize = 1000;

pub struct Decoder<'u, 'a> {
    pub cursor: Cursor<'u, 'a>,
    /// By [`ListKind`], the bytes of the lists that it has read.
    pub lists_read: [Vec<Range<usize>>; 2],
}

impl<'u, 'a> Decoder<'u, 'a> {
    pub fn at(unit: &'u Unit<'a>, offset: usize) -> Result<Self> {
        Ok(Decoder { cursor: unit.cursor_at(offset)?, lists_read: Default::default() })
    }

    /// Reads the next entry without its children, and tells whether it has any. `None` ends a list of children.
    pub fn next(&mut self) -> Result<Option<(Entry<'a>, bool)>> {
        let offset = self.cursor.offset();
        let Some(abbreviation) = self.cursor.abbreviation()? else { return Ok(None) };
        Ok(Some((self.entry(offset, abbreviation)?, abbreviation.has_children)))
    }

    /// Reads the children of the entry that was just read, and theirs.
    pub fn children(&mut self) -> Result<Vec<Entry<'a>>> {
        let (mut open, mut children) = (Vec::<(Entry, Vec<Entry>)>::new(), Vec::new());
        while open.len() < DEEPEST {
            match self.next()? {
                Some((entry, false)) => children.push(entry),
                Some((entry, true)) => open.push((entry, std::mem::take(&mut children))),
                None => {
                    let Some((parent, siblings)) = open.pop() else { return Ok(children) };
                    let parent = Entry { children: std::mem::replace(&mut children, siblings), ..parent };
                    children.push(parent);
                }
            }
        }
        Err(Fault::Unsupported("a nest of 1000 entries"))
    }

    /// Reads the attributes of the entry at `offset`, whose abbreviation was just read.
    pub fn entry(&mut self, offset: usize, abbreviation: &Abbreviation) -> Result<Entry<'a>> {
        let unit = self.cursor.unit;
        let mut all = SmallVec::<[RawAttribute; 16]>::new();
        for attribute in &abbreviation.attributes {
            all.push(self.cursor.attribute(attribute)?);
        }
        let find = |name| all.iter().find(|attribute| attribute.name == name);
        let is_root = offset == unit.first_entry;

        let mut attributes = Vec::with_capacity(all.len());
        for attribute in &all {
            let value = match (attribute.name, attribute.class) {
                (DW_AT_high_pc, _) => {
                    let low =
                        find(DW_AT_low_pc).ok_or(Fault::Malformed("an entry has an end but no start"))?;
                    let start = unit.address(low)?;
                    let is_address = attribute.class == Class::Address;
                    let end = if is_address {
                        unit.address(attribute)?
                    } else {
                        start.wrapping_add(attribute.number)
                    };
                    attributes.push((DW_AT_ranges, Value::Ranges(Vec::from([start..end; 1]))));
                    continue;
                }
                // A root keeps it as the base of its lists.
                (DW_AT_low_pc, _) if !is_root && find(DW_AT_high_pc).is_some() => continue,
                // These tell how to read the input, and mean nothing after that.
                (DW_AT_rnglists_base | DW_AT_loclists_base | DW_AT_GNU_ranges_base, _)
                | (_, Class::Views) => continue,
                (name, _) if ADDRESS_BASE.contains(&name) => continue,
                (DW_AT_stmt_list, _) if unit.home != Home::Split => {
                    Value::Offset(Target::Lines, attribute.number)
                }
                (_, Class::Plain | Class::Indirect) => attribute.encoded(),
                (_, Class::LocalEntry) => {
                    Value::Entry(Id::Input((unit.extent.start as u32).wrapping_add(attribute.number as u32)))
                }
                (_, Class::GlobalEntry) => Value::Entry(Id::Input(attribute.number as u32)),
                (_, Class::Address) => Value::Address(unit.address(attribute)?),
                (_, Class::Expression) => Value::Expression(attribute.block().into()),
                (_, Class::List(kind @ ListKind::Ranges)) => {
                    let list = self.list(kind, attribute, None, is_root)?;
                    Value::Ranges(list.into_iter().map(|item| item.range).collect())
                }
                (name, Class::List(kind)) => {
                    let views = find(DW_AT_GNU_locviews).filter(|_| name == DW_AT_location);
                    Value::Locations {
                        list: self.list(kind, attribute, views, false)?,
                        has_views: views.is_some(),
                    }
                }
            };
            attributes.push((attribute.name, value));
        }
        Ok(Entry { id: Some(Id::Input(offset as u32)), ..Entry::new(abbreviation.tag, attributes) })
    }

    fn list(
        &mut self,
        kind: ListKind,
        attribute: &RawAttribute,
        views: Option<&RawAttribute>,
        is_root: bool,
    ) -> Result<Vec<Location<'a>>> {
        let (unit, mut list) = (self.cursor.unit, Vec::new());
        let lists = &unit.lists[kind as usize];
        let extent =
            lists.read(lists.locate(attribute)?, unit.base.unwrap_or(0), &unit.addresses, |item, _| {
                list.push(item)
            })?;
        let views = views.map(|views| lists.read_views(views.number as usize, &mut list)).transpose()?;
        let read = &mut self.lists_read[kind as usize];
        for extent in views.into_iter().chain([extent]).filter(|extent| !extent.is_empty()) {
            match read.last_mut() {
                Some(last) if last.end == extent.start => last.end = extent.end,
                _ => read.push(extent),
            }
        }
        list.retain(|item| lists.matters(&item.range, is_root));
        Ok(list)
    }
}

/// The entry at `offset`, and all below it if `with_children`.
pub fn entry_at<'a>(unit: &Unit<'a>, offset: usize, with_children: bool) -> Result<Entry<'a>> {
    let mut decoder = Decoder::at(unit, offset)?;
    let (mut entry, has_children) = decoder.next()?.ok_or(Fault::Malformed("an entry is missing"))?;
    if has_children && with_children {
        entry.children = decoder.children()?;
    }
    Ok(entry)
}
