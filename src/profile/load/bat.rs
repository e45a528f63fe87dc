//! Looks addresses up in BOLT's note. It serves files that BOLT or an older hotlink wrote; newer ones have a table
//! of origins, which says more.

use std::ops::Range;

use crate::profile::format::bat::{Entry, Kind, Note, Part};
use crate::profile::model::{BlockShape, Shape};

/// A note, read for looking up output addresses.
#[derive(Default)]
pub struct Translation {
    functions: Vec<Source>,
    /// By address, each with an index into `functions`.
    parts: Vec<(usize, Part)>,
}

struct Source {
    /// Of the hot part, whose symbol has the function's name.
    address: u64,
    shape: Shape,
}

/// The entries of one part of a function.
#[derive(Clone, Copy)]
pub struct PartMap<'a> {
    part: &'a Part,
    source: &'a Source,
}

impl Translation {
    pub fn new(note: Note) -> Translation {
        let mut this = Translation { functions: Vec::new(), parts: note.cold_parts };
        for (index, function) in note.functions.into_iter().enumerate() {
            let shape = Shape { hash: function.hash, block_count: function.block_count, ..Shape::default() };
            this.functions.push(Source { address: function.hot_part.address, shape });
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
        for Source { shape, .. } in &mut this.functions {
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
        symbol.contains(&part.address).then(|| PartMap { part, source: &self.functions[*function] })
    }
}

impl PartMap<'_> {
    pub fn function_address(&self) -> u64 {
        self.source.address
    }

    /// Of the function before it was rewritten.
    pub fn shape(&self) -> &Shape {
        &self.source.shape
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
