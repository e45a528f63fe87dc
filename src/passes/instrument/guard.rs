//! Puts code that runs only once at the end of its function, behind a test at the entry.
//!
//! Every other call then takes no branch and saves no register for it.

use super::detours::Order;
use crate::arch::Condition;
use crate::ir::{Block, Edge, Exit, Graph, Inserted, NewCode};
use crate::program::Program;

pub struct Guarded {
    pub test: Inserted,
    /// Under which `code` runs.
    pub condition: Condition,
    pub code: Vec<Inserted>,
}

pub fn add(
    program: &Program,
    graph: &mut Graph,
    order: &mut Order,
    Guarded { test, condition, code }: Guarded,
) {
    let (entry, origin) = (graph.entries[0], test.origin);
    let (first, last) = ((order[entry.index()].0, 0), (u32::MAX, u8::MAX));
    let mut add = |code: &mut dyn Iterator<Item = Inserted>, exit, key| {
        let steps = code.map(|inserted| graph.insert(inserted)).collect();
        order.push(key);
        graph.add_block(Block::new(origin..origin, steps, exit))
    };
    let once = add(&mut code.into_iter(), Exit::Goto(Edge::to(entry)), last);
    let mark = program.arch.landing_mark(program.image.bytes_from(origin));
    let mark = (!mark.is_empty()).then_some(Inserted { code: NewCode::Literal(mark), ..test });
    let branch = Exit::Branch { condition, taken: Edge::to(once), next: Edge::to(entry) };
    graph.entries[0] = add(&mut mark.into_iter().chain([test]), branch, first);
}
