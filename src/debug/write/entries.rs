//! Encodes entries. It chooses the form of each value, and so the abbreviation.

use std::ops::Range;

use gimli::constants::*;

use super::abbreviations::AbbreviationWriter;
use super::buffer::{Buffer, LinkForm};
use super::expression::Expressions;
use super::lists::ListWriter;
use super::offsets::OffsetRecorder;
use crate::debug::bytes::{Push, reference_len};
use crate::debug::entry::{Entry, Id, ListKind, Target, Text, Value};
use crate::debug::fault::{Fault, Result};
use crate::debug::read::unit::{Home, Unit};

/// Writes the entries of one unit, and adds to the tables of its object.
pub struct Encoder<'w> {
    unit: &'w Unit<'w>,
    abbreviations: &'w mut AbbreviationWriter,
    expressions: Expressions<'w>,
    /// By [`ListKind`].
    pub lists: [&'w mut ListWriter; 2],
    pub output: Buffer,
    pub offsets: OffsetRecorder,
    /// Those of the current entry. Its code comes first, and is known last.
    abbreviation: Vec<u8>,
    values: Buffer,
}

impl<'w> Encoder<'w> {
    pub fn new(
        abbreviations: &'w mut AbbreviationWriter,
        expressions: Expressions<'w>,
        lists: [&'w mut ListWriter; 2],
    ) -> Self {
        let (output, offsets, abbreviation, values) = Default::default();
        Encoder {
            unit: expressions.unit,
            abbreviations,
            expressions,
            lists,
            output,
            offsets,
            abbreviation,
            values,
        }
    }

    pub fn tree(&mut self, entry: &Entry) -> Result<()> {
        self.entry(entry, !entry.children.is_empty())?;
        entry.children.iter().try_for_each(|child| self.tree(child))?;
        self.output.bytes.extend((!entry.children.is_empty()).then_some(0));
        Ok(())
    }

    /// Without its children.
    pub fn entry(&mut self, entry: &Entry, has_children: bool) -> Result<()> {
        self.abbreviation.clear();
        self.abbreviation.push_unsigned(entry.tag.0.into());
        self.abbreviation.push(has_children.into());
        for (name, value) in &entry.attributes {
            match (*name, value) {
                (DW_AT_ranges, Value::Ranges(ranges))
                    if ranges.len() == 1 && entry.get(DW_AT_low_pc).is_none() =>
                {
                    self.bounds(&ranges[0]);
                }
                _ => self.attribute(*name, value)?,
            }
        }
        self.abbreviation.extend([0, 0]);

        entry.id.inspect(|&id| self.offsets.record(id, self.output.bytes.len()));
        self.output.bytes.push_unsigned(self.abbreviations.code(&self.abbreviation));
        self.output.append(&mut self.values);
        Ok(())
    }

    fn declare(&mut self, name: DwAt, form: DwForm) {
        self.abbreviation.push_unsigned(name.0.into());
        self.abbreviation.push_unsigned(form.0.into());
    }

    fn attribute(&mut self, name: DwAt, value: &Value) -> Result<()> {
        let encoding = self.unit.encoding;
        match value {
            Value::Encoded { form, number, bytes } => {
                self.declare(name, *form);
                if *form == DW_FORM_implicit_const {
                    self.abbreviation.push_signed(*number as i64);
                }
                self.values.bytes.extend_from_slice(bytes);
            }
            Value::Number(number) => self.number(name, DW_FORM_udata, *number),
            Value::Text(Text { offset: Some(offset), .. }) if self.unit.home != Home::Split => {
                self.declare(name, DW_FORM_strp);
                self.values.bytes.push_fixed(*offset, encoding.format.word_size().into());
            }
            Value::Text(text) => {
                self.declare(name, DW_FORM_string);
                self.values.bytes.push_string(&text.bytes);
            }
            Value::Address(address) => self.address(name, *address),
            &Value::Entry(Id::Input(offset)) if !self.unit.extent.contains(&(offset as usize)) => {
                if self.unit.home == Home::Split {
                    return Err(Fault::Unsupported("a reference between split units"));
                }
                self.declare(name, DW_FORM_ref_addr);
                self.values.push_reference(Target::Entry, offset.into(), reference_len(encoding));
            }
            Value::Entry(id) => {
                self.declare(name, DW_FORM_ref4);
                self.values.push_link(*id, LinkForm::InUnit, 4);
            }
            Value::Expression(expression) => {
                self.declare(name, if encoding.version >= 4 { DW_FORM_exprloc } else { DW_FORM_block });
                self.expressions.push(expression, &mut self.values, Vec::push_unsigned);
            }
            Value::Ranges(ranges) => {
                let base = self.base();
                let list =
                    self.lists[ListKind::Ranges as usize].add_ranges(ranges, base, self.expressions.pool);
                self.list(name, ListKind::Ranges, list);
            }
            Value::Locations { list, has_views } => {
                let (kind, base) = (ListKind::Locations, self.base());
                let views =
                    (*has_views && !list.is_empty()).then(|| self.lists[kind as usize].add_views(list));
                let list = self.lists[kind as usize].add_locations(list, base, &mut self.expressions);
                self.list(name, kind, list);
                views.inspect(|&views| self.offset(DW_AT_GNU_locviews, Target::NewList(kind), views as u64));
            }
            Value::Offset(target, offset) => self.offset(name, *target, *offset),
        }
        Ok(())
    }

    /// Not every reader looks for the base of a split unit in its skeleton.
    fn base(&self) -> Option<u64> {
        self.unit.base.filter(|_| !self.indexes_lists())
    }

    /// In a package, readers disagree on what the offset of a list counts from.
    fn indexes_lists(&self) -> bool {
        self.unit.home == Home::Split && self.unit.encoding.version >= 5
    }

    fn number(&mut self, name: DwAt, form: DwForm, number: u64) {
        self.declare(name, form);
        self.values.bytes.push_unsigned(number);
    }

    fn address(&mut self, name: DwAt, address: u64) {
        if self.unit.home == Home::Split {
            let form = if self.unit.encoding.version >= 5 { DW_FORM_addrx } else { DW_FORM_GNU_addr_index };
            let slot = self.expressions.pool.slot(address);
            self.number(name, form, slot);
        } else {
            self.declare(name, DW_FORM_addr);
            self.values.bytes.push_fixed(address, 8);
        }
    }

    fn bounds(&mut self, range: &Range<u64>) {
        self.address(DW_AT_low_pc, range.start);
        match u32::try_from(range.end.wrapping_sub(range.start)) {
            Ok(len) if self.unit.encoding.version >= 4 => {
                self.declare(DW_AT_high_pc, DW_FORM_data4);
                self.values.bytes.push_fixed(len.into(), 4);
            }
            _ => self.address(DW_AT_high_pc, range.end),
        }
    }

    fn list(&mut self, name: DwAt, kind: ListKind, list: usize) {
        if self.indexes_lists() {
            let index = self.lists[kind as usize].add_index(list);
            self.number(name, [DW_FORM_rnglistx, DW_FORM_loclistx][kind as usize], index);
        } else {
            self.offset(name, Target::NewList(kind), list as u64);
        }
    }

    fn offset(&mut self, name: DwAt, target: Target, offset: u64) {
        let word = self.unit.encoding.format.word_size();
        let form = match (self.unit.encoding.version, word) {
            (4.., _) => DW_FORM_sec_offset,
            (_, 4) => DW_FORM_data4,
            _ => DW_FORM_data8,
        };
        self.declare(name, form);
        self.values.push_reference(target, offset, word);
    }
}
