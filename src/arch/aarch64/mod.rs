//! AArch64.
//!
//! Reach is the difficulty: `tbz` goes 32 KiB; `b.cond`, `cbz`, `adr` and literal loads 1 MiB; `b` and `bl`
//! 128 MiB. A longer jump goes through x16 or x17, the only registers from which `br` may land on `bti c`.

mod decode;
mod effects;
mod encode;
mod fingerprint;
mod micro;
mod reframe;

use std::ops::Range;

use object::elf;

use super::{
    Arch, Bytes, Code, Condition, Cost, DataRelocation, Effects, Facts, Fingerprint, Insn, Operand, Register,
    Registers, Site, Traffic, Transfer, Usage, words,
};
use crate::elf::{Image, integer};

const NOP: u32 = 0xd503_201f;
const RET: u32 = 0xd65f_03c0;
const BR: u32 = 0xd61f_0000;
const BTI: u32 = 0xd503_241f;
const BTI_C: u32 = BTI | 1 << 6;
const BTI_J: u32 = BTI | 2 << 6;
const BTI_JC: u32 = BTI | 3 << 6;
const PACIASP: u32 = 0xd503_233f;
const PACIBSP: u32 = 0xd503_237f;

const FP: u32 = 29;
const LR: u32 = 30;
/// Also the zero register, depending on the instruction.
const SP: u32 = 31;

pub struct AArch64 {
    facts: Facts,
    /// Whether returns are checked against a guarded control stack.
    checks_returns: bool,
}

impl AArch64 {
    pub fn for_image(image: &Image) -> Self {
        let features = image.gnu_property(elf::GNU_PROPERTY_AARCH64_FEATURE_1_AND);
        Self::new(features & 1 != 0, features & 4 != 0)
    }

    pub fn new(checks_jumps: bool, checks_returns: bool) -> Self {
        let facts = Facts {
            instruction_alignment: 4,
            longest_instruction: 4,
            trap: const { &0xd420_0020u32.to_le_bytes() },
            nops: const { &[&NOP.to_le_bytes()] },
            branch_reach: 1 << 15,
            jump_reach: 1 << 27,
            has_thunks: true,
            jump_scratch: Registers::of(&[16, 17]),
            jump_scratch_once_saved: Registers::NONE,
            general_scratch: micro::GENERAL_SCRATCH,
            linkage_scratch: Registers::of(&[16, 17]),
            preserved: Registers::of(&[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, FP]),
            expendable: Registers::of(&[9, 10, 11, 12, 13, 14, 15]),
            expendable_arguments: Registers::NONE,
            stack_padding: Registers::NONE,
            stack_alignment: 16,
            tls_descriptor: elf::R_AARCH64_TLSDESC,
            frame_registers: Registers::of(&[FP, SP]),
            plain_call: Transfer::Call(Register(LR as u8)),
            plain_returns: const { &[&RET.to_le_bytes()] },
            call_registers: Registers::of(&[LR, SP]),
            has_unwind_tables_by_default: true,
            dwarf_stack_pointer: gimli::AArch64::SP,
            dwarf_numbers: &[],
            dwarf_preserved: &[
                19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 31, 72, 73, 74, 75, 76, 77, 78, 79,
            ],
            dwarf_vendor: gimli::Vendor::AArch64,
            mapping_symbols: Some([b"$x", b"$d"]),
            entry_mark: if checks_jumps { const { &BTI_C.to_le_bytes() } } else { &[] },
            // Cortex-A53 erratum 843419 starts with an `adrp` there.
            hazard: Some(0xff8..0x1000),
        };
        AArch64 { facts, checks_returns }
    }
}

/// The first instruction of `bytes`; `udf` if there is none.
fn word(bytes: &[u8]) -> u32 {
    bytes.get(..4).map_or(0, |bytes| integer(bytes, false) as u32)
}

impl Arch for AArch64 {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn decode(&self, image: &Image, range: Range<u64>, code: &mut Code) {
        decode::decode(image, range, code);
    }

    fn describe(&self, bytes: &[u8], address: u64) -> (Insn, Effects) {
        // `nop; adr` is one instruction, as the linker made it from `adrp; add`.
        if word(bytes) == NOP && decode::is_adr(word(&bytes[4..])) {
            return (
                Insn { len: 8, ..decode::classify(word(&bytes[4..]), address) },
                effects::of(word(&bytes[4..])),
            );
        }
        (decode::classify(word(bytes), address), effects::of(word(bytes)))
    }

