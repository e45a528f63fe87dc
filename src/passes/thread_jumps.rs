//! Sends edges past blocks that only jump or pad, and drops those blocks.

use crate::ir::{BlockId, Destination, Edge, Exit, Graph};

pub fn run(graph: &mut Graph) {
    let mut must_stay = vec![false; graph.blocks.len()];
    for id in graph.entries.iter().chain(graph.pads.iter().map(|(_, id)| id)) {
        must_stay[id.index()] = true;
    }
    for index in (0..graph.input_blocks).filter(|&index| graph.blocks[index].is_glued) {
        must_stay[index..=index + 1].fill(true);
    }
    let successor = |graph: &Graph, id: BlockId| match graph[id].exit {
        Exit::Goto(Edge { to: Destination::Block(next), .. })
            if graph[id].steps.is_empty() && !must_stay[id.index()] =>
        {
            Some(next)
        }
        _ => None,
    };

    let mut is_seen = vec![false; graph.blocks.len()];
    let mut path = Vec::new();
    for mut id in graph.ids() {
        // A walk that meets itself has found an empty loop, of which that block stays.
        while let Some(next) = successor(graph, id).filter(|_| !is_seen[id.index()]) {
            is_seen[id.index()] = true;
            path.push(id);
            id = next;
        }
        let end = graph.live(id);
        for skipped in path.drain(..).filter(|&skipped| skipped != end) {
            graph[skipped].replacement = Some(end);
        }
    }

    let live: Vec<BlockId> = graph.ids().map(|id| graph.live(id)).collect();
    for edge in graph.blocks.iter_mut().flat_map(|block| block.exit.edges_mut()) {
        if let Destination::Block(id) = &mut edge.to {
            *id = live[id.index()];
        }
    }
}
