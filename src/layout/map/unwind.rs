//! The unwind rules of new code.

use crate::arch::Facts;
use crate::ir::FrameState;
use crate::layout::{Body, Part, Span};
use crate::unwind::{CfiEncoder, Rows};

impl Part {
    /// Each address at which the state changes, and the new state.
    fn frame_changes(&self) -> impl Iterator<Item = (u64, FrameState)> {
        self.frames.iter().map(|change| {
            let (before, rest) = self.items.split_at(change.item as usize);
            let address = match change.offset {
                0 => before.last().map_or(self.address, |last| self.address_of(last) + u64::from(last.size)),
                offset => self.address_of(&rest[0]) + u64::from(offset),
            };
            (address, change.frame)
        })
    }

    /// Encodes the states that its instructions carry. `states` are their function's.
    pub fn describe_frames(&self, facts: &Facts, states: &Rows, cfi: &mut CfiEncoder) {
        for (address, FrameState { rules, depth }) in self.frame_changes() {
            cfi.set(address, &states.state(rules).deeper(facts.dwarf_stack_pointer, depth));
        }
    }

    /// Its spans as their function's own tables see them, each with the bytes of stack that new code holds in it.
    pub fn own_spans(&self, body: &Body) -> impl Iterator<Item = (Span, u16)> {
        let (mut changes, mut depth) = (self.frame_changes().peekable(), 0);
        self.spans().map(move |span| {
            while let Some((_, frame)) = changes.next_if(|&(address, _)| address <= span.new.start) {
                depth = frame.depth;
            }
            (span.outermost(body), depth)
        })
    }

    /// For `.debug_frame`, which passes do not read: each instruction gets the rules that its origin has there.
    pub fn describe_frames_by_origin(&self, facts: &Facts, body: &Body, rows: &Rows, cfi: &mut CfiEncoder) {
        for (span, depth) in self.own_spans(body) {
            let old = span.origin.range();
            for row in rows.overlapping(old.start..if span.is_copy { old.end } else { old.start + 1 }) {
                let state = rows.state(row.state).deeper(facts.dwarf_stack_pointer, depth);
                cfi.set(span.project(&row.range).start, &state);
            }
        }
    }
}
