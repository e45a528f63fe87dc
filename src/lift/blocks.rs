//! Cuts a decoded function into blocks, and links them.

use std::ops::Range;

use super::Draft;
use super::dispatch::Dispatches;
use crate::arch::{Flow, Insn, Transfer};
use crate::base::Reason;
use crate::ir::{
    Block, BlockId, Destination, Edge, Exit, FrameState, Graph, JumpTable, Origin, Step, StepKind,
};

struct Builder<'d> {
    draft: &'d Draft<'d>,
    dispatches: &'d Dispatches,
    starts: Vec<u64>,
}

pub(super) fn build(mut draft: Draft, dispatches: &Dispatches) -> Result<Graph, Reason> {
    // An entry past a table's likely end gets a block too, but nothing may come between that and the last.
    let spare = dispatches.tables.iter().flat_map(|table| &table.targets[table.likely_len..]).flatten();
    let mut inseparable: Vec<u64> =
        spare.copied().filter(|&target| draft.lead(target) == Some(true)).collect();
    let ranges = draft.block_ranges();
    let starts = ranges.iter().map(|range| draft.code.insns[range.start].address).collect();
    let builder = Builder { draft: &draft, dispatches, starts };
    inseparable.extend(ranges.iter().filter_map(|range| builder.needs_its_predecessor(range.start)));

    let mut blocks: Vec<Block> =
        (0..).map(BlockId).zip(ranges).map(|(id, range)| builder.block(id, range)).collect();
    for start in inseparable {
        blocks[builder.id(start).index() - 1].is_glued = true;
    }
    let named = |&address: &u64| (address, builder.id(address));
    let table = |table: &super::table::RawTable| JumpTable {
        address: table.address,
        base: table.base,
        shift: table.shift,
        is_copied: table.is_copied,
        targets: table.targets.iter().map(|target| target.map(|address| builder.id(address))).collect(),
        old_targets: table.old_targets.clone(),
        likely_len: table.likely_len,
    };
    let graph = Graph {
        function: draft.id,
        input_blocks: blocks.len(),
        blocks,
        entries: draft.function.entries.iter().map(|entry| builder.id(entry.address)).collect(),
        labels: draft.labels.iter().map(named).collect(),
        pads: draft.pads.iter().map(named).collect(),
        tables: dispatches.tables.iter().map(table).collect(),
        calls: Vec::new(),
        borrowed: Vec::new(),
        inserted: Vec::new(),
        inlined: Default::default(),
        alterations: Default::default(),
        side_entries: Vec::new(),
        unwind: draft.unwind,
        code: draft.code,
    };
    // Without relocations such a jump leads to old code, which is only worth it if most of the function is known.
    let allowed = if draft.program.knows_references() { 0 } else { draft.function.size() / 2 };
    let jumps_indirectly = graph.code.insns.iter().any(|insn| insn.flow == Flow::IndirectJump);
    if jumps_indirectly && unreachable_size(&graph) > allowed {
        return Err(Reason::IndirectJump);
    }
    Ok(graph)
}

