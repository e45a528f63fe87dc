//! Gives a block of its own to each arc whose counter fits in no other.

use foldhash::HashMap;

use super::model::Meaning;
use crate::ir::{Block, BlockId, Destination, Edge, Exit, Graph, Inserted, NewCode};
use crate::program::Program;

/// Where each block goes, as a key to sort by: input order, with added blocks where they cost least.
pub type Order = Vec<(u32, u8)>;

/// An arc, and the code to run on it.
pub type Detour = (Meaning, Vec<Inserted>);

pub fn add(program: &Program, graph: &mut Graph, detours: Vec<Detour>) -> Order {
    const BEFORE: u8 = 0;
    const ITSELF: u8 = 1;
    const AFTER_BRANCH: u8 = 2;
    const AFTER_FALL: u8 = 3;
    const AT_END: (u32, u8) = (u32::MAX, 0);
    let mut order: Order = graph.ids().map(|id| (id.0, ITSELF)).collect();
    let mut cases: HashMap<(usize, BlockId), BlockId> = HashMap::default();
    for (meaning, code) in detours {
        let (new, origin) = (BlockId(graph.blocks.len() as u32), code[0].origin);
        let take_over = |id: &mut BlockId| Destination::Block(std::mem::replace(id, new));
        let (to, key) = match meaning {
            Meaning::Edge(id, index) => {
                let is_glued = graph[id].is_glued;
                let edge = graph[id].exit.edges_mut().nth(index).expect("arcs stand for edges");
                let to = std::mem::replace(&mut edge.to, Destination::Block(new));
                // A loop's way back stays in line. Other taken branches are guessed to be rare.
                match to.block().filter(|_| !is_glued) {
                    Some(next) if next.0 == id.0 + 1 => (to, (id.0, AFTER_FALL)),
                    Some(head) if head <= id => (to, (id.0, AFTER_BRANCH)),
                    _ => (to, AT_END),
                }
            }
            Meaning::Case { table, to, .. } => {
                cases.insert((table, to), new);
                (Destination::Block(to), AT_END)
            }
            Meaning::Entry(index) => {
                let key = (graph.entries[index].0, BEFORE);
                (take_over(&mut graph.entries[index]), key)
            }
            Meaning::Pad(index) => (take_over(&mut graph.pads[index].1), AT_END),
            Meaning::Transfer(_) | Meaning::Balance => unreachable!("these have no end to put a block at"),
        };
        let mark = if matches!(meaning, Meaning::Edge(..)) {
            &[]
        } else {
            program.arch.landing_mark(program.image.bytes_from(origin))
        };
        let mark = (!mark.is_empty()).then_some(Inserted { code: NewCode::Literal(mark), origin, depth: 0 });
        let steps = mark.into_iter().chain(code).map(|inserted| graph.insert(inserted)).collect();
        graph.add_block(Block::new(origin..origin, steps, Exit::Goto(Edge { to, count: 0 })));
        order.push(key);
    }
    for (index, table) in graph.tables.iter_mut().enumerate() {
        table
            .targets
            .iter_mut()
            .flatten()
            .for_each(|to| *to = cases.get(&(index, *to)).copied().unwrap_or(*to));
    }
    order
}
