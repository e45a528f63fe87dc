//! Adds to an abbreviation table the twins that have `DW_AT_ranges` in place of `DW_AT_high_pc`.

use std::ops::Range;

use foldhash::HashMap;
use gimli::constants::*;
use gimli::{Abbreviation, Abbreviations, DebugAbbrev, LittleEndian, Reader};

use super::Result;
use super::bytes::{Push, reader};
use super::unit::Unit;

pub fn parse(section: &[u8], unit: &Unit) -> Result<Abbreviations> {
    Ok(unit.header.abbreviations(&DebugAbbrev::new(section, LittleEndian))?)
}

/// How a twin differs from its original.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The new name of `DW_AT_low_pc`, unless that is dropped.
    pub low: Option<DwAt>,
    /// Whether a block of spare bytes follows `DW_AT_ranges`. Readers skip an attribute that they do not know.
    pub is_padded: bool,
}

pub struct Twins {
    /// The offset of the table's terminator.
    end: usize,
    next_code: u64,
    /// By the original's code.
    codes: HashMap<(u64, Variant), u64>,
    bytes: Vec<u8>,
}

impl Twins {
    pub fn new(section: &[u8], offset: usize) -> Result<Twins> {
        let (mut table, mut next_code) = (reader(section, offset)?, 1);
        while table.first().is_some_and(|&byte| byte != 0) {
            next_code = table.read_uleb128()?.saturating_add(1).max(next_code);
            table.skip_leb128()?;
            table.skip(1)?;
            while let (1.., form) = (table.read_uleb128()?, table.read_uleb128()?) {
                if form == u64::from(DW_FORM_implicit_const.0) {
                    table.skip_leb128()?;
                }
            }
        }
        Ok(Twins {
            end: section.len() - table.len(),
            next_code,
            codes: HashMap::default(),
            bytes: Vec::new(),
        })
    }

    /// The code that a twin has or would get.
    pub fn code(&self, original: &Abbreviation, variant: Variant) -> u64 {
        self.codes.get(&(original.code(), variant)).copied().unwrap_or(self.next_code)
    }

    pub fn add(&mut self, original: &Abbreviation, variant: Variant, ranges_form: DwForm) {
        if *self.codes.entry((original.code(), variant)).or_insert(self.next_code) != self.next_code {
            return;
        }
        self.bytes.push_unsigned(self.next_code);
        self.next_code = self.next_code.wrapping_add(1);
        self.bytes.push_unsigned(original.tag().0.into());
        self.bytes.push(original.has_children().into());
        for attribute in original.attributes() {
            let (name, form) = match (attribute.name(), variant.low) {
                (DW_AT_low_pc, None) => continue,
                (DW_AT_low_pc, Some(name)) => (name, attribute.form()),
                (DW_AT_high_pc, _) => (DW_AT_ranges, ranges_form),
                (name, _) => (name, attribute.form()),
            };
            self.bytes.push_unsigned(name.0.into());
            self.bytes.push_unsigned(form.0.into());
            if let Some(value) = attribute.implicit_const_value().filter(|_| form == DW_FORM_implicit_const) {
                self.bytes.push_signed(value);
            }
            if name == DW_AT_ranges && variant.is_padded {
                self.bytes.push_unsigned(DW_AT_hi_user.0.into());
                self.bytes.push_unsigned(DW_FORM_block1.0.into());
            }
        }
        self.bytes.extend([0, 0]);
    }

    /// What to insert into the section, and where.
    pub fn take(&mut self) -> Option<(Range<usize>, Vec<u8>)> {
        (!self.bytes.is_empty()).then(|| (self.end..self.end, std::mem::take(&mut self.bytes)))
    }
}