    fn fingerprint(&self, bytes: &[u8], address: u64) -> (Insn, Fingerprint) {
        (decode::classify(word(bytes), address), fingerprint::of(word(bytes)))
    }

    fn traffic(&self, bytes: &[u8]) -> Traffic {
        effects::traffic(word(bytes))
    }

    fn data_relocation(&self, kind: elf::RelocationType) -> DataRelocation {
        match kind {
            elf::R_AARCH64_ABS64 => DataRelocation::Absolute(8),
            elf::R_AARCH64_ABS32 => DataRelocation::Absolute(4),
            elf::R_AARCH64_PREL32 | elf::R_AARCH64_PLT32 => DataRelocation::Relative(4),
            elf::R_AARCH64_PREL64 => DataRelocation::Relative(8),
            elf::R_AARCH64_RELATIVE | elf::R_AARCH64_IRELATIVE => DataRelocation::Rebased,
            elf::R_AARCH64_GLOB_DAT | elf::R_AARCH64_JUMP_SLOT | elf::R_AARCH64_NONE => DataRelocation::Inert,
            _ => DataRelocation::Unknown,
        }
    }

    fn transfer(&self, insn: &[u8]) -> Transfer {
        encode::transfer(word(insn))
    }

    fn invert(&self, condition: Condition) -> Condition {
        encode::invert(condition)
    }

    fn encode(&self, transfer: Transfer, site: Site, target: u64) -> Option<Bytes> {
        let forbids_return = transfer == Transfer::UnmarkedJump && self.checks_returns;
        encode::encode(transfer, Site { scratch: site.scratch.filter(|_| !forbids_return), ..site }, target)
    }

    fn cost(&self, transfer: Transfer, size: usize) -> Cost {
        Cost { instructions: size as u8 / 4, detours: matches!(transfer, Transfer::Branch(_)) && size > 4 }
    }

    fn redirect(&self, insn: &[u8], address: u64, target: u64) -> Option<Bytes> {
        self.encode(self.transfer(insn), Site::at(address), target).filter(|new| new.len() == insn.len())
    }

    fn relocate(
        &self,
        insn: &[u8],
        operand: &Operand,
        site: Site,
        _anchor: u64,
        target: u64,
    ) -> Option<Bytes> {
        match operand.usage {
            Usage::Guess => encode::load_address(super::field(word(insn), 0, 5), site, target),
            _ => encode::relocate(word(&insn[insn.len() - 4..]), site, target),
        }
    }

    fn lower_half(&self, insn: &[u8]) -> Option<(Register, i64)> {
        let (from, amount) = (super::field(word(insn), 5, 5), super::field(word(insn), 10, 12));
        decode::is_add_immediate(word(insn)).then_some((Register(from as u8), amount.into()))
    }

    fn call_instead(&self, jump: &[u8]) -> Option<Bytes> {
        // Only through these two may a jump land on the mark that a call needs.
        let lands_alike =
            self.facts().entry_mark.is_empty() || matches!(super::field(word(jump), 5, 5), 16 | 17);
        (word(jump) & !(31 << 5) == BR && lands_alike).then(|| words([word(jump) | 1 << 21]))
    }

    fn thunk_target(&self, image: &Image, address: u64) -> Option<u64> {
        let first = word(image.bytes_from(address));
        let is_long = decode::is_adrp(first) || decode::is_literal_load(first);
        is_long.then(|| decode::thunk_step(image, address))?
    }

    /// Cortex-A53 erratum 835769: a 64-bit multiply-accumulate can go wrong right after a load or a store.
    fn needs_lead_in(&self, insn: &[u8]) -> bool {
        let (word, accumulator) = (word(insn), super::field(word(insn), 10, 5));
        word >> 24 == 0x9b && matches!(super::field(word, 21, 3), 0 | 1 | 5) && accumulator != SP
    }

    fn landing_mark(&self, code: &[u8]) -> &'static [u8] {
        match word(code) {
            BTI_C | PACIASP | PACIBSP => const { &BTI_C.to_le_bytes() },
            BTI_J => const { &BTI_J.to_le_bytes() },
            BTI_JC => const { &BTI_JC.to_le_bytes() },
            _ => &[],
        }
    }

    fn widen_dispatch(&self, load: &[u8], add: &[u8]) -> Option<[[u8; 4]; 2]> {
        encode::widen_dispatch(word(load), word(add))
    }
}
