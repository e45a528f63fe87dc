//! How the value of one attribute is encoded, and what it depends on.

use gimli::constants::*;
use gimli::{Encoding, Reader};

use crate::debug::bytes::{Field, Slice, reference_len};
use crate::debug::entry::{ListKind, Value};
use crate::debug::fault::{Fault, Result};
use crate::elf::integer;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// It depends on nothing that changes.
    Plain,
    /// An entry, by its offset in the unit.
    LocalEntry,
    /// An entry, by its offset in the section.
    GlobalEntry,
    Address,
    Expression,
    List(ListKind),
    /// gcc's view numbers for the entry's list of locations.
    Views,
    /// Each entry gives the form itself.
    Indirect,
}

/// One attribute of an abbreviation.
#[derive(Clone, Copy)]
pub struct Specification {
    pub name: DwAt,
    pub form: DwForm,
    pub class: Class,
    /// Absent if it differs from entry to entry.
    pub len: Option<u8>,
    pub implicit: i64,
}

/// One attribute of an entry.
#[derive(Clone, Copy)]
pub struct RawAttribute<'a> {
    pub name: DwAt,
    pub form: DwForm,
    pub class: Class,
    /// For a block, its length.
    pub number: u64,
    pub bytes: &'a [u8],
    /// Of those bytes in their section.
    pub offset: usize,
}

impl<'a> RawAttribute<'a> {
    pub fn field(&self) -> Field {
        Field::new(self.offset, self.bytes.len())
    }

    pub fn encoded(&self) -> Value<'a> {
        Value::Encoded { form: self.form, number: self.number, bytes: self.bytes.into() }
    }

    /// A block without its length.
    pub fn block(&self) -> &'a [u8] {
        &self.bytes[self.bytes.len() - self.number as usize..]
    }
}

impl Specification {
    pub fn new(name: DwAt, form: DwForm, encoding: Encoding) -> Self {
        let class = class(name, form, encoding.version);
        Specification { name, form, class, len: fixed_len(form, encoding), implicit: 0 }
    }

    /// `rest` is what is left of a section up to the offset `end`.
    #[inline]
    pub fn read<'a>(&self, rest: &mut Slice<'a>, end: usize, encoding: Encoding) -> Result<RawAttribute<'a>> {
        let &Specification { name, form, class, .. } = self;
        let start = rest.slice();
        let block = |len: u64, rest: &mut Slice| rest.skip(len as usize).map(|()| len);
        let number = match (self.len, form) {
            (Some(0), _) => self.implicit as u64 | u64::from(form == DW_FORM_flag_present),
            (Some(len @ ..=8), _) => integer(rest.split(len.into())?.slice(), false),
            (Some(len), _) => block(len.into(), rest)?,
            (_, DW_FORM_sdata) => rest.read_sleb128()? as u64,
            (_, DW_FORM_string) => rest.read_null_terminated_slice()?.len() as u64,
            (_, DW_FORM_block1) => block(rest.read_u8()?.into(), rest)?,
            (_, DW_FORM_block2) => block(rest.read_u16()?.into(), rest)?,
            (_, DW_FORM_block4) => block(rest.read_u32()?.into(), rest)?,
            (_, DW_FORM_block | DW_FORM_exprloc) => block(rest.read_uleb128()?, rest)?,
            (_, DW_FORM_indirect) => return self.read_indirect(rest, end, encoding),
            (_, DW_FORM_udata | DW_FORM_ref_udata | DW_FORM_strx | DW_FORM_GNU_str_index)
            | (_, DW_FORM_addrx | DW_FORM_GNU_addr_index | DW_FORM_loclistx | DW_FORM_rnglistx) => {
                rest.read_uleb128()?
            }
            _ => return Err(Fault::Malformed("an attribute has an unknown form")),
        };
        let bytes = &start[..start.len() - rest.len()];
        Ok(RawAttribute { name, form, class, number, bytes, offset: end - start.len() })
    }

    fn read_indirect<'a>(
        &self,
        rest: &mut Slice<'a>,
        end: usize,
        encoding: Encoding,
    ) -> Result<RawAttribute<'a>> {
        match DwForm(rest.read_uleb128_u16()?) {
            DW_FORM_indirect => Err(Fault::Malformed("a form is indirect twice")),
            form => Specification::new(self.name, form, encoding).read(rest, end, encoding),
        }
    }
}

fn fixed_len(form: DwForm, encoding: Encoding) -> Option<u8> {
    Some(match form {
        DW_FORM_flag_present | DW_FORM_implicit_const => 0,
        DW_FORM_data1 | DW_FORM_ref1 | DW_FORM_flag | DW_FORM_strx1 | DW_FORM_addrx1 => 1,
        DW_FORM_data2 | DW_FORM_ref2 | DW_FORM_strx2 | DW_FORM_addrx2 => 2,
        DW_FORM_strx3 | DW_FORM_addrx3 => 3,
        DW_FORM_data4 | DW_FORM_ref4 | DW_FORM_ref_sup4 | DW_FORM_strx4 | DW_FORM_addrx4 => 4,
        DW_FORM_data8 | DW_FORM_ref8 | DW_FORM_ref_sup8 | DW_FORM_ref_sig8 => 8,
        DW_FORM_data16 => 16,
        DW_FORM_addr => encoding.address_size,
        DW_FORM_ref_addr => reference_len(encoding),
        DW_FORM_sec_offset | DW_FORM_strp | DW_FORM_line_strp | DW_FORM_strp_sup => {
            encoding.format.word_size()
        }
        DW_FORM_GNU_ref_alt | DW_FORM_GNU_strp_alt => encoding.format.word_size(),
        _ => return None,
    })
}

fn class(name: DwAt, form: DwForm, version: u16) -> Class {
    match form {
        DW_FORM_ref1 | DW_FORM_ref2 | DW_FORM_ref4 | DW_FORM_ref8 | DW_FORM_ref_udata => Class::LocalEntry,
        DW_FORM_ref_addr => Class::GlobalEntry,
        DW_FORM_addr | DW_FORM_addrx | DW_FORM_GNU_addr_index => Class::Address,
        DW_FORM_addrx1 | DW_FORM_addrx2 | DW_FORM_addrx3 | DW_FORM_addrx4 => Class::Address,
        DW_FORM_exprloc => Class::Expression,
        DW_FORM_rnglistx => Class::List(ListKind::Ranges),
        DW_FORM_loclistx => Class::List(ListKind::Locations),
        DW_FORM_sec_offset => class_of_offset(name),
        DW_FORM_indirect => Class::Indirect,
        // Before DWARF 4, expressions and offsets had no forms of their own.
        DW_FORM_block | DW_FORM_block1 | DW_FORM_block2 | DW_FORM_block4
            if version < 4 && !matches!(name, DW_AT_const_value | DW_AT_discr_list) =>
        {
            Class::Expression
        }
        DW_FORM_data4 | DW_FORM_data8 if version < 4 && name != DW_AT_data_member_location => {
            class_of_offset(name)
        }
        _ => Class::Plain,
    }
}

fn class_of_offset(name: DwAt) -> Class {
    match name {
        DW_AT_ranges | DW_AT_start_scope => Class::List(ListKind::Ranges),
        DW_AT_location
        | DW_AT_frame_base
        | DW_AT_string_length
        | DW_AT_return_addr
        | DW_AT_static_link
        | DW_AT_segment
        | DW_AT_use_location
        | DW_AT_data_member_location
        | DW_AT_vtable_elem_location => Class::List(ListKind::Locations),
        DW_AT_GNU_locviews => Class::Views,
        _ => Class::Plain,
    }
}
