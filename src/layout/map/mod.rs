//! The one map between old and new addresses. Unwind tables, symbols and debug information derive from it.

mod lookup;
mod pieces;
mod unwind;

use std::ops::Range;

pub use lookup::AddressMap;
pub use pieces::{InlinedCopy, Piece, Role};

use crate::ir::Origin;
use crate::layout::{Body, Content, Part};

/// A stretch of output code, and the input that it stands for.
#[derive(Clone, Debug)]
pub struct Span {
    pub origin: Origin,
    pub new: Range<u64>,
    /// Whether it is a copy of any number of instructions. Otherwise it is one, and only its ends correspond.
    pub is_copy: bool,
    /// Whether its origin has another copy in this function, which is the one that pointers and probes follow.
    pub is_duplicate: bool,
}

impl Span {
    /// The output for the part of `old` that lies in this span.
    pub fn project(&self, old: &Range<u64>) -> Range<u64> {
        let Range { start, end } = self.origin.range();
        let at = |address: u64| self.new.start + (address.clamp(start, end) - start);
        if self.is_copy { at(old.start)..at(old.end) } else { self.new.clone() }
    }

    /// Whether it is the one place that the function's own instructions have moved to.
    pub fn is_principal(&self) -> bool {
        !self.origin.is_new() && self.origin.inlined.is_none() && !self.is_duplicate
    }

    /// As the tables of the function that it lies in see it; see [`crate::ir::InlinedCalls::outermost`].
    pub fn outermost(self, body: &Body) -> Span {
        let origin = body.inlined.outermost(self.origin);
        Span { origin, is_copy: self.is_copy && !origin.is_new(), ..self }
    }
}

impl Part {
    /// Its spans in output order. They cover it without gaps. Dropped jumps and padding have none.
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        let mut end = self.address;
        let spans = self.items.iter().flat_map(move |item| {
            let new = self.address_of(item)..self.address_of(item) + u64::from(item.size);
            let gap = std::mem::replace(&mut end, new.end)..new.start;
            let (origin, is_copy) =
                (item.origin, matches!(item.content, Content::Copy | Content::Counted(..)));
            let counter = new.start..new.start + u64::from(item.counter_size());
            let new = counter.end..new.end;
            [
                Span { origin: origin.as_new(), new: gap, is_copy: false, is_duplicate: false },
                Span { origin: origin.as_new(), new: counter, is_copy: false, is_duplicate: false },
                Span { origin, new, is_copy, is_duplicate: item.is_duplicate && !origin.is_new() },
            ]
        });
        spans.filter(|span| !span.new.is_empty())
    }
}

/// One function's spans, by input address.
pub struct FunctionMap(Vec<Span>);

impl FunctionMap {
    pub fn new(body: &Body) -> Self {
        let mut spans: Vec<Span> =
            body.hot.spans().chain(body.cold.spans()).filter(Span::is_principal).collect();
        spans.sort_unstable_by_key(|span| span.origin.address);
        FunctionMap(spans)
    }

    /// Where the instruction at `address` went, unless it was dropped.
    pub fn translate(&self, address: u64) -> Option<u64> {
        let span = self.0.get(self.0.partition_point(|span| span.origin.range().end <= address))?;
        span.origin.range().contains(&address).then(|| span.project(&(address..address)).start)
    }
}
