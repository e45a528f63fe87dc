//! Drops the no-ops inside blocks. Linkers leave them where they relax a sequence, and compilers pad with them.

use crate::arch::Flow;
use crate::ir::{Graph, Step};
use crate::program::Program;

pub fn run(program: &Program, graph: &mut Graph) {
    let markers = &program.function(graph.function).markers;
    for id in graph.ids() {
        let is_idle = |step: &Step| {
            graph.insn(step).is_some_and(|insn| {
                insn.flow == Flow::Nop
                    && !step.input().is_some_and(|index| graph.code.is_tag(index))
                    && markers.binary_search(&insn.address).is_err()
                    && !graph.is_pointed_at(insn.address)
            })
        };
        if graph[id].steps.iter().any(is_idle) {
            graph[id].steps = graph[id].steps.iter().filter(|step| !is_idle(step)).copied().collect();
        }
    }
}
