//! Writes what belongs to one object file: its units, their tables, their line tables and their split units.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gimli::constants::*;

use super::abbreviations::AbbreviationWriter;
use super::addresses::Pool;
use super::entries::Encoder;
use super::expression::Expressions;
use super::lines::{self, NewLines};
use super::lists::{ListWriter, NewLists};
use super::offsets::Offsets;
use super::split::{self, NewSplit};
use super::unit::{self, NewUnit, RootChanges};
use crate::base::SideFile;
use crate::debug::entry::{ListKind, Reference, Target, Text, Value};
use crate::debug::fault::{Fault, Result};
use crate::debug::package_index::{ABBREVIATIONS, INFO};
use crate::debug::read::input::Input;
use crate::debug::read::lines::{HeaderList, LineTable, Sequences};
use crate::debug::read::references::References;
use crate::debug::read::split::Container;
use crate::debug::read::unit::{ADDRESS_BASE, Home, SPLIT_NAME, Unit};
use crate::debug::update;
use crate::debug::update::entries::Updater;
use crate::debug::update::files::Files;
use crate::debug::update::inlined::{Additions, Named};
use crate::debug::update::moves::Moves;

/// What the objects share.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub input: &'a Input<'a>,
    pub moves: &'a Moves<'a>,
    pub output: Option<&'a Path>,
}

#[derive(Default)]
pub struct NewObject {
    /// The units that keep their bytes, and those that are written afresh. Each has its index.
    pub kept: Vec<(usize, References)>,
    pub units: Vec<(usize, NewUnit)>,
    /// Without the terminator.
    pub abbreviations: Vec<u8>,
    pub addresses: NewAddresses,
    /// By [`ListKind`].
    pub lists: [NewLists; 2],
    pub lines: Vec<NewLines>,
    /// The entries of its split units, by the index of their skeleton.
    pub split_entries: Vec<(usize, SplitEntries)>,
    /// For the package, or else the copy of the `.dwo` file.
    pub split: Option<NewSplit>,
    pub side_file: Option<SideFile>,
    pub warnings: Vec<String>,
}

#[derive(Default)]
pub struct NewAddresses {
    pub replaces: Range<usize>,
    pub bytes: Vec<u8>,
    pub first_slot: usize,
}

pub struct SplitEntries {
    /// Where the input's unit started, in the terms of `offsets`.
    pub start: usize,
    pub offsets: Offsets,
    pub named: Vec<Named>,
}

/// A line table of units with moved code.
struct Lines<'a> {
    unit: &'a Unit<'a>,
    table: LineTable<'a>,
    rows: Sequences,
    code: Vec<Range<u64>>,
    /// Read only where there is inlined code.
    lists: Option<[HeaderList; 2]>,
    files: Files,
}

/// The tables that the units of an object add to, in the image or in a split file.
struct Tables {
    abbreviations: AbbreviationWriter,
    lists: [ListWriter; 2],
}

struct ObjectWriter<'a> {
    job: Job<'a>,
    number: usize,
    /// By offset.
    lines: BTreeMap<u64, Lines<'a>>,
    pool: Pool,
    warnings: Vec<String>,
}

/// After a fault in its entries, the object's units keep their bytes and so their old addresses.
pub fn write(job: Job, number: usize, indices: &[usize]) -> NewObject {
    let Job { input, moves, .. } = job;
    let code = indices.iter().map(|&index| (index, moves.code_of(input, index)));
    let moved: Vec<_> = code.filter(|(_, code)| code.iter().any(|range| moves.map.touches(range))).collect();
    let mut writer =
        ObjectWriter { job, number, lines: BTreeMap::new(), pool: Pool::new(None), warnings: Vec::new() };

    let mut new = None;
    if !moved.is_empty() {
        for (index, code) in moved {
            let fault = writer.read_lines(&input.units[index], code).err();
            writer.warnings.extend(fault.map(|fault| input.units[index].blame(&fault)));
        }
        let is_written =
            |&index: &usize| input.units[index].home == Home::Info && !input.units[index].describes_type();
        new = writer.units(&indices.iter().copied().filter(is_written).collect::<Vec<_>>());
    }
    let has_failed = new.is_none() && !writer.warnings.is_empty();
    let abbreviations = || input.units[indices[0]].abbreviations.bytes.to_vec();
    let mut new = new.unwrap_or_else(|| NewObject { abbreviations: abbreviations(), ..NewObject::default() });

    for &index in
        indices.iter().filter(|index| new.units.binary_search_by_key(index, |(index, _)| index).is_err())
    {
        let (unit, mut references) = (&input.units[index], References::default());
        if let Err(fault) = references.find(unit) {
            writer.warnings.extend((!has_failed).then(|| unit.blame(&fault)));
        }
        new.kept.push((index, references));
    }
    for Lines { unit, table, rows, code, lists, mut files } in writer.lines.into_values() {
        let sequences = update::lines::update(moves, &rows, &code, &mut files);
        match lines::write(&table, lists.as_ref(), &files.added, &sequences) {
            Ok(lines) => new.lines.push(lines),
            Err(fault) => writer.warnings.push(unit.blame(&fault)),
        }
    }
    NewObject { warnings: writer.warnings, ..new }
}

