//! Guesses what the code of an object file does with the data that its relocations name.
//!
//! An instruction either reaches the data itself, or puts its address in a register. The first use of that register
//! then tells. Only the order of data depends on the answer, so a wrong one does no harm.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess, OpKind};
use object::elf;

use super::field;

/// How many instructions an address is followed for.
const REACH: usize = 24;

/// In rising order of the harm to a page that is shared with the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DataAccess {
    Read,
    Unknown,
    Written,
}

/// One function, before it is linked.
pub enum UnlinkedCode<'a> {
    X86_64(Vec<Instruction>),
    AArch64(&'a [[u8; 4]]),
    Other,
}

impl<'a> UnlinkedCode<'a> {
    pub fn new(machine: elf::Machine, bytes: &'a [u8]) -> Self {
        match machine {
            elf::EM_X86_64 => Self::X86_64(Decoder::new(64, bytes, DecoderOptions::NONE).iter().collect()),
            elf::EM_AARCH64 => Self::AArch64(bytes.as_chunks().0),
            _ => Self::Other,
        }
    }

    /// Of a relocation at an offset in the function. The upper half of an address says nothing.
    pub fn access(&self, site: u64, kind: elf::RelocationType) -> Option<DataAccess> {
        let access = match self {
            Self::X86_64(all) => x86_64(&all[all.partition_point(|insn| insn.next_ip() <= site)..], kind),
            Self::AArch64(_)
                if matches!(kind, elf::R_AARCH64_ADR_PREL_PG_HI21 | elf::R_AARCH64_ADR_GOT_PAGE) =>
            {
                return None;
            }
            Self::AArch64(all) => all.get(site as usize / 4..).and_then(|rest| aarch64(rest, kind)),
            Self::Other => None,
        };
        Some(access.unwrap_or(DataAccess::Unknown))
    }
}

fn x86_64(insns: &[Instruction], kind: elf::RelocationType) -> Option<DataAccess> {
    let mut factory = InstructionInfoFactory::new();
    let mut through_memory = |insn: &Instruction| {
        let operand = insn.op_kinds().position(|kind| kind == OpKind::Memory)?;
        match factory.info(insn).op_access(operand as u32) {
            OpAccess::None | OpAccess::NoMemAccess => None,
            OpAccess::Read | OpAccess::CondRead => Some(DataAccess::Read),
            _ => Some(DataAccess::Written),
        }
    };
    let (first, rest) = insns.split_first()?;
    let loads_address =
        matches!(kind, elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX);
    if let Some(access) = through_memory(first).filter(|_| !loads_address) {
        return Some(access);
    }
    let address = Some(first.op0_register().full_register()).filter(|register| register.is_gpr())?;
    let uses = |insn: &&Instruction| [insn.memory_base(), insn.memory_index()].contains(&address);
    let goes_on = |insn: &&Instruction| {
        matches!(insn.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
    };
    let overwrites = |insn: &Instruction| insn.op0_register().full_register() == address;
    let mut held = rest.iter().take(REACH).take_while(goes_on);
    held.find(|insn| uses(insn) || overwrites(insn)).filter(uses).and_then(through_memory)
}

fn aarch64(words: &[[u8; 4]], kind: elf::RelocationType) -> Option<DataAccess> {
    let through_memory = |word: u32| {
        let (is_single, is_vector) = (field(word, 27, 3) == 0b111, field(word, 26, 1) == 1);
        let is_load = field(word, 22, if is_single && !is_vector { 2 } else { 1 }) != 0;
        (word & 0x0a00_0000 == 0x0800_0000).then_some(if is_load {
            DataAccess::Read
        } else {
            DataAccess::Written
        })
    };
    let mut words = words.iter().map(|word| u32::from_le_bytes(*word));
    let first = words.next()?;
    if let Some(access) = through_memory(first).filter(|_| kind != elf::R_AARCH64_LD64_GOT_LO12_NC) {
        return Some(access);
    }
    let is_call_or_jump = |word: u32| field(word, 26, 5) == 0b00101 || field(word, 25, 7) == 0b1101011;
    let mut held = words.take(REACH).take_while(|&word| !is_call_or_jump(word));
    held.find_map(|word| through_memory(word).filter(|_| field(word, 5, 5) == field(first, 0, 5)))
}
