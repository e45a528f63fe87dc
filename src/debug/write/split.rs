//! Split DWARF: the image has only a skeleton of each unit, and its entries are in a `.dwo` or `.dwp` file.
//!
//! Those files describe code, so they change too. They are the user's, and other links may use them. So a changed
//! `.dwo` file is written to a folder beside the output, and a package is written as the output's.

use std::ops::Range;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use gimli::constants::DW_AT_comp_dir;
use object::write::{Object, SectionFlags};
use object::{BinaryFormat, Endianness, SectionKind, elf};

use super::splice::Splice;
use crate::debug::fault::{Fault, Result};
use crate::debug::package_index::{ABBREVIATIONS, INFO, Index};
use crate::debug::read::split::{Container, INDEXES};
use crate::debug::read::unit::{SPLIT_NAME, Unit};
use crate::debug::section::DebugSection;
use crate::elf::{NewSection, Section};

/// The new split units of one object.
pub struct NewSplit {
    /// Where the input has its abbreviations, which tells the objects of a package apart.
    pub object: usize,
    /// Each with its old extent in the section.
    pub units: Vec<(Range<usize>, Vec<u8>)>,
    /// As in [`Container::tables`].
    pub tables: [Vec<u8>; 3],
}

pub fn beside(output: &Path, suffix: &str) -> PathBuf {
    let mut path = output.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// The name for the copy of a `.dwo` file. `object` is a number that tells files of one name apart.
pub fn copy_name(skeleton: &Unit, output: &Path, object: usize) -> PathBuf {
    let (folder, name) = (skeleton.root_path(&[DW_AT_comp_dir]), skeleton.root_path(SPLIT_NAME));
    let mut path = beside(output, "-dwo").join(format!("{object}-"));
    path.as_mut_os_string().push(name.with_extension("dwo").file_name().unwrap_or_default());
    // A relative name counts from the compiler's folder. Where that is ours, the build stays relocatable.
    let is_elsewhere = folder.is_absolute() && std::env::current_dir().is_ok_and(|here| here != folder);
    if is_elsewhere { std::path::absolute(&path).unwrap_or(path) } else { path }
}

/// The bytes of the updated file.
pub fn write(old: &Container, objects: Vec<NewSplit>) -> Result<Vec<u8>> {
    let (mut units, mut tables) = (Vec::new(), HashMap::default());
    for object in objects {
        units.extend(object.units);
        tables.insert(object.object, object.tables);
    }
    let mut splice = Splice::new(units);
    let info = old.info.1.with(splice.apply(&old.info.1.bytes));

    let mut indexes = old.indexes.clone();
    for index in indexes.iter_mut().flatten() {
        for row in 0..index.len() {
            let Range { start, end } = index.get(row, INFO);
            index.set(row, INFO, splice.follow(start as u64) as usize..splice.follow(end as u64) as usize);
        }
    }
    let mut new = Vec::new();
    for (at, (_, section)) in old.tables.iter().enumerate() {
        let bytes = match old.indexes[0] {
            None => tables.get_mut(&0).map(|tables| std::mem::take(&mut tables[at])).unwrap_or_default(),
            Some(_) => repack(old, at, &tables, &mut indexes),
        };
        new.extend((!bytes.is_empty()).then(|| section.with(bytes)));
    }
    for (name, index) in INDEXES.into_iter().zip(indexes) {
        let section = DebugSection::find(&old.sections, name)?;
        new.extend(index.map(|index| section.with(index.to_bytes())));
    }
    to_bytes(old, info, new)
}

/// Joins the parts of one of a package's sections afresh, and notes their places.
fn repack(
    package: &Container,
    at: usize,
    new_tables: &HashMap<usize, [Vec<u8>; 3]>,
    new_indexes: &mut [Option<Index>; 2],
) -> Vec<u8> {
    let ((column, section), mut bytes, mut placed) = (&package.tables[at], Vec::new(), HashMap::default());
    for (is_types, (old, new)) in [false, true].into_iter().zip(package.indexes.iter().zip(new_indexes)) {
        let (Some(old), Some(new)) = (old, new) else { continue };
        for row in (0..old.len()).filter(|&row| !is_types || !old.get(row, *column).is_empty()) {
            let object = old.get(row, ABBREVIATIONS).start;
            let part = placed.entry(object).or_insert_with(|| {
                let (table, start) = (new_tables.get(&object).map(|tables| &tables[at][..]), bytes.len());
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

fn to_bytes(old: &Container, info: NewSection, new: Vec<NewSection>) -> Result<Vec<u8>> {
    let mut file = Object::new(BinaryFormat::Elf, old.architecture, Endianness::Little);
    let is_kept =
        |section: &&Section| section.index != old.info.0 && new.iter().all(|new| new.name != section.name);
    let kept = old.sections.iter().filter(is_kept).map(|old| (old.name, old.flags, old.alignment, old.bytes));
    let added =
        [&info].into_iter().chain(&new).map(|new| (&new.name[..], new.flags, new.alignment, &new.bytes[..]));
    for (name, flags, alignment, bytes) in kept.chain(added) {
        let id = file.add_section(Vec::new(), name.to_vec(), SectionKind::Debug);
        let sh_flags = elf::SectionFlags(flags.0 & (elf::SHF_COMPRESSED.0 | elf::SHF_EXCLUDE.0));
        file.section_mut(id).flags = SectionFlags::Elf { sh_type: elf::SHT_PROGBITS, sh_flags };
        file.set_section_data(id, bytes, alignment);
    }
    file.write().map_err(|error| Fault::Other(error.to_string()))
}
