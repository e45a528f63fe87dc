//! The image's debug sections, and the units in them.

use std::ops::Range;
use std::sync::Arc;

use gimli::constants::*;
use rayon::prelude::*;

use super::abbreviations::Abbreviations;
use super::addresses::Addresses;
use super::entries::entry_at;
use super::split::Container;
use super::unit::{ADDRESS_BASE, Home, SPLIT_NAME, Strings, Unit, place, warning};
use crate::base::sorted::merge;
use crate::debug::bytes::tables;
use crate::debug::entry::ListKind;
use crate::debug::fault::{Fault, Result};
use crate::debug::section::DebugSection;
use crate::elf::Image;
use crate::layout::AddressMap;

pub struct Sections<'a> {
    pub info: DebugSection<'a>,
    pub types: DebugSection<'a>,
    pub abbrev: DebugSection<'a>,
    pub addr: DebugSection<'a>,
    pub line: DebugSection<'a>,
    pub macros: DebugSection<'a>,
    pub strings: DebugSection<'a>,
    pub string_offsets: DebugSection<'a>,
    pub line_strings: DebugSection<'a>,
    pub aranges: DebugSection<'a>,
    pub gdb_index: DebugSection<'a>,
    pub names: DebugSection<'a>,
    /// By [`list_section`].
    pub lists: [DebugSection<'a>; 4],
    /// Public names and types, and then the same with GNU's flags.
    pub public: [DebugSection<'a>; 4],
}

pub fn list_section(kind: ListKind, version: u16) -> usize {
    2 * usize::from(version >= 5) + kind as usize
}

impl<'a> Sections<'a> {
    pub fn read(image: &Image<'a>) -> Result<Self> {
        let names = ".debug_info .debug_types .debug_abbrev .debug_addr .debug_line .debug_macro \
            .debug_str .debug_str_offsets .debug_line_str .debug_aranges .gdb_index .debug_names \
            .debug_ranges .debug_loc .debug_rnglists .debug_loclists \
            .debug_pubnames .debug_pubtypes .debug_gnu_pubnames .debug_gnu_pubtypes";
        let names: Vec<_> = names.split(' ').collect();
        let sections: Vec<_> =
            names.par_iter().map(|name| DebugSection::find(&image.sections, name)).collect();
        let mut sections = sections.into_iter();
        let mut next = || sections.next().expect("each name has a field");
        Ok(Sections {
            info: next()?,
            types: next()?,
            abbrev: next()?,
            addr: next()?,
            line: next()?,
            macros: next()?,
            strings: next()?,
            string_offsets: next()?,
            line_strings: next()?,
            aranges: next()?,
            gdb_index: next()?,
            names: next()?,
            lists: [next()?, next()?, next()?, next()?],
            public: [next()?, next()?, next()?, next()?],
        })
    }
}

pub struct Input<'a> {
    pub sections: &'a Sections<'a>,
    /// Those of `.debug_info` in order, and then those of `.debug_types`.
    pub units: Vec<Unit<'a>>,
    /// By unit, the code that it describes, merged and in order.
    pub code: Vec<Vec<Range<u64>>>,
    /// The units that came from each object file. They share their abbreviations, and may share their tables of
    /// addresses and of lists, so they are written together.
    pub objects: Vec<Vec<usize>>,
    /// The `.dwp` file that came with the image.
    pub package: Option<Result<Container<'a>>>,
}

impl<'a> Input<'a> {
    /// Reads the headers and roots of all units.
    pub fn read(sections: &'a Sections<'a>, warnings: &mut Vec<String>) -> Self {
        let mut units = headers(sections, warnings);
        let objects = read_roots(sections, &mut units, warnings);
        let start = |unit: &Unit| Some(Addresses::start(unit.root_number(ADDRESS_BASE)?, unit.encoding));
        let mut address_tables: Vec<_> = units.iter().filter_map(start).collect();
        address_tables.sort_unstable();

        let find_code = |unit: &mut Unit<'a>| {
            let found = find_tables(sections, &address_tables, unit).and_then(|()| code_of(unit));
            found.map_err(|fault| unit.blame(&fault))
        };
        let code: Vec<_> = units.par_iter_mut().map(find_code).collect();
        let code = code.into_iter().map(|code| code.map_err(|text| warnings.push(text)).unwrap_or_default());
        Input { sections, code: code.collect(), units, objects, package: None }
    }

    /// The index of the unit that has an offset of `.debug_info`.
    pub fn unit_at(&self, offset: u64) -> Option<usize> {
        let index =
            self.units.partition_point(|unit| unit.home == Home::Info && unit.extent.end as u64 <= offset);
        let unit = self.units.get(index)?;
        (unit.home == Home::Info && unit.extent.contains(&(offset as usize))).then_some(index)
    }

    /// Gives `work` the file that has a skeleton's split unit.
    pub fn with_split<T>(&self, skeleton: &Unit, work: impl FnOnce(&Container) -> Result<T>) -> Result<T> {
        match &self.package {
            Some(Ok(package)) => work(package),
            Some(Err(fault)) => Err(Fault::Other(format!("its package: {fault}"))),
            None => {
                let path = skeleton.root_path(&[DW_AT_comp_dir]).join(skeleton.root_path(SPLIT_NAME));
                let in_file =
                    |cause: &dyn std::fmt::Display| Fault::Other(format!("{}: {cause}", path.display()));
                let bytes = std::fs::read(&path).map_err(|error| in_file(&error))?;
                Container::parse(&bytes).and_then(|file| work(&file)).map_err(|fault| in_file(&fault))
            }
        }
    }
}

