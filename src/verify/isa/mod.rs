//! Instructions as capstone reads them, reduced to what a comparison needs.
//!
//! Capstone takes about a microsecond for an instruction, and a large program has tens of millions. So each
//! decoder asks it once about an encoding and remembers the answer.

mod aarch64;
pub mod probe;
mod riscv;
mod text;
mod x86_64;

use foldhash::HashMap;
use object::elf;

pub use aarch64::dispatch::{Dispatch, History};

use super::Both;
use super::image::{Image, Relocation};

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
}

/// What ties the two halves of an address together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Pairing {
    Target(u64),
    Anchor(u64),
}

pub trait Decoder {
    /// The instruction at `address`. A long jump or call counts as one.
    fn decode(&mut self, image: &Image, address: u64) -> Insn;

    fn capstone(&self) -> &capstone::Capstone;

    fn probes(&self) -> &'static probe::Forms;

    /// The registers that the ABI lets a linker overwrite on the way to a function.
    fn linkage_registers(&self) -> Registers {
        0
    }

    /// What a relocation says about half of an address.
    fn pairing(&self, _relocation: &Relocation, _half: &Operand) -> Option<Pairing> {
        None
    }

    /// The one instruction with a short reach that the sequence at `address` stands for.
    fn widened(&mut self, _image: &Image, _address: u64, _usage: Usage) -> Option<Insn> {
        None
    }

    /// Whether two instructions differ only in the size of the jump table entry that they read or add.
    fn is_dispatch_edit(&self, _old: (&Image, u64), _new: (&Image, u64)) -> bool {
        false
    }

    /// The tables of distances between labels that an indirect jump may go through, the likeliest first.
    fn dispatches(&mut self, _history: &History, _jump: &Insn) -> Vec<Vec<Dispatch>> {
        Vec::new()
    }

    /// Whether a return does nothing but go back to where a call came from.
    fn undoes_call(&self, image: &Image, call: &Insn, back: &Insn) -> bool {
        let text = text::Text::read(self.capstone(), image.memory(back.address), back.address);
        let is_plain = |text: text::Text| {
            text.last_number().is_none() && text.is_any(&["ret", "repz ret", "rep ret", "c.jr", "jr"])
        };
        text.is_some_and(is_plain) && back.reads & !call.writes == 0
    }

    /// Whether an indirect call goes where an indirect jump does, given that their operands agree.
    fn is_call_for(&self, images: Both<&Image>, jump: &Insn, call: &Insn) -> bool {
        const PAIRS: [[&str; 2]; 3] = [["jmp", "call"], ["br", "blr"], ["jr", "jalr"]];
        let words = |image: &Image, insn: &Insn, side: usize| {
            let text = text::Text::read(self.capstone(), image.memory(insn.address), insn.address)?;
            let (pair, prefix) = (0..)
                .zip(PAIRS)
                .find_map(|(pair, names)| Some((pair, text.mnemonic.strip_suffix(names[side])?)))?;
            let is_relative = insn.operand(Usage::Access).is_some();
            let operands =
                if is_relative { String::new() } else { text.to_string().split_off(text.mnemonic.len()) };
            Some((pair, prefix.to_owned(), is_relative, operands))
        };
        // Under BTI, `br` wants another mark than `blr` does, except through x16 and x17.
        let lands_alike = |(pair, _, _, operands): &(usize, String, bool, String)| {
            PAIRS[*pair][0] != "br" || !images.old.guards_jumps() || matches!(operands.trim(), "x16" | "x17")
        };
        words(images.old, jump, 0)
            .filter(lands_alike)
            .is_some_and(|jump| Some(jump) == words(images.new, call, 1))
    }

    fn describe(&self, image: &Image, address: u64) -> String {
        let bytes = image.memory(address);
        match text::Text::read(self.capstone(), bytes, address) {
            Some(text) => text.to_string(),
            None if bytes.is_empty() => "(not loaded)".into(),
            None => format!("{:02x?}", &bytes[..bytes.len().min(4)]),
        }
    }
}

pub type NewDecoder = fn() -> Box<dyn Decoder>;

pub fn for_machine(machine: elf::Machine) -> Option<NewDecoder> {
    match machine {
        elf::EM_X86_64 => Some(|| Box::new(x86_64::X86_64::new())),
        elf::EM_AARCH64 => Some(|| Box::new(aarch64::AArch64::new())),
        elf::EM_RISCV => Some(|| Box::new(riscv::RiscV::new())),
        _ => None,
    }
}

/// What a relocation in data stores.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    Pointer(u8),
    /// A 32-bit distance.
    Distance,
    /// A pointer that the loader computes from the addend.
    Addend,
    Other,
}

pub fn stored_by(machine: elf::Machine, kind: elf::RelocationType) -> Stored {
    match (machine, kind) {
        (elf::EM_X86_64, elf::R_X86_64_64)
        | (elf::EM_AARCH64, elf::R_AARCH64_ABS64)
        | (elf::EM_RISCV, elf::R_RISCV_64) => Stored::Pointer(8),
        (elf::EM_X86_64, elf::R_X86_64_32 | elf::R_X86_64_32S)
        | (elf::EM_AARCH64, elf::R_AARCH64_ABS32)
        | (elf::EM_RISCV, elf::R_RISCV_32) => Stored::Pointer(4),
        (elf::EM_X86_64, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32)
        | (elf::EM_AARCH64, elf::R_AARCH64_PREL32)
        | (elf::EM_RISCV, elf::R_RISCV_ADD32) => Stored::Distance,
        (elf::EM_X86_64, elf::R_X86_64_RELATIVE | elf::R_X86_64_IRELATIVE)
        | (elf::EM_AARCH64, elf::R_AARCH64_RELATIVE | elf::R_AARCH64_IRELATIVE)
        | (elf::EM_RISCV, elf::R_RISCV_RELATIVE | elf::R_RISCV_IRELATIVE) => Stored::Addend,
        _ => Stored::Other,
    }
}

impl Insn {
    /// What stands where nothing is loaded.
    fn missing(address: u64) -> Insn {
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

    fn operand(&self, usage: Usage) -> Option<u64> {
        self.operands[0].filter(|operand| operand.usage == usage).map(|operand| operand.value)
    }

    fn with_operand(self, usage: Usage, value: u64) -> Insn {
        Insn { operands: [Some(Operand { usage, value, offset: 0 }), None], ..self }
    }
}

/// The latest instructions of an ISA whose encodings fit a word, as they decode at address 0.
#[derive(Default)]
struct Memo {
    /// Apart from the instructions, so that it fits a cache.
    indices: HashMap<u32, u32>,
    insns: Vec<Insn>,
}

impl Memo {
    fn get(&mut self, word: u32, address: u64, decode: impl FnOnce() -> Insn) -> Insn {
        const LARGEST: usize = 400_000;
        if self.insns.len() == LARGEST {
            self.indices.clear();
            self.insns.clear();
        }
        let index = *self.indices.entry(word).or_insert_with(|| {
            self.insns.push(decode());
            self.insns.len() as u32 - 1
        });
        let mut insn = self.insns[index as usize];
        (insn.address, insn.target) = (address, insn.target.wrapping_add(address));
        if let Some(Operand { usage: Usage::Address | Usage::Access | Usage::Anchor, value, .. }) =
            &mut insn.operands[0]
        {
            *value = value.wrapping_add(address);
        }
        insn
    }
}
