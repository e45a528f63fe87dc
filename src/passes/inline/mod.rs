//! Copies small leaf functions into the calls that run often.
//!
//! Compilers cannot do so across files without LTO. The copy is laid out with the caller's own blocks, so the
//! usual path through it takes no jump at all, where it took a call and a return. A leaf's tail call becomes a
//! call, which may be to a leaf again.

mod leaf;

use foldhash::HashSet;

pub use leaf::{Leaves, can_borrow};

use super::Price;
use crate::arch::{Flow, Insn, Operand};
use crate::ir::{
    Block, BlockId, Borrowed, CallCount, Destination, Edge, Exit, FrameState, Graph, InlineId, InlinedCall,
    Liveness, Origin, Step, Steps,
};
use crate::program::{FunctionId, Program};
use leaf::Leaf;

/// A function grows by no more than this, or else its own size. Branches then reach as layout expects.
const LEAST_ROOM: u64 = 4096;

/// One leaf on its way into one call.
struct Site<'s> {
    graph: &'s mut Graph,
    leaf: &'s Leaf,
    /// The caller's own instruction.
    call: Insn,
    inlined: InlineId,
    /// That of the call, since a leaf has no frame.
    frame: FrameState,
    count: u64,
    /// What follows the call.
    rest: BlockId,
    /// The leaf's blocks are numbered from here.
    first: u32,
}

/// Returns each callee with how often the copy runs.
pub fn run(program: &Program, leaves: &Leaves, price: Price, graph: &mut Graph) -> Vec<(FunctionId, u64)> {
    let mut room = program.function(graph.function).size().max(LEAST_ROOM);
    let (mut callees, mut sites) = (Vec::new(), HashSet::default());
    let mut next = 0;
    // Added blocks get their turn too.
    while let Some(block) = graph.blocks.get(next) {
        let (id, count) = (BlockId(next as u32), block.count);
        next += 1;
        if block.is_glued || !price.is_worth(2.0 * count as f64, 0) {
            continue;
        }
        // From the end, so that a long block is not copied over and over.
        for index in (0..block.steps.len()).rev() {
            let Some((call, own_call)) = graph.call_in(&graph[id].steps[index]) else { continue };
            let Some(leaf) = leaves.at(call.target).filter(|leaf| leaf.size < room) else { continue };
            let cost = (leaf.hot_size + (leaf.size - leaf.hot_size) / 4).saturating_sub(own_call.len.into());
            if !price.is_worth(2.0 * count as f64, cost)
                || graph.inlined.is_full()
                || !can_replace(program, graph, &own_call)
            {
                continue;
            }
            room -= leaf.size + 1;
            let rest = split(graph, id, index);
            let (origin, frame) = (graph[id].exit_origin, graph[id].exit_frame);
            let inlined = graph.inlined.add(InlinedCall { call: origin, callee: leaf.graph.function });
            let first = graph.blocks.len() as u32;
            Site { graph, leaf, call: own_call, inlined, frame, count, rest, first }.copy();
            graph[id].exit = Exit::Goto(Edge { to: Destination::Block(BlockId(first)), count });
            callees.push((leaf.graph.function, count));
            sites.insert(call.address);
        }
    }
    graph.calls.retain(|call| !sites.contains(&call.site));
    callees
}

fn can_replace(program: &Program, graph: &Graph, call: &Insn) -> bool {
    // A mark after a call is where `longjmp` comes back to, and with nothing after it a call does not return.
    let next = graph.code.index_of(call.end()).map(|index| graph.code.insns[index].flow);
    let link = program.arch.facts().link_register();
    program.makes_plain_call(call)
        && !graph.is_named_return(call.end())
        && next.is_some_and(|flow| flow != Flow::Mark)
        && Liveness::at(program, call.end(), link).unread == link
}

/// Makes the call at `index` the exit of its block, and returns a block for the rest.
fn split(graph: &mut Graph, id: BlockId, index: usize) -> BlockId {
    let call = graph[id].steps[index];
    let (origin, insn) = (graph.origin(&call), graph.insn(&call).copied());
    let block = &mut graph[id];
    let steps = block.steps.drain(index + 1..).collect();
    block.steps.pop();
    let exit = std::mem::replace(&mut block.exit, Exit::Unreachable);
    let Block { terminator, exit_origin, exit_frame, count, .. } = *block;
    let mut rest =
        Block { terminator, exit_origin, exit_frame, count, ..Block::new(block.range.clone(), steps, exit) };
    (block.terminator, block.exit_origin, block.exit_frame) = (insn, origin, call.frame);
    if origin.inlined.is_none() {
        (block.range.end, rest.range.start) = (origin.range().end, origin.range().end);
    }
    graph.add_block(rest)
}