fn headers<'a>(sections: &'a Sections, warnings: &mut Vec<String>) -> Vec<Unit<'a>> {
    let mut units = Vec::new();
    let strings =
        Strings { plain: &sections.strings.bytes, of_lines: &sections.line_strings.bytes, offsets: &[] };
    for (section, home) in [(&sections.info.bytes, Home::Info), (&sections.types.bytes, Home::Types)] {
        let mut warn = |offset, fault: Fault| warnings.push(warning(&place(offset, home), &fault));
        let mut end = 0;
        for (extent, _) in tables(section) {
            end = extent.end;
            match Unit::at(section, extent.start, home) {
                Ok(unit) => units.push(Unit { strings, ..unit }),
                Err(fault) => warn(extent.start, fault),
            }
        }
        if end < section.len() {
            warn(end, Fault::Malformed("its length is wrong, which hides the later units"));
        }
    }
    units
}

/// Returns the units of each object.
fn read_roots<'a>(
    sections: &'a Sections,
    units: &mut [Unit<'a>],
    warnings: &mut Vec<String>,
) -> Vec<Vec<usize>> {
    let key = |unit: &Unit| {
        let gimli::Encoding { version, format, address_size } = unit.encoding;
        (unit.abbreviations_offset, version, format.word_size(), address_size)
    };
    let mut order: Vec<_> = units.iter_mut().enumerate().collect();
    order.sort_by_key(|(_, unit)| key(unit));
    let mut objects: Vec<_> = order.chunk_by_mut(|(_, unit), (_, next)| key(unit) == key(next)).collect();
    warnings.par_extend(objects.par_iter_mut().flat_map_iter(|object| {
        let first = &object[0].1;
        let abbreviations =
            match Abbreviations::read(&sections.abbrev.bytes, first.abbreviations_offset, first.encoding) {
                Ok(abbreviations) => Arc::new(abbreviations),
                Err(fault) => return vec![first.blame(&fault)],
            };
        let read = |(_, unit): &mut (_, &mut Unit<'a>)| {
            unit.read_root(abbreviations.clone()).err().map(|fault| unit.blame(&fault))
        };
        object.iter_mut().filter_map(read).collect()
    }));
    objects.iter().map(|object| object.iter().map(|(index, _)| *index).collect()).collect()
}

fn find_tables<'a>(sections: &'a Sections, address_tables: &[usize], unit: &mut Unit<'a>) -> Result<()> {
    let offsets = unit.root_number(&[DW_AT_str_offsets_base]).unwrap_or(0) as usize;
    unit.strings.offsets = sections.string_offsets.bytes.get(offsets..).unwrap_or_default();
    for (kind, base) in ListKind::ALL.into_iter().zip([DW_AT_rnglists_base, DW_AT_loclists_base]) {
        let index = unit.root_number(&[base]);
        let lists = &mut unit.lists[kind as usize];
        lists.section = &sections.lists[list_section(kind, unit.encoding.version)].bytes;
        lists.index = index.map_or(lists.index, |index| index as usize);
    }
    if let Some(base) = unit.root_number(ADDRESS_BASE) {
        unit.addresses = Addresses::at(&sections.addr.bytes, base, unit.encoding, address_tables)?;
    }
    unit.base = unit.root(&[DW_AT_low_pc]).map(|low| unit.address(low)).transpose()?;
    Ok(())
}

fn code_of(unit: &Unit) -> Result<Vec<Range<u64>>> {
    if unit.root(&[DW_AT_high_pc, DW_AT_ranges]).is_none() {
        return Ok(Vec::new());
    }
    if unit.encoding.address_size != 8 {
        return Err(Fault::Unsupported("an address size other than 8"));
    }
    let mut code = entry_at(unit, unit.first_entry, false)?.ranges().to_vec();
    code.retain(|range| AddressMap::is_live(range.start) && !range.is_empty());
    merge(&mut code);
    Ok(code)
}
