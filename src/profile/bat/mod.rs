//! BOLT's address translation (BAT): a note in the output that says where each piece of moved code came from,
//! so that a profile of the optimized program can serve the next link.

pub mod note;

pub use note::SECTION;

use std::ops::Range;

use super::model::{BlockShape, Shape};
use crate::elf::Image;
use crate::program::Function;
use note::{Entry, Kind, Note, Part};

/// Sections that only a rewrite adds.
const MARKS_OF_A_REWRITE: [&str; 2] = [".text.hotlink", ".note.bolt_info"];

/// A function's code in the order in which input offsets count it: from its entry, then its other fragments.
/// BOLT has no way to name those, so they get the offsets past the function's end.
fn numbered_ranges(function: &Function) -> impl Iterator<Item = Range<u64>> {
    let entry = function.address();
    let main = function.fragments.iter().find(|range| range.contains(&entry)).map(|range| entry..range.end);
    let before_entry =
        move |range: &Range<u64>| range.start..if range.contains(&entry) { entry } else { range.end };
    main.into_iter().chain(function.fragments.iter().map(before_entry))
}

pub fn address_at(function: &Function, mut offset: u64) -> Option<u64> {
    numbered_ranges(function).find_map(|range| {
        let address = range.start + offset;
        offset = offset.saturating_sub(range.end - range.start);
        range.contains(&address).then_some(address)
    })
}

pub fn offset_of(function: &Function, address: u64) -> Option<u32> {
    let mut passed = 0;
    numbered_ranges(function).find_map(|range| {
        let start = passed;
        passed += range.end - range.start;
        range.contains(&address).then(|| (start + address - range.start) as u32)
    })
}

/// A note, read for looking up output addresses.
#[derive(Default)]
pub struct Translation {
    functions: Vec<Origin>,
    /// By address, each with an index into `functions`.
    parts: Vec<(usize, Part)>,
}

struct Origin {
    /// Of the hot part, whose symbol has the function's name.
    address: u64,
    shape: Shape,
}

/// The entries of one part of a function.
#[derive(Clone, Copy)]
pub struct PartMap<'a> {
    part: &'a Part,
    origin: &'a Origin,
}

impl Translation {
    pub fn of(image: &Image) -> Result<Translation, &'static str> {
        match image.section_named(SECTION) {
            Some(section) => {
                Note::decode(section.bytes).map(Translation::new).ok_or("its BAT note is damaged")
            }
            None if MARKS_OF_A_REWRITE.iter().any(|name| image.section_named(name).is_some()) => {
                Err("it was optimized without the `bat` option, so its addresses cannot be traced back")
            }
            None => Ok(Translation::default()),
        }
    }

    fn new(note: Note) -> Translation {
        let mut this = Translation { functions: Vec::new(), parts: note.cold_parts };
        for (index, function) in note.functions.into_iter().enumerate() {
            let shape = Shape { hash: function.hash, block_count: function.block_count, ..Shape::default() };
            this.functions.push(Origin { address: function.hot_part.address, shape });
            this.parts.push((index, function.hot_part));
        }
        this.parts.sort_by_key(|(_, part)| part.address);
        for (function, part) in &mut this.parts {
            // BOLT writes entries without a hash for code that it made up, and they all claim to be block 0.
            part.entries.retain(|entry| !matches!(entry.kind, Kind::Block { hash: 0, .. }));
            this.functions[*function].shape.blocks.extend(part.entries.iter().filter_map(|entry| {
                match entry.kind {
                    Kind::Block { index, hash } => {
                        Some(BlockShape { offset: entry.input, ..BlockShape::unpacked(index, hash) })
                    }
                    Kind::Branch => None,
                }
            }));
        }
        for Origin { shape, .. } in &mut this.functions {
            shape.blocks.sort_by_key(|block| block.offset);
            shape.blocks.dedup_by_key(|block| block.offset);
        }
        this
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// The map for the code under one symbol, if it was moved there.
    pub fn part_in(&self, symbol: &Range<u64>) -> Option<PartMap<'_>> {
        let (function, part) =
            self.parts.get(self.parts.partition_point(|(_, part)| part.address < symbol.start))?;
        symbol.contains(&part.address).then(|| PartMap { part, origin: &self.functions[*function] })
    }
}

impl PartMap<'_> {
    pub fn function_address(&self) -> u64 {
        self.origin.address
    }

    /// Of the function before it was rewritten.
    pub fn shape(&self) -> &Shape {
        &self.origin.shape
    }

    /// The input offset of the instruction at `address`. Instructions may have grown and jumps been added, so
    /// the distance from the last entry is not allowed to lead out of its block.
    pub fn input_offset(&self, address: u64) -> Option<u32> {
        let entry = self.entries_up_to(address).last()?;
        let distance = (address - self.part.address) as u32 - entry.output;
        let blocks = &self.shape().blocks;
        let next_block = blocks.get(blocks.partition_point(|block| block.offset <= entry.input));
        Some(entry.input.saturating_add(distance).min(next_block.map_or(u32::MAX, |block| block.offset - 1)))
    }

    /// Like [`PartMap::input_offset`], for the source of a branch.
    pub fn source_offset(&self, address: u64) -> Option<u32> {
        self.entries_up_to(address).last().map(|entry| entry.input)
    }

    /// Like [`PartMap::input_offset`], for the target of a call. It enters the first block at that address,
    /// even if that one is now empty.
    pub fn callee_offset(&self, address: u64) -> Option<u32> {
        let first = self.part.entries.first().filter(|_| address == self.part.address);
        first.map(|entry| entry.input).or_else(|| self.input_offset(address))
    }

    pub fn has_entry_at(&self, address: u64) -> bool {
        self.entries_up_to(address)
            .last()
            .is_some_and(|entry| self.part.address + u64::from(entry.output) == address)
    }

    /// The edges between input blocks that a straight run through the output takes.
    pub fn edges_in_run(&self, first: u64, last: u64) -> impl Iterator<Item = (u32, u32)> {
        let entries = &self.entries_up_to(last)[self.entries_up_to(first).len().saturating_sub(1)..];
        let live = || entries.chunk_by(|a, b| a.output == b.output);
        live().zip(live().skip(1)).filter_map(|(before, at)| {
            let block = at.iter().rfind(|entry| entry.kind != Kind::Branch)?;
            Some((before.last()?.input, block.input))
        })
    }

    fn entries_up_to(&self, address: u64) -> &[Entry] {
        let entries = &self.part.entries;
        &entries[..entries.partition_point(|entry| self.part.address + u64::from(entry.output) <= address)]
    }
}
