//! Turns an arranged graph into items: adds and inverts branches, and links operands.
//!
//! Two things must stay within one part. A conditional branch may not reach the other part or another
//! function, and inverting it around a jump would make its usual path a taken branch; and a landing pad must
//! share an FDE with its call. Both go through a trampoline: a jump of its own, off the usual path.

mod steps;

use foldhash::HashMap;

use super::body::{Call, Position, TargetTable};
use super::{Body, Content, Item, Label, Part, PartKind, Target, Weight, home, redirect};
use crate::arch::{CACHE_LINE, Flow, Register, Transfer};
use crate::base::Reason;
use crate::ir::{Arrangement, Block, BlockId, Destination, Edge, Exit, FrameState, Graph, Liveness, Origin};
use crate::program::{Entry, Program};

struct Trampoline {
    label: Label,
    to: Destination,
    origin: Origin,
    frame: FrameState,
    /// The input's landing pad that it stands in for, if any.
    pad: Option<u64>,
    count: u64,
}

struct Lowering<'g> {
    program: &'g Program<'g>,
    graph: &'g Graph,
    body: Body,
    /// By block.
    is_cold: Vec<bool>,
    in_cold: bool,
    /// The input's size of the blocks that this part has before the current run.
    distance: u64,
    /// Whether the last item is a copy that the next instruction may extend.
    can_extend: bool,
    /// Where the input has the code after the last item, unless that item is a transfer or there is none.
    runs_on_at: Option<u64>,
    /// The upper halves of addresses that have users in other instructions.
    anchors: HashMap<u64, Label>,
    /// Trampolines that are not placed yet, and the distance at the first branch to one.
    trampolines: Vec<Trampoline>,
    trampoline_of: HashMap<(Destination, bool), usize>,
    first_waiting: Option<u64>,
}

pub fn lower(program: &Program, graph: Graph, arrangement: &Arrangement) -> Result<Body, Reason> {
    let mut lowering = Lowering::new(program, &graph, arrangement);
    lowering.lower_part(false, &arrangement.hot)?;
    lowering.lower_part(true, &arrangement.cold)?;
    let mut body = lowering.finish();
    match program.knows_references() {
        true => home::settle(program, &graph, &mut body),
        false => redirect::entries(program, &graph, &mut body),
    }
    body.start_sizes(program);
    if !graph.inserted.is_empty() {
        body.fuse_counters();
    }
    if program.arch.facts().jumps_need_scratch() && may_fall_short(&body, program.arch.facts().jump_reach) {
        return Err(Reason::NoScratchRegister);
    }
    (body.unwind, body.inlined, body.alterations) = (graph.unwind, graph.inlined, graph.alterations);
    body.unwind.iter_mut().for_each(|unwind| unwind.rows.forget_addresses());
    body.release_spare_room();
    Ok(body)
}

/// Whether a jump within a huge part has no register to go further with. Half of its reach is left for growth.
fn may_fall_short(body: &Body, reach: u64) -> bool {
    let huge = [&body.hot, &body.cold].into_iter().filter(|part| part.size() > reach / 2);
    huge.flat_map(|part| &part.items).any(|item| match item.content {
        Content::Transfer { target: Target::Label(label), scratch: None, .. } => {
            let target = body.item_at(body.positions[label.0 as usize]);
            u64::from(target.offset.abs_diff(item.offset)) > reach / 2
        }
        _ => false,
    })
}

/// A pointer's low bits may be in use, so a function whose address is taken stays as aligned as it was.
/// C++ member pointers test bit 0 of any function's.
fn alignment(program: &Program, entry: &Entry) -> u64 {
    let least = program.arch.facts().instruction_alignment.max(2);
    let section = program.image.section_at(entry.address).map_or(1, |section| section.alignment);
    if entry.is_address_taken && !entry.keeps_address {
        least.max(1 << (entry.address | section).trailing_zeros())
    } else {
        least
    }
}

