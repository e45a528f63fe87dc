//! Puts the objects' new units and tables into their sections, and fills in every reference.

use std::mem::take;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use gimli::constants::*;
use rayon::prelude::*;

use super::object::{Job, NewObject};
use super::places::Places;
use super::splice::Splice;
use super::strings::NewStrings;
use super::{indexes, names, split};
use crate::base::SideFile;
use crate::base::sorted::merge;
use crate::debug::bytes::{Field, tables};
use crate::debug::entry::{ListKind, Reference, Target};
use crate::debug::fault::{Fault, Result};
use crate::debug::read::input::{Input, list_section};
use crate::debug::read::unit::Home;
use crate::elf::NewSection;

/// Where each section's old and new parts lie.
struct Splices {
    info: Splice,
    addresses: Splice,
    lines: Splice,
    /// By [`list_section`].
    lists: [Splice; 4],
    /// By object, where its abbreviations start.
    abbreviations: Vec<usize>,
}

/// The sections that have references in them.
struct Patched {
    info: Vec<u8>,
    types: Vec<u8>,
    addresses: Vec<u8>,
    lists: [Vec<u8>; 4],
}

pub fn assemble(job: Job, mut objects: Vec<NewObject>) -> Result<(Vec<NewSection>, Vec<SideFile>)> {
    let (input, old) = (job.input, job.input.sections);
    let side_files = side_files(job, &mut objects)?;
    let (mut strings, mut line_strings) =
        (NewStrings::new(&old.strings.bytes), NewStrings::new(&old.line_strings.bytes));
    for table in objects.iter_mut().flat_map(|object| &mut object.lines) {
        for (field, form, path) in &table.paths {
            let section = if *form == DW_FORM_strp { &mut strings } else { &mut line_strings };
            field.set(&mut table.bytes, section.offset_of(path.as_os_str().as_bytes()));
        }
    }

    let mut abbreviations = Vec::new();
    let mut splices = Splices::new(input, &mut objects, &mut abbreviations);
    let mut patched = Patched {
        info: splices.info.apply(&old.info.bytes),
        types: old.types.bytes.to_vec(),
        addresses: splices.addresses.apply(&old.addr.bytes),
        lists: std::array::from_fn(|at| splices.lists[at].apply(&old.lists[at].bytes)),
    };
    let lines = splices.lines.apply(&old.line.bytes);
    if patched.lists.iter().chain([&patched.info, &lines]).any(|bytes| u32::try_from(bytes.len()).is_err()) {
        return Err(Fault::Unsupported("a section of 4 GiB"));
    }
    let places = Places::new(input, &splices.info, &objects);
    for (number, object) in objects.iter().enumerate() {
        Resolver { job, splices: &splices, places: &places, number, object }.patch(&mut patched);
    }

    let mut new = vec![
        (&old.info, patched.info),
        (&old.types, patched.types),
        (&old.abbrev, abbreviations),
        (&old.addr, patched.addresses),
        (&old.line, lines),
        (&old.macros, macros(input, &splices.lines)),
        (&old.aranges, indexes::aranges(job.moves, &places)),
        (&old.names, names::debug_names(&places, &mut strings)),
    ];
    new.extend(old.lists.iter().zip(patched.lists));
    new.extend(
        old.public
            .iter()
            .zip([false, false, true, true])
            .map(|(section, has_flags)| (section, names::public_names(&section.bytes, has_flags, &places))),
    );
    new.extend(indexes::gdb_index(job.moves, &places).map(|bytes| (&old.gdb_index, bytes)));
    new.extend(strings.finish().map(|bytes| (&old.strings, bytes)));
    new.extend(line_strings.finish().map(|bytes| (&old.line_strings, bytes)));
    let changed = new.into_par_iter().filter(|(section, bytes)| *section.bytes != **bytes);
    Ok((changed.map(|(section, bytes)| section.with(bytes)).collect(), side_files))
}

