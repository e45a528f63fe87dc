//! Derives BOLT's address translation note from the layout.
//!
//! Every block of the input has an entry with BOLT's index and hash for it, and another wherever it is duplicated
//! or goes on after other code. Code that hotlink adds has none: BOLT gives such code a second entry for block 0,
//! and the profiles made from that are corrupt. The entries without a hash mark branches, and wherever else the
//! output stops following the input. The note cannot name another function, so all of an inlined callee is its call.
//!
//! BOLT rejects a function's profile for a branch into the middle of a block, unless it leads from an offset to that
//! same offset. So in each block, all inlined code and the places that it returns to have the offset of one call.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use crate::arch::{Flow, Insn, Transfer};
use crate::ir::Graph;
use crate::layout::{self, Body, Content, Span, Target};
use crate::profile::format::bat::{self, Entry, Kind, Note, Part, offset_of};
use crate::profile::sketch::Sketch;
use crate::program::{Function, Program};

/// A function's record, and its parts other than the one under its own symbol.
pub type Described = (bat::Function, Vec<Part>);

pub fn assemble(mut functions: Vec<Described>) -> Note {
    functions.sort_by_key(|(function, _)| function.hot_part.address);
    let mut note = Note::default();
    for (index, (function, other_parts)) in functions.into_iter().enumerate() {
        note.functions.push(function);
        note.cold_parts.extend(other_parts.into_iter().map(|part| (index, part)));
    }
    note.cold_parts.sort_by_key(|(_, part)| part.address);
    note
}

/// `graph` is the function as it was lifted.
pub fn describe(program: &Program, body: &Body, graph: &Graph) -> Option<Described> {
    let function = program.function(graph.function);
    let extent = function.address()..program.fragment_at(function.address())?.range.end;
    let sketch = Sketch::of_graph(program, graph, extent);
    let inlined =
        body.parts().flat_map(layout::Part::spans).filter_map(|span| body.inlined.around(span.origin).last());
    let inlined_calls = inlined.map(|outermost| outermost.call.address).collect();
    let is_placed = vec![false; sketch.blocks.len()];
    let mut marks = Marks {
        program,
        body,
        function,
        sketch: &sketch,
        inlined_calls,
        is_placed,
        entry_blocks: HashSet::default(),
        block: None,
        all: Vec::new(),
    };

    // An entry's block comes first even if it was emptied, so that a call is not taken to go where it led.
    let entries: Vec<u64> = body.entries.iter().map(|&(_, label)| body.address_of(label)).collect();
    for (entry, &address) in function.entries.iter().zip(&entries) {
        marks.block = None;
        marks.add_insn(entry.address, address, false);
        marks.entry_blocks.extend(marks.block);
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
    Some((bat::Function { hot_part, hash, block_count, secondary_entries }, parts))
}

struct Marks<'a> {
    program: &'a Program<'a>,
    body: &'a Body,
    function: &'a Function,
    sketch: &'a Sketch,
    inlined_calls: BTreeSet<u64>,
    /// By block.
    is_placed: Vec<bool>,
    /// Those whose start is marked before all else.
    entry_blocks: HashSet<usize>,
    /// The one that the latest mark lies in.
    block: Option<usize>,
    /// Each one's output address and input offset.
    all: Vec<(u64, u32, Kind)>,
}

