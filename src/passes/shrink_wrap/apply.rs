//! Puts a fast path into its function's graph.

use super::write::{Copied, FastPath, NewBlock, Onward, State, Text};
use crate::arch::{Flow, Insn};
use crate::ir::{
    Alteration, Block, BlockId, Borrowed, Destination, Edge, Exit, FrameState, Graph, Origin, Step, Steps,
};
use crate::program::Program;

/// Whether callers may have copies of the fast path, whose side exits then call into this function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offer {
    SideEntries,
    Nothing,
}

impl FastPath {
    /// For a fast path that changes nothing, and so need not be copied.
    pub fn offer_old_blocks(&self, graph: &mut Graph) {
        graph.side_entries = self.side_exits.iter().map(|exit| exit.old).collect();
    }

    pub fn apply(&self, program: &Program, graph: &mut Graph, offer: Offer) {
        let was_reached = graph.reached_from(graph.roots());
        let exits: Vec<BlockId> =
            self.side_exits.iter().map(|exit| add_side_exit(program, graph, exit)).collect();
        let first = graph.blocks.len();
        let id_of = |onward| match onward {
            Onward::Copy(index) => BlockId((first + index) as u32),
            Onward::SideExit(index) => exits[index],
        };
        for Copied { block, condition, ways } in &self.copies {
            let (steps, exit_frame) = (steps(program, graph, block), frame(program, graph, &block.end));
            let count = block.runs.ceil() as u64;
            let mut copy = Block { steps, exit_frame, count, is_duplicate: true, ..graph[block.old].clone() };
            for (edge, &(onward, taken)) in copy.exit.edges_mut().zip(ways) {
                let to = onward.map_or(edge.to, |onward| Destination::Block(id_of(onward)));
                *edge = Edge { to, count: taken.ceil() as u64 };
            }
            if let (Exit::Branch { condition: old, .. }, Some(new)) = (&mut copy.exit, condition) {
                *old = *new;
            }
            graph[block.old].lose(count);
            graph.add_block(copy);
        }
        graph.entries[0] = id_of(Onward::Copy(0));
        if offer == Offer::SideEntries {
            graph.side_entries = exits.clone();
        }

        // Code that nothing was known to lead to is kept, and so is all that it leads to.
        let unexplained =
            graph.ids().zip(was_reached).filter(|&(_, is_reached)| !is_reached).map(|(id, _)| id);
        let is_needed = graph.reached_from(graph.roots().chain(unexplained));
        for (index, Copied { block, .. }) in
            self.copies.iter().enumerate().filter(|(_, copy)| !is_needed[copy.block.old.index()])
        {
            let copy = id_of(Onward::Copy(index));
            graph[copy].is_duplicate = graph[block.old].is_duplicate;
            graph[block.old].replacement = Some(copy);
        }
    }
}

fn add_side_exit(program: &Program, graph: &mut Graph, exit: &NewBlock) -> BlockId {
    let Some(&(Text::New(origin, _), _)) = exit.code.first() else { return exit.old };
    let (start, count) = (graph[exit.old].range.start, exit.runs.ceil() as u64);
    let (steps, exit_frame) = (steps(program, graph, exit), frame(program, graph, &exit.end));
    let block = Block::new(start..start, steps, Exit::Goto(Edge { to: Destination::Block(exit.old), count }));
    graph.add_block(Block { exit_origin: origin.as_new(), exit_frame, count, ..block })
}

fn steps(program: &Program, graph: &mut Graph, block: &NewBlock) -> Steps {
    let step = |(text, state): &(Text, State)| {
        let frame = frame(program, graph, state);
        match text {
            Text::Same(step) => Step { frame, ..*step },
            Text::Renamed(step, bytes) => {
                let renamed = graph.as_borrowed(step).recoded(bytes.clone());
                graph.borrow(renamed, frame)
            }
            Text::New(origin, bytes) => {
                let flow =
                    if program.arch.landing_mark(bytes) == &bytes[..] { Flow::Mark } else { Flow::Next };
                let insn = Insn { address: origin.address, target: 0, len: 0, flow };
                graph.borrow(Borrowed::new(insn, None, Origin::as_new(*origin)).recoded(bytes.clone()), frame)
            }
        }
    };
    block.code.iter().map(step).collect()
}

fn frame(program: &Program, graph: &mut Graph, State { old, frame, displaced }: &State) -> FrameState {
    let rules = graph.unwind.as_mut().map_or(old.rules, |unwind| {
        let state = unwind.rows.state(old.rules).with_frame(program.arch.facts(), frame);
        unwind.rows.add(state)
    });
    let inlined = old.alteration.map(|id| graph.alterations.get(id).inlined.clone()).unwrap_or_default();
    let alteration =
        Alteration { frame: Some(frame.clone()), own: displaced.clone(), inlined: inlined.within(displaced) };
    FrameState { rules, depth: 0, alteration: Some(graph.alterations.add(alteration)) }
}
