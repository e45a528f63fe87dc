//! Turns a block's steps into items, and decides what each operand names in the output.

use super::Lowering;
use crate::arch::{Flow, Insn, Operand, Register, Transfer, Usage};
use crate::base::Reason;
use crate::ir::{BlockId, Borrowed, FrameState, Inserted, Liveness, NewCode, Origin, StepKind};
use crate::layout::body::Link;
use crate::layout::{Content, Item, Target};

/// The step that is being lowered.
#[derive(Clone, Copy)]
struct Here {
    block: BlockId,
    index: usize,
    origin: Origin,
    frame: FrameState,
}

impl Lowering<'_> {
    pub(super) fn lower_steps(&mut self, id: BlockId) -> Result<(), Reason> {
        let (graph, block) = (self.graph, &self.graph[id]);
        let operands = &graph.code.operands;
        let mut operands = &operands[operands.partition_point(|operand| operand.insn < block.range.start)..];
        for (index, step) in block.steps.iter().enumerate() {
            let here = Here { block: id, index, origin: graph.origin(step), frame: step.frame };
            match step.kind {
                StepKind::Input(index) => {
                    let insn = &graph.code.insns[index as usize];
                    operands = &operands
                        [operands.iter().take_while(|operand| operand.insn < insn.address).count()..];
                    let count = operands.iter().take_while(|operand| operand.insn == insn.address).count();
                    self.lower_insn(here, insn, &operands[..count])?;
                }
                StepKind::Borrowed(index) => self.lower_borrowed(here, &graph.borrowed[index as usize])?,
                StepKind::Inserted(index) => self.lower_inserted(here, &graph.inserted[index as usize])?,
                StepKind::Edited(_, bytes) => self.push_step(here, Content::Edited(bytes)),
            }
        }
        Ok(())
    }

    fn push_step(&mut self, here: Here, content: Content) {
        let is_duplicate = self.graph[here.block].is_duplicate;
        self.push(Item { is_duplicate, ..Item::new(here.origin, content) }, here.frame);
    }

    /// The input is taken to be free of errata, so only an instruction with a new predecessor is at risk.
    fn lead_in(&mut self, here: Here, address: u64, bytes: &[u8]) {
        if self.runs_on_at.is_some_and(|before| before != address) && self.program.arch.needs_lead_in(bytes) {
            self.push(Item::new(here.origin.as_new(), self.nop()), here.frame);
        }
    }

    /// For an instruction that has the bytes of its origin.
    fn lower_insn(&mut self, here: Here, insn: &Insn, operands: &[Operand]) -> Result<(), Reason> {
        if insn.flow == Flow::Call {
            let transfer = self.program.arch.transfer(self.program.image.bytes_in(insn.range()));
            self.push_call(here, transfer, Target::of_transfer(self.program, insn.target));
            return Ok(());
        }
        self.lead_in(here, insn.address, self.program.image.bytes_in(insn.range()));
        let first = self.body.links.len();
        self.link(here, operands)?;
        match self.body.links.len() - first {
            0 => self.copy(here),
            count => {
                if let Some(&label) = self.anchors.get(&insn.address) {
                    self.bind(label);
                }
                self.push_step(here, Content::Linked { first: first as u32, count: count as u8 });
            }
        }
        Ok(())
    }

    /// Instructions that follow each other in the input share an item. Those of a duplicate do not, so that the
    /// duplicates of an instruction all have the same extent. Nor do altered ones, since tables ask for an item's frame.
    fn copy(&mut self, here: Here) {
        let Here { origin, frame, .. } = here;
        let can_extend = self.can_extend && frame.alteration.is_none();
        let part = self.part();
        let follows = |last: &&mut Item| {
            (last.origin.range().end, last.origin.inlined) == (origin.address, origin.inlined)
                && last.origin.len.checked_add(origin.len).is_some()
        };
        if let Some(last) = part.items.last_mut().filter(|last| can_extend && follows(last)) {
            let offset = last.origin.len;
            last.origin.len += origin.len;
            last.size = last.origin.len.into();
            part.set_frame(offset, frame);
            self.runs_on_at = Some(origin.range().end);
        } else {
            self.push_step(here, Content::Copy);
            self.can_extend = !self.graph[here.block].is_duplicate && frame.alteration.is_none();
        }
    }

    fn lower_borrowed(
        &mut self,
        here: Here,
        Borrowed { insn, operand, origin, bytes, side_entry }: &Borrowed,
    ) -> Result<(), Reason> {
        let operands = operand.as_slice();
        if insn.flow == Flow::Call {
            let side_entry = side_entry.zip(self.program.function_at(insn.target));
            self.body.relies_on.extend(side_entry.map(|(_, callee)| callee));
            let target = side_entry.map(|(number, callee)| Target::SideEntry(callee, number));
            let target = target.unwrap_or(Target::of_transfer(self.program, insn.target));
            self.push_call(here, self.program.arch.facts().plain_call, target);
        } else if let Some(bytes) = bytes {
            // With other registers it may trip an erratum even where it stood.
            self.lead_in(here, u64::MAX, bytes);
            let content = Content::Recoded {
                index: self.body.recoded.len() as u32,
                link: self.link_one(here, operands)?,
            };
            self.body.recoded.push(bytes.clone());
            let is_duplicate = self.graph[here.block].is_duplicate;
            self.push(
                Item { size: insn.len.into(), is_duplicate, ..Item::new(here.origin, content) },
                here.frame,
            );
        } else if insn.is_call() || origin.range() != insn.range() {
            self.lead_in(here, insn.address, self.program.image.bytes_in(insn.range()));
            let link = self.link_one(here, operands)?;
            self.push_step(
                here,
                Content::Borrowed { from: insn.address, len: insn.len, is_call: insn.is_call(), link },
            );
        } else {
            self.lower_insn(here, insn, operands)?;
        }
        Ok(())
    }

    fn push_call(&mut self, here: Here, transfer: Transfer, target: Target) {
        let count = self.graph[here.block].count;
        self.weigh(count, count);
        self.push_step(here, Content::Transfer { transfer, target, scratch: None });
    }

    /// For an instruction that has one operand at most.
    fn link_one(&mut self, here: Here, operands: &[Operand]) -> Result<Option<u32>, Reason> {
        let first = self.body.links.len();
        self.link(here, operands)?;
        Ok((first < self.body.links.len()).then_some(first as u32))
    }

    /// Adds a link for each operand that depends on where something is.
    fn link(&mut self, here: Here, operands: &[Operand]) -> Result<(), Reason> {
        for operand in operands {
            let target = self.operand_target(operand);
            if operand.anchor != 0 || !matches!(target, Target::Fixed(_)) {
                let anchor =
                    self.anchors.get(&operand.anchor).copied().filter(|_| operand.anchor != operand.insn);
                let scratch = operand
                    .needs_scratch
                    .then(|| self.scratch_for_load(here).ok_or(Reason::NoScratchRegister))
                    .transpose()?;
                self.body.links.push(Link { operand: *operand, target, anchor, scratch });
            }
        }
        Ok(())
    }

    fn lower_inserted(&mut self, here: Here, inserted: &Inserted) -> Result<(), Reason> {
        let code = &self.graph.code;
        let link = match inserted.code {
            NewCode::Capture { .. } => {
                self.link_one(here, &code.operands[code.operands_of(inserted.origin)])?
            }
            _ => None,
        };
        self.push(Item::inserted(inserted, link), here.frame);
        Ok(())
    }

    fn scratch_for_load(&self, here: Here) -> Option<Register> {
        let candidates = self.program.arch.facts().general_scratch;
        Liveness::before_step(self.program, self.graph, here.block, here.index, candidates).dead.first()
    }

    fn operand_target(&self, operand: &Operand) -> Target {
        match self.program.section_references.get(&operand.insn) {
            Some(&section) => Target::Section(section as u16, operand.target),
            None if matches!(operand.usage, Usage::Page | Usage::Access) => Target::Fixed(operand.target),
            None => self.pointer_target(operand.target),
        }
    }

    /// What an input address becomes as a value.
    pub(super) fn pointer_target(&self, address: u64) -> Target {
        let graph = self.graph;
        if self.program.entry_at(address).is_some() {
            let followed = self.program.followed_entry(address);
            return followed.map_or(Target::Fixed(address), |entry| Target::Entry(entry.id));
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
            .or_else(|| graph.block_at(address).filter(|_| self.program.knows_references()))
            .map_or(Target::Fixed(address), |id| Target::Label(self.label(id)))
    }
}
