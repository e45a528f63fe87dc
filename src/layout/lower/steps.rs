//! Turns a block's steps into items, and decides what each operand names in the output.

use super::Lowering;
use crate::arch::{Flow, Insn, Operand, Register, Transfer, Usage};
use crate::base::Reason;
use crate::ir::{Block, Borrowed, Inserted, Liveness, NewCode, Source, Step};
use crate::layout::body::Link;
use crate::layout::{Content, Item, Target};

/// An item in place of one of the function's instructions.
pub(super) fn standing_for(insn: &Insn, source: Source, content: Content) -> Item {
    let is_duplicate = source == Source::Duplicate;
    let origin_len = if is_duplicate { 0 } else { insn.len.into() };
    Item { origin_len, size: insn.len.into(), is_duplicate, ..Item::new(insn.address, content) }
}

impl Lowering<'_> {
    pub(super) fn lower_steps(&mut self, block: &Block) -> Result<(), Reason> {
        let graph = self.graph;
        let operands = &graph.code.operands;
        let mut operands = &operands[operands.partition_point(|operand| operand.insn < block.range.start)..];
        for step in &block.steps {
            match *step {
                Step::Input(index) => {
                    let insn = &graph.code.insns[index as usize];
                    operands = &operands
                        [operands.iter().take_while(|operand| operand.insn < insn.address).count()..];
                    let count = operands.iter().take_while(|operand| operand.insn == insn.address).count();
                    self.lead_in(insn, insn.address);
                    self.lower_insn(block, insn, &operands[..count])?;
                }
                Step::Borrowed(index) => self.lower_borrowed(block, &graph.borrowed[index as usize])?,
                Step::Inserted(index) => self.lower_inserted(&graph.inserted[index as usize])?,
                Step::Edited(index, bytes) => self.push(standing_for(
                    &graph.code.insns[index as usize],
                    block.source,
                    Content::Edited(bytes),
                )),
            }
        }
        Ok(())
    }

    /// The input is taken to be free of errata, so only an instruction with a new predecessor is at risk.
    fn lead_in(&mut self, insn: &Insn, origin: u64) {
        if self.runs_on_at.is_some_and(|address| address != insn.address)
            && self.program.arch.needs_lead_in(self.program.image.bytes_in(insn.range()))
        {
            self.push_nop(origin);
        }
    }

    fn lower_insn(&mut self, block: &Block, insn: &Insn, operands: &[Operand]) -> Result<(), Reason> {
        let item = |content| standing_for(insn, block.source, content);
        if insn.flow == Flow::Call {
            let transfer = self.program.arch.transfer(self.program.image.bytes_in(insn.range()));
            self.push_call(item(Content::Copy), transfer, insn.target, block.count);
            return Ok(());
        }
        if block.source == Source::Duplicate {
            let content = self.borrow(insn, operands.first())?;
            self.push(item(content));
            return Ok(());
        }
        let first = self.body.links.len();
        self.link(insn, operands)?;
        let can_extend = self.can_extend;
        match (self.body.links.len() - first, self.items().last_mut()) {
            (0, Some(last)) if can_extend && last.origin_range().end == insn.address => {
                last.origin_len += u32::from(insn.len);
                last.size = last.origin_len;
                self.runs_on_at = Some(insn.end());
            }
            (0, _) => {
                self.push(item(Content::Copy));
                self.can_extend = true;
            }
            (count, _) => {
                if let Some(&label) = self.anchors.get(&insn.address) {
                    self.bind(label);
                }
                self.push(item(Content::Linked { first: first as u32, count: count as u8 }));
            }
        }
        Ok(())
    }

    fn lower_borrowed(
        &mut self,
        block: &Block,
        Borrowed { insn, operand, call }: &Borrowed,
    ) -> Result<(), Reason> {
        // An unwinder looks a call up by its last byte.
        let origin = call.end() - 1;
        if insn.flow == Flow::Call {
            let transfer = self.program.arch.facts().plain_call;
            self.push_call(Item::new(origin, Content::Copy), transfer, insn.target, block.count);
            return Ok(());
        }
        self.lead_in(insn, origin);
        let item = Item::new(origin, self.borrow(insn, operand.as_ref())?);
        self.push(match insn.is_call() && block.source == Source::Own {
            true => Item { origin: call.address, origin_len: call.len.into(), ..item },
            false => item,
        });
        Ok(())
    }

    fn borrow(&mut self, insn: &Insn, operand: Option<&Operand>) -> Result<Content, Reason> {
        let link = self.link_one(insn, operand.map_or(&[], std::slice::from_ref))?;
        Ok(Content::Borrowed { from: insn.address, len: insn.len, is_call: insn.is_call(), link })
    }

    fn push_call(&mut self, place: Item, transfer: Transfer, callee: u64, count: u64) {
        let content =
            Content::Transfer { transfer, target: Target::of_transfer(self.program, callee), scratch: None };
        self.weigh(count, count);
        self.push(Item { size: 0, content, ..place });
    }

    /// For an instruction that has one operand at most.
    fn link_one(&mut self, insn: &Insn, operands: &[Operand]) -> Result<Option<u32>, Reason> {
        let first = self.body.links.len();
        self.link(insn, operands)?;
        Ok((first < self.body.links.len()).then_some(first as u32))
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
        let code = &self.graph.code;
        let mut link = None;
        if let NewCode::Capture { .. } = inserted.code
            && let Some(index) = code.index_of(inserted.origin)
        {
            link = self.link_one(&code.insns[index], &code.operands[code.operands_of(inserted.origin)])?;
        }
        self.push(Item::inserted(inserted, link));
        Ok(())
    }

    fn scratch_for_load(&self, insn: &Insn) -> Option<Register> {
        Liveness::at(self.program, insn.address, self.program.arch.facts().general_scratch).dead.first()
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
            .or_else(|| graph.block_at(address))
            .map_or(Target::Fixed(address), |id| Target::Label(self.label(id)))
    }
}
