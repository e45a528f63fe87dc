//! Puts the objects' new tables into their sections, and points the units at them.

use std::borrow::Cow;
use std::ops::Range;

use gimli::constants::*;
use rayon::prelude::*;

use super::bytes::store;
use super::input::Input;
use super::object::{Object, Update};
use super::placement::place_lists;
use super::sections::DebugSection;
use super::space::Splice;
use super::unit::{Field, Unit};
use super::{Job, indexes, pool, split};
use crate::base::SideFile;
use crate::elf::{NewSection, integer};

/// The sections that have changed so far.
#[derive(Default)]
pub struct Changed<'s>(Vec<(&'s DebugSection<'s>, Vec<u8>)>);

impl<'s> Changed<'s> {
    pub fn add(&mut self, section: &'s DebugSection<'s>, bytes: Option<Vec<u8>>) {
        self.0.extend(bytes.map(|bytes| (section, bytes)));
    }

    fn add_patched(&mut self, section: &'s DebugSection<'s>, bytes: Cow<[u8]>) {
        self.add(section, if let Cow::Owned(bytes) = bytes { Some(bytes) } else { None });
    }
}

pub fn assemble(
    job: &Job,
    objects: &[Object],
    mut updates: Vec<Update>,
    lines: Vec<(Range<usize>, Vec<u8>)>,
) -> crate::Result<(Vec<NewSection>, Vec<SideFile>)> {
    let (input, mut changed) = (job.input, Changed::default());
    let shifts = Shifts {
        abbreviations: Splice::new(
            updates.iter_mut().filter_map(|update| update.changes.twins.take()).collect(),
        ),
        addresses: Splice::new(updates.iter_mut().filter_map(|update| update.addresses.take()).collect()),
        lines: Splice::new(lines),
    };
    let [mut info, mut types, mut macros] =
        [&input.info, &input.types, &input.macros].map(|section| Cow::Borrowed(&section.bytes[..]));
    for unit in objects.iter().flat_map(|object| &object.units) {
        shifts.follow_in_root(unit, if unit.is_in_types_section { &mut types } else { &mut info });
        shifts.follow_in_macros(unit, input, &mut macros);
    }
    changed.add(&input.abbrev, shifts.abbreviations.apply(&input.abbrev.bytes));
    changed.add(&input.addr, shifts.addresses.apply(&input.addr.bytes));
    changed.add(&input.line, shifts.lines.apply(&input.line.bytes));
    drop(shifts);

    place_lists(input, &mut updates, &mut info, &mut changed);
    let splits: Vec<_> = updates.iter_mut().filter_map(|update| update.split.take()).collect();
    split::rename(input, &splits, &mut info, &mut changed);
    let side_files = split::files(job, splits)?;
    updates.into_iter().for_each(|update| update.changes.apply(info.to_mut()));

    changed.add_patched(&input.info, info);
    changed.add_patched(&input.types, types);
    changed.add_patched(&input.macros, macros);
    changed.add(&input.aranges, indexes::update_aranges(job.map, &input.aranges.bytes));
    changed.add(&input.gdb_index, indexes::update_gdb_index(job.map, &input.gdb_index.bytes));
    Ok((changed.0.into_par_iter().map(|(section, bytes)| section.with(bytes)).collect(), side_files))
}

struct Shifts {
    abbreviations: Splice,
    addresses: Splice,
    lines: Splice,
}

impl Shifts {
    fn follow_in_root(&self, unit: &Unit, section: &mut Cow<[u8]>) {
        let in_root = |names| unit.root(names).map(|attribute| (attribute.field, attribute.value));
        follow(&self.abbreviations, Some(unit.abbreviations()), section);
        follow(&self.addresses, in_root(pool::BASE), section);
        follow(&self.lines, in_root(&[DW_AT_stmt_list]), section);
    }

    /// A unit's macros start with a version, flags, and perhaps the offset of its line table.
    fn follow_in_macros(&self, unit: &Unit, input: &Input, section: &mut Cow<[u8]>) {
        let find = || {
            let start = unit.root_value(&[DW_AT_macros, DW_AT_GNU_macros])? as usize;
            let flags = input.macros.bytes.get(start..)?.get(2).filter(|&flags| flags & 2 != 0)?;
            let field = Field::new(start + 3, 4 << (flags & 1));
            Some((field, integer(input.macros.bytes.get(field.range())?, false)))
        };
        follow(&self.lines, find(), section);
    }
}

fn follow(splice: &Splice, reference: Option<(Field, u64)>, section: &mut Cow<[u8]>) {
    if let Some((field, offset)) =
        reference.filter(|&(field, offset)| field.len <= 8 && splice.follow(offset) != offset)
    {
        store(&mut section.to_mut()[field.range()], splice.follow(offset));
    }
}
