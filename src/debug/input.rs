//! The image's debug sections.

use std::collections::BTreeMap;

use gimli::Reader;
use gimli::constants::*;
use rayon::prelude::*;

use super::bytes::{reader, tables};
use super::lists::{Kind, Source};
use super::object::Object;
use super::sections::DebugSection;
use super::unit::{Attribute, Field, Unit};
use super::{Fault, Result, pool};
use crate::elf::{Image, integer};

pub struct Input<'a> {
    pub image: &'a Image<'a>,
    pub info: DebugSection<'a>,
    pub types: DebugSection<'a>,
    pub abbrev: DebugSection<'a>,
    pub addr: DebugSection<'a>,
    pub line: DebugSection<'a>,
    pub macros: DebugSection<'a>,
    pub aranges: DebugSection<'a>,
    pub gdb_index: DebugSection<'a>,
    /// By whether they are of DWARF 5, then by [`Kind`].
    pub lists: [[DebugSection<'a>; 2]; 2],
    strings: std::sync::OnceLock<Strings>,
}

/// These are large, and only needed for a warning or for split DWARF.
pub struct Strings {
    pub plain: DebugSection<'static>,
    pub offsets: DebugSection<'static>,
    of_lines: DebugSection<'static>,
}

impl<'a> Input<'a> {
    pub fn read(image: &'a Image<'a>) -> Result<Self> {
        let names = [
            ".debug_info",
            ".debug_types",
            ".debug_abbrev",
            ".debug_addr",
            ".debug_line",
            ".debug_macro",
            ".debug_aranges",
            ".gdb_index",
            ".debug_ranges",
            ".debug_loc",
            ".debug_rnglists",
            ".debug_loclists",
        ];
        let sections: Vec<_> =
            names.par_iter().map(|name| DebugSection::find(&image.sections, name)).collect();
        let mut sections = sections.into_iter();
        let mut next = || sections.next().expect("each name has a field");
        Ok(Input {
            image,
            info: next()?,
            types: next()?,
            abbrev: next()?,
            addr: next()?,
            line: next()?,
            macros: next()?,
            aranges: next()?,
            gdb_index: next()?,
            lists: [[next()?, next()?], [next()?, next()?]],
            strings: Default::default(),
        })
    }

    /// Reads the headers and roots of all units. Also returns where each table in `.debug_addr` starts, in order.
    pub fn objects(&self, warnings: &mut Vec<String>) -> (Vec<Object<'_>>, Vec<usize>) {
        let mut by_abbreviations = BTreeMap::<u64, Vec<Unit>>::new();
        for (section, is_types) in [(&self.info.bytes, false), (&self.types.bytes, true)] {
            let mut warn = |offset, fault: Fault| warnings.push(warning(&place(offset, is_types), &fault));
            let mut end = 0;
            for (extent, _) in tables(section) {
                end = extent.end;
                match Unit::at(section, extent.start, is_types) {
                    Ok(unit) => by_abbreviations.entry(unit.abbreviations().1).or_default().push(unit),
                    Err(fault) => warn(extent.start, fault),
                }
            }
            if end < section.len() {
                warn(end, Fault::Malformed("its length is wrong, which hides the later units"));
            }
        }
        let mut objects: Vec<_> = by_abbreviations.into_values().map(|units| Object { units }).collect();
        warnings.par_extend(objects.par_iter_mut().flat_map_iter(|object| object.read_roots(self)));
        let mut address_tables: Vec<_> =
            objects.iter().flat_map(|object| &object.units).filter_map(pool::start_of).collect();
        address_tables.sort_unstable();
        (objects, address_tables)
    }

    pub fn lists_of(&self, kind: Kind, unit: &Unit) -> Source<'_> {
        Source::new(
            kind,
            unit,
            &self.lists[usize::from(unit.encoding().version >= 5)][kind as usize].bytes,
            false,
        )
    }

    pub fn strings(&self) -> &Strings {
        let find = |name| DebugSection::find(&self.image.sections, name).unwrap_or_default().into_owned();
        self.strings.get_or_init(|| Strings {
            plain: find(".debug_str"),
            offsets: find(".debug_str_offsets"),
            of_lines: find(".debug_line_str"),
        })
    }

    /// The root's string that has one of these names.
    pub fn string<'s>(&'s self, unit: &Unit<'s>, names: &[DwAt]) -> Option<&'s [u8]> {
        let inline =
            || unit.inline_strings.iter().find(|(name, _)| names.contains(name)).map(|(_, text)| *text);
        let Some(attribute) = unit.root(names) else { return inline() };
        let Strings { plain, offsets, of_lines } = self.strings();
        let (section, offset) = match attribute.form {
            DW_FORM_strp => (plain, attribute.value),
            DW_FORM_line_strp => (of_lines, attribute.value),
            _ => (plain, integer(offsets.bytes.get(string_slot(unit, attribute)?.range())?, false)),
        };
        Some(reader(&section.bytes, offset as usize).ok()?.read_null_terminated_slice().ok()?.slice())
    }

    /// A warning that names the unit.
    pub fn blame(&self, unit: &Unit, fault: &Fault) -> String {
        let place = place(unit.offset, unit.is_in_types_section);
        match self.string(unit, &[DW_AT_name, DW_AT_dwo_name, DW_AT_GNU_dwo_name]) {
            Some(name) => warning(&format!("{} ({place})", String::from_utf8_lossy(name)), fault),
            None => warning(&place, fault),
        }
    }
}

/// Where `.debug_str_offsets` has the offset of an indexed string.
pub fn string_slot(unit: &Unit, attribute: &Attribute) -> Option<Field> {
    let word = unit.encoding().format.word_size();
    let offset =
        unit.root_value(&[DW_AT_str_offsets_base])?.checked_add(attribute.value.checked_mul(word.into())?)?;
    Some(Field { offset: offset.try_into().ok()?, len: word })
}

fn place(offset: usize, is_in_types_section: bool) -> String {
    format!("the unit at {offset:#x} in .debug_{}", if is_in_types_section { "types" } else { "info" })
}

fn warning(unit: &str, fault: &Fault) -> String {
    format!("the debug information of {unit} is not updated: {fault}")
}
