//! The two images, and what can be said about them before any instruction is read.

use std::ops::Range;
use std::sync::Mutex;

use object::elf;
use rayon::prelude::*;

use super::both::Both;
use super::claim::{Obligations, PointerPair};
use super::isa::{self, Insn, InsnDecoder, NewDecoder};
use super::mismatch::Mismatch;
use super::read::{ElfFile, Frames, Section, StackTraceTable, Tiles};
use super::runtime;

pub struct Rewrite<'a> {
    pub images: Both<&'a ElfFile<'a>>,
    pub frames: Both<&'a Frames<'a>>,
    pub stack_traces: Both<&'a StackTraceTable>,
    pub tiles: Tiles<'a>,
    /// Whether the rewrite was made without relocations, so that new code is a copy and no pointer may change.
    pub keeps_old_code: bool,
    /// Absent if the output has no code of hotlink's own that runs at start-up.
    pub runtime_data: Option<Range<u64>>,
    pub new_decoder: NewDecoder,
    /// The sections that have a new address.
    relocated: Vec<Both<Range<u64>>>,
}

impl<'a> Rewrite<'a> {
    pub fn new(
        images: Both<&'a ElfFile<'a>>,
        frames: Both<&'a Frames<'a>>,
        stack_traces: Both<&'a StackTraceTable>,
        new_decoder: NewDecoder,
    ) -> Self {
        let keeps_old_code = images.new.keeps_old_code();
        Rewrite {
            images,
            frames,
            stack_traces,
            tiles: Tiles::find(images.old, frames.old, keeps_old_code),
            keeps_old_code,
            runtime_data: runtime::data(images.new, new_decoder),
            new_decoder,
            relocated: relocated_sections(images),
        }
    }

    pub fn decode_new(&self, decoder: &mut dyn InsnDecoder, address: u64) -> Insn {
        let insn = decoder.decode(self.images.new, address);
        let (image, Some(counters)) = (self.images.new, &self.runtime_data) else { return insn };
        let probe = isa::probe::at(decoder, image, counters, &insn);
        probe.or_else(|| isa::probe::thunk_at(decoder, image, counters, &insn)).unwrap_or(insn)
    }

    /// Maps in parallel. Each thread keeps one decoder, which gets faster with use and cannot change threads.
    pub fn each<T: Send, U: Send>(
        &self,
        items: Vec<T>,
        job: impl Fn(&mut dyn InsnDecoder, T) -> U + Sync,
    ) -> Vec<U> {
        let workers = rayon::current_num_threads().min(items.len().div_ceil(16));
        let queue = Mutex::new(items.into_iter().enumerate());
        let work = |_| {
            let mut decoder = (self.new_decoder)();
            let items = std::iter::from_fn(|| queue.lock().ok()?.next());
            items.map(|(index, item)| (index, job(&mut *decoder, item))).collect::<Vec<_>>()
        };
        let mut results: Vec<_> = (0..workers).into_par_iter().flat_map_iter(work).collect();
        results.sort_by_key(|&(index, _)| index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Where old data is now.
    pub fn follow(&self, address: u64) -> Both<u64> {
        let section = self.relocated.iter().find(|section| section.old.contains(&address));
        Both {
            old: address,
            new: section.map_or(address, |Both { old, new }| address - old.start + new.start),
        }
    }

    /// Whether an address has gone along with its section. The end of one section may be the start of another.
    pub fn follows_section(&self, value: Both<u64>) -> bool {
        self.relocated.iter().any(|Both { old, new }| {
            let is_unwind_table =
                self.images.old.section_at(old.start).is_some_and(|s| s.name == b".eh_frame");
            match value.old.checked_sub(old.start).filter(|_| value.old <= old.end) {
                // Start-up code registers the table from any entry on.
                Some(_) if is_unwind_table && value.old < old.end => value.new == new.start,
                Some(offset) => {
                    value.new == new.start + offset || value == Both { old: old.end, new: new.end }
                }
                None => false,
            }
        })
    }

    pub fn reads_the_same(&self, address: Both<u64>) -> bool {
        if address.differ() {
            return self.follows_section(address);
        }
        let is_code = self.images.old.is_code(address.old) && !self.tiles.is_island(address.old);
        !is_code || !self.images.map(|image| image.unsigned(address.old, 4)).differ()
    }

    /// Passes a pointer to code on, and checks any other.
    pub fn check_pointer(&self, pointer: PointerPair, found: &mut Obligations) -> Result<(), Mismatch> {
        let PointerPair { value, site } = pointer;
        found.summary.references += usize::from(value.differ());
        if value.differ() && self.follows_section(value) {
            return Ok(());
        }
        if self.images.old.is_code(value.old) && !self.tiles.is_island(value.old) {
            found.pointers.push(pointer);
        } else if value.differ() {
            return Err(Mismatch::at(site, "an address of data has changed"));
        }
        Ok(())
    }

    /// Whether a function started at `address`, and the output says that it has no stub.
    pub fn is_lost_entry(&self, address: u64) -> bool {
        self.images.new.has_reclaimed(address) && self.tiles.function_at(address).is_some()
    }

    /// Padding may be no-ops. They lead on as before, unless the entry after them is lost.
    pub fn past_padding(&self, address: u64) -> u64 {
        let end = self.tiles.at(address).filter(|tile| tile.is_gap).map(|gap| gap.range.end);
        end.filter(|&end| self.is_lost_entry(end)).unwrap_or(address)
    }

    /// Whether `address` starts a function, or lies where the PLT and other code without symbols does.
    pub fn is_entry(&self, address: u64) -> bool {
        self.tiles.is_function(address)
            || self.is_in_plt(address)
            || self.tiles.at(address).is_none_or(|tile| tile.is_gap)
    }

    pub fn is_in_plt(&self, address: u64) -> bool {
        self.images
            .old
            .section_at(address)
            .is_some_and(|section| memchr::memmem::find(section.name, b"plt").is_some())
    }

    /// The address of the dynamic array that the loader reads, if it is a copy that adds a constructor.
    pub fn copied_dynamic_array(&self) -> Option<u64> {
        let start = self.images.new.segment(elf::PT_DYNAMIC)?.range.start;
        self.images.old.load_at(start).is_none().then_some(start)
    }

    /// Whether `address` lies in a section that the rewrite added.
    pub fn is_added(&self, address: u64) -> bool {
        self.images
            .new
            .section_at(address)
            .is_some_and(|section| self.images.old.section_named(section.name).is_none())
    }
}

fn relocated_sections(images: Both<&ElfFile>) -> Vec<Both<Range<u64>>> {
    let relocated = |old: &Section| {
        let stays = images
            .new
            .section_at(old.range.start)
            .is_some_and(|new| new.range == old.range && new.name == old.name);
        let new = images.new.section_named(old.name).filter(|_| !stays && !old.is_code)?;
        Some(Both { old: old.range.clone(), new: new.range.clone() })
    };
    images.old.sections.iter().filter_map(relocated).collect()
}