impl Marks<'_> {
    fn add_part(&mut self, part: &layout::Part) {
        let tail_calls = self.conditional_tail_calls(part);
        let mut expected = None;
        self.block = None;
        let recoded = part.items.iter().filter(|item| matches!(item.content, Content::Recoded { .. }));
        let recoded: HashSet<u64> = recoded.map(|item| part.address_of(item)).collect();
        for span in part.spans() {
            // A branch may lead to the code that builds a frame.
            if span.origin.is_new() && span.origin.inlined.is_none() && recoded.contains(&span.new.start) {
                self.add_insn(span.origin.address, span.new.start, true);
                expected = None;
                continue;
            }
            if span.origin.is_new() {
                self.add_new_code(span.new.start);
                continue;
            }
            if let Some(outermost) = self.body.inlined.around(span.origin).last() {
                self.add_inlined(&span, self.first_inlined_call(outermost.call.address));
                continue;
            }
            let old = span.origin.range();
            let follows = expected.replace((old.end, span.new.start + (old.end - old.start)))
                == Some((old.start, span.new.start));
            let (sketch, first) = (self.sketch, self.sketch.insn_at(old.start));
            let Some(insns) = first.map(|first| &sketch.insns[first..]) else {
                self.block = None;
                self.add_branch(old.start, span.new.start);
                continue;
            };
            let mut needs_mark = !follows;
            for insn in insns.iter().take_while(|insn| insn.address < old.end) {
                let new = span.project(&insn.range()).start;
                // A jump to the copy may stand for the call.
                let own = self.inlined_calls.get(&insn.address).copied();
                if let Some(call) = own.or_else(|| self.inlined_call_before(insn.address)) {
                    self.add_inlined_insn(self.first_inlined_call(call), new);
                    (needs_mark, expected) = (true, None);
                    continue;
                }
                let is_first =
                    self.add_insn(insn.address, new, std::mem::take(&mut needs_mark) || is_transfer(insn));
                if let Some(jump) =
                    tail_calls.get(&new).filter(|_| !is_first).and_then(|&to| self.jump_after(insn, to))
                {
                    self.add_branch(jump, new);
                }
            }
        }
    }

    /// BOLT takes the last mark for the source of an added jump, and wants that to be a transfer or a block's start.
    fn add_new_code(&mut self, new: u64) {
        let (Some(block), Some(&(_, input, Kind::Branch))) = (self.block, self.all.last()) else { return };
        let marked = self.sketch.insn_at(self.sketch.address + u64::from(input));
        if marked.is_some_and(|index| !is_transfer(&self.sketch.insns[index])) {
            self.add_branch(self.sketch.insns_of(block)[0].address, new);
        }
    }

    /// BOLT adds the distance from the last entry to its offset, so every instruction needs one.
    fn add_inlined(&mut self, span: &Span, call: u64) {
        let code = self.program.image.bytes_in(span.origin.range());
        let (insns, _) = self.program.arch.fingerprints(code, span.origin.address);
        insns.iter().for_each(|insn| self.add_inlined_insn(call, span.project(&insn.range()).start));
    }

    fn add_inlined_insn(&mut self, call: u64, new: u64) {
        // A call that starts its block must not start it again with each instruction.
        if self.block.is_some() && self.block == self.block_of(call) {
            self.add_branch(call, new);
        } else {
            self.add_insn(call, new, true);
        }
    }

    /// In the block that holds an inlined call.
    fn first_inlined_call(&self, call: u64) -> u64 {
        let start = self.block_of(call).map_or(call, |block| self.sketch.insns_of(block)[0].address);
        self.inlined_calls.range(start..).next().copied().unwrap_or(call)
    }

    /// The inlined call in its own block that returns to an instruction.
    fn inlined_call_before(&self, old: u64) -> Option<u64> {
        let &call = self.inlined_calls.range(..old).next_back()?;
        let between = self.sketch.insns.get(self.sketch.insn_at(call)? + 1..self.sketch.insn_at(old)?)?;
        let is_next = between.iter().all(|insn| self.may_be_dropped(insn));
        (is_next && self.block_of(call) == self.block_of(old)).then_some(call)
    }

    /// Marks where an instruction went, if it `needs_mark` or enters a block. Returns whether it is the first
    /// that its block has left.
    fn add_insn(&mut self, old: u64, new: u64, needs_mark: bool) -> bool {
        let Some(index) = self.block_of(old) else {
            self.add_branch(old, new);
            return false;
        };
        let block = &self.sketch.shape.blocks[index];
        let is_start = self.sketch.offset_of(old) == block.offset;
        let enters = self.block.replace(index) != Some(index) || is_start;
        let mut before = self.sketch.insns_of(index).iter().take_while(|insn| insn.address < old);
        let is_first = enters && before.all(|insn| self.may_be_dropped(insn));
        if enters && !(is_first && self.entry_blocks.contains(&index)) {
            self.is_placed[index] = true;
            self.all.push((new, block.offset, Kind::of(block)));
        }
        // The last mark at an address counts, and a branch to a block must be read as going to its start.
        if !is_first && (enters || needs_mark) {
            self.add_branch(old, new);
        }
        is_first
    }

    fn may_be_dropped(&self, insn: &Insn) -> bool {
        let Program { arch, image, .. } = self.program;
        insn.flow == Flow::Nop
            || !self.body.alterations.is_empty() && arch.frame_op(image.bytes_in(insn.range())).is_some()
    }

    fn block_of(&self, old: u64) -> Option<usize> {
        self.sketch.insn_at(old).and_then(|_| self.sketch.shape.block_at(self.sketch.offset_of(old)))
    }

    /// By output address, the conditional branches that go to another function.
    fn conditional_tail_calls(&self, part: &layout::Part) -> HashMap<u64, Target> {
        let leaving = part.items.iter().filter_map(|item| match item.content {
            Content::Transfer { transfer: Transfer::Branch(_), target, .. } => {
                (!matches!(target, Target::Label(_))).then(|| (part.address_of(item), target))
            }
            _ => None,
        });
        leaving.collect()
    }

    /// The tail call that a branch led to in the input, and now makes itself.
    fn jump_after(&self, branch: &Insn, callee: Target) -> Option<u64> {
        [branch.target, branch.end()].into_iter().find(|&address| {
            let insn = self.sketch.insn_at(address).map(|index| &self.sketch.insns[index]);
            insn.is_some_and(|insn| {
                insn.flow == Flow::Jump && Target::of_transfer(self.program, insn.target) == callee
            })
        })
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

fn is_transfer(insn: &Insn) -> bool {
    !matches!(insn.flow, Flow::Next | Flow::Nop | Flow::Mark | Flow::Trap)
}
