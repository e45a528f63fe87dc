//! A function as a control-flow graph.

use std::ops::{Index, IndexMut, Range};

use super::{Alterations, Borrowed, FrameState, InlinedCalls, Inserted, Origin, Step, StepKind, Steps};
use crate::arch::{Code, Condition, Flow, Insn, Operand};
use crate::program::{FunctionId, Program};
use crate::unwind::Unwind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u32);

impl BlockId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone)]
pub struct Graph {
    pub function: FunctionId,
    pub code: Code,
    /// The input's blocks by address, then those that passes added.
    pub blocks: Vec<Block>,
    pub input_blocks: usize,
    /// The block that takes control at each of the function's entries.
    pub entries: Vec<BlockId>,
    /// Where a caller that has run its own copy of the fast path calls in.
    pub side_entries: Vec<BlockId>,
    /// The block for each inner address that a pointer holds, by address.
    pub labels: Vec<(u64, BlockId)>,
    /// Likewise for each landing pad, by address.
    pub pads: Vec<(u64, BlockId)>,
    pub tables: Vec<JumpTable>,
    pub unwind: Option<Unwind>,
    /// What the profile says about calls and tail calls.
    pub calls: Vec<CallCount>,
    pub borrowed: Vec<Borrowed>,
    pub inserted: Vec<Inserted>,
    pub inlined: InlinedCalls,
    pub alterations: Alterations,
}

#[derive(Clone, Debug)]
pub struct Block {
    /// The function's own bytes that it stands for: those of the call if it is inlined, and none if it is new.
    pub range: Range<u64>,
    /// Whether it is a second copy of another block.
    pub is_duplicate: bool,
    /// Everything but a direct jump or branch at its end, and alignment padding.
    pub steps: Steps,
    /// That jump or branch.
    pub terminator: Option<Insn>,
    pub exit: Exit,
    /// Those of the jump, branch or trap that the exit may need.
    pub exit_origin: Origin,
    pub exit_frame: FrameState,
    pub count: u64,
    /// It starts on a cache line if that takes no more no-ops than this.
    pub most_padding: u8,
    /// Whether the next block of the input must follow it directly.
    pub is_glued: bool,
    /// Set when it does nothing or no longer runs, and is left out of the output in favour of this block.
    pub replacement: Option<BlockId>,
}

#[derive(Clone, Debug)]
pub enum Exit {
    /// Its last step returns, or jumps through a pointer to another function.
    Leave,
    /// Control never gets to its end.
    Unreachable,
    Goto(Edge),
    Branch {
        condition: Condition,
        taken: Edge,
        next: Edge,
    },
    /// Its last step jumps through this table; or, with none, to any label or table entry, or to another
    /// function. `edges` holds only those that have a count.
    Dispatch {
        table: Option<usize>,
        edges: Vec<Edge>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub to: Destination,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    Block(BlockId),
    /// An input address in another function.
    Outside(u64),
}

/// A table of distances from `base` to blocks. In the output each entry is 32 bits wide.
#[derive(Clone, Debug)]
pub struct JumpTable {
    pub address: u64,
    /// The table's own address, or one in the function. It is 0 for a table of 64-bit addresses, which only a file
    /// without relocations has copied.
    pub base: u64,
    /// Entries count units of `1 << shift` bytes.
    pub shift: u8,
    /// Whether the output gets a new table, because the length of this one is only bounded.
    pub is_copied: bool,
    /// `None` for a case that cannot happen and leads out of the function.
    pub targets: Vec<Option<BlockId>>,
    /// Without relocations: where each entry led. One without a block still leads there, to old code.
    pub old_targets: Vec<u64>,
    /// The entries from here on are probably other data.
    pub likely_len: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct CallCount {
    pub block: BlockId,
    pub site: u64,
    pub callee: FunctionId,
    pub count: u64,
}

/// The blocks of each part, in order. The hot part starts with the main entry.
pub struct Arrangement {
    pub hot: Vec<BlockId>,
    pub cold: Vec<BlockId>,
}

impl Block {
    /// Its exit is new code at the end of `range`, in the state of its last step.
    pub fn new(range: Range<u64>, steps: Steps, exit: Exit) -> Block {
        Block {
            exit_origin: Origin::new_at(range.end),
            exit_frame: FrameState { depth: 0, ..steps.last().map(|step| step.frame).unwrap_or_default() },
            range,
            is_duplicate: false,
            steps,
            terminator: None,
            exit,
            count: 0,
            most_padding: 0,
            is_glued: false,
            replacement: None,
        }
    }

