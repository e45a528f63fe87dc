//! The one map between old and new addresses. Unwind tables, symbols and debug information derive from it.

mod lookup;
mod unwind;

use std::ops::Range;

pub use lookup::{AddressMap, Piece, Role};

use crate::layout::{Body, Content, Part};

/// A stretch of output code, and the input that it stands for.
#[derive(Clone, Debug)]
pub struct Span {
    /// Empty for new code, which runs in the state that the input has at that address.
    pub old: Range<u64>,
    pub new: Range<u64>,
    /// Whether it is a copy of any number of instructions. Otherwise it is one, and only its ends correspond.
    pub is_copy: bool,
    /// Whether it is a second copy of the instruction at `old`, which is empty.
    pub is_duplicate: bool,
    /// How many bytes of stack new code holds while it runs.
    pub depth: u16,
}

impl Span {
    /// The output for the part of `old` that lies in this span.
    pub fn project(&self, old: &Range<u64>) -> Range<u64> {
        let at =
            |address: u64| self.new.start + (address.clamp(self.old.start, self.old.end) - self.old.start);
        if self.is_copy { at(old.start)..at(old.end) } else { self.new.clone() }
    }

    /// The input addresses whose state it has.
    pub fn origins(&self) -> Range<u64> {
        if self.is_copy { self.old.clone() } else { self.old.start..self.old.start + 1 }
    }
}

impl Part {
    /// Its spans in output order. They cover it without gaps. Dropped jumps and padding have none.
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        let mut end = self.address;
        let spans = self.items.iter().flat_map(move |item| {
            let new = self.address_of(item)..self.address_of(item) + u64::from(item.size);
            let gap = std::mem::replace(&mut end, new.end)..new.start;
            let span = Span {
                old: item.origin_range(),
                new,
                is_copy: matches!(item.content, Content::Copy),
                is_duplicate: item.is_duplicate,
                depth: item.depth,
            };
            [
                Span { old: item.origin..item.origin, new: gap, is_copy: false, is_duplicate: false, ..span },
                span,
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
            body.hot.spans().chain(body.cold.spans()).filter(|span| !span.old.is_empty()).collect();
        spans.sort_unstable_by_key(|span| span.old.start);
        FunctionMap(spans)
    }

    /// Where the instruction at `address` went, unless it was dropped.
    pub fn translate(&self, address: u64) -> Option<u64> {
        let span = self.0.get(self.0.partition_point(|span| span.old.end <= address))?;
        span.old.contains(&address).then(|| span.project(&(address..address)).start)
    }
}