impl<'g> Lowering<'g> {
    fn new(program: &'g Program<'g>, graph: &'g Graph, arrangement: &Arrangement) -> Self {
        let mut is_cold = vec![false; graph.blocks.len()];
        arrangement.cold.iter().for_each(|id| is_cold[id.index()] = true);
        let mut body = Body {
            function: Some(graph.function),
            positions: vec![Position::default(); graph.blocks.len()],
            ..Body::default()
        };
        body.cold.kind = PartKind::Cold;
        body.alignment = alignment(program, &program.function(graph.function).entries[0]);
        let mut anchors = HashMap::default();
        for operand in graph.code.operands.iter().filter(|operand| operand.is_paired()) {
            anchors.entry(operand.anchor).or_insert_with(|| body.label_next(false));
        }
        let (trampolines, trampoline_of) = Default::default();
        Lowering {
            program,
            graph,
            body,
            is_cold,
            in_cold: false,
            distance: 0,
            can_extend: false,
            runs_on_at: None,
            anchors,
            trampolines,
            trampoline_of,
            first_waiting: None,
        }
    }

    fn label(&self, id: BlockId) -> Label {
        Label(self.graph.live(id).0)
    }

    fn part(&mut self) -> &mut Part {
        if self.in_cold { &mut self.body.cold } else { &mut self.body.hot }
    }

    fn push(&mut self, item: Item, frame: FrameState) {
        self.can_extend = false;
        self.runs_on_at = match item.content {
            Content::Transfer { .. } => None,
            Content::Borrowed { from, len, .. } => Some(from + u64::from(len)),
            Content::Recoded { .. } => Some(0),
            _ if item.origin.is_new() => Some(0),
            _ => Some(item.origin.range().end),
        };
        self.part().push(item, frame);
    }

    fn push_before(&mut self, id: BlockId, content: Content) {
        let (origin, frame) = self.graph.before(&self.graph[id]);
        self.push(Item::new(origin, content), frame);
    }

    fn bind(&mut self, label: Label) {
        self.can_extend = false;
        self.body.positions[label.0 as usize] = self.body.next_position(self.in_cold);
    }

    fn lower_part(&mut self, in_cold: bool, order: &[BlockId]) -> Result<(), Reason> {
        (self.in_cold, self.distance, self.runs_on_at) = (in_cold, 0, None);
        let graph = self.graph;
        let entries: HashMap<BlockId, &Entry> =
            graph.entries.iter().copied().zip(&self.program.function(graph.function).entries).collect();
        let size = |id: &BlockId| graph.size_of(&graph[*id]);
        let expected_items = 2 * order.len() + graph.code.operands.len();
        self.part().items.reserve(expected_items);
        let falls_into = |id: &BlockId, next: &BlockId| {
            graph[*id].exit.direct_edges().any(|edge| edge.to == Destination::Block(*next))
        };
        let mut pads = HashMap::default();
        for run in order.chunk_by(|id, next| falls_into(id, next) || graph[*id].is_glued) {
            // Branches grow, so half of their reach is held back.
            let end = self.distance + run.iter().map(size).sum::<u64>();
            if self
                .first_waiting
                .is_some_and(|first| end - first > self.program.arch.facts().branch_reach / 2)
            {
                self.place_trampolines()?;
            }
            for (index, &id) in run.iter().enumerate() {
                self.keep_pad_off_start(id);
                if graph[id].most_padding > 0 && !self.part().items.is_empty() {
                    let align = Content::Align { to: CACHE_LINE as u32, most: graph[id].most_padding.into() };
                    self.push_before(id, align);
                }
                if let Some(entry) = entries.get(&id) {
                    self.lower_entry(entry, id);
                }
                for (address, pad) in graph.pads_of(&graph[id]) {
                    pads.entry(address).or_insert_with(|| match self.is_cold[pad.index()] == in_cold {
                        true => Label(pad.0),
                        false => self.trampoline(Edge::to(pad), graph.before(&graph[pad]), Some(address)),
                    });
                }
                self.lower_block(id, run.get(index + 1).copied())?;
            }
            self.distance = end;
        }
        self.place_trampolines()?;
        self.body.pads[usize::from(in_cold)] = pads.into_iter().collect();
        self.body.pads[usize::from(in_cold)].sort_unstable_by_key(|pad| pad.0);
        Ok(())
    }

