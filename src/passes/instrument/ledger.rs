//! Writes down what a function's counters mean.

use super::flow::{Count, Solution};
use super::model::Model;
use crate::ir::Graph;
use crate::profile::counts::{Account, Ledger, Record};
use crate::profile::sketch::Sketch;
use crate::program::Program;
use crate::runtime::Runtime;

pub fn of(program: &Program, runtime: &Runtime, graph: &Graph, model: &Model, solution: &Solution) -> Ledger {
    let function = program.function(graph.function);
    let number = |count: &Count| match *count {
        Count::Counter(index) => index,
        Count::Sum(index) => solution.counters + index,
    };
    let mut records = Vec::with_capacity(model.arcs.len());
    records.extend(model.meanings.iter().zip(&solution.counts).filter_map(|(meaning, count)| {
        Some((model.record(program, graph, *meaning)?, number(count.as_ref()?)))
    }));
    records.extend(runtime.rank_number(graph.function).map(|number| (Record::FirstEntry, number)));
    let routines = function.fragments.iter().flat_map(|range| runtime.names.routines_in(range));
    let shapes = routines.map(|routine| {
        let start = routine.range.start.wrapping_sub(function.address()) as i32;
        (start, Sketch::of_graph(program, graph, routine.range.clone()).shape)
    });
    let sums = solution.sums.map(number);
    let account = Account {
        address: (function.address() - runtime.image_start) as u32,
        shapes: shapes.collect(),
        sums: sums.iter().collect(),
        records,
    };
    let traced_landings = model.traced_landings.iter().map(|&id| (graph[id].range.start, id.0)).collect();
    Ledger::new(&account, solution.counters, traced_landings)
}
