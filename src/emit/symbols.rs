//! Names moved code. A function's symbol goes with its entry; `NAME.cold` and `NAME.stub` are new.

use std::ops::Range;

use foldhash::HashMap;
use object::elf;

use super::elf::{NewSymbol, SymbolEdits};
use crate::elf::Symbol;
use crate::layout::{Body, FunctionMap, Layout};
use crate::program::{Entry, Program, made_up_stem};

pub(super) fn edits(program: &Program, layout: &Layout) -> SymbolEdits {
    let image = program.image;
    let body_of = |symbol: &Symbol| {
        let is_in_code = symbol.has_address()
            && image.sections[symbol.section?].is_code()
            && symbol.kind != elf::STT_SECTION;
        layout.body(program.function_at(Some(symbol.address).filter(|_| is_in_code)?)?)
    };
    let mut edits = SymbolEdits::default();
    for symbol in image.dynamic_symbols.iter().filter(Symbol::is_function) {
        let entry = program.followed_entry(symbol.address);
        edits.changed_dynamic.extend(
            body_of(&symbol).zip(entry).map(|(body, entry)| (symbol.index, extent(layout, body, entry))),
        );
    }

    let marks = program.arch.facts().mapping_symbols;
    let is_mark =
        |symbol: &Symbol| marks.iter().flatten().any(|mark| image.symbols.name(symbol).starts_with(mark));
    let mut maps = HashMap::default();
    for symbol in image.symbols.iter().filter(|symbol| !image.symbols.is_temporary_label(symbol)) {
        let Some(body) = body_of(&symbol) else {
            // A stripped file gains no made-up name for code that has not moved.
            if image.symbols.section == 0 && made_up_stem(image.symbols.name(&symbol)).is_some() {
                edits.changed.insert(symbol.index, None);
            }
            continue;
        };
        let is_data = program.islands_in(&(symbol.address..symbol.address + 1)).next().is_some();
        let new = match program.entry_at(symbol.address) {
            Some(entry) if symbol.is_function() => Some(extent(layout, body, entry)),
            _ if symbol.is_function() && body.vacates() => None,
            _ if symbol.is_function() || is_data || is_mark(&symbol) => continue,
            Some(_) if !symbol.is_local() => continue,
            _ => maps
                .entry(body.function)
                .or_insert_with(|| FunctionMap::new(body))
                .translate(symbol.address)
                .map(|new| new..new),
        };
        edits.changed.insert(symbol.index, new);
    }

    if let Some([code_mark, _]) = marks {
        let (name, range) = (code_mark.to_vec(), layout.range.start..layout.range.start);
        edits.added.push(NewSymbol { name, kind: elf::STT_NOTYPE, range, parent: u32::MAX });
    }
    layout.bodies.iter().for_each(|body| name_parts(program, layout, body, &mut edits.added));
    edits
}

/// From an entry to the next one, or to the end of its part.
fn extent(layout: &Layout, body: &Body, entry: &Entry) -> Range<u64> {
    let start = layout.addresses.entry(entry.id);
    let part = if body.hot.range().contains(&start) { &body.hot } else { &body.cold };
    let later =
        body.entries.iter().map(|entry| layout.addresses.entry(entry.0)).filter(|&other| other > start);
    start..later.fold(part.range().end, u64::min)
}

fn name_parts(program: &Program, layout: &Layout, body: &Body, added: &mut Vec<NewSymbol>) {
    let mut add = |entry: Option<&Entry>, suffix: &str, range: Range<u64>| {
        let name = entry.map_or(body.name.as_bytes().into(), |entry| program.entry_name(entry));
        let parent = entry.and_then(|entry| entry.symbol).unwrap_or(u32::MAX);
        if !range.is_empty() {
            added.push(NewSymbol {
                name: [&name, suffix.as_bytes()].concat(),
                kind: elf::STT_FUNC,
                range,
                parent,
            });
        }
    };
    let Some(function) = body.function.map(|id| program.function(id)) else {
        return add(None, "", body.hot.range());
    };
    for entry in function.entries.iter().filter(|entry| entry.symbol.is_none()) {
        add(Some(entry), "", extent(layout, body, entry));
    }
    add(function.entries.first(), ".cold", body.cold.range());
    for stub in body.stubs.iter().filter(|_| body.vacates()) {
        add(program.entry_at(stub.address), ".stub", stub.range());
    }
    for range in function.fragments.iter().filter(|_| !body.vacates()) {
        if let Some(entry) = program.entry_at(range.start) {
            add(Some(entry), ".org", range.clone());
        }
    }
}