    /// An exception table cannot name a landing pad at offset 0, where empty blocks before it would leave it.
    fn keep_pad_off_start(&mut self, id: BlockId) {
        let is_empty = |item: &Item| matches!(item.content, Content::Align { .. } | Content::EntryMark);
        if self.part().items.iter().all(is_empty) && self.graph.pads.iter().any(|&(_, pad)| pad == id) {
            self.push_before(id, self.nop());
        }
    }

    fn nop(&self) -> Content {
        let facts = self.program.arch.facts();
        let nop = facts.nops.iter().find(|nop| nop.len() as u64 >= facts.instruction_alignment);
        Content::Literal(nop.expect("every ISA has a no-op"))
    }

    fn lower_entry(&mut self, entry: &Entry, id: BlockId) {
        let Program { arch, image, .. } = self.program;
        if id != self.graph.entries[0] || !self.part().items.is_empty() {
            let to = alignment(self.program, entry) as u32;
            self.push_before(id, Content::Align { to, most: to });
        }
        let label = self.body.label_next(self.in_cold);
        self.body.entries.push((entry.id, label));
        if !arch.facts().entry_mark.is_empty()
            && arch.landing_mark(image.bytes_from(entry.address)).is_empty()
        {
            self.push_before(id, Content::EntryMark);
        }
    }

    fn lower_block(&mut self, id: BlockId, next: Option<BlockId>) -> Result<(), Reason> {
        let block = &self.graph[id];
        self.bind(Label(id.0));
        self.lower_steps(id)?;
        self.lower_exit(block, next.map(Destination::Block))
    }

    fn lower_exit(&mut self, block: &Block, next: Option<Destination>) -> Result<(), Reason> {
        let (origin, frame) = (block.exit_origin, block.exit_frame);
        let in_place = Item { size: 0, is_duplicate: block.is_duplicate, ..Item::new(origin, Content::Copy) };
        match block.exit {
            Exit::Leave | Exit::Dispatch { .. } => Ok(()),
            Exit::Unreachable => {
                // A return address must lie within its function, and a label needs an item.
                if self.graph.insns(block).next_back().is_none_or(|last| last.flow != Flow::Trap) {
                    self.push(Item::new(origin, Content::Literal(self.program.arch.facts().trap)), frame);
                }
                Ok(())
            }
            Exit::Goto(edge) if Some(edge.to) == next => Ok(()),
            Exit::Goto(edge) => self.jump(in_place, frame, edge),
            Exit::Branch { condition, taken, next: not_taken } => {
                let inverts =
                    Some(not_taken.to) != next && (Some(taken.to) == next || self.prefers(not_taken, taken));
                let (condition, branch, rest) = match inverts {
                    true => (self.program.arch.invert(condition), not_taken, taken),
                    false => (condition, taken, not_taken),
                };
                let (target, scratch) = match self.is_local(branch.to)
                    || !self.program.arch.facts().has_short_branches()
                {
                    true => self.jump_target(branch.to)?,
                    false => (Target::Label(self.trampoline(branch, (origin.as_new(), frame), None)), None),
                };
                self.weigh(branch.count.saturating_add(rest.count), branch.count);
                self.push(
                    Item {
                        content: Content::Transfer { transfer: Transfer::Branch(condition), target, scratch },
                        ..in_place
                    },
                    frame,
                );
                // A branch leaves the frame as it was, whatever the code after it in the input had.
                if Some(rest.to) == next {
                    Ok(())
                } else {
                    self.jump(Item::new(origin.as_new(), Content::Copy), frame, rest)
                }
            }
        }
    }

    /// Whether `edge` should have the branch when `other` then needs a jump.
    fn prefers(&self, edge: Edge, other: Edge) -> bool {
        (edge.count, self.is_local(edge.to)) > (other.count, self.is_local(other.to))
    }

    fn is_local(&self, to: Destination) -> bool {
        to.block().is_some_and(|id| self.is_cold[id.index()] == self.in_cold)
    }