    /// Takes some of its runs away, and their share of each way out.
    pub fn lose(&mut self, runs: u64) {
        let (before, after) = (self.count.max(1), self.count.saturating_sub(runs));
        let scaled = |count: u64| (u128::from(count) * u128::from(after) / u128::from(before)) as u64;
        self.exit.edges_mut().for_each(|edge| edge.count = scaled(edge.count));
        self.count = after;
    }
}

impl Destination {
    pub fn block(self) -> Option<BlockId> {
        match self {
            Destination::Block(id) => Some(id),
            Destination::Outside(_) => None,
        }
    }
}

impl Edge {
    pub fn to(id: BlockId) -> Edge {
        Edge { to: Destination::Block(id), count: 0 }
    }
}

impl Exit {
    pub fn edges(&self) -> impl Iterator<Item = &Edge> {
        let (one, rest): (_, &[Edge]) = match self {
            Exit::Leave | Exit::Unreachable => (None, &[]),
            Exit::Goto(edge) => (Some(edge), &[]),
            Exit::Branch { taken, next, .. } => (Some(taken), std::slice::from_ref(next)),
            Exit::Dispatch { edges, .. } => (None, edges),
        };
        one.into_iter().chain(rest)
    }

    pub fn edges_mut(&mut self) -> impl Iterator<Item = &mut Edge> {
        let (one, rest): (_, &mut [Edge]) = match self {
            Exit::Leave | Exit::Unreachable => (None, &mut []),
            Exit::Goto(edge) => (Some(edge), &mut []),
            Exit::Branch { taken, next, .. } => (Some(taken), std::slice::from_mut(next)),
            Exit::Dispatch { edges, .. } => (None, edges),
        };
        one.into_iter().chain(rest)
    }

    /// The edges that become jumps or fall-throughs.
    pub fn direct_edges(&self) -> impl Iterator<Item = &Edge> {
        self.edges().take_while(move |_| !matches!(self, Exit::Dispatch { .. }))
    }
}

impl JumpTable {
    pub fn likely_targets(&self) -> impl Iterator<Item = BlockId> {
        self.targets[..self.likely_len].iter().flatten().copied()
    }
}

impl Index<BlockId> for Graph {
    type Output = Block;
    fn index(&self, id: BlockId) -> &Block {
        &self.blocks[id.index()]
    }
}

impl IndexMut<BlockId> for Graph {
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id.index()]
    }
}

impl Graph {
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = BlockId> + use<> {
        (0..self.blocks.len() as u32).map(BlockId)
    }

    /// The input's block that holds `address`.
    pub fn block_at(&self, address: u64) -> Option<BlockId> {
        let blocks = &self.blocks[..self.input_blocks];
        let index = blocks.partition_point(|block| block.range.end <= address);
        blocks.get(index)?.range.contains(&address).then_some(BlockId(index as u32))
    }

    /// Whether the program may hold the address of an instruction, to patch it or to know it by a fault.
    pub fn is_pointed_at(&self, address: u64) -> bool {
        self.labels.binary_search_by_key(&address, |label| label.0).is_ok()
            || self.entries.iter().any(|&id| self[id].range.start == address)
    }

    /// Whether nothing may come between a call and `address`, to which it returns: the program knows that address,
    /// or the callee may read the no-op there.
    pub fn is_named_return(&self, address: u64) -> bool {
        self.code.index_of(address).is_some_and(|index| {
            let follows_call = self.code.insns[..index].last().is_some_and(Insn::is_call);
            self.code.is_tag(index)
                || (follows_call && self.labels.binary_search_by_key(&address, |label| label.0).is_ok())
        })
    }

    /// The block that stands for `id` in the output.
    pub fn live(&self, id: BlockId) -> BlockId {
        self[id].replacement.map_or(id, |other| self.live(other))
    }

    pub fn add_block(&mut self, block: Block) -> BlockId {
        self.blocks.push(block);
        BlockId(self.blocks.len() as u32 - 1)
    }

    pub fn borrow(&mut self, borrowed: Borrowed, frame: FrameState) -> Step {
        self.borrowed.push(borrowed);
        Step { kind: StepKind::Borrowed(self.borrowed.len() as u32 - 1), frame }
    }

    pub fn insert(&mut self, inserted: Inserted) -> Step {
        self.inserted.push(inserted);
        let frame = FrameState { depth: inserted.depth, ..self.frame_in_input(inserted.origin) };
        Step { kind: StepKind::Inserted(self.inserted.len() as u32 - 1), frame }
    }

    pub fn frame_in_input(&self, address: u64) -> FrameState {
        let rules =
            self.unwind.as_ref().and_then(|unwind| Some(unwind.rows.starting_with(address).first()?.state));
        FrameState { rules: rules.unwrap_or_default(), ..FrameState::default() }
    }

    /// The input's instruction behind a step.
    pub fn insn(&self, step: &Step) -> Option<&Insn> {
        match step.kind {
            StepKind::Borrowed(index) => Some(&self.borrowed[index as usize].insn),
            _ => Some(&self.code.insns[step.input()?]),
        }
    }

    /// The bytes that a step has before its operands are linked. Inserted code has none.
    pub fn bytes<'b>(&'b self, program: &Program<'b>, step: &Step) -> &'b [u8] {
        let recoded = self.borrowed_by(step).and_then(|borrowed| borrowed.bytes.as_deref());
        recoded.unwrap_or_else(|| self.insn(step).map_or(&[], |insn| program.image.bytes_in(insn.range())))
    }

