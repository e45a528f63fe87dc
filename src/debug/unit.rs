//! Units, read only as far as their root, and attributes that know where their bytes are.

use std::ops::Range;

use gimli::constants::*;
use gimli::{
    Abbreviations, AttributeSpecification, AttributeValue, Encoding, EntriesRaw, LittleEndian, Reader,
};

use super::bytes::{Slice, table_at};
use super::{Fault, Result};

/// Where a value lies in its section.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub offset: u32,
    pub len: u8,
}

/// An attribute whose value is a number, an address, an index or an offset.
#[derive(Clone, Copy, Debug)]
pub struct Attribute {
    pub name: DwAt,
    pub form: DwForm,
    pub value: u64,
    pub field: Field,
}

pub struct Unit<'a> {
    pub offset: usize,
    pub header: gimli::UnitHeader<Slice<'a>, usize>,
    pub is_in_types_section: bool,
    /// Empty until [`Self::read_root`].
    root: Vec<Attribute>,
    /// The root's strings that are not in a string section.
    pub inline_strings: Vec<(DwAt, &'a [u8])>,
}

impl Field {
    pub fn new(offset: usize, len: usize) -> Field {
        Field { offset: offset as u32, len: len as u8 }
    }

    pub fn range(self) -> Range<usize> {
        self.offset as usize..self.offset as usize + usize::from(self.len)
    }
}

impl Attribute {
    /// Whether its value is an index into `.debug_addr`.
    pub fn is_indexed_address(&self) -> bool {
        matches!(
            self.form,
            DW_FORM_addrx
                | DW_FORM_addrx1
                | DW_FORM_addrx2
                | DW_FORM_addrx3
                | DW_FORM_addrx4
                | DW_FORM_GNU_addr_index
        )
    }

    pub fn is_address(&self) -> bool {
        self.form == DW_FORM_addr || self.is_indexed_address()
    }
}

impl<'a> Unit<'a> {
    pub fn at(section: &'a [u8], offset: usize, is_in_types_section: bool) -> Result<Self> {
        let (range, _) = table_at(section, offset)?;
        if u32::try_from(range.end).is_err() {
            return Err(Fault::Unsupported("a unit beyond 4 GiB"));
        }
        let header = match is_in_types_section {
            true => gimli::DebugTypes::new(&section[range], LittleEndian).units().next()?,
            false => gimli::DebugInfo::new(&section[range], LittleEndian).units().next()?,
        };
        let header = header.filter(|header| header.address_size() == 8);
        let header = header.ok_or(Fault::Unsupported("an address size other than 8"))?;
        Ok(Unit { offset, header, is_in_types_section, root: Vec::new(), inline_strings: Vec::new() })
    }

    pub fn encoding(&self) -> Encoding {
        self.header.encoding()
    }

    pub fn describes_type(&self) -> bool {
        matches!(self.header.type_(), gimli::UnitType::Type { .. } | gimli::UnitType::SplitType { .. })
    }

    /// The header's offset into `.debug_abbrev`.
    pub fn abbreviations(&self) -> (Field, u64) {
        let Encoding { format, version, .. } = self.encoding();
        let offset =
            self.offset + usize::from(format.initial_length_size()) + if version < 5 { 2 } else { 4 };
        (Field::new(offset, format.word_size().into()), self.header.debug_abbrev_offset().0 as u64)
    }

    /// The number that a skeleton and its split unit share.
    pub fn split_id(&self) -> Option<(Field, u64)> {
        match self.header.type_() {
            gimli::UnitType::Skeleton(id) | gimli::UnitType::SplitCompilation(id) => {
                Some((Field::new(self.offset + self.header.header_size() - 8, 8), id.0))
            }
            _ => self.root(&[DW_AT_GNU_dwo_id]).map(|id| (id.field, id.value)),
        }
    }

    /// The root's attribute that has one of these names.
    pub fn root(&self, names: &[DwAt]) -> Option<&Attribute> {
        self.root.iter().find(|attribute| names.contains(&attribute.name))
    }

    pub fn root_value(&self, names: &[DwAt]) -> Option<u64> {
        self.root(names).map(|attribute| attribute.value)
    }

    pub fn read_root(&mut self, abbreviations: &Abbreviations) -> Result<()> {
        let mut entries = self.header.entries_raw(abbreviations, None)?;
        for &specification in entries.read_abbreviation()?.map_or(&[][..], |root| root.attributes()) {
            if specification.form() == DW_FORM_string {
                if let AttributeValue::String(text) = entries.read_attribute(specification)?.raw_value() {
                    self.inline_strings.push((specification.name(), text.slice()));
                }
            } else {
                let attribute = self.read_attribute(&mut entries, specification)?;
                self.root.extend(attribute);
            }
        }
        Ok(())
    }

    /// An expression that starts with an address gives that address, under the name `DW_AT_const_value`.
    pub fn read_attribute(
        &self,
        entries: &mut EntriesRaw<Slice<'a>>,
        specification: AttributeSpecification,
    ) -> Result<Option<Attribute>> {
        let (name, form) = (specification.name(), specification.form());
        let start = self.offset + entries.next_offset().0;
        let attribute = entries.read_attribute_inline(specification)?;
        let end = self.offset + entries.next_offset().0;
        let value = match attribute.raw_value() {
            _ if form == DW_FORM_indirect => return Err(Fault::Unsupported("DW_FORM_indirect")),
            AttributeValue::Exprloc(expression) => return Ok(leading_address(expression.0, end)),
            AttributeValue::Addr(address) => address,
            AttributeValue::SecOffset(number)
            | AttributeValue::DebugAddrIndex(gimli::DebugAddrIndex(number))
            | AttributeValue::DebugRngListsIndex(gimli::DebugRngListsIndex(number))
            | AttributeValue::DebugLocListsIndex(gimli::DebugLocListsIndex(number))
            | AttributeValue::DebugStrRef(gimli::DebugStrOffset(number))
            | AttributeValue::DebugLineStrRef(gimli::DebugLineStrOffset(number))
            | AttributeValue::DebugStrOffsetsIndex(gimli::DebugStrOffsetsIndex(number)) => number as u64,
            other => match other.udata_value() {
                Some(number) => number,
                None => return Ok(None),
            },
        };
        Ok(Some(Attribute { name, form, value, field: Field::new(start, end - start) }))
    }
}

fn leading_address(mut expression: Slice, end: usize) -> Option<Attribute> {
    let operation = DwOp(expression.read_u8().ok()?);
    let field = Field::new(end - expression.len(), 8);
    let (form, value) = match operation {
        DW_OP_addr => (DW_FORM_addr, expression.read_u64().ok()?),
        DW_OP_addrx | DW_OP_GNU_addr_index => (DW_FORM_addrx, expression.read_uleb128().ok()?),
        _ => return None,
    };
    Some(Attribute { name: DW_AT_const_value, form, value, field })
}