impl Tables {
    fn new(unit: &Unit) -> Tables {
        let lists = ListKind::ALL.map(|kind| ListWriter::new(kind, unit.encoding, unit.home == Home::Split));
        Tables { abbreviations: AbbreviationWriter::new(&unit.abbreviations), lists }
    }
}

impl<'a> ObjectWriter<'a> {
    fn read_lines(&mut self, unit: &'a Unit<'a>, code: Vec<Range<u64>>) -> Result<()> {
        let Job { input, moves, .. } = self.job;
        let Some(table) = LineTable::of(unit, &input.sections.line.bytes)? else { return Ok(()) };
        let lines = match self.lines.entry(table.extent.start as u64) {
            Entry::Occupied(shared) => shared.into_mut(),
            Entry::Vacant(place) => {
                let (rows, files) = (table.sequences()?, Files::default());
                place.insert(Lines { unit, table, rows, code: Vec::new(), lists: None, files })
            }
        };
        if lines.lists.is_none() && !moves.map.inlined_in(&code).is_empty() {
            let [_, files] = lines.lists.insert(lines.table.lists(unit)?);
            lines.files = Files::new(&files.items);
        }
        lines.code.extend(code);
        Ok(())
    }

    fn units(&mut self, indices: &[usize]) -> Option<NewObject> {
        let units = &self.job.input.units;
        let first = &units[*indices.first()?];
        let mut owners =
            indices.iter().map(|&index| &units[index]).filter(|unit| unit.root(ADDRESS_BASE).is_some());
        let addresses = owners.next().map(|unit| &unit.addresses);
        if let Some(other) =
            owners.find(|unit| Some(&unit.addresses.extent) != addresses.map(|old| &old.extent))
        {
            self.warnings.push(
                other.blame(&Fault::Unsupported("a table of abbreviations that unrelated units share")),
            );
            return None;
        }
        self.pool = Pool::new(addresses);
        let (mut new, mut tables) = (NewObject::default(), Tables::new(first));

        let skeletons: Vec<usize> =
            indices.iter().copied().filter(|&index| units[index].split_id().is_some()).collect();
        let mut is_split_written = false;
        if let Some(&first) = skeletons.first() {
            let ranges = &mut tables.lists[ListKind::Ranges as usize];
            let written = self
                .job
                .input
                .with_split(&units[first], |file| self.split_units(file, &skeletons, ranges, &mut new));
            is_split_written =
                written.map_err(|fault| self.warnings.push(units[first].blame(&fault))).is_ok();
        }
        for &index in indices {
            let Tables { abbreviations, lists: [ranges, locations] } = &mut tables;
            let changes = self.root_changes(index, is_split_written, &new);
            let written = self.unit(index, &units[index], changes, abbreviations, [ranges, locations]);
            new.units
                .push((index, written.map_err(|fault| self.warnings.push(units[index].blame(&fault))).ok()?));
        }

        let (bytes, first_slot) =
            std::mem::replace(&mut self.pool, Pool::new(None)).finish(first.encoding.format);
        new.addresses =
            NewAddresses { replaces: addresses.map_or(0..0, |old| old.extent.clone()), bytes, first_slot };
        (new.abbreviations, new.lists) =
            (tables.abbreviations.finish(), tables.lists.map(ListWriter::finish));
        Some(new)
    }