fn side_files(job: Job, objects: &mut [NewObject]) -> Result<Vec<SideFile>> {
    let Some((Ok(package), output)) = job.input.package.as_ref().zip(job.output) else {
        return Ok(objects.iter_mut().filter_map(|object| object.side_file.take()).collect());
    };
    let bytes = split::write(package, objects.iter_mut().filter_map(|object| object.split.take()).collect())?;
    Ok(vec![SideFile { path: split::beside(output, ".dwp"), bytes }])
}

impl Splices {
    /// Takes the bytes out of the objects. In the splices of addresses and lists, each object's table comes at
    /// its own number.
    fn new(input: &Input, objects: &mut [NewObject], abbreviations: &mut Vec<u8>) -> Splices {
        let units = objects.iter_mut().flat_map(|object| &mut object.units);
        let info =
            Splice::new(units.map(|(index, new)| (input.units[*index].extent.clone(), take(&mut new.bytes))));
        let addresses = objects.iter_mut().map(|object| &mut object.addresses);
        let addresses = Splice::new(addresses.map(|new| (new.replaces.clone(), take(&mut new.bytes))));

        let mut lines: Vec<_> = objects.iter_mut().flat_map(|object| take(&mut object.lines)).collect();
        lines.sort_by_key(|new| new.replaces.start);
        lines.dedup_by_key(|new| new.replaces.start);
        let lines = Splice::new(lines.into_iter().map(|new| (new.replaces, new.bytes)));

        let place = |object: &mut NewObject| {
            let start = abbreviations.len();
            abbreviations.extend(take(&mut object.abbreviations).into_iter().chain([0]));
            start
        };
        let abbreviations = objects.iter_mut().map(place).collect();
        let lists = std::array::from_fn(|at| splice_lists(input, objects, at));
        Splices { info, addresses, lines, lists, abbreviations }
    }
}

fn version_of(input: &Input, object: usize) -> u16 {
    input.units[input.objects[object][0]].encoding.version
}

/// Each new table goes where the first of the lists that it replaces was, or else at the end.
fn splice_lists(input: &Input, objects: &mut [NewObject], at: usize) -> Splice {
    let (section, kind) = (&input.sections.lists[at].bytes, ListKind::ALL[at % 2]);
    let is_here = |number: usize| list_section(kind, version_of(input, number)) == at;
    // In DWARF 5 a table has a header, and goes as a whole.
    let old_tables: Vec<_> =
        tables(section).take_while(|_| at == list_section(kind, 5)).map(|(extent, _)| extent).collect();
    let (mut new, mut unused) = (Vec::new(), Vec::new());
    for (number, object) in objects.iter_mut().enumerate() {
        if !is_here(number) {
            new.push((0..0, Vec::new()));
            continue;
        }
        let lists = &mut object.lists[kind as usize];
        let whole = |list: Range<usize>| overlapping_table(&old_tables, &list).unwrap_or(list);
        let mut old: Vec<_> = take(&mut lists.replaces).into_iter().map(whole).collect();
        merge(&mut old);
        let start = old.first().map_or(section.len(), |first| first.start);
        new.push((start..start, take(&mut lists.bytes)));
        unused.extend(old.into_iter().map(|old| (old.start as u64..old.end as u64, true)));
    }

    // What another unit still names stays.
    unused.sort_by_key(|(extent, _)| extent.start);
    let kept = objects
        .iter()
        .enumerate()
        .filter(|&(number, _)| is_here(number))
        .flat_map(|(_, object)| &object.kept);
    for (index, references) in kept {
        for reference in
            references.in_entries.iter().filter(|reference| reference.target == Target::List(kind))
        {
            let offset = reference.field.get(input.units[*index].section).unwrap_or(0);
            let next = unused.partition_point(|(extent, _)| extent.end <= offset);
            if let Some((_, is_unused)) = unused.get_mut(next).filter(|(extent, _)| extent.contains(&offset))
            {
                *is_unused = false;
            }
        }
    }
    let removed = unused.into_iter().filter(|(_, is_unused)| *is_unused);
    Splice::new(
        new.into_iter().chain(removed.map(|(old, _)| (old.start as usize..old.end as usize, Vec::new()))),
    )
}

fn overlapping_table(tables: &[Range<usize>], list: &Range<usize>) -> Option<Range<usize>> {
    tables.get(tables.partition_point(|table| table.end <= list.start)).cloned()
}

