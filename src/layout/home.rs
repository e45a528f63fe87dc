//! Shares out a function's vacated bytes: a stub at each entry, and the largest stretch for the cold part.
//!
//! A stub is a net for any caller that is not patched, and a free thunk for a short branch. Whether stubs and
//! cold code fit is only known with their final sizes, so relaxation may take these homes away again.

use std::ops::Range;

use super::{Body, Content, Fate, Item, Part, PartKind, Target};
use crate::arch::Transfer;
use crate::ir::{Graph, Liveness, Origin};
use crate::program::{Entry, FunctionId, Program};

/// The bytes that a function gives up: its code and the padding after it, but not its data.
pub fn vacated<'p>(program: &'p Program, id: FunctionId) -> impl Iterator<Item = Range<u64>> + 'p {
    program.function(id).fragments.iter().flat_map(|range| {
        let end = program.fragment_at(range.start).map_or(range.end, |fragment| fragment.padded_end);
        program.code_in(&(range.start..end))
    })
}

pub(super) fn settle(program: &Program, graph: &Graph, body: &mut Body) {
    let id = graph.function;
    let mut entries: Vec<&Entry> = program.function(id).entries.iter().collect();
    entries.sort_by_key(|entry| entry.address);
    let mut entries = entries.into_iter().peekable();
    let mut homes = Vec::new();
    for Range { mut start, end } in vacated(program, id) {
        while start < end {
            let entry = entries.next_if(|entry| entry.address == start);
            let home = start..entries.peek().map_or(end, |next| next.address.min(end));
            body.stubs.extend(entry.map(|entry| stub(program, graph, entry, home.clone())));
            start = home.end;
            homes.push(home);
        }
    }
    body.fate = if body.stubs.is_empty() { Fate::Kept } else { Fate::Stubbed };
    body.cold.home = homes.into_iter().max_by_key(|home| home.end - home.start);
}

pub(super) fn stub(program: &Program, graph: &Graph, entry: &Entry, home: Range<u64>) -> Part {
    let mark = program.arch.landing_mark(program.image.bytes_from(entry.address));
    let scratch = Liveness::scratch_for_function(program, entry.address);
    let jump = Content::Transfer { transfer: Transfer::Jump, target: Target::Entry(entry.id), scratch };
    let contents = Some(Content::Literal(mark)).filter(|_| !mark.is_empty()).into_iter().chain([jump]);
    let mut stub = Part { kind: PartKind::Stub, address: home.start, home: Some(home), ..Part::default() };
    for content in contents {
        stub.push(Item::new(Origin::new_at(entry.address), content), graph.frame_in_input(entry.address));
    }
    stub
}
