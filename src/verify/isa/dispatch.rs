//! A jump through a table of distances between labels: a load of the entry, and its addition to a base.

use foldhash::HashMap;

use super::insn::Registers;
use crate::verify::both::Both;
use crate::verify::read::{ElfFile, sign_extend};

/// What a walk has seen of a function, by old address.
pub struct History<'h> {
    pub images: Both<&'h ElfFile<'h>>,
    /// The instructions that may run just before one.
    pub predecessors: &'h dyn Fn(u64) -> Vec<u64>,
    /// The address that an instruction leaves in its result.
    pub addresses: &'h HashMap<u64, Both<u64>>,
    /// Where the edited instructions are now.
    pub edits: &'h HashMap<u64, u64>,
}

pub struct Dispatch {
    pub table: Both<u64>,
    pub base: Both<u64>,
    pub(super) load: Both<EntryLoad>,
    pub(super) addition: Both<Addition>,
    /// The old addresses of the load and the addition.
    pub parts: [u64; 2],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct EntryLoad {
    pub(super) result: Registers,
    pub(super) table: Registers,
    pub(super) index: (Registers, Extension),
    pub(super) size: u8,
    pub(super) is_signed: bool,
    /// How many bits of the result it fills.
    pub(super) bits: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Addition {
    pub(super) result: Registers,
    pub(super) terms: [Registers; 2],
    pub(super) extension: Extension,
    pub(super) shift: u32,
}

/// How many bits of a register count, and whether they are signed.
pub(super) type Extension = (u32, bool);

impl Dispatch {
    pub fn entry_size(&self) -> Both<u64> {
        self.load.map(|load| load.size.into())
    }

    /// Whether only a compiler would write it. Its table is then of unknown length, and must have been copied.
    pub fn is_compressed(&self) -> bool {
        self.addition.old.shift != 0
    }

    /// Where each image jumps for an index.
    pub fn targets(&self, images: Both<&ElfFile>, index: u64) -> Option<Both<u64>> {
        let target = |image: &ElfFile, table: u64, base: u64, load: EntryLoad, addition: Addition| {
            let extend = |value: u64, (bits, is_signed): Extension| match is_signed {
                true => sign_extend(value, bits),
                false => value & u64::MAX >> (64 - bits),
            };
            let entry = image.unsigned(table + index * u64::from(load.size), load.size)?;
            let loaded =
                extend(extend(entry, (8 * u32::from(load.size), load.is_signed)), (load.bits, false));
            Some(base.wrapping_add(extend(loaded, addition.extension) << addition.shift))
        };
        Some(Both {
            old: target(images.old, self.table.old, self.base.old, self.load.old, self.addition.old)?,
            new: target(images.new, self.table.new, self.base.new, self.load.new, self.addition.new)?,
        })
    }
}
