//! Makes a branch to a tail call go straight to the callee, where branches reach that far.

use crate::ir::{Destination, Edge, Exit, Graph};
use crate::program::Program;

pub fn run(program: &Program, graph: &mut Graph) {
    if program.arch.facts().has_short_branches() {
        return;
    }
    let callee = |graph: &Graph, edge: Edge| {
        let id = edge.to.block().filter(|&id| graph[id].steps.is_empty())?;
        let Exit::Goto(Edge { to: to @ Destination::Outside(_), .. }) = graph[id].exit else { return None };
        Some((id, to))
    };
    for id in graph.ids() {
        let Exit::Branch { taken, next, .. } = graph[id].exit else { continue };
        // A branch has one target, so if both ways lead to tail calls, the busier one gets it.
        let ways = [taken, next].into_iter().enumerate();
        let shortcuts = ways.filter_map(|(way, edge)| Some((edge.count, way, callee(graph, edge)?)));
        let Some((count, way, (jump, to))) = shortcuts.max_by_key(|shortcut| shortcut.0) else { continue };
        if graph[id].is_glued || graph[id].replacement.is_some() {
            continue;
        }
        graph[id].exit.edges_mut().nth(way).expect("a branch has two ways").to = to;
        graph[jump].lose(count);
    }
}