impl Site<'_> {
    /// The share of one of the leaf's counts that falls to this call.
    fn share(&self, count: u64) -> u64 {
        let share = u128::from(count) * u128::from(self.count);
        share.div_ceil(self.leaf.entered.max(1).into()).try_into().unwrap_or(u64::MAX)
    }

    /// The origin of a copy of the leaf's code.
    fn origin(&self, in_leaf: Origin) -> Origin {
        Origin { inlined: Some(self.inlined), ..in_leaf }
    }

    /// A block that ends by going back to the caller.
    fn block(&self, exit_origin: Origin, count: u64) -> Block {
        let empty = Block::new(self.call.range(), Steps::new(), self.back(count));
        Block { exit_origin: self.origin(exit_origin), exit_frame: self.frame, count, ..empty }
    }

    fn borrow(&mut self, insn: Insn, operand: Option<Operand>, origin: Origin) -> Step {
        self.graph.borrow(Borrowed { insn, operand, origin: self.origin(origin) }, self.frame)
    }

    fn back(&self, count: u64) -> Exit {
        Exit::Goto(Edge { to: Destination::Block(self.rest), count })
    }

    fn copy_of(&self, id: BlockId) -> Option<BlockId> {
        Some(BlockId(self.first + self.leaf.blocks.iter().position(|&other| other == id)? as u32))
    }

    fn copy(mut self) {
        let callee = &self.leaf.graph;
        for &id in &self.leaf.blocks {
            let count =
                self.share(callee[id].count).max(if id == callee.entries[0] { self.count } else { 0 });
            let mut block = self.block(callee[id].exit_origin, count);
            block.terminator = callee[id].terminator.filter(|insn| insn.flow == Flow::Branch);
            for insn in callee.insns(&callee[id]) {
                let operand = callee.code.operands[callee.code.operands_of(insn.address)].first().copied();
                match insn.flow {
                    Flow::Mark => {}
                    Flow::Return => block.exit_origin = self.origin(Origin::of(insn)),
                    Flow::IndirectJump => {
                        let call = Insn { flow: Flow::IndirectCall, ..*insn };
                        block.steps.push(self.borrow(call, operand, Origin::of(insn)));
                        block.exit_origin = self.origin(Origin::of(insn).as_new());
                    }
                    _ => block.steps.push(self.borrow(*insn, operand, Origin::of(insn))),
                }
            }
            self.graph.add_block(block);
        }
        for (copy, &id) in (self.first..).map(BlockId).zip(&self.leaf.blocks) {
            if !matches!(callee[id].exit, Exit::Leave) {
                let mut exit = callee[id].exit.clone();
                exit.edges_mut().for_each(|edge| *edge = self.copy_edge(&callee[id], *edge));
                self.graph[copy].exit = exit;
                // The call that a jump has become stands for it now.
                if matches!(callee[id].exit, Exit::Goto(Edge { to: Destination::Outside(_), .. })) {
                    self.graph[copy].exit_origin.len = 0;
                }
            }
        }
        for call in &callee.calls {
            let copy = self.copy_of(call.block).map(|block| CallCount {
                block,
                count: self.share(call.count),
                ..*call
            });
            self.graph.calls.extend(copy);
        }
    }

    fn copy_edge(&mut self, from: &Block, edge: Edge) -> Edge {
        let count = self.share(edge.count);
        let to = match edge.to {
            Destination::Block(id) => self.copy_of(id).expect("a leaf has the blocks that it leads to"),
            Destination::Outside(target) => {
                let (jump, len) = (from.exit_origin, self.call.len);
                let call = Insn { address: jump.address, target, len, flow: Flow::Call };
                let mut block = self.block(jump.as_new(), count);
                block.steps.push(self.borrow(call, None, jump));
                self.graph.add_block(block)
            }
        };
        Edge { to: Destination::Block(to), count }
    }
}
