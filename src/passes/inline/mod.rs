//! Copies small leaf functions into the calls that run often.
//!
//! Compilers cannot do so across files without LTO. The copy is laid out with the caller's own blocks, so the
//! usual path through it takes no jump at all, where it took a call and a return. A leaf's tail call becomes a
//! call, which may be to a leaf again.

mod leaf;

use foldhash::HashSet;

pub use leaf::{Leaves, can_borrow};

use super::Price;
use crate::arch::{Flow, Insn};
use crate::ir::{
    Block, BlockId, Borrowed, CallCount, Destination, Edge, Exit, Graph, Liveness, Source, Steps,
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
    count: u64,
    /// What follows the call.
    rest: BlockId,
    /// The leaf's blocks are numbered from here.
    first: u32,
}

/// Returns each callee with how often the copy runs.
pub fn run(program: &Program, leaves: &Leaves, price: Price, graph: &mut Graph) -> Vec<(FunctionId, u64)> {
    let mut room = program.function(graph.function).size().max(LEAST_ROOM);
    let (mut inlined, mut sites) = (Vec::new(), HashSet::default());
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
            if !price.is_worth(2.0 * count as f64, cost) || !can_replace(program, graph, &own_call) {
                continue;
            }
            room -= leaf.size + 1;
            let rest = split(graph, id, index, own_call);
            let first = graph.blocks.len() as u32;
            Site { graph, leaf, call: own_call, count, rest, first }.copy();
            graph[id].exit = Exit::Goto(Edge { to: Destination::Block(BlockId(first)), count });
            inlined.push((leaf.graph.function, count));
            sites.insert(call.address);
        }
    }
    graph.calls.retain(|call| !sites.contains(&call.site));
    inlined
}

fn can_replace(program: &Program, graph: &Graph, call: &Insn) -> bool {
    // A mark after a call is where `longjmp` comes back to, and with nothing after it a call does not return.
    let next = graph.code.index_of(call.end()).map(|index| graph.code.insns[index].flow);
    let link = program.arch.facts().call_registers - program.arch.facts().frame_registers;
    program.makes_plain_call(call)
        && next.is_some_and(|flow| flow != Flow::Mark)
        && Liveness::at(program, call.end(), link).unread == link
}

/// Ends a block before the call at `index`, and returns a block for the rest.
fn split(graph: &mut Graph, id: BlockId, index: usize, call: Insn) -> BlockId {
    let block = &mut graph[id];
    let steps = block.steps.drain(index + 1..).collect();
    block.steps.pop();
    let exit = std::mem::replace(&mut block.exit, Exit::Unreachable);
    let mut rest =
        Block { source: block.source, count: block.count, ..Block::new(block.range.clone(), steps, exit) };
    match block.source {
        Source::Own => {
            (block.range.end, rest.range.start) = (call.end(), call.end());
            rest.terminator = block.terminator.replace(call);
        }
        // A tail call is the last that its block does, and the caller's code says what is needed after it.
        _ => rest.source = Source::Callee(call.end()),
    }
    graph.add_block(rest)
}

impl Site<'_> {
    /// The share of one of the leaf's counts that falls to this call.
    fn share(&self, count: u64) -> u64 {
        let share = u128::from(count) * u128::from(self.count);
        share.div_ceil(self.leaf.entered.max(1).into()).try_into().unwrap_or(u64::MAX)
    }

    fn block(&self, address: u64, count: u64, exit: Exit) -> Block {
        Block { source: Source::Callee(address), count, ..Block::new(self.call.range(), Steps::new(), exit) }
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
            let mut block = self.block(callee[id].range.start, count, self.back(count));
            for &insn in
                callee.insns(&callee[id]).filter(|insn| !matches!(insn.flow, Flow::Mark | Flow::Return))
            {
                let operand = callee.code.operands[callee.code.operands_of(insn.address)].first().copied();
                let flow = if insn.flow == Flow::IndirectJump { Flow::IndirectCall } else { insn.flow };
                block.steps.push(self.graph.borrow(Borrowed {
                    insn: Insn { flow, ..insn },
                    operand,
                    call: self.call,
                }));
            }
            self.graph.add_block(block);
        }
        for (copy, &id) in (self.first..).map(BlockId).zip(&self.leaf.blocks) {
            if !matches!(callee[id].exit, Exit::Leave) {
                let mut exit = callee[id].exit.clone();
                exit.edges_mut().for_each(|edge| *edge = self.copy_edge(&callee[id], *edge));
                self.graph[copy].exit = exit;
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
                let address = from.terminator.map_or(from.range.end, |jump| jump.address);
                let insn = Insn { address, target, len: self.call.len, flow: Flow::Call };
                let mut block = self.block(target, count, self.back(count));
                block.steps.push(self.graph.borrow(Borrowed { insn, operand: None, call: self.call }));
                self.graph.add_block(block)
            }
        };
        Edge { to: Destination::Block(to), count }
    }
}
