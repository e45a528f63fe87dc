//! A unit, read as far as its root, with all the tables that its entries can name.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use gimli::constants::*;
use gimli::{Encoding, LittleEndian, Reader, UnitType};

use super::abbreviations::{Abbreviation, Abbreviations};
use super::addresses::Addresses;
use super::form::{Class, RawAttribute, Specification};
use super::lists::Lists;
use crate::debug::bytes::{Field, Slice, reader, string_at, table_at};
use crate::debug::entry::{ListKind, Text, Value};
use crate::debug::fault::{Fault, Result};

pub const ADDRESS_BASE: &[DwAt] = &[DW_AT_addr_base, DW_AT_GNU_addr_base];
pub const SPLIT_NAME: &[DwAt] = &[DW_AT_dwo_name, DW_AT_GNU_dwo_name];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    Info,
    Types,
    /// A `.dwo` or `.dwp` file.
    Split,
}

pub struct Unit<'a> {
    pub home: Home,
    pub section: &'a [u8],
    pub extent: Range<usize>,
    pub first_entry: usize,
    pub encoding: Encoding,
    pub kind: UnitType<usize>,
    pub abbreviations_offset: usize,

    // The rest is empty until the root is read and the tables are found.
    pub abbreviations: Arc<Abbreviations<'a>>,
    pub root: Vec<RawAttribute<'a>>,
    pub addresses: Addresses<'a>,
    /// By [`ListKind`].
    pub lists: [Lists<'a>; 2],
    pub strings: Strings<'a>,
    /// The address that its lists count from.
    pub base: Option<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Strings<'a> {
    pub plain: &'a [u8],
    pub of_lines: &'a [u8],
    /// From the unit's first one on.
    pub offsets: &'a [u8],
}

/// Steps through the entries of a unit.
pub struct Cursor<'u, 'a> {
    pub unit: &'u Unit<'a>,
    rest: Slice<'a>,
}

impl<'a> Unit<'a> {
    pub fn at(section: &'a [u8], offset: usize, home: Home) -> Result<Self> {
        let (extent, _) = table_at(section, offset)?;
        let header = match home {
            Home::Types => gimli::DebugTypes::new(&section[extent.clone()], LittleEndian).units().next()?,
            _ => gimli::DebugInfo::new(&section[extent.clone()], LittleEndian).units().next()?,
        };
        let header = header.ok_or(Fault::Malformed("it has no header"))?;
        let encoding = header.encoding();
        Ok(Unit {
            home,
            section,
            extent,
            first_entry: offset + header.header_size(),
            encoding,
            kind: header.type_(),
            abbreviations_offset: header.debug_abbrev_offset().0,
            abbreviations: Arc::default(),
            root: Vec::new(),
            addresses: Addresses::default(),
            lists: ListKind::ALL.map(|kind| Lists::new(kind, encoding, &[], home == Home::Split)),
            strings: Strings::default(),
            base: None,
        })
    }

    pub fn read_root(&mut self, abbreviations: Arc<Abbreviations<'a>>) -> Result<()> {
        self.abbreviations = abbreviations;
        let mut cursor = self.cursor_at(self.first_entry)?;
        let attributes = cursor.abbreviation()?.map_or(&[][..], |root| &root.attributes);
        self.root = attributes.iter().map(|attribute| cursor.attribute(attribute)).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn cursor_at(&self, offset: usize) -> Result<Cursor<'_, 'a>> {
        Ok(Cursor { unit: self, rest: reader(&self.section[..self.extent.end], offset)? })
    }

    pub fn describes_type(&self) -> bool {
        matches!(self.kind, UnitType::Type { .. } | UnitType::SplitType { .. })
    }

    /// Where the header has the offset of the abbreviations, from the unit's start.
    pub fn abbreviations_field(&self) -> Field {
        let Encoding { format, version, .. } = self.encoding;
        let offset = format.initial_length_size() + if version < 5 { 2 } else { 4 };
        Field::new(offset.into(), format.word_size())
    }

    /// The number that a skeleton and its split unit share.
    pub fn split_id(&self) -> Option<u64> {
        match self.kind {
            UnitType::Skeleton(id) | UnitType::SplitCompilation(id) => Some(id.0),
            _ => self.root_number(&[DW_AT_GNU_dwo_id]),
        }
    }

    /// The root's attribute that has one of these names.
    pub fn root(&self, names: &[DwAt]) -> Option<&RawAttribute<'a>> {
        self.root.iter().find(|attribute| names.contains(&attribute.name))
    }