    pub fn operands(&self, step: &Step) -> &[Operand] {
        match step.input() {
            Some(index) => &self.code.operands[self.code.operands_of(self.code.insns[index].address)],
            None => self.borrowed_by(step).map_or(&[], |borrowed| borrowed.operand.as_slice()),
        }
    }

    pub fn borrowed_by(&self, step: &Step) -> Option<&Borrowed> {
        let StepKind::Borrowed(index) = step.kind else { return None };
        Some(&self.borrowed[index as usize])
    }

    /// A step with an instruction and one operand at most, as another graph could have it.
    pub fn as_borrowed(&self, step: &Step) -> Borrowed {
        self.borrowed_by(step).cloned().unwrap_or_else(|| {
            let insn = *self.insn(step).expect("it is no inserted code");
            Borrowed::new(insn, self.operands(step).first().copied(), Origin::of(&insn))
        })
    }

    pub fn origin(&self, step: &Step) -> Origin {
        match step.kind {
            StepKind::Input(index) | StepKind::Edited(index, _) => {
                Origin::of(&self.code.insns[index as usize])
            }
            StepKind::Inserted(index) => Origin::new_at(self.inserted[index as usize].origin),
            StepKind::Borrowed(index) => self.borrowed[index as usize].origin,
        }
    }

    /// The origin and the state of new code that runs just before a block.
    pub fn before(&self, block: &Block) -> (Origin, FrameState) {
        let first = block.steps.first().map(|step| (self.origin(step), step.frame));
        let (origin, frame) = first.unwrap_or((block.exit_origin, block.exit_frame));
        (origin.as_new(), frame)
    }

    /// The direct call to an entry that a step makes, and the function's own call that this stands for.
    pub fn call_in(&self, step: &Step) -> Option<(Insn, Insn)> {
        let call = *self.insn(step).filter(|insn| insn.flow == Flow::Call)?;
        self.borrowed_by(step).is_none_or(|borrowed| borrowed.side_entry.is_none()).then_some(())?;
        let own = self
            .inlined
            .around(self.origin(step))
            .last()
            .map_or(call.address, |inlined| inlined.call.address);
        Some((call, self.code.insns[self.code.index_of(own)?]))
    }

    /// How many bytes a block's instructions take in the input.
    pub fn size_of(&self, block: &Block) -> u64 {
        self.insns(block).chain(&block.terminator).map(|insn| u64::from(insn.len)).sum()
    }

    pub fn insns<'g>(&'g self, block: &'g Block) -> impl DoubleEndedIterator<Item = &'g Insn> {
        block.steps.iter().filter_map(|step| self.insn(step))
    }

    /// The landing pads that an exception in a block may lead to: each one's address and block.
    pub fn pads_of(&self, block: &Block) -> impl Iterator<Item = (u64, BlockId)> {
        let handlers = self.unwind.as_ref().and_then(|unwind| unwind.handlers.as_ref());
        let sites = handlers
            .filter(|_| !block.range.is_empty())
            .map_or(&[][..], |all| all.overlapping(block.range.clone()));
        sites
            .iter()
            .filter_map(|site| Some(self.pads[self.pads.binary_search_by_key(&site.pad?, |pad| pad.0).ok()?]))
    }

    /// By block, whether anything leads to it or holds its address.
    pub fn named_blocks(&self) -> Vec<bool> {
        let mut is_named = vec![false; self.blocks.len()];
        let kept = self.blocks.iter().filter(|block| block.replacement.is_none());
        let successors = kept.flat_map(|block| block.exit.edges()).filter_map(|edge| edge.to.block());
        for id in self.roots().chain(successors) {
            is_named[self.live(id).index()] = true;
        }
        is_named
    }

    /// The landings, and the other blocks that a table names.
    pub fn roots(&self) -> impl Iterator<Item = BlockId> {
        let bases = self.tables.iter().filter_map(|table| self.block_at(table.base));
        let spares =
            self.tables.iter().flat_map(|table| table.targets[table.likely_len..].iter().flatten().copied());
        self.landings().chain(bases).chain(spares)
    }

    /// By block, whether edges lead to it from one of `starts`.
    pub fn reached_from(&self, starts: impl Iterator<Item = BlockId>) -> Vec<bool> {
        let (mut is_reached, mut pending) = (vec![false; self.blocks.len()], starts.collect::<Vec<_>>());
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut is_reached[id.index()], true) {
                pending.extend(self[id].exit.edges().filter_map(|edge| edge.to.block()));
            }
        }
        is_reached
    }

    /// The blocks that take control other than by a direct edge.
    pub fn landings(&self) -> impl Iterator<Item = BlockId> {
        let named = self.labels.iter().chain(&self.pads).map(|&(_, id)| id);
        self.entries
            .iter()
            .chain(&self.side_entries)
            .copied()
            .chain(named)
            .chain(self.tables.iter().flat_map(JumpTable::likely_targets))
    }
}
