//! Turns an arranged graph into items: adds and inverts branches, and links operands.
//!
//! Two things must stay within one part. A conditional branch may not reach the other part or another
//! function, and inverting it around a jump would make its usual path a taken branch; and a landing pad must
//! share an FDE with its call. Both go through a trampoline: a jump of its own, off the usual path.

use foldhash::HashMap;

use super::body::{Call, Link, Position, Table};
use super::{Arrangement, Body, Content, Item, Label, PartKind, Target, Weight, home};
use crate::arch::{Flow, Insn, Operand, Register, Transfer, Usage};
use crate::lift::{Block, BlockId, Destination, Edge, Exit, Graph, Inserted, Liveness, NewCode, Step};
use crate::program::{Entry, Program, Reason};

struct Trampoline {
    label: Label,
    to: Destination,
    origin: u64,
    is_pad: bool,
    count: u64,
}

struct Lowering<'g> {
    program: &'g Program<'g>,
    graph: &'g Graph,
    body: Body,
    /// By block.
    is_cold: Vec<bool>,
    in_cold: bool,
    /// The input's size of the blocks that this part has so far.
    distance: u64,
    /// Whether the last item is a copy that the next instruction may extend.
    can_extend: bool,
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
    home::settle(program, graph.function, &mut body);
    body.start_sizes(program);
    body.unwind = graph.unwind;
    Ok(body)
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
        for operand in
            graph.code.operands.iter().filter(|operand| operand.anchor != 0 && operand.anchor != operand.insn)
        {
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
            anchors,
            trampolines,
            trampoline_of,
            first_waiting: None,
        }
    }

    fn label(&self, id: BlockId) -> Label {
        Label(self.graph.live(id).0)
    }

    fn items(&mut self) -> &mut Vec<Item> {
        if self.in_cold { &mut self.body.cold.items } else { &mut self.body.hot.items }
    }

    fn push(&mut self, item: Item) {
        self.can_extend = false;
        self.items().push(item);
    }

    fn bind(&mut self, label: Label) {
        self.can_extend = false;
        self.body.positions[label.0 as usize] = self.body.next_position(self.in_cold);
    }

    fn lower_part(&mut self, in_cold: bool, order: &[BlockId]) -> Result<(), Reason> {
        (self.in_cold, self.distance) = (in_cold, 0);
        let graph = self.graph;
        let entries: HashMap<BlockId, &Entry> =
            graph.entries.iter().copied().zip(&self.program.function(graph.function).entries).collect();
        let size = |id: &BlockId| graph[*id].range.end - graph[*id].range.start;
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
                if let Some(entry) = entries.get(&id) {
                    self.lower_entry(entry, id);
                }
                for (address, pad) in graph.pads_of(&graph[id]) {
                    pads.entry(address).or_insert_with(|| match self.is_cold[pad.index()] == in_cold {
                        true => Label(pad.0),
                        false => self.trampoline(Edge::to(pad), address, true),
                    });
                }
                self.lower_block(id, run.get(index + 1).copied())?;
                self.distance += size(&id);
            }
        }
        self.place_trampolines()?;
        self.body.pads[usize::from(in_cold)] = pads.into_iter().collect();
        self.body.pads[usize::from(in_cold)].sort_unstable_by_key(|pad| pad.0);
        Ok(())
    }

    /// An exception table cannot name a landing pad at offset 0, where empty blocks before it would leave it.
    fn keep_pad_off_start(&mut self, id: BlockId) {
        let is_empty = |item: &Item| matches!(item.content, Content::Align(_) | Content::EntryMark);
        if self.items().iter().all(is_empty) && self.graph.pads.iter().any(|&(_, pad)| pad == id) {
            let nop = self
                .program
                .arch
                .facts()
                .nops
                .iter()
                .find(|nop| nop.len() as u64 >= self.program.arch.facts().instruction_alignment);
            self.push(Item::new(
                self.graph[id].range.start,
                Content::Literal(nop.expect("every ISA has a no-op")),
            ));
        }
    }

    fn lower_entry(&mut self, entry: &Entry, id: BlockId) {
        let Program { arch, image, .. } = self.program;
        if id != self.graph.entries[0] || !self.items().is_empty() {
            self.push(Item::new(entry.address, Content::Align(alignment(self.program, entry) as u32)));
        }
        let label = self.body.label_next(self.in_cold);
        self.body.entries.push((entry.id, label));
        if !arch.facts().entry_mark.is_empty()
            && arch.landing_mark(image.bytes_from(entry.address)).is_empty()
        {
            self.push(Item::new(entry.address, Content::EntryMark));
        }
    }

    fn lower_block(&mut self, id: BlockId, next: Option<BlockId>) -> Result<(), Reason> {
        let block = &self.graph[id];
        self.bind(Label(id.0));
        let operands = &self.graph.code.operands;
        let mut operands = &operands[operands.partition_point(|operand| operand.insn < block.range.start)..];
        for step in &block.steps {
            match *step {
                Step::Input(index) => {
                    let insn = &self.graph.code.insns[index as usize];
                    operands = &operands
                        [operands.iter().take_while(|operand| operand.insn < insn.address).count()..];
                    let count = operands.iter().take_while(|operand| operand.insn == insn.address).count();
                    self.lower_insn(insn, &operands[..count], block.count)?;
                }
                Step::Inserted(inserted) => self.lower_inserted(&inserted)?,
                Step::Edited(index, bytes) => {
                    self.push(from_input(&self.graph.code.insns[index as usize], Content::Edited(bytes)))
                }
            }
        }
        self.lower_exit(block, next.map(Destination::Block))
    }

    fn lower_insn(&mut self, insn: &Insn, operands: &[Operand], count: u64) -> Result<(), Reason> {
        if insn.flow == Flow::Call {
            let transfer = self.program.arch.transfer(self.program.image.bytes_in(insn.range()));
            let content =
                Content::Transfer { transfer, target: self.code_target(insn.target), scratch: None };
            self.weigh(count, count);
            self.push(Item { size: 0, ..from_input(insn, content) });
            return Ok(());
        }
        let first = self.body.links.len();
        self.link(insn, operands)?;
        let can_extend = self.can_extend;
        match (self.body.links.len() - first, self.items().last_mut()) {
            (0, Some(last)) if can_extend && last.origin_range().end == insn.address => {
                last.origin_len += u32::from(insn.len);
                last.size = last.origin_len;
            }
            (0, _) => {
                self.push(from_input(insn, Content::Copy));
                self.can_extend = true;
            }
            (count, _) => {
                if let Some(&label) = self.anchors.get(&insn.address) {
                    self.bind(label);
                }
                self.push(from_input(insn, Content::Linked { first: first as u32, count: count as u8 }));
            }
        }
        Ok(())
    }

    /// Adds a link for each operand that depends on where something is.
    fn link(&mut self, insn: &Insn, operands: &[Operand]) -> Result<(), Reason> {
        for operand in operands {
            let target = self.operand_target(operand);
            if operand.anchor != 0 || !matches!(target, Target::Fixed(_)) {
                let anchor =
                    self.anchors.get(&operand.anchor).copied().filter(|_| operand.anchor != operand.insn);
                let scratch = operand
                    .needs_scratch
                    .then(|| self.scratch_for_load(insn).ok_or(Reason::NoScratchRegister))
                    .transpose()?;
                self.body.links.push(Link { operand: *operand, target, anchor, scratch });
            }
        }
        Ok(())
    }

    fn lower_inserted(&mut self, inserted: &Inserted) -> Result<(), Reason> {
        let (code, first) = (&self.graph.code, self.body.links.len());
        if let NewCode::Capture { .. } = inserted.code
            && let Some(index) = code.index_of(inserted.origin)
        {
            self.link(&code.insns[index], &code.operands[code.operands_of(inserted.origin)])?;
        }
        self.push(Item::inserted(inserted, (first < self.body.links.len()).then_some(first as u32)));
        Ok(())
    }

    fn scratch_for_load(&self, insn: &Insn) -> Option<Register> {
        Liveness::at(self.program, insn.address, self.program.arch.facts().general_scratch).dead.first()
    }

    /// Where a call or a jump to an input address goes.
    fn code_target(&self, address: u64) -> Target {
        self.program.entry_at(address).map_or(Target::Fixed(address), |entry| Target::Entry(entry.id))
    }

    fn operand_target(&self, operand: &Operand) -> Target {
        match self.program.section_references.get(&operand.insn) {
            Some(&section) => Target::Section(section as u16, operand.target),
            None if matches!(operand.usage, Usage::Page | Usage::Access) => Target::Fixed(operand.target),
            None => self.pointer_target(operand.target),
        }
    }

    /// What an input address becomes as a value.
    fn pointer_target(&self, address: u64) -> Target {
        let graph = self.graph;
        if let Some(entry) = self.program.entry_at(address) {
            return if entry.keeps_address { Target::Fixed(address) } else { Target::Entry(entry.id) };
        }
        if let Ok(index) = graph.tables.binary_search_by_key(&address, |table| table.address) {
            return if graph.tables[index].is_copied {
                Target::Table(index as u32)
            } else {
                Target::Fixed(address)
            };
        }
        let label = graph
            .labels
            .binary_search_by_key(&address, |label| label.0)
            .ok()
            .map(|index| graph.labels[index].1);
        label
            .or_else(|| graph.block_at(address))
            .map_or(Target::Fixed(address), |id| Target::Label(self.label(id)))
    }

    fn lower_exit(&mut self, block: &Block, next: Option<Destination>) -> Result<(), Reason> {
        let at_end = Item::new(block.range.end, Content::Copy);
        let in_place =
            block.terminator.map_or(at_end, |insn| Item { size: 0, ..from_input(&insn, Content::Copy) });
        match block.exit {
            Exit::Leave | Exit::Dispatch { .. } => Ok(()),
            Exit::Unreachable => {
                // A return address must lie within its function, and a label needs an item.
                if self.graph.insns(block).next_back().is_none_or(|last| last.flow != Flow::Trap) {
                    self.push(Item::new(
                        block.range.end - 1,
                        Content::Literal(self.program.arch.facts().trap),
                    ));
                }
                Ok(())
            }
            Exit::Goto(edge) if Some(edge.to) == next => Ok(()),
            Exit::Goto(edge) => self.jump(in_place, edge),
            Exit::Branch { condition, taken, next: not_taken } => {
                let inverts =
                    Some(not_taken.to) != next && (Some(taken.to) == next || self.prefers(not_taken, taken));
                let (condition, branch, rest) = match inverts {
                    true => (self.program.arch.invert(condition), not_taken, taken),
                    false => (condition, taken, not_taken),
                };
                let (target, scratch) =
                    match self.is_local(branch.to) || !self.program.arch.facts().has_short_branches() {
                        true => self.jump_target(branch.to)?,
                        false => (Target::Label(self.trampoline(branch, in_place.origin, false)), None),
                    };
                self.weigh(branch.count.saturating_add(rest.count), branch.count);
                self.push(Item {
                    content: Content::Transfer { transfer: Transfer::Branch(condition), target, scratch },
                    ..in_place
                });
                // A branch leaves the frame as it was, whatever the code after it in the input had.
                if Some(rest.to) == next {
                    Ok(())
                } else {
                    self.jump(Item { origin_len: 0, ..in_place }, rest)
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
                (self.code_target(address), scratch.transpose()?)
            }
        })
    }

    fn jump(&mut self, place: Item, edge: Edge) -> Result<(), Reason> {
        let (target, scratch) = self.jump_target(edge.to)?;
        self.weigh(edge.count, edge.count);
        self.push(Item { content: Content::Transfer { transfer: Transfer::Jump, target, scratch }, ..place });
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

    fn trampoline(&mut self, edge: Edge, origin: u64, is_pad: bool) -> Label {
        if !is_pad {
            self.first_waiting.get_or_insert(self.distance);
        }
        // Compilers do get some blocks' unwind rules wrong, and those must not spread to another branch.
        let state_at = |address| Some(&self.graph.unwind.as_ref()?.rows.at(address)?.state);
        let key = (edge.to, is_pad);
        if self
            .trampoline_of
            .get(&key)
            .is_some_and(|&at| state_at(self.trampolines[at].origin) != state_at(origin))
        {
            self.trampoline_of.remove(&key);
        }
        let index = *self.trampoline_of.entry(key).or_insert_with(|| {
            self.trampolines.push(Trampoline {
                label: self.body.label_next(false),
                to: edge.to,
                origin,
                is_pad,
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
        for Trampoline { label, to, origin, is_pad, count } in std::mem::take(&mut self.trampolines) {
            self.bind(label);
            let mark = self.program.arch.landing_mark(self.program.image.bytes_from(origin));
            if is_pad && !mark.is_empty() {
                self.push(Item::new(origin, Content::Literal(mark)));
            }
            self.jump(Item::new(origin, Content::Copy), Edge { to, count })?;
        }
        Ok(())
    }

    fn finish(mut self) -> Body {
        let graph = self.graph;
        self.body.tables = (graph.tables.iter())
            .map(|table| Table {
                address: if table.is_copied { 0 } else { table.address },
                is_copied: table.is_copied,
                base: self.pointer_target(table.base),
                shift: table.shift,
                targets: table.targets.iter().map(|target| target.map(|id| self.label(id))).collect(),
            })
            .collect();
        self.body.labels = graph.labels.iter().map(|&(address, id)| (address, self.label(id))).collect();
        self.body.calls = graph
            .calls
            .iter()
            .map(|call| Call { from: self.label(call.block), callee: call.callee, count: call.count })
            .collect();
        self.body.entries.sort_unstable_by_key(|entry| entry.0.0);
        self.body.hot.items.shrink_to_fit();
        self.body.cold.items.shrink_to_fit();
        self.body.links.shrink_to_fit();
        self.body.positions.shrink_to_fit();
        self.body
    }
}

fn from_input(insn: &Insn, content: Content) -> Item {
    Item { origin_len: insn.len.into(), size: insn.len.into(), ..Item::new(insn.address, content) }
}
