//! Decoded instructions, as the rest of hotlink sees them.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    Nop,
    /// Where an indirect transfer may land (`endbr64`, `bti`, `paciasp`). It must stay first.
    Mark,
    /// Raises a signal. A handler or debugger may go on with the next instruction.
    Trap,
    Jump,
    Branch,
    Call,
    IndirectCall,
    IndirectJump,
    Return,
}

#[derive(Clone, Copy, Debug)]
pub struct Insn {
    pub address: u64,
    /// Where a direct jump, branch or call goes; past the linker's thunk, if it has one.
    pub target: u64,
    pub len: u8,
    pub flow: Flow,
}

impl Insn {
    pub fn end(&self) -> u64 {
        self.address + u64::from(self.len)
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.end()
    }

    pub fn is_direct(&self) -> bool {
        matches!(self.flow, Flow::Jump | Flow::Branch | Flow::Call)
    }

    pub fn is_call(&self) -> bool {
        matches!(self.flow, Flow::Call | Flow::IndirectCall)
    }

    pub fn is_padding(&self) -> bool {
        matches!(self.flow, Flow::Nop | Flow::Trap)
    }

    /// Whether the next instruction can run after this one.
    pub fn continues(&self) -> bool {
        !matches!(self.flow, Flow::Jump | Flow::IndirectJump | Flow::Return)
    }

    /// Whether a compiler would end a function with it when nothing can follow.
    pub fn may_not_return(&self) -> bool {
        self.is_call() || self.flow == Flow::Trap
    }
}

/// What an instruction does with the address that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// Uses all of it as a value.
    Whole,
    /// Loads its upper bits.
    High,
    /// Adds its lower bits to the upper ones.
    Low,
    /// Reads or writes memory there.
    Access,
    /// Loads the upper bits of an address that is known no better than that. They must come out as they were.
    Page,
    /// With no relocation to say so, seems to name it. The instruction changes only if it names a copied jump table.
    Guess,
}

/// An address that an instruction names, other than a direct transfer's target.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// The instruction's address.
    pub insn: u64,
    pub target: u64,
    /// The instruction whose address it is relative to: its own, or that of its upper half. 0 if absolute.
    pub anchor: u64,
    pub len: u8,
    pub usage: Usage,
    /// Where the field starts in the instruction, and its size, on ISAs where the opcode does not say.
    pub field: (u8, u8),
    /// Whether it cannot be pointed far away without growing.
    pub is_short: bool,
    /// Whether it needs a scratch register to grow.
    pub needs_scratch: bool,
}

impl Operand {
    pub fn new(insn: &Insn, usage: Usage, anchor: u64, target: u64) -> Self {
        let (insn, len) = (insn.address, insn.len);
        Operand { insn, target, anchor, len, usage, field: (0, 0), is_short: false, needs_scratch: false }
    }

    pub fn is_paired(&self) -> bool {
        self.anchor != 0 && self.anchor != self.insn
    }

    pub fn insn_range(&self) -> Range<u64> {
        self.insn..self.insn + u64::from(self.len)
    }
}

/// Why decoded code cannot be trusted or moved. Later ones are graver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    /// An instruction or relocation that depends on its address in a way that is not handled.
    Unsupported,
    Undecodable,
    /// The linker's relocations miss their instructions, so none of them can be trusted.
    MisplacedRelocations,
}

/// All lists are in address order.
#[derive(Clone, Debug, Default)]
pub struct Code {
    pub insns: Vec<Insn>,
    pub operands: Vec<Operand>,
    /// Addresses that relocations name and that no operand accounts for.
    pub strays: Vec<u64>,
    /// Ranges in which an instruction may name any address.
    pub blind_spots: Vec<Range<u64>>,
    /// Load-reserved to store-conditional sequences, which fail for ever if they are stretched.
    pub atomics: Vec<Range<u64>>,
    pub flaw: Option<Flaw>,
}

impl Code {
    pub fn clear(&mut self) {
        self.insns.clear();
        self.operands.clear();
        self.strays.clear();
        self.blind_spots.clear();
        self.atomics.clear();
        self.flaw = None;
    }

    pub fn flag(&mut self, flaw: Flaw) {
        self.flaw = self.flaw.max(Some(flaw));
    }

    /// The index of the instruction that starts at `address`.
    pub fn index_of(&self, address: u64) -> Option<usize> {
        self.insns.binary_search_by_key(&address, |insn| insn.address).ok()
    }

    /// The indices of the operands of the instruction at `address`.
    pub fn operands_of(&self, address: u64) -> Range<usize> {
        let start = self.operands.partition_point(|operand| operand.insn < address);
        start..start + self.operands[start..].iter().take_while(|operand| operand.insn == address).count()
    }

    /// Whether the instruction at `index` is one of the first no-ops after a call. A callee, which may be in another
    /// file, can find a tag or a number in their bytes.
    pub fn is_tag(&self, index: usize) -> bool {
        const LONGEST_TAG: usize = 4;
        let mut before = self.insns[..index].iter().rev().take(LONGEST_TAG);
        self.insns[index].flow == Flow::Nop
            && before.find(|insn| insn.flow != Flow::Nop).is_some_and(Insn::is_call)
    }

    /// Whether some operand is relative to another instruction, as `%pcrel_lo` is.
    pub fn has_pairs(&self) -> bool {
        self.operands.iter().any(Operand::is_paired)
    }

    pub(super) fn reserve(&mut self, insn: &Insn) {
        self.atomics.push(insn.range());
    }

    /// Ends the open atomic sequence, if it is short enough to be one.
    pub(super) fn commit(&mut self, insn: &Insn) {
        const LONGEST: u64 = 256;
        if let Some(open) = self.atomics.last_mut().filter(|open| insn.address - open.start < LONGEST) {
            open.end = insn.end();
        }
    }
}
