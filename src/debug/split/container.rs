//! A `.dwo` file, which has the split units of one object, or a package of many.

use foldhash::HashMap;
use object::write::{Object, SectionFlags};
use object::{Architecture, BinaryFormat, Endianness, SectionKind, elf};

use super::Update;
use super::index::{ABBREVIATIONS, INFO, Index, LOCATIONS, RANGES};
use crate::debug::bytes::tables;
use crate::debug::lists::{Dialect, Kind};
use crate::debug::sections::DebugSection;
use crate::debug::space::Splice;
use crate::debug::unit::Unit;
use crate::debug::{Fault, Result, abbreviations};
use crate::elf::{NewSection, Section};

const INDEXES: [&str; 2] = [".debug_cu_index", ".debug_tu_index"];

pub struct Container<'a> {
    architecture: Architecture,
    /// With `-gsplit-dwarf=single` the file also has code, which is not among these.
    sections: Vec<Section<'a>>,
    /// The section that has the compilation units. gcc gives each type unit one of the same name.
    info: (usize, DebugSection<'a>),
    /// Abbreviations, ranges and locations, each with its column in an index.
    tables: [(u32, DebugSection<'a>); 3],
    /// Of compilation units and of type units. A `.dwo` file has neither.
    indexes: [Option<Index<'a>>; 2],
}

/// One object's part of the sections.
pub struct Tables<'a> {
    pub abbreviations: &'a [u8],
    /// By [`Kind`].
    pub lists: [&'a [u8]; 2],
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
        let (architecture, info) = (object::Object::architecture(&file), info.ok_or_else(lacks_unit)?);
        Ok(Container { architecture, sections, info, tables, indexes: [units?, types?] })
    }

    /// A unit's index and row, in a package.
    fn row_of(&self, id: u64) -> Result<Option<(&Index<'a>, usize)>> {
        self.indexes[0]
            .as_ref()
            .map(|index| Ok((index, index.row_of(id).ok_or_else(lacks_unit)?)))
            .transpose()
    }

    pub fn tables_of(&self, id: u64) -> Result<Tables<'_>> {
        let row = self.row_of(id)?;
        let [abbreviations, ranges, locations] = self.tables.each_ref().map(|(column, section)| {
            row.map_or(&section.bytes[..], |(index, row)| {
                section.bytes.get(index.get(row, *column)).unwrap_or_default()
            })
        });
        Ok(Tables { abbreviations, lists: [ranges, locations] })
    }

    pub fn unit(&self, id: u64) -> Result<Unit<'_>> {
        let info = &self.info.1.bytes;
        let candidates = match self.row_of(id)? {
            Some((index, row)) => vec![Unit::at(info, index.get(row, INFO).start, false)?],
            None => code_units(info).collect(),
        };
        for mut unit in candidates {
            unit.read_root(&abbreviations::parse(self.tables_of(id)?.abbreviations, &unit)?)?;
            if unit.split_id().is_some_and(|(_, other)| other == id) {
                return Ok(unit);
            }
        }
        Err(lacks_unit())
    }

    /// The bytes of the updated file.
    pub fn rewrite(&self, updates: Vec<Update>) -> Result<Vec<u8>> {
        let mut info = self.info.1.bytes.to_vec();
        // By the offset of their abbreviations, which tells objects apart.
        let mut new_tables = HashMap::default();
        for Update { mut changes, id, .. } in updates {
            let twins = Splice::new(changes.twins.take().into_iter().collect());
            let abbreviations = twins.apply(self.tables_of(id)?.abbreviations);
            let [ranges, locations] = Kind::ALL.map(|kind| {
                let table = &mut changes.tables[kind as usize];
                let table = (table.dialect != Dialect::Pairs && !table.is_empty()).then(|| table.take())?;
                changes.first_lists[kind as usize] = table.first_list;
                Some(table.bytes)
            });
            changes.apply(&mut info);
            let object = self.row_of(id)?.map_or(0, |(index, row)| index.get(row, ABBREVIATIONS).start);
            new_tables.insert(object, [abbreviations, ranges, locations]);
        }

        let mut indexes = self.indexes.clone();
        let mut new = Vec::new();
        for (at, (_, section)) in self.tables.iter().enumerate() {
            let bytes = match self.indexes[0] {
                _ if new_tables.values().all(|tables| tables[at].is_none()) => None,
                None => new_tables.get_mut(&0).and_then(|tables| tables[at].take()),
                Some(_) => Some(self.repack(at, &new_tables, &mut indexes)),
            };
            new.extend(bytes.filter(|bytes| !bytes.is_empty()).map(|bytes| section.with(bytes)));
        }
        for (name, index) in INDEXES.into_iter().zip(indexes) {
            let section = DebugSection::find(&self.sections, name)?;
            new.extend(index.map(|index| section.with(index.to_bytes())));
        }
        self.to_bytes(self.info.1.with(info), new)
    }

    /// Joins the parts of one of a package's sections afresh, and notes their places.
    fn repack(
        &self,
        at: usize,
        new_tables: &HashMap<usize, [Option<Vec<u8>>; 3]>,
        new_indexes: &mut [Option<Index>; 2],
    ) -> Vec<u8> {
        let ((column, section), mut bytes, mut placed) = (&self.tables[at], Vec::new(), HashMap::default());
        for (is_types, (old, new)) in [false, true].into_iter().zip(self.indexes.iter().zip(new_indexes)) {
            let (Some(old), Some(new)) = (old, new) else { continue };
            for row in (0..old.len()).filter(|&row| !is_types || !old.get(row, *column).is_empty()) {
                let object = old.get(row, ABBREVIATIONS).start;
                let part = placed.entry(object).or_insert_with(|| {
                    let table = new_tables.get(&object).and_then(|tables| tables[at].as_deref());
                    let start = bytes.len();
                    bytes.extend_from_slice(
                        table.or(section.bytes.get(old.get(row, *column))).unwrap_or_default(),
                    );
                    start..bytes.len()
                });
                new.set(row, *column, part.clone());
            }
        }
        bytes
    }

    fn to_bytes(&self, info: NewSection, new: Vec<NewSection>) -> Result<Vec<u8>> {
        let mut file = Object::new(BinaryFormat::Elf, self.architecture, Endianness::Little);
        let is_kept =
            |old: &&Section| old.index != self.info.0 && new.iter().all(|section| section.name != old.name);
        let kept =
            self.sections.iter().filter(is_kept).map(|old| (old.name, old.flags, old.alignment, old.bytes));
        let added = [&info]
            .into_iter()
            .chain(&new)
            .map(|new| (&new.name[..], new.flags, new.alignment, &new.bytes[..]));
        for (name, flags, alignment, bytes) in kept.chain(added) {
            let id = file.add_section(Vec::new(), name.to_vec(), SectionKind::Debug);
            let sh_flags = elf::SectionFlags(flags.0 & (elf::SHF_COMPRESSED.0 | elf::SHF_EXCLUDE.0));
            file.section_mut(id).flags = SectionFlags::Elf { sh_type: elf::SHT_PROGBITS, sh_flags };
            file.set_section_data(id, bytes, alignment);
        }
        file.write().map_err(|error| Fault::Other(error.to_string()))
    }
}

fn code_units(section: &[u8]) -> impl Iterator<Item = Unit<'_>> {
    let units = tables(section).filter_map(|(extent, _)| Unit::at(section, extent.start, false).ok());
    units.filter(|unit| !unit.describes_type())
}
