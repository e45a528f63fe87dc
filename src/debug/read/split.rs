//! A `.dwo` file, which has the split units of one object, or a package of many.

use std::ops::Range;
use std::sync::Arc;

use gimli::constants::*;
use object::Architecture;

use super::abbreviations::Abbreviations;
use super::unit::{Home, Strings, Unit};
use crate::debug::bytes::tables;
use crate::debug::entry::ListKind;
use crate::debug::fault::{Fault, Result};
use crate::debug::package_index::{ABBREVIATIONS, INFO, Index, LOCATIONS, RANGES, STRING_OFFSETS};
use crate::debug::section::DebugSection;
use crate::elf::Section;

pub const INDEXES: [&str; 2] = [".debug_cu_index", ".debug_tu_index"];

pub struct Container<'a> {
    pub architecture: Architecture,
    /// With `-gsplit-dwarf=single` the file also has code, which is not among these.
    pub sections: Vec<Section<'a>>,
    /// The section that has the compilation units, with its index. gcc gives each type unit one of the same name.
    pub info: (usize, DebugSection<'a>),
    /// Abbreviations, ranges and locations, each with its column in an index.
    pub tables: [(u32, DebugSection<'a>); 3],
    strings: DebugSection<'a>,
    string_offsets: DebugSection<'a>,
    /// Of compilation units and of type units. A `.dwo` file has neither.
    pub indexes: [Option<Index<'a>>; 2],
}

fn lacks_unit() -> Fault {
    Fault::Other("it lacks the unit, so it is from another compilation".into())
}

impl<'a> Container<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let unreadable = |cause: &dyn std::fmt::Display| Fault::Other(cause.to_string());
        let file =
            object::read::elf::ElfFile64::<object::LittleEndian>::parse(bytes).map_err(|e| unreadable(&e))?;
        let mut sections =
            crate::elf::parse_sections(file.elf_header(), bytes).map_err(|e| unreadable(&e))?;
        sections.retain(|section| {
            section.is_debug() && (section.name.ends_with(b".dwo") || section.name.ends_with(b"_index"))
        });

        let find = |name| DebugSection::find(&sections, name);
        let old_locations = find(".debug_loc.dwo")?;
        let locations =
            if old_locations.bytes.is_empty() { find(".debug_loclists.dwo")? } else { old_locations };
        let tables = [
            (ABBREVIATIONS, find(".debug_abbrev.dwo")?),
            (RANGES, find(".debug_rnglists.dwo")?),
            (LOCATIONS, locations),
        ];
        let [units, types] = INDEXES.map(|name| {
            let section = sections.iter().find(|section| section.name == name.as_bytes());
            section
                .filter(|section| !section.bytes.is_empty())
                .map(|section| Index::parse(section.bytes))
                .transpose()
        });
        let mut info = None;
        for section in sections.iter().filter(|section| section.name.ends_with(b"debug_info.dwo")) {
            let candidate = DebugSection::read(section)?;
            if code_units(&candidate.bytes).next().is_some() {
                info = Some((section.index, candidate));
            }
        }
        Ok(Container {
            architecture: object::Object::architecture(&file),
            info: info.ok_or_else(lacks_unit)?,
            tables,
            strings: find(".debug_str.dwo")?,
            string_offsets: find(".debug_str_offsets.dwo")?,
            indexes: [units?, types?],
            sections,
        })
    }

    /// The part of a section that belongs to the unit with this ID. In a `.dwo` file that is all of it.
    pub fn part(&self, id: u64, column: u32, section: &DebugSection) -> Result<Range<usize>> {
        let Some(index) = &self.indexes[0] else { return Ok(0..section.bytes.len()) };
        let part = index.get(index.row_of(id).ok_or_else(lacks_unit)?, column);
        section.bytes.get(part.clone()).ok_or(Fault::Malformed("its index points past a section"))?;
        Ok(part)
    }

    /// A skeleton's split unit. Its offsets count from its part of the section.
    pub fn unit<'s>(&'s self, skeleton: &Unit<'s>) -> Result<Unit<'s>> {
        let id = skeleton.split_id().ok_or_else(lacks_unit)?;
        let part = |column, section: &'s DebugSection| {
            Ok::<_, Fault>(&section.bytes[self.part(id, column, section)?])
        };
        let [abbreviations, ranges, locations] =
            self.tables.each_ref().map(|(column, section)| part(*column, section));
        let abbreviations = Arc::new(Abbreviations::read(abbreviations?, 0, skeleton.encoding)?);

        for mut unit in code_units(part(INFO, &self.info.1)?) {
            if (unit.abbreviations_offset, unit.encoding) != (0, skeleton.encoding) {
                return Err(Fault::Unsupported("a file with the split units of several objects"));
            }
            unit.read_root(abbreviations.clone())?;
            if unit.split_id() != Some(id) {
                continue;
            }
            (unit.addresses, unit.base) = (skeleton.addresses.clone(), skeleton.base);
            let [own_ranges, own_locations] = &mut unit.lists;
            (own_ranges.section, own_locations.section) = (ranges?, locations?);
            let mut offsets = part(STRING_OFFSETS, &self.string_offsets)?;
            if unit.encoding.version >= 5 {
                let header_len = usize::from(unit.encoding.format.initial_length_size()) + 4;
                offsets = offsets.get(header_len..).unwrap_or_default();
            } else {
                own_ranges.section = skeleton.lists[ListKind::Ranges as usize].section;
                own_ranges.origin = skeleton.root_number(&[DW_AT_GNU_ranges_base]).unwrap_or(0) as usize;
            }
            unit.strings = Strings { plain: &self.strings.bytes, of_lines: &[], offsets };
            return Ok(unit);
        }
        Err(lacks_unit())
    }
}

fn code_units(section: &[u8]) -> impl Iterator<Item = Unit<'_>> {
    let units = tables(section).filter_map(|(extent, _)| Unit::at(section, extent.start, Home::Split).ok());
    units.filter(|unit| !unit.describes_type())
}
