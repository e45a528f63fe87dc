//! Drops the no-ops inside blocks. Linkers leave them where they relax a sequence, and compilers pad with them.

use crate::arch::{Flow, Insn};
use crate::ir::Graph;
use crate::program::Program;

pub fn run(program: &Program, graph: &mut Graph) {
    let markers = &program.function(graph.function).markers;
    for id in graph.ids() {
        let is_idle = |insn: &Insn| {
            insn.flow == Flow::Nop
                && markers.binary_search(&insn.address).is_err()
                && !graph.is_pointed_at(insn.address)
        };
        if graph.insns(&graph[id]).any(is_idle) {
            let kept = graph[id].steps.iter().filter(|step| !graph.insn(step).is_some_and(is_idle));
            graph[id].steps = kept.copied().collect();
        }
    }
}
