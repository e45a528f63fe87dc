//! Where units and their entries lie in the new `.debug_info`.

use std::ops::Range;

use super::object::NewObject;
use super::offsets::Offsets;
use super::splice::Splice;
use crate::debug::entry::Id;
use crate::debug::read::input::Input;
use crate::debug::update::inlined::Named;

pub struct Places<'a> {
    pub input: &'a Input<'a>,
    info: &'a Splice,
    /// By unit, if it was written afresh.
    offsets: Vec<Option<&'a Offsets>>,
    /// The same for the entries that indexes of names lead to, which for a skeleton are those of its split unit.
    indexed: Vec<Option<Indexed<'a>>>,
}

#[derive(Clone, Copy)]
struct Indexed<'a> {
    start: usize,
    offsets: &'a Offsets,
    named: &'a [Named],
}

impl<'a> Places<'a> {
    pub fn new(input: &'a Input<'a>, info: &'a Splice, objects: &'a [NewObject]) -> Self {
        let (mut offsets, mut indexed) = (vec![None; input.units.len()], vec![None; input.units.len()]);
        for object in objects {
            for (index, new) in &object.units {
                let unit = &input.units[*index];
                offsets[*index] = Some(&new.offsets);
                let own = Indexed { start: unit.extent.start, offsets: &new.offsets, named: &new.named };
                indexed[*index] = Some(own).filter(|_| unit.split_id().is_none());
            }
            for (index, split) in &object.split_entries {
                indexed[*index] =
                    Some(Indexed { start: split.start, offsets: &split.offsets, named: &split.named });
            }
        }
        Places { input, info, offsets, indexed }
    }

    /// The new offset of a unit, or of a byte of one that was not written afresh.
    pub fn follow(&self, offset: u64) -> u64 {
        self.info.follow(offset)
    }

    pub fn extent(&self, unit: usize) -> Range<u64> {
        let Range { start, end } = self.input.units[unit].extent;
        self.follow(start as u64)..self.follow(end as u64)
    }

    pub fn entry(&self, offset: u64) -> u64 {
        let moved =
            |unit: usize| Some(self.extent(unit).start + self.offsets[unit]?.get(Id::Input(offset as u32)));
        self.input.unit_at(offset).and_then(moved).unwrap_or_else(|| self.follow(offset))
    }

    /// For an index of names, which counts from the start of a unit.
    pub fn indexed_entry(&self, unit: usize, offset: u64) -> u64 {
        let follow =
            |new: Indexed| new.offsets.get(Id::Input((new.start as u64).wrapping_add(offset) as u32));
        self.indexed[unit].map_or(offset, follow)
    }

    /// The new entries of a unit that have names, each with its offset in the unit.
    pub fn named(&self, unit: usize) -> impl Iterator<Item = (&'a Named, u64)> + use<'a> {
        let all = |new: Indexed<'a>| new.named.iter().map(move |named| (named, new.offsets.get(named.id)));
        self.indexed[unit].into_iter().flat_map(all)
    }
}