    pub fn root_number(&self, names: &[DwAt]) -> Option<u64> {
        self.root(names).map(|attribute| attribute.number)
    }

    /// It is empty if the root has none.
    pub fn root_path(&self, names: &[DwAt]) -> PathBuf {
        self.root(names).map(|attribute| self.path(attribute)).unwrap_or_default()
    }

    pub fn path(&self, attribute: &RawAttribute) -> PathBuf {
        OsStr::from_bytes(&self.text(&attribute.encoded()).map(|text| text.bytes).unwrap_or_default()).into()
    }

    pub fn address(&self, attribute: &RawAttribute) -> Result<u64> {
        match (attribute.class, attribute.form) {
            (Class::Address, DW_FORM_addr) => Ok(attribute.number),
            (Class::Address, _) => self.addresses.get(attribute.number),
            _ => Err(Fault::Malformed("an address has the form of something else")),
        }
    }

    pub fn text(&self, value: &Value) -> Option<Text> {
        let &Value::Encoded { form, number, ref bytes } = value else { return None };
        let offset = match form {
            DW_FORM_string => return string_at(bytes, 0).map(Text::new),
            DW_FORM_line_strp => return string_at(self.strings.of_lines, number).map(Text::new),
            DW_FORM_strp => number,
            DW_FORM_strx
            | DW_FORM_GNU_str_index
            | DW_FORM_strx1
            | DW_FORM_strx2
            | DW_FORM_strx3
            | DW_FORM_strx4 => {
                let slot = number.saturating_mul(self.encoding.format.word_size().into());
                reader(self.strings.offsets, slot as usize).ok()?.read_offset(self.encoding.format).ok()?
                    as u64
            }
            _ => return None,
        };
        let bytes = string_at(self.strings.plain, offset)?.into();
        Some(Text { bytes, offset: Some(offset).filter(|_| self.home != Home::Split) })
    }

    /// A warning that names it.
    pub fn blame(&self, fault: &Fault) -> String {
        let place = place(self.extent.start, self.home);
        match self.root_path(&[DW_AT_name, DW_AT_dwo_name, DW_AT_GNU_dwo_name]) {
            name if name.as_os_str().is_empty() => warning(&place, fault),
            name => warning(&format!("{} ({place})", name.display()), fault),
        }
    }
}

pub fn place(offset: usize, home: Home) -> String {
    format!("the unit at {offset:#x} in .debug_{}", if home == Home::Types { "types" } else { "info" })
}

pub fn warning(unit: &str, fault: &Fault) -> String {
    format!("the debug information of {unit} is not updated: {fault}")
}

impl<'u, 'a> Cursor<'u, 'a> {
    pub fn offset(&self) -> usize {
        self.unit.extent.end - self.rest.len()
    }

    pub fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    /// Starts on the next entry. `None` ends a list of children.
    #[inline]
    pub fn abbreviation(&mut self) -> Result<Option<&'u Abbreviation<'a>>> {
        match self.rest.read_uleb128()? {
            0 => Ok(None),
            code => self.unit.abbreviations.get(code).map(Some),
        }
    }

    #[inline]
    pub fn attribute(&mut self, attribute: &Specification) -> Result<RawAttribute<'a>> {
        attribute.read(&mut self.rest, self.unit.extent.end, self.unit.encoding)
    }

    #[inline]
    pub fn skip_attribute(&mut self, attribute: &Specification) -> Result<()> {
        match attribute.len {
            Some(len) => Ok(self.rest.skip(len.into())?),
            None => self.attribute(attribute).map(drop),
        }
    }

    #[inline]
    pub fn skip_attributes(&mut self, abbreviation: &Abbreviation) -> Result<()> {
        match abbreviation.len {
            Some(len) => Ok(self.rest.skip(len)?),
            None => abbreviation.attributes.iter().try_for_each(|attribute| self.skip_attribute(attribute)),
        }
    }
}
