//! Copies small leaf functions into the calls that run often.
//!
//! Compilers cannot do so across files without LTO. The copy is laid out with the caller's own blocks, so the
//! usual path through it takes no jump at all, where it took a call and a return. A leaf's tail call becomes a
//! call, which may be to a leaf again. A side exit becomes a call too, to a side entry that builds the callee's frame. So
//! no unwind or exception table is ever merged, and returns stay paired with their calls.

mod leaf;

use foldhash::HashSet;

pub use leaf::{Leaves, Wanted, can_borrow, fast_path_for_callers};

use super::Price;
use crate::arch::{Flow, Insn};
use crate::ir::{
    Alteration, Block, BlockId, Borrowed, CallCount, Destination, Edge, Exit, FrameState, Graph, InlineId,
    InlinedCall, Liveness, Origin, Step, Steps,
};
use crate::program::{FunctionId, Program};
use leaf::{Leaf, first_work};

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
    /// Each side entry that the copy leads to, and the block that calls it.
    side_exits: Vec<(BlockId, BlockId)>,
}

/// Whether so many calls could pay for a copy, which saves each of them two jumps.
pub fn may_pay(price: Price, calls: u64) -> bool {
    price.is_worth(2.0 * calls as f64, 0)
}

/// Returns each callee with how many calls it is spared.
pub fn run(
    program: &Program,
    leaves: &Leaves,
    wanted: Wanted,
    price: Price,
    graph: &mut Graph,
) -> Vec<(FunctionId, u64)> {
    let mut room = program.function(graph.function).size().max(LEAST_ROOM);
    let (mut callees, mut sites) = (Vec::new(), HashSet::default());
    // The verifier needs a place after a side entry at which old and new code are surely in step.
    let anchors: Vec<u64> =
        graph.side_entries.iter().filter_map(|&id| Some(first_work(program, graph, id)?.address)).collect();
    let mut next = 0;
    // Added blocks get their turn too.
    while let Some(block) = graph.blocks.get(next) {
        let (id, count) = (BlockId(next as u32), block.count);
        next += 1;
        if block.is_glued || !may_pay(price, count) {
            continue;
        }
        // From the end, so that a long block is not copied over and over.
        for index in (0..block.steps.len()).rev() {
            let Some((call, own_call)) = graph.call_in(&graph[id].steps[index]) else { continue };
            let Some(leaf) = leaves.at(call.target, wanted).filter(|leaf| leaf.size < room) else { continue };
            let cost = (leaf.hot_size + (leaf.size - leaf.hot_size) / 4).saturating_sub(own_call.len.into());
            if !price.is_worth(2.0 * leaf.finishes * count as f64, cost)
                || !graph.alterations.has_room()
                || anchors.contains(&call.address)
                || graph.inlined.is_full()
                || !can_replace(program, graph, &own_call)
            {
                continue;
            }
            room -= leaf.size + 1;
            let rest = split(graph, id, index);
            let (origin, frame) = (graph[id].exit_origin, graph[id].exit_frame);
            let inlined = graph.inlined.add(InlinedCall {
                call: origin,
                callee: leaf.graph.function,
                start: leaf.start(),
            });
            let first = graph.blocks.len() as u32;
            Site { graph, leaf, call: own_call, inlined, frame, count, rest, first, side_exits: Vec::new() }
                .copy();
            graph[id].exit = Exit::Goto(Edge { to: Destination::Block(BlockId(first)), count });
            callees.push((leaf.graph.function, (leaf.finishes * count as f64) as u64));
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

    fn borrow(&mut self, borrowed: Borrowed, in_leaf: FrameState) -> Step {
        let frame = self.frame(in_leaf);
        self.graph.borrow(Borrowed { origin: self.origin(borrowed.origin), ..borrowed }, frame)
    }

    /// The state of the call, and what the leaf has done to its registers.
    fn frame(&mut self, in_leaf: FrameState) -> FrameState {
        let Some(id) = in_leaf.alteration else { return self.frame };
        let inlined = self.leaf.graph.alterations.get(id).own.clone();
        let of_call =
            self.frame.alteration.map(|id| self.graph.alterations.get(id).clone()).unwrap_or_default();
        FrameState {
            alteration: Some(self.graph.alterations.add(Alteration { inlined, ..of_call })),
            ..self.frame
        }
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
            for step in &callee[id].steps {
                let borrowed = callee.as_borrowed(step);
                match borrowed.insn.flow {
                    Flow::Mark => {}
                    Flow::Return => block.exit_origin = self.origin(borrowed.origin),
                    Flow::IndirectJump => {
                        block.exit_origin = self.origin(borrowed.origin.as_new());
                        let insn = Insn { flow: Flow::IndirectCall, ..borrowed.insn };
                        block.steps.push(self.borrow(Borrowed { insn, ..borrowed }, FrameState::default()));
                    }
                    _ => block.steps.push(self.borrow(borrowed, step.frame)),
                }
            }
            block.exit_frame = self.frame(callee[id].exit_frame);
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
        for &(_, block) in &self.side_exits {
            let (site, count) = (self.graph[block].exit_origin.address, self.graph[block].count);
            self.graph.calls.push(CallCount { block, site, callee: callee.function, count });
        }
    }

    fn copy_edge(&mut self, from: &Block, edge: Edge) -> Edge {
        let count = self.share(edge.count);
        let to = match edge.to {
            Destination::Block(id) => self.copy_of(id).unwrap_or_else(|| self.side_exit(id, count)),
            Destination::Outside(target) => {
                let (jump, len) = (from.exit_origin, self.call.len);
                let call = Insn { address: jump.address, target, len, flow: Flow::Call };
                let mut block = self.block(jump.as_new(), count);
                block.steps.push(self.borrow(Borrowed::new(call, None, jump), FrameState::default()));
                self.graph.add_block(block)
            }
        };
        Edge { to: Destination::Block(to), count }
    }

    /// The block that calls a side entry. To all tables it is new code within the call that is gone.
    fn side_exit(&mut self, entry: BlockId, count: u64) -> BlockId {
        let known = self.side_exits.iter().find(|known| known.0 == entry).map(|known| known.1);
        let id = known.unwrap_or_else(|| {
            let (callee, call) = (&self.leaf.graph, self.graph.inlined.get(self.inlined).call);
            let origin = Origin { address: call.range().end - 1, ..call.as_new() };
            let side_entry =
                callee.side_entries.iter().position(|&other| other == entry).map(|number| number as u8);
            let insn = Insn { target: callee[callee.entries[0]].range.start, ..self.call };
            let step =
                self.graph.borrow(Borrowed { side_entry, ..Borrowed::new(insn, None, origin) }, self.frame);
            let block =
                Block { exit_origin: origin, steps: [step].into_iter().collect(), ..self.block(origin, 0) };
            self.side_exits.push((entry, self.graph.add_block(block)));
            self.side_exits[self.side_exits.len() - 1].1
        });
        self.graph[id].count = self.graph[id].count.saturating_add(count);
        self.graph[id].exit = self.back(self.graph[id].count);
        id
    }
}
