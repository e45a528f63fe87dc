//! Where the entries of a unit that is written afresh now lie.

use crate::base::sorted::Starts;
use crate::debug::entry::Id;

/// Notes the entries as they are written. Those of the input keep their order.
#[derive(Default)]
pub struct OffsetRecorder {
    old: Vec<u64>,
    distances: Vec<u32>,
    added: Vec<u32>,
}

pub struct Offsets {
    /// The input's entries that have moved by another distance than the one before them.
    old: Starts,
    /// By those, how far an offset in the input's section is from the one in the new unit.
    distances: Vec<u32>,
    /// By number.
    added: Vec<u32>,
}

impl OffsetRecorder {
    #[inline]
    pub fn record(&mut self, id: Id, offset: usize) {
        match id {
            Id::Input(old) => {
                let distance = old.wrapping_sub(offset as u32);
                if self.distances.last() != Some(&distance) {
                    self.old.push(old.into());
                    self.distances.push(distance);
                }
            }
            Id::New(number) => {
                self.added.resize(self.added.len().max(number as usize + 1), 0);
                self.added[number as usize] = offset as u32;
            }
        }
    }

    pub fn finish(self) -> Offsets {
        Offsets { old: Starts::new(self.old), distances: self.distances, added: self.added }
    }
}

impl Offsets {
    /// From the start of the new unit.
    pub fn get(&self, id: Id) -> u64 {
        let offset = match id {
            Id::Input(old) => {
                self.old.last_up_to(old.into()).map(|index| old.wrapping_sub(self.distances[index]))
            }
            Id::New(number) => self.added.get(number as usize).copied(),
        };
        offset.unwrap_or(0).into()
    }
}