    fn root_changes(&self, index: usize, is_split_written: bool, new: &NewObject) -> RootChanges<'a> {
        let unit = &self.job.input.units[index];
        let is_standard = unit.encoding.version >= 5;
        let mut changes = RootChanges { adopted: &self.job.moves.adopted[index], ..RootChanges::default() };
        if self.pool.exists {
            let name = if is_standard { DW_AT_addr_base } else { DW_AT_GNU_addr_base };
            changes.attributes.push((name, Value::Offset(Target::NewAddresses, 0)));
        }
        if unit.split_id().is_some() {
            let ranges_base = (DW_AT_GNU_ranges_base, Value::Offset(Target::NewList(ListKind::Ranges), 0));
            changes.attributes.extend((!is_standard).then_some(ranges_base));
            if let Some((name, file)) = unit.root(SPLIT_NAME).zip(new.side_file.as_ref()) {
                changes
                    .attributes
                    .push((name.name, Value::Text(Text::new(file.path.as_os_str().as_bytes()))));
            }
            let is_in_new_package = is_split_written && self.job.input.package.is_some();
            changes.split_id = (!is_in_new_package).then(|| self.new_split_id(index));
        }
        changes
    }

    /// It depends on the layout, so that a debugger never pairs a skeleton with the unit of another link.
    fn new_split_id(&self, skeleton: usize) -> u64 {
        let Job { input, moves, .. } = self.job;
        let hash = |seed, number: u64| xxhash_rust::xxh3::xxh3_64_with_seed(&number.to_le_bytes(), seed);
        let mut id = hash(0, input.units[skeleton].split_id().unwrap_or(0));
        for range in moves.code_of(input, skeleton) {
            moves.map.for_each_piece(&range, |piece| id = hash(hash(id, piece.old.start), piece.new.start));
        }
        id
    }

    /// `unit` is the one with that index, or its split unit.
    fn unit(
        &mut self,
        index: usize,
        unit: &Unit,
        changes: RootChanges,
        abbreviations: &mut AbbreviationWriter,
        lists: [&mut ListWriter; 2],
    ) -> Result<NewUnit> {
        let Job { input, moves, .. } = self.job;
        let in_image = &input.units[index];
        let is_skeleton = unit.home != Home::Split && unit.split_id().is_some();
        let code = if is_skeleton { Vec::new() } else { moves.code_of(input, index) };
        let lines = in_image.root_number(&[DW_AT_stmt_list]).and_then(|offset| self.lines.get_mut(&offset));
        let lines = lines.filter(|lines| lines.lists.is_some()).map(|lines| (&lines.rows, &mut lines.files));
        let additions = Additions::new(moves, unit.encoding, lines, in_image.split_id().is_none());
        let expressions = Expressions { unit, map: &moves.map, pool: &mut self.pool };
        let [ranges, locations] = lists;
        let encoder = Encoder::new(abbreviations, expressions, [ranges, locations]);
        unit::write(unit, changes, Updater::new(moves, additions, &code), encoder)
    }

    /// Before DWARF 5, their range lists are in the image.
    fn split_units(
        &mut self,
        file: &Container,
        skeletons: &[usize],
        image_ranges: &mut ListWriter,
        new: &mut NewObject,
    ) -> Result<()> {
        let Job { input, output, .. } = self.job;
        let output = output.ok_or(Fault::Unsupported("split DWARF without the output's name"))?;
        let first = &input.units[skeletons[0]];
        let (mut tables, mut written) = (Tables::new(&file.unit(first)?), Vec::new());
        for &index in skeletons {
            let unit = file.unit(&input.units[index])?;
            let Tables { abbreviations, lists: [ranges, locations] } = &mut tables;
            let ranges = if unit.encoding.version >= 5 { ranges } else { &mut *image_ranges };
            let split_id = input.package.is_none().then(|| self.new_split_id(index));
            let changes = RootChanges { split_id, ..RootChanges::default() };
            let part = file.part(unit.split_id().unwrap_or(0), INFO, &file.info.1)?;
            let new = self.unit(index, &unit, changes, abbreviations, [ranges, locations])?;
            written.push((index, part.start, unit.extent, new));
        }

        let lists = tables.lists.map(ListWriter::finish);
        let (mut units, mut entries) = (Vec::new(), Vec::new());
        for (index, part, extent, NewUnit { mut bytes, references, offsets, named }) in written {
            for Reference { field, target } in references {
                let Target::NewList(kind) = target else { continue };
                let offset = field.get(&bytes).unwrap_or(0) + lists[kind as usize].first_list as u64;
                field.set(&mut bytes, offset);
            }
            units.push((part + extent.start..part + extent.end, bytes));
            entries.push((index, SplitEntries { start: extent.start, offsets, named }));
        }
        let object = file.part(first.split_id().unwrap_or(0), ABBREVIATIONS, &file.tables[0].1)?.start;
        let [ranges, locations] = lists.map(|lists| lists.bytes);
        let abbreviations = [tables.abbreviations.finish(), vec![0]].concat();
        let split = NewSplit { object, units, tables: [abbreviations, ranges, locations] };
        if input.package.is_some() {
            new.split = Some(split);
        } else {
            let path = split::copy_name(first, output, self.number);
            new.side_file = Some(SideFile { path, bytes: split::write(file, vec![split])? });
        }
        new.split_entries = entries;
        Ok(())
    }
}
