//! Derives BOLT's address translation note from the layout.
//!
//! Every block of the input has exactly one entry, with BOLT's index and hash for it. Code that hotlink adds
//! has none: BOLT gives such code a second entry for block 0, and the profiles made from that are corrupt. The
//! entries without a hash mark branches, and wherever else the output stops following the input.

use std::ops::Range;

use object::elf;
use rayon::prelude::*;

use crate::arch::Flow;
use crate::elf::NewSection;
use crate::layout::{self, Body, Layout, Span};
use crate::lift::lift;
use crate::profile::bat::note::{self, Entry, Kind, Note, Part, SECTION};
use crate::profile::bat::offset_of;
use crate::profile::sketch::Sketch;
use crate::program::{Function, Program};

pub(super) fn section(program: &Program, layout: &Layout) -> NewSection {
    let mut functions: Vec<_> = layout.bodies.par_iter().filter_map(|body| describe(program, body)).collect();
    functions.sort_by_key(|(function, _)| function.hot_part.address);
    let mut note = Note::default();
    for (index, (function, other_parts)) in functions.into_iter().enumerate() {
        note.functions.push(function);
        note.cold_parts.extend(other_parts.into_iter().map(|part| (index, part)));
    }
    note.cold_parts.sort_by_key(|(_, part)| part.address);
    NewSection {
        name: SECTION.into(),
        kind: elf::SHT_NOTE,
        flags: elf::SectionFlags(0),
        alignment: 1,
        bytes: note.encode(),
    }
}

/// A function's record, and its parts other than the one under its own symbol.
fn describe(program: &Program, body: &Body) -> Option<(note::Function, Vec<Part>)> {
    let id = body.function?;
    let function = program.function(id);
    let extent = function.address()..program.fragment_at(function.address())?.range.end;
    let sketch = Sketch::of_graph(program, &lift(program, id).ok()?, extent);
    let mut marks =
        Marks { function, is_placed: vec![false; sketch.blocks.len()], sketch: &sketch, all: Vec::new() };

    // An entry's block comes first even if it was emptied, so that a call is not taken to go where it led.
    let entries: Vec<u64> = body.entries.iter().map(|&(_, label)| body.address_of(label)).collect();
    for (entry, &address) in function.entries.iter().zip(&entries) {
        marks.add_start(entry.address, address);
    }
    for part in [&body.hot, &body.cold] {
        marks.add_part(part);
    }
    for stub in &body.stubs {
        marks.add_branch(stub.address, stub.address);
    }

    // Tools look an address up by its symbol, so each symbol gets a part of its own.
    let hot_entries = entries.iter().copied().filter(|entry| body.hot.range().contains(entry));
    let mut symbols: Vec<u64> = body.parts().map(|part| part.address).chain(hot_entries.clone()).collect();
    symbols.sort_unstable();
    symbols.dedup();
    marks.all.sort_by_key(|&(address, ..)| address);
    let ends = symbols.iter().skip(1).copied().chain([u64::MAX]);
    let mut parts: Vec<Part> = symbols.iter().zip(ends).map(|(&start, end)| marks.part(start..end)).collect();
    let mut hot_part = parts.remove(symbols.binary_search(entries.first()?).ok()?);

    // Blocks that are gone lie just past the symbol's end, where no address finds them.
    let later_entries = hot_entries.filter(|&entry| entry > hot_part.address);
    let output = (later_entries.fold(body.hot.range().end, u64::min) - hot_part.address) as u32;
    let gone = sketch.shape.blocks.iter().zip(&marks.is_placed).filter(|(_, is_placed)| !**is_placed);
    hot_part.entries.extend(gone.map(|(block, _)| Entry {
        output,
        input: block.offset,
        kind: Kind::of(block),
    }));

    let inner = function.entries[1..].iter().filter(|entry| sketch.insn_at(entry.address).is_some());
    let secondary_entries = inner.map(|entry| sketch.offset_of(entry.address)).collect();
    let (hash, block_count) = (sketch.shape.hash, sketch.shape.block_count);
    Some((note::Function { hot_part, hash, block_count, secondary_entries }, parts))
}

struct Marks<'a> {
    function: &'a Function,
    sketch: &'a Sketch,
    /// By block.
    is_placed: Vec<bool>,
    /// Each one's output address and input offset.
    all: Vec<(u64, u32, Kind)>,
}

impl Marks<'_> {
    fn add_part(&mut self, part: &layout::Part) {
        let mut expected = None;
        for span in part.spans().filter(Span::is_principal) {
            if expected != Some((span.origin.range().start, span.new.start)) {
                self.add_start(span.origin.range().start, span.new.start);
            }
            expected = Some((
                span.origin.range().end,
                span.new.start + (span.origin.range().end - span.origin.range().start),
            ));
            self.add_instructions(&span);
        }
    }

    fn add_instructions(&mut self, span: &Span) {
        let Some(first) = self.sketch.insn_at(span.origin.range().start) else { return };
        for insn in
            self.sketch.insns[first..].iter().take_while(|insn| insn.address < span.origin.range().end)
        {
            let new = span.project(&insn.range()).start;
            self.add_block(insn.address, new);
            if !matches!(insn.flow, Flow::Next | Flow::Nop | Flow::Mark | Flow::Trap) {
                self.add_branch(insn.address, new);
            }
        }
    }

    fn add_start(&mut self, old: u64, new: u64) {
        if !self.add_block(old, new) {
            self.add_branch(old, new);
        }
    }

    /// Returns whether a block starts at `old` that had no entry yet.
    fn add_block(&mut self, old: u64, new: u64) -> bool {
        let blocks = &self.sketch.shape.blocks;
        let found = blocks.binary_search_by_key(&old, |block| self.sketch.address + u64::from(block.offset));
        let Some(index) = found.ok().filter(|&index| !self.is_placed[index]) else { return false };
        self.is_placed[index] = true;
        self.all.push((new, blocks[index].offset, Kind::of(&blocks[index])));
        true
    }

    fn add_branch(&mut self, old: u64, new: u64) {
        self.all.extend(offset_of(self.function, old).map(|offset| (new, offset, Kind::Branch)));
    }

    /// The marks must be sorted.
    fn part(&self, range: Range<u64>) -> Part {
        let [first, end] =
            [range.start, range.end].map(|bound| self.all.partition_point(|mark| mark.0 < bound));
        let entry = |&(address, input, kind): &(u64, u32, Kind)| Entry {
            output: (address - range.start) as u32,
            input,
            kind,
        };
        let mut entries: Vec<Entry> = self.all[first..end].iter().map(entry).collect();
        entries.dedup_by(|next, kept| {
            (next.output, next.input, next.kind) == (kept.output, kept.input, Kind::Branch)
        });
        Part { address: range.start, entries }
    }
}