impl Builder<'_> {
    fn id(&self, start: u64) -> BlockId {
        BlockId(self.starts.binary_search(&start).expect("every target starts a block") as u32)
    }

    fn edge(&self, address: u64) -> Edge {
        match self.starts.binary_search(&address) {
            Ok(index) => Edge::to(BlockId(index as u32)),
            Err(_) => Edge { to: Destination::Outside(address), count: 0 },
        }
    }

    /// The address of a block that is in an atomic sequence, is where `longjmp` resumes a call, or is at a
    /// return address that the program knows.
    fn needs_its_predecessor(&self, first: usize) -> Option<u64> {
        let code = &self.draft.code;
        let (previous, insn) = (&code.insns[first.checked_sub(1)?], &code.insns[first]);
        let is_atomic = code.atomics[code.atomics.partition_point(|atomic| atomic.end < insn.address)..]
            .first()
            .is_some_and(|atomic| atomic.start < insn.address);
        let is_resumed = previous.is_call()
            && insn.flow == Flow::Mark
            && self.draft.is_inner(insn.address)
            && !self.draft.pads.contains(&insn.address);
        let is_known = previous.is_call() && self.draft.labels.contains(&insn.address);
        let is_bound = is_atomic || is_resumed || is_known || code.is_tag(first);
        (previous.end() == insn.address && is_bound).then_some(insn.address)
    }

    fn block(&self, id: BlockId, indices: Range<usize>) -> Block {
        let Draft { code, function, program, .. } = self.draft;
        let insns = &code.insns[indices.clone()];
        let last = insns[insns.len() - 1];
        let terminator = Some(last).filter(|last| matches!(last.flow, Flow::Jump | Flow::Branch));
        let is_alignment = |&index: &usize| {
            let insn = &code.insns[index];
            insn.flow == Flow::Nop
                && !code.is_tag(index)
                && function.markers.binary_search(&insn.address).is_err()
                && function.labels.binary_search(&insn.address).is_err()
        };
        let dropped =
            if terminator.is_some() { 1 } else { indices.clone().rev().take_while(is_alignment).count() };
        let mut frame_at = self.frames_from(insns[0].address);
        let step = |index: usize| {
            let kind = match self.dispatches.edits.get(&index) {
                Some(&bytes) => StepKind::Edited(index as u32, bytes),
                None => StepKind::Input(index as u32),
            };
            Step { kind, frame: frame_at(code.insns[index].address) }
        };
        let steps = (indices.start..indices.end - dropped).map(step).collect();
        let onward = || match self.starts.get(id.index() + 1) {
            Some(&next) if next == last.end() => Edge::to(BlockId(id.0 + 1)),
            _ => self.edge(self.after(&last)),
        };
        let exit = match last.flow {
            Flow::Return => Exit::Leave,
            Flow::IndirectJump => match self.dispatches.jumps.get(&(indices.end - 1)) {
                Some(&table) => Exit::Dispatch { table, edges: Vec::new() },
                None => Exit::Leave,
            },
            Flow::Jump | Flow::Branch => match program.arch.transfer(program.image.bytes_in(last.range())) {
                Transfer::Branch(condition) => {
                    Exit::Branch { condition, taken: self.edge(last.target), next: onward() }
                }
                _ => Exit::Goto(self.edge(last.target)),
            },
            _ if self.can_run_past(indices.end) => Exit::Goto(onward()),
            _ => Exit::Unreachable,
        };
        // A return address must lie within its function, so what follows a last call belongs to that call.
        let runs_on = !matches!(exit, Exit::Unreachable) && function.contains(last.end());
        let exit_origin =
            terminator.as_ref().map_or(Origin::new_at(last.end() - u64::from(!runs_on)), Origin::of);
        let exit_frame = frame_at(exit_origin.address);
        Block { terminator, exit_origin, exit_frame, ..Block::new(insns[0].address..last.end(), steps, exit) }
    }

    /// Looks up the states of rising addresses from `start` on.
    fn frames_from(&self, start: u64) -> impl FnMut(u64) -> FrameState {
        let mut rows = self.draft.unwind.as_ref().map_or(&[][..], |unwind| unwind.rows.starting_with(start));
        move |address| {
            while rows.get(1).is_some_and(|next| next.range.start <= address) {
                rows = &rows[1..];
            }
            FrameState {
                rules: rows.first().map(|row| row.state).unwrap_or_default(),
                ..FrameState::default()
            }
        }
    }

    /// The address that runs after an instruction, past any padding at the end of its fragment.
    fn after(&self, insn: &Insn) -> u64 {
        if self.draft.function.contains(insn.end()) {
            return insn.end();
        }
        self.draft.program.fragment_at(insn.address).map_or(insn.end(), |fragment| fragment.padded_end)
    }

    /// Whether control can go on after the instructions before index `end`. A call that ends a fragment does
    /// not return, unless it is hand-written code that has no frame and runs into the next function.
    fn can_run_past(&self, end: usize) -> bool {
        let Draft { code, function, program, unwind, .. } = self.draft;
        let last = &code.insns[end - 1];
        let ends_fragment = function.fragments.binary_search_by_key(&last.end(), |range| range.end).is_ok();
        if !ends_fragment {
            return code.insns.get(end).is_some_and(|next| next.address == last.end());
        }
        code.insns[..end].iter().rev().find(|insn| insn.flow != Flow::Nop).is_none_or(|real| {
            let has_no_frame =
                || unwind.as_ref().is_none_or(|unwind| unwind.has_no_frame_at(program.frames, real.address));
            match real.is_call() {
                true => has_no_frame() && program.entry_at(self.after(last)).is_some(),
                false => real.continues() && real.flow != Flow::Trap,
            }
        })
    }
}

/// Code that nothing is known to lead to would be the target of an indirect jump that was misjudged.
fn unreachable_size(graph: &Graph) -> u64 {
    let is_reached = graph.reached_from(graph.landings());
    let does_something = |block: &Block| graph.insns(block).any(|insn| !insn.is_padding());
    let unreached = graph
        .blocks
        .iter()
        .zip(is_reached)
        .filter(|&(block, is_reached)| !is_reached && does_something(block));
    unreached.map(|(block, _)| graph.size_of(block)).sum()
}
