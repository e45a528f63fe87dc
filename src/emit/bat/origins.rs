//! Derives the table of origins from the layout.

use foldhash::HashMap;

use crate::base::sorted::overlapping;
use crate::ir::{Graph, Origin};
use crate::layout::{Body, Layout, Target};
use crate::profile::format::origins::{InputRoutine, Origins, Span};
use crate::profile::names::{Names, is_made_up};
use crate::program::{FunctionId, Program};

/// The output and input address of each place that a call, an indirect jump or the unwinder may go to. `graph` is
/// the function as it was lifted.
pub fn landings(program: &Program, body: &Body, graph: &Graph) -> Vec<(u64, u64)> {
    let entries = program.function(graph.function).entries.iter().zip(&body.entries);
    let entries = entries.map(|(entry, &(_, label))| (entry.address, label));
    let cases = graph.tables.iter().zip(&body.tables).flat_map(|(old, new)| {
        let targets = old.targets[..old.likely_len].iter().zip(&new.targets);
        targets.filter_map(|(&block, &target)| match target? {
            Target::Label(label) => Some((graph[block?].range.start, label)),
            _ => None,
        })
    });
    let named = body.labels.iter().chain(body.pads.iter().flatten()).copied();
    entries.chain(named).chain(cases).map(|(input, label)| (body.address_of(label), input)).collect()
}

pub fn assemble(program: &Program, layout: &Layout, names: &Names, mut landings: Vec<(u64, u64)>) -> Origins {
    let mut origins = Origins { stacks: vec![Vec::new()], ..Origins::default() };
    let mut functions = Vec::new();
    for body in &layout.bodies {
        functions.extend(body.function);
        add_spans(program, body, &mut origins, &mut functions);
    }
    origins.spans.sort_unstable_by_key(|span| span.output.start);

    // Where several have become one, the first stands for all.
    landings.sort_by_key(|&(output, _)| output);
    landings.dedup_by_key(|&mut (output, _)| output);
    landings.retain(|&(output, input)| origins.input_address(output) != input);

    let fragments = functions.iter().flat_map(|&id| &program.function(id).fragments);
    let mut routines: Vec<_> =
        fragments.flat_map(|range| overlapping(&names.routines, range, |routine| &routine.range)).collect();
    routines.sort_unstable_by_key(|routine| routine.range.start);
    routines.dedup_by_key(|routine| routine.range.start);
    let routines = routines.into_iter().map(|routine| InputRoutine {
        address: routine.range.start,
        name: names.spell(routine),
        code: program.image.bytes_in(routine.range.clone()).into(),
    });
    let was_stripped = names.routines.iter().any(|routine| is_made_up(routine.name));
    Origins { routines: routines.collect(), landings, was_stripped, ..origins }
}

/// Also lists the functions that were inlined.
fn add_spans(program: &Program, body: &Body, origins: &mut Origins, callees: &mut Vec<FunctionId>) {
    let mut stacks = HashMap::from_iter([(None, 0)]);
    for span in body.parts().flat_map(|part| part.spans()) {
        let stack = *stacks.entry(span.origin.inlined).or_insert_with(|| {
            callees.extend(body.inlined.around(span.origin).map(|inlined| inlined.callee));
            origins.stacks.push(return_addresses(program, body, span.origin));
            origins.stacks.len() as u32 - 1
        });
        let input = if body.function.is_some() { span.origin.range() } else { 0..0 };
        let is_copy = span.is_copy && !input.is_empty();
        origins.spans.push(Span { output: span.new, input, is_copy, stack });
    }
}

/// From the outermost call in. A tail call has none.
fn return_addresses(program: &Program, body: &Body, origin: Origin) -> Vec<u64> {
    let decode = |call: Origin| program.arch.describe(program.image.bytes_from(call.address), call.address).0;
    let calls = body.inlined.around(origin).map(|inlined| decode(inlined.call));
    let mut addresses: Vec<u64> = calls.filter(|call| call.is_call()).map(|call| call.end()).collect();
    addresses.reverse();
    addresses
}