    fn jump_target(&self, to: Destination) -> Result<(Target, Option<Register>), Reason> {
        let facts = self.program.arch.facts();
        // Inserted code can make a function several times as long.
        let may_be_far = || {
            !self.is_local(to) || self.program.function(self.graph.function).size() > facts.jump_reach / 16
        };
        let needs_scratch = facts.jumps_need_scratch() && may_be_far();
        Ok(match to {
            Destination::Block(id) => {
                let scratch =
                    needs_scratch.then(|| Liveness::scratch_for_block(self.program, self.graph, id));
                (Target::Label(Label(id.0)), scratch.flatten())
            }
            Destination::Outside(address) => {
                let scratch = needs_scratch.then(|| {
                    Liveness::scratch_for_function(self.program, address).ok_or(Reason::NoScratchRegister)
                });
                (Target::of_transfer(self.program, address), scratch.transpose()?)
            }
        })
    }

    fn jump(&mut self, place: Item, frame: FrameState, edge: Edge) -> Result<(), Reason> {
        let (target, scratch) = self.jump_target(edge.to)?;
        self.weigh(edge.count, edge.count);
        self.push(
            Item { content: Content::Transfer { transfer: Transfer::Jump, target, scratch }, ..place },
            frame,
        );
        Ok(())
    }

    /// Notes the counts of the next item.
    fn weigh(&mut self, executed: u64, taken: u64) {
        if executed > 0 {
            self.body.weights.push(Weight {
                position: self.body.next_position(self.in_cold),
                executed,
                taken,
            });
        }
    }

    fn trampoline(&mut self, edge: Edge, (origin, frame): (Origin, FrameState), pad: Option<u64>) -> Label {
        if pad.is_none() {
            self.first_waiting.get_or_insert(self.distance);
        }
        // Compilers do get some blocks' unwind rules wrong, and those must not spread to another branch.
        let key = (edge.to, pad.is_some());
        if self.trampoline_of.get(&key).is_some_and(|&at| self.trampolines[at].frame != frame) {
            self.trampoline_of.remove(&key);
        }
        let index = *self.trampoline_of.entry(key).or_insert_with(|| {
            self.trampolines.push(Trampoline {
                label: self.body.label_next(false),
                to: edge.to,
                origin,
                frame,
                pad,
                count: 0,
            });
            self.trampolines.len() - 1
        });
        self.trampolines[index].count = self.trampolines[index].count.saturating_add(edge.count);
        self.trampolines[index].label
    }

    fn place_trampolines(&mut self) -> Result<(), Reason> {
        self.first_waiting = None;
        self.trampoline_of.clear();
        for Trampoline { label, to, origin, frame, pad, count } in std::mem::take(&mut self.trampolines) {
            self.bind(label);
            let mark = pad.map(|pad| self.program.arch.landing_mark(self.program.image.bytes_from(pad)));
            if let Some(mark) = mark.filter(|mark| !mark.is_empty()) {
                self.push(Item::new(origin, Content::Literal(mark)), frame);
            }
            self.jump(Item::new(origin, Content::Copy), frame, Edge { to, count })?;
        }
        Ok(())
    }

    fn finish(mut self) -> Body {
        let graph = self.graph;
        self.body.tables = (graph.tables.iter())
            .map(|table| TargetTable {
                address: if table.is_copied { 0 } else { table.address },
                is_copied: table.is_copied,
                base: self.pointer_target(table.base),
                shift: table.shift,
                entry_size: if table.base == 0 { 8 } else { 4 },
                targets: (table.targets.iter().enumerate())
                    .map(|(index, case)| {
                        let old = table.old_targets.get(index).map(|&address| Target::Fixed(address));
                        case.map(|id| Target::Label(self.label(id))).or(old)
                    })
                    .collect(),
            })
            .collect();
        self.body.side_entries = graph.side_entries.iter().map(|&id| self.label(id)).collect();
        self.body.labels = graph.labels.iter().map(|&(address, id)| (address, self.label(id))).collect();
        self.body.calls = graph
            .calls
            .iter()
            .map(|call| Call { from: self.label(call.block), callee: call.callee, count: call.count })
            .collect();
        self.body.entries.sort_unstable_by_key(|entry| entry.0.0);
        self.body
    }
}
