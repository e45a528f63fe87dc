//! The unwind rules of new code.

use std::ops::Range;

use crate::arch::Facts;
use crate::ir::{Alteration, FrameState};
use crate::layout::{Body, Part, Span};
use crate::unwind::{CfiEncoder, NewFrame, Rows};

impl Body {
    pub(super) fn altered_code(&self) -> impl Iterator<Item = (Range<u64>, &Alteration)> {
        self.parts().filter(|_| !self.alterations.is_empty()).flat_map(|part| {
            let ends = part.frame_changes().skip(1).map(|(address, _)| address).chain([part.range().end]);
            let stretches = part.frame_changes().zip(ends).filter(|&((start, _), end)| start < end);
            stretches.filter_map(|((start, state), end)| {
                Some((start..end, self.alterations.get(state.alteration?)))
            })
        })
    }
}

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
        for (address, FrameState { rules, depth, .. }) in self.frame_changes() {
            cfi.set(address, &states.state(rules).deeper(facts.dwarf_stack_pointer, depth));
        }
    }

    /// Its spans as their function's own tables see them. Each comes with the bytes of stack that new code holds in it,
    /// and with its frame if that is new.
    pub fn own_spans<'b>(&self, body: &'b Body) -> impl Iterator<Item = (Span, u16, Option<&'b NewFrame>)> {
        let (mut changes, mut state) = (self.frame_changes().peekable(), FrameState::default());
        self.spans().map(move |span| {
            while let Some((_, next)) = changes.next_if(|&(address, _)| address <= span.new.start) {
                state = next;
            }
            let frame = state.alteration.and_then(|id| body.alterations.get(id).frame.as_ref());
            (span.outermost(body), state.depth, frame)
        })
    }

    /// For `.debug_frame`, which passes do not read: each instruction gets the rules that its origin has there.
    pub fn describe_frames_by_origin(&self, facts: &Facts, body: &Body, rows: &Rows, cfi: &mut CfiEncoder) {
        for (span, depth, frame) in self.own_spans(body) {
            let old = span.origin.range();
            for row in rows.overlapping(old.start..if span.is_copy { old.end } else { old.start + 1 }) {
                let state = rows.state(row.state).deeper(facts.dwarf_stack_pointer, depth);
                let state = frame.map(|frame| state.with_frame(facts, frame)).unwrap_or(state);
                cfi.set(span.project(&row.range).start, &state);
            }
        }
    }
}