/// Fills in the references of one object.
struct Resolver<'r> {
    job: Job<'r>,
    splices: &'r Splices,
    places: &'r Places<'r>,
    number: usize,
    object: &'r NewObject,
}

impl Resolver<'_> {
    fn list_section(&self, kind: ListKind) -> usize {
        list_section(kind, version_of(self.job.input, self.number))
    }

    fn resolve(&self, target: Target, number: u64) -> u64 {
        let Splices { addresses, lines, lists, abbreviations, .. } = self.splices;
        match target {
            Target::Entry => self.places.entry(number),
            Target::Pointer => self.job.moves.map.pointer(number),
            Target::Abbreviations => abbreviations[self.number] as u64,
            Target::Lines => lines.follow(number),
            Target::Addresses => addresses.follow(number),
            Target::List(kind) => lists[self.list_section(kind)].follow(number),
            Target::NewAddresses => {
                number + (addresses.starts[self.number] + self.object.addresses.first_slot) as u64
            }
            Target::NewList(kind) => {
                let start = lists[self.list_section(kind)].starts[self.number];
                number + (start + self.object.lists[kind as usize].first_list) as u64
            }
        }
    }

    fn patch(&self, patched: &mut Patched) {
        let (input, at) = (self.job.input, self.list_section(ListKind::Locations));
        for (index, new) in &self.object.units {
            self.patch_new(&new.references, self.places.extent(*index).start as usize, &mut patched.info);
        }
        let locations = &self.object.lists[ListKind::Locations as usize];
        self.patch_new(
            &locations.references,
            self.splices.lists[at].starts[self.number],
            &mut patched.lists[at],
        );

        for (index, references) in &self.object.kept {
            let unit = &input.units[*index];
            if unit.home == Home::Types {
                self.patch_old(&references.in_entries, unit.section, |offset| offset, &mut patched.types);
            } else {
                let distance = self.places.extent(*index).start.wrapping_sub(unit.extent.start as u64);
                let follow = |offset: u64| offset.wrapping_add(distance);
                self.patch_old(&references.in_entries, unit.section, follow, &mut patched.info);
            }
            let (old, follow) =
                (&input.sections.lists[at].bytes, |offset| self.splices.lists[at].follow(offset));
            self.patch_old(&references.in_locations, old, follow, &mut patched.lists[at]);
            let (old, follow) = (&input.sections.addr.bytes, |offset| self.splices.addresses.follow(offset));
            self.patch_old(&references.in_addresses, old, follow, &mut patched.addresses);
        }
    }

    /// For new bytes, which are at `start` of the section.
    fn patch_new(&self, references: &[Reference], start: usize, section: &mut [u8]) {
        for Reference { field, target } in references {
            let field = field.after(start);
            field.get(section).inspect(|&number| field.set(section, self.resolve(*target, number)));
        }
    }

    /// For bytes of the input. Entries may share a list, so its numbers are read from the `old` section.
    fn patch_old(
        &self,
        references: &[Reference],
        old: &[u8],
        follow: impl Fn(u64) -> u64,
        section: &mut [u8],
    ) {
        for Reference { field, target } in references {
            let new = Field::new(follow(field.offset.into()) as usize, field.len);
            if let Some(number) = field.get(old).filter(|_| new.range().end <= section.len()) {
                new.set(section, self.resolve(*target, number));
            }
        }
    }
}

/// A unit's macros start with a version, flags, and perhaps the offset of its line table.
fn macros(input: &Input, lines: &Splice) -> Vec<u8> {
    let old = &input.sections.macros.bytes;
    let mut new = old.to_vec();
    for start in input.units.iter().filter_map(|unit| unit.root_number(&[DW_AT_macros, DW_AT_GNU_macros])) {
        let flags = old.get(start as usize..).and_then(|rest| rest.get(2)).filter(|&flags| flags & 2 != 0);
        let Some(field) = flags.map(|flags| Field::new(start as usize + 3, 4u8 << (flags & 1))) else {
            continue;
        };
        field.get(old).inspect(|&offset| field.set(&mut new, lines.follow(offset)));
    }
    new
}
