//! Puts the objects' new tables of lists into their sections, in place of the old lists.
//!
//! The new tables are mostly smaller, since they leave out discarded code. Closing up a section moves the lists
//! of other units, and any of their entries may refer to those. The entries are not decoded for that: the `-q`
//! relocations of `.debug_info` tell where the references are. Where the linker kept none, as lld on RISC-V,
//! the other lists stay where they are, and the new tables fill the gaps between them.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::ops::Range;

use super::bytes::{store, tables};
use super::entries::Changes;
use super::input::Input;
use super::lists::{Dialect, Kind, Table, filler};
use super::object::Update;
use super::output::Changed;
use super::sections::DebugSection;
use super::space::{Splice, pack};
use crate::elf::{Relocation, integer};

pub fn place_lists<'s>(
    input: &'s Input<'s>,
    updates: &mut [Update],
    info: &mut Cow<[u8]>,
    changed: &mut Changed<'s>,
) {
    let references = LazyCell::new(|| references_to_lists(input));
    for (dialect, sections) in [Dialect::Pairs, Dialect::Tagged].into_iter().zip(&input.lists) {
        for (kind, section) in Kind::ALL.into_iter().zip(sections) {
            let mut owners = owners(updates, kind, dialect);
            let new: Vec<_> = owners.iter_mut().map(|changes| changes.tables[kind as usize].take()).collect();
            if new.iter().all(|table| table.bytes.is_empty()) {
                continue;
            }
            let mut freed = freed_by(&new, dialect, &section.bytes);
            let mut bytes = Cow::Borrowed(&section.bytes[..]);
            if let Some(references) = trusted(&references, section, &input.info.bytes) {
                let splice = Splice::removing(std::mem::take(&mut freed));
                for reference in references {
                    store(&mut info.to_mut()[field(reference)], splice.follow(reference.target()));
                }
                bytes = splice.apply(&section.bytes).map_or(bytes, Cow::Owned);
            }
            let tables: Vec<_> = new.iter().map(|table| &table.bytes[..]).collect();
            let (bytes, offsets) = pack(bytes.into_owned(), freed, &tables, |gap| filler(kind, dialect, gap));
            for ((changes, table), offset) in owners.into_iter().zip(&new).zip(offsets) {
                changes.first_lists[kind as usize] = offset + table.first_list;
            }
            changed.add(section, Some(bytes));
        }
    }
}

/// The changes that have a table for one of the image's sections.
fn owners(updates: &mut [Update], kind: Kind, dialect: Dialect) -> Vec<&mut Changes> {
    let all = updates.iter_mut().flat_map(|Update { changes, split, .. }| {
        // Before DWARF 5, the ranges of a split unit are in the image.
        let split = split.as_mut().map(|split| &mut split.changes).filter(|_| dialect == Dialect::Pairs);
        [changes].into_iter().chain(split)
    });
    all.filter(|changes| changes.tables[kind as usize].dialect == dialect).collect()
}

/// The old lists; or in DWARF 5 the old tables, with their headers.
fn freed_by(new: &[Table], dialect: Dialect, section: &[u8]) -> Vec<Range<usize>> {
    let lists = new.iter().flat_map(|table| table.freed.iter().cloned());
    if dialect != Dialect::Tagged {
        return lists.collect();
    }
    let old: Vec<_> = tables(section).map(|(extent, _)| extent).collect();
    lists.filter_map(|list| old.get(old.partition_point(|table| table.end <= list.start)).cloned()).collect()
}

fn references_to_lists(input: &Input) -> Vec<Relocation> {
    let lists: Vec<usize> = input.lists.iter().flatten().filter_map(|section| section.index).collect();
    input.info.index.and_then(|info| input.image.debug_relocations(info, &lists).ok()).unwrap_or_default()
}

/// The references to one section, if there are any and the bytes bear all of them out.
fn trusted<'r>(all: &'r [Relocation], section: &DebugSection, info: &[u8]) -> Option<Vec<&'r Relocation>> {
    let references: Vec<_> =
        all.iter().filter(|reference| reference.symbol.section == section.index).collect();
    let is_true = |reference: &&Relocation| {
        info.get(field(reference)).is_some_and(|bytes| integer(bytes, false) == reference.target())
    };
    (!references.is_empty() && references.iter().all(is_true)).then_some(references)
}

/// In 64-bit DWARF this is the low half. That will do, because offsets only fall.
fn field(reference: &Relocation) -> Range<usize> {
    reference.site as usize..reference.site.saturating_add(4) as usize
}
