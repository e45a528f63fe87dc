//! What the verifier knows about an instruction, on any ISA.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flow {
    #[default]
    Next,
    /// Capstone does not know it. It is compared as bytes, and taken not to branch.
    Unknown,
    Nop,
    /// `endbr64` or `bti`.
    Mark,
    /// Code that instrumentation inserted.
    Probe,
    Trap,
    Jump,
    Branch,
    Call,
    IndirectCall,
    IndirectJump,
    Return,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// A pc-relative address, taken as a value.
    Address,
    /// A pc-relative address that is read or written.
    Access,
    /// A number, which is an address if a relocation says so.
    Constant,
    /// The upper part of an address, which any lower part of the same address completes.
    High,
    /// An upper part that is relative to the instruction, so its lower parts depend on where that is.
    Anchor,
    /// An offset, which is the lower part of an address if a relocation says so.
    Low,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub usage: Usage,
    pub value: u64,
    /// Where in the instruction its relocation would be.
    pub offset: u8,
}

/// A set of registers, by number.
pub type Registers = u32;

#[derive(Clone, Copy, Debug, Default)]
pub struct Insn {
    pub address: u64,
    pub len: u16,
    pub flow: Flow,
    /// What it does apart from its target and operands. A branch and its opposite have the same shape.
    pub shape: u128,
    pub is_negated: bool,
    pub target: u64,
    pub operands: [Option<Operand>; 2],
    pub reads: Registers,
    pub writes: Registers,
    /// The registers that it changes only in part.
    pub updates: Registers,
    /// What it overwrites only in order to reach its target.
    pub scratch: Registers,
    /// The indirect calls (bit 0) and jumps (bit 1) that may land on it where the hardware checks that.
    pub accepts: u8,
    /// Whether it is a direct jump that the hardware checks as an indirect one.
    pub needs_mark: bool,
    /// Whether it is a no-op whose displacement is not zero.
    pub has_payload: bool,
}

/// What ties the two halves of an address together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Partner {
    Target(u64),
    Anchor(u64),
}

/// One step of what an instruction does with addresses. A register that cannot hold one is the empty set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    Add { to: Registers, from: Registers, amount: u64 },
    Load { to: Registers, base: Registers, offset: u64, size: u8 },
    Store { from: Registers, base: Registers, offset: u64 },
}

pub fn each_register(set: Registers) -> impl Iterator<Item = Registers> {
    (0..Registers::BITS).map(move |number| set & 1 << number).filter(|&register| register != 0)
}

impl Insn {
    /// What stands where nothing is loaded.
    pub(super) fn missing(address: u64) -> Insn {
        Insn { address, len: 1, flow: Flow::Trap, shape: u128::MAX, ..Insn::default() }
    }

    pub fn end(&self) -> u64 {
        self.address.wrapping_add(self.len.into())
    }

    pub fn is_direct(&self) -> bool {
        matches!(self.flow, Flow::Jump | Flow::Branch | Flow::Call)
    }

    pub fn is_call(&self) -> bool {
        matches!(self.flow, Flow::Call | Flow::IndirectCall)
    }

    pub fn continues(&self) -> bool {
        !matches!(self.flow, Flow::Jump | Flow::IndirectJump | Flow::Return)
    }

    pub fn operand(&self, usage: Usage) -> Option<u64> {
        self.operands[0].filter(|operand| operand.usage == usage).map(|operand| operand.value)
    }

    pub(super) fn with_operand(self, usage: Usage, value: u64) -> Insn {
        Insn { operands: [Some(Operand { usage, value, offset: 0 }), None], ..self }
    }
}
