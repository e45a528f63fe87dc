//! Replaces a jump that layout has left with a copy of the short block that it leads to.
//!
//! Only one block can fall into a join. A copy of the join lets another one do so too. Where that block is a
//! loop's test, the loop is inverted; where it is an interpreter's dispatch, each case gets its own.

use super::Price;
use crate::arch::{Flow, Operand};
use crate::ir::{Block, BlockId, Destination, Edge, Exit, Graph, Step, StepKind};

const LARGEST: u64 = 48;
/// A copy may end in a jump again.
const MOST_IN_A_ROW: usize = 3;

/// `order` is the hot part.
pub fn run(price: Price, graph: &mut Graph, order: &mut Vec<BlockId>) {
    let mut follower = vec![None; graph.blocks.len()];
    for (index, id) in order.iter().enumerate() {
        follower[id.index()] = Some(order.get(index + 1).copied());
    }
    let pass = Pass { price, has_pairs: graph.code.has_pairs(), follower };
    for id in std::mem::take(order) {
        order.push(id);
        if graph[id].is_glued {
            continue;
        }
        let next = pass.follower[id.index()].flatten();
        let mut last = id;
        for _ in 0..MOST_IN_A_ROW {
            let Some(copy) = pass.duplicate_after(graph, last, next) else { break };
            order.push(copy);
            last = copy;
        }
    }
}

struct Pass {
    price: Price,
    has_pairs: bool,
    /// By block of the hot part, the one that came after it.
    follower: Vec<Option<Option<BlockId>>>,
}

/// How often an exit takes a jump if `next` comes after it, and its edge that then needs a jump of its own.
fn taken(exit: &Exit, next: Option<BlockId>) -> (u64, Option<Edge>) {
    let falls = |edge: Edge| next.is_some() && edge.to.block() == next;
    match *exit {
        Exit::Goto(edge) if !falls(edge) => (edge.count, Some(edge)),
        Exit::Branch { taken, next, .. } if falls(next) => (taken.count, None),
        Exit::Branch { taken, next, .. } if falls(taken) => (next.count, None),
        Exit::Branch { taken, next, .. } => (
            taken.count.saturating_add(next.count),
            Some(if next.count > taken.count { taken } else { next }),
        ),
        _ => (0, None),
    }
}

impl Pass {
    /// Returns the copy that now follows `from`, before `next`.
    fn duplicate_after(&self, graph: &mut Graph, from: BlockId, next: Option<BlockId>) -> Option<BlockId> {
        let jump = taken(&graph[from].exit, next).1?;
        let id = jump.to.block().filter(|&id| id != from)?;
        let (block, follower) = (&graph[id], (*self.follower.get(id.index())?)?);
        let size = graph.size_of(block);
        if size > LARGEST || !self.can_copy(graph, block) {
            return None;
        }
        // The way through the original takes the jump, and then whatever the original takes.
        let rate = |next| taken(&block.exit, next).0 as f64 / block.count.max(1) as f64;
        let saved = jump.count as f64 * (1.0 + rate(follower) - rate(next));
        if !self.price.is_worth(saved, size) {
            return None;
        }

        let mut copy = Block { is_duplicate: true, ..block.clone() };
        copy.lose(block.count.saturating_sub(jump.count));
        graph[id].lose(jump.count);
        let copy = graph.add_block(copy);
        graph[from].exit.edges_mut().find(|edge| edge.to == jump.to)?.to = Destination::Block(copy);
        Some(copy)
    }

    fn can_copy(&self, graph: &Graph, block: &Block) -> bool {
        let can_copy = |step: &Step| match (step.kind, graph.insn(step)) {
            (StepKind::Input(_) | StepKind::Borrowed(_), Some(insn)) => {
                let can_move = match *graph.operands(step) {
                    [] => true,
                    [Operand { anchor, is_short, .. }] => !is_short && (anchor == 0 || !self.has_pairs),
                    _ => false,
                };
                // A no-op that is left is one that something names, and a return address may be named too.
                can_move && matches!(insn.flow, Flow::Next | Flow::Return | Flow::IndirectJump)
            }
            _ => false,
        };
        let is_in_atomic =
            !crate::base::sorted::overlapping(&graph.code.atomics, &block.range, |range| range).is_empty();
        !block.is_glued
            && !is_in_atomic
            && !graph.is_pointed_at(block.range.start)
            && !matches!(block.exit, Exit::Unreachable)
            && block.steps.iter().all(can_copy)
    }
}
