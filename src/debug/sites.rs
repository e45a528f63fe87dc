//! Finds the attributes of a unit that depend on where code is.

use gimli::constants::*;
use gimli::{Abbreviation, Abbreviations, AttributeSpecification};

use super::Result;
use super::lists::Kind;
use super::unit::{Attribute, Field, Unit};

#[derive(Default)]
pub struct Sites<'a> {
    /// The addresses after calls.
    pub returns: Vec<Attribute>,
    /// The addresses of instructions.
    pub points: Vec<Attribute>,
    /// Addresses in expressions, some of which are of functions.
    pub pointers: Vec<Attribute>,
    pub scopes: Vec<Scope<'a>>,
    pub lists: Vec<List>,
}

/// An entry with `DW_AT_low_pc` and `DW_AT_high_pc`.
pub struct Scope<'a> {
    pub abbreviation: &'a Abbreviation,
    pub code: Field,
    pub low: Attribute,
    pub high: Attribute,
}

pub struct List {
    pub kind: Kind,
    pub tag: DwTag,
    pub attribute: Attribute,
    pub views: Option<Attribute>,
}

pub fn is_root(tag: DwTag) -> bool {
    matches!(tag, DW_TAG_compile_unit | DW_TAG_skeleton_unit | DW_TAG_partial_unit)
}

fn list_kind(name: DwAt, form: DwForm, version: u16) -> Option<Kind> {
    let names_list = match form {
        DW_FORM_sec_offset | DW_FORM_rnglistx | DW_FORM_loclistx => true,
        DW_FORM_data4 | DW_FORM_data8 => version < 4 && name != DW_AT_data_member_location,
        _ => false,
    };
    match name {
        _ if !names_list => None,
        DW_AT_ranges | DW_AT_start_scope => Some(Kind::Ranges),
        DW_AT_location
        | DW_AT_frame_base
        | DW_AT_string_length
        | DW_AT_return_addr
        | DW_AT_static_link
        | DW_AT_segment
        | DW_AT_use_location
        | DW_AT_data_member_location
        | DW_AT_vtable_elem_location => Some(Kind::Locations),
        _ => None,
    }
}

fn matters(attribute: &AttributeSpecification, version: u16) -> bool {
    list_kind(attribute.name(), attribute.form(), version).is_some()
        || matches!(
            attribute.name(),
            DW_AT_low_pc
                | DW_AT_high_pc
                | DW_AT_entry_pc
                | DW_AT_call_pc
                | DW_AT_call_return_pc
                | DW_AT_GNU_locviews
                | DW_AT_location
                | DW_AT_call_value
                | DW_AT_GNU_call_site_value
        )
}

impl<'a> Sites<'a> {
    pub fn find(unit: &Unit, abbreviations: &'a Abbreviations) -> Result<Self> {
        let (mut sites, version) = (Sites::default(), unit.encoding().version);
        // Most entries describe types. By code, this tells whether an entry can be skipped whole.
        let is_inert: Vec<bool> = (1..)
            .map_while(|code| abbreviations.get(code))
            .map(|abbreviation| {
                !abbreviation.attributes().iter().any(|attribute| matters(attribute, version))
            })
            .collect();
        let mut entries = unit.header.entries_raw(abbreviations, None)?;
        while !entries.is_empty() {
            let start = entries.next_offset().0;
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            if is_inert.get(abbreviation.code() as usize - 1) == Some(&true) {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            let (tag, code) =
                (abbreviation.tag(), Field::new(unit.offset + start, entries.next_offset().0 - start));
            let (mut low, mut high, mut views, first_list) = (None, None, None, sites.lists.len());
            for specification in abbreviation.attributes() {
                if !matters(specification, version) {
                    entries.skip_attributes(std::slice::from_ref(specification))?;
                    continue;
                }
                let Some(attribute) = unit.read_attribute(&mut entries, *specification)? else { continue };
                match attribute.name {
                    DW_AT_high_pc => high = Some(attribute),
                    DW_AT_GNU_locviews => views = Some(attribute),
                    name if !attribute.is_address() => {
                        let kind = list_kind(name, attribute.form, version);
                        sites.lists.extend(kind.map(|kind| List { kind, tag, attribute, views: None }));
                    }
                    DW_AT_low_pc if tag != DW_TAG_GNU_call_site => low = Some(attribute),
                    DW_AT_low_pc | DW_AT_call_return_pc => sites.returns.push(attribute),
                    DW_AT_entry_pc | DW_AT_call_pc => sites.points.push(attribute),
                    _ => sites.pointers.push(attribute),
                }
            }
            if let Some(list) = sites.lists[first_list..].iter_mut().find(|list| list.kind == Kind::Locations)
            {
                list.views = views;
            }
            match (low, high) {
                (Some(low), Some(high)) => sites.scopes.push(Scope { abbreviation, code, low, high }),
                // At a root it is only the base of lists.
                (Some(low), None) if !is_root(tag) => sites.points.push(low),
                _ => {}
            }
        }
        Ok(sites)
    }
}
