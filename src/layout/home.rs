//! Shares out a function's vacated bytes: a stub at each entry, and the rest for any new code.
//!
//! A stub is a net for any caller that is not patched, and a free thunk for a short branch. Whether it fits its home,
//! the bytes up to the next entry, is only known with its final size. If not, the function keeps its old code instead.

use std::ops::Range;

use rayon::prelude::*;

use super::relax::ANYWHERE;
use super::{Body, Content, Fate, Item, Part, PartKind, Target};
use crate::arch::Transfer;
use crate::base::sorted::{merge, starting_in};
use crate::ir::{Graph, Liveness, Origin};
use crate::program::{Entry, FunctionId, Program};

/// The bytes that a function gives up: its code and the padding after it, but not its data.
pub fn vacated<'p>(program: &'p Program, id: FunctionId) -> impl Iterator<Item = Range<u64>> + 'p {
    program.function(id).fragments.iter().flat_map(|range| {
        let end = program.fragment_at(range.start).map_or(range.end, |fragment| fragment.padded_end);
        program.code_in(&(range.start..end))
    })
}

/// By function, whether its old code is overwritten.
pub(super) fn vacating(program: &Program, bodies: &[Body]) -> Vec<bool> {
    let mut vacating = vec![false; program.functions.len()];
    for id in bodies.iter().filter(|body| body.vacates()).filter_map(|body| body.function) {
        vacating[id.index()] = true;
    }
    vacating
}

/// The vacated bytes of a function that other code may take. Code that stays and ends in a call is believed not to run
/// on into a compiler's cold fragment after it. A trap remains there all the same, in case it does.
pub(super) fn reusable<'p>(
    program: &'p Program,
    vacating: &'p [bool],
    id: FunctionId,
) -> impl Iterator<Item = Range<u64>> + 'p {
    vacated(program, id).map(|Range { start, end }| {
        let index = program.fragments_below(start);
        let is_run_into = index.checked_sub(1).is_some_and(|before| {
            let fragment = &program.fragments()[before];
            fragment.padded_end == start
                && program.scans[before].may_run_on
                && !vacating[fragment.function.index()]
        });
        let needs_trap = is_run_into && program.entry_at(start).is_none();
        end.min(start + if needs_trap { program.arch.facts().trap.len() as u64 } else { 0 })..end
    })
}

/// The vacated bytes that no stub can come to need, by address.
pub(super) fn free_bytes(program: &Program, bodies: &[Body]) -> Vec<Range<u64>> {
    let facts = program.arch.facts();
    // Where calls need thunks, old bytes are used only if a plain jump spans all code.
    let farthest = if facts.has_thunks { facts.jump_reach / 2 } else { ANYWHERE };
    let longest = |stub: &Part| {
        let jump = stub.items.last()?;
        Some(stub.address_of(jump) + u64::from(jump.size_for(program.arch, 0, farthest)?))
    };
    let vacating = vacating(program, bodies);
    let add = |mut free: Vec<Range<u64>>, (body, id): (&Body, FunctionId)| {
        for Range { mut start, end } in reusable(program, &vacating, id) {
            for stub in starting_in(&body.stubs, &(start..end), |stub| stub.address) {
                let home_end = stub.home.as_ref().map_or(end, |home| home.end);
                free.push(start..stub.address);
                start = longest(stub).map_or(home_end, |stub_end| stub_end.min(home_end));
            }
            free.push(start..end);
        }
        free
    };
    let leaving =
        bodies.par_iter().filter(|body| body.vacates()).filter_map(|body| Some((body, body.function?)));
    let mut free = leaving.fold(Vec::new, add).flatten_iter().filter(|range| !range.is_empty()).collect();
    merge(&mut free);
    free
}

pub(super) fn settle(program: &Program, graph: &Graph, body: &mut Body) {
    let id = graph.function;
    let mut entries: Vec<&Entry> = program.function(id).entries.iter().collect();
    entries.sort_by_key(|entry| entry.address);
    let mut entries = entries.into_iter().peekable();
    for Range { mut start, end } in vacated(program, id) {
        while start < end {
            let entry = entries.next_if(|entry| entry.address == start);
            let home = start..entries.peek().map_or(end, |next| next.address.min(end));
            body.stubs.extend(entry.map(|entry| stub(program, graph, entry, home.clone())));
            start = home.end;
        }
    }
    body.fate = if body.stubs.is_empty() { Fate::Kept } else { Fate::Stubbed };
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
