//! A table of abbreviations. Each is classed once, so that most entries can be passed over at a glance.

use gimli::constants::*;
use gimli::{Encoding, Reader};

use super::form::{Class, Specification};
use crate::debug::bytes::reader;
use crate::debug::fault::{Fault, Result};

#[derive(Default)]
pub struct Abbreviations<'a> {
    /// By code.
    pub list: Vec<Abbreviation<'a>>,
    /// The table without its terminator.
    pub bytes: &'a [u8],
}

pub struct Abbreviation<'a> {
    pub code: u64,
    /// Its encoding after the code.
    pub bytes: &'a [u8],
    pub tag: DwTag,
    pub has_children: bool,
    pub attributes: Box<[Specification]>,
    /// The size of the attributes, if all entries have the same.
    pub len: Option<usize>,
    /// Whether its entries name nothing that can move, apart from entries of their unit by `DW_FORM_ref4`.
    pub is_plain: bool,
}

impl<'a> Abbreviations<'a> {
    pub fn read(section: &'a [u8], offset: usize, encoding: Encoding) -> Result<Self> {
        let (mut rest, mut list) = (reader(section, offset)?, Vec::new());
        let mut attributes = Vec::new();
        while rest.first().is_some_and(|&byte| byte != 0) {
            let (code, start) = (rest.read_uleb128()?, rest.slice());
            let (tag, has_children) = (DwTag(rest.read_uleb128_u16()?), rest.read_u8()? != 0);
            attributes.clear();
            while let (name @ 1.., form) = (rest.read_uleb128_u16()?, DwForm(rest.read_uleb128_u16()?)) {
                let implicit = if form == DW_FORM_implicit_const { rest.read_sleb128()? } else { 0 };
                attributes.push(Specification { implicit, ..Specification::new(DwAt(name), form, encoding) });
            }
            let is_plain =
                |attribute: &Specification| attribute.class == Class::Plain || attribute.form == DW_FORM_ref4;
            list.push(Abbreviation {
                code,
                bytes: &start[..start.len() - rest.len()],
                tag,
                has_children,
                len: attributes.iter().map(|attribute| attribute.len.map(usize::from)).sum(),
                is_plain: attributes.iter().all(is_plain),
                attributes: attributes[..].into(),
            });
        }
        list.sort_by_key(|abbreviation| abbreviation.code);
        Ok(Abbreviations { list, bytes: &section[offset..section.len() - rest.len()] })
    }

    #[inline]
    pub fn get(&self, code: u64) -> Result<&Abbreviation<'a>> {
        // Compilers count from 1.
        let usual = self.list.get(code as usize - 1).filter(|abbreviation| abbreviation.code == code);
        let search = || Some(&self.list[self.list.binary_search_by_key(&code, |other| other.code).ok()?]);
        usual.or_else(search).ok_or(Fault::Malformed("an entry has an unknown abbreviation"))
    }
}

impl Abbreviation<'_> {
    /// Whether its entries are functions that have code.
    pub fn is_function(&self) -> bool {
        self.tag == DW_TAG_subprogram
            && self.attributes.iter().any(|attribute| matches!(attribute.name, DW_AT_low_pc | DW_AT_ranges))
    }
}
