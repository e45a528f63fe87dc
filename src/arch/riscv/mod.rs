//! RISC-V, RV64 with any standard extension that adds no control flow.
//!
//! `c.beqz` reaches 256 bytes, `c.j` 2 KiB, a branch 4 KiB and `jal` 1 MiB. Beyond that a jump is
//! `auipc; jalr` and needs a dead register; a call uses its own link register. That pair is one instruction
//! here. Any other `auipc` may feed several `%pcrel_lo` users, anywhere in the function.

mod decode;
mod effects;
mod encode;
mod fingerprint;
mod format;
mod micro;
mod reframe;

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf;

use super::{
    Arch, Bytes, Code, Condition, Cost, DataRelocation, Effects, Facts, Fingerprint, Insn, Operand, Register,
    Registers, Site, Traffic, Transfer,
};
use crate::elf::Image;
use crate::{Error, Result};
use format::Word;

const ZERO: u32 = 0;
const RA: u32 = 1;
const SP: u32 = 2;
const T1: u32 = 6;
const FP: u32 = 8;
const A0: u32 = 10;

pub struct RiscV {
    facts: Facts,
    has_compressed: bool,
}

impl RiscV {
    pub fn for_image(image: &Image) -> Result<Self> {
        let attributes = image.section_named(".riscv.attributes").map_or(&[][..], |section| section.bytes);
        let isa = attributes
            .split(|&byte| byte == 0)
            .find_map(|text| Some(&text[memchr::memmem::find(text, b"rv64")?..]));
        let has = |name: &str| {
            let is_version = |rest: &[u8]| rest.first().is_some_and(u8::is_ascii_digit);
            let mut extensions = isa.unwrap_or_default().split(|&byte| byte == b'_');
            extensions.any(|extension| extension.strip_prefix(name.as_bytes()).is_some_and(is_version))
        };
        const FEATURE_1_AND: elf::GnuPropertyType = elf::GnuPropertyType(0xc000_0000);
        // These return or jump through encodings that otherwise store, or check where indirect jumps land.
        if has("zcmp") || has("zcmt") || image.gnu_property(FEATURE_1_AND) & 0b101 != 0 {
            return Err(Error::Declined(
                "the RISC-V extensions Zcmp, Zcmt and Zicfilp are not supported".into(),
            ));
        }
        let flagged = image.header.e_flags.get(LE).0 & elf::EF_RISCV_RVC.0 != 0;
        Ok(Self::new(if isa.is_some() { has("c") || has("zca") } else { flagged }))
    }

    pub fn new(has_compressed: bool) -> Self {
        let facts = Facts {
            instruction_alignment: if has_compressed { 2 } else { 4 },
            longest_instruction: 4,
            trap: if has_compressed { &[0, 0] } else { &[0x73, 0x10, 0x00, 0xc0] },
            nops: &[&[0x01, 0x00], &[0x13, 0, 0, 0]],
            branch_reach: 1 << 12,
            jump_reach: 1 << 20,
            has_thunks: false,
            // Not t0, through which a jump is predicted as a return.
            jump_scratch: micro::GENERAL_SCRATCH - Registers::of(&[5]),
            // s1 to s11.
            jump_scratch_once_saved: Registers(0x0ffc_0200),
            general_scratch: micro::GENERAL_SCRATCH,
            linkage_scratch: Registers::of(&[T1]),
            preserved: Registers::of(&[FP, 9, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27]),
            // a2 to a7, and t2 to t6.
            expendable: Registers::of(&[12, 13, 14, 15, 16, 17, 7, 28, 29, 30, 31]),
            expendable_arguments: Registers::of(&[12, 13, 14, 15, 16, 17]),
            stack_padding: Registers::NONE,
            stack_alignment: 16,
            tls_descriptor: elf::R_RISCV_TLSDESC,
            frame_registers: Registers::of(&[SP, FP]),
            plain_call: Transfer::Call(Register(RA as u8)),
            plain_returns: &[&[0x82, 0x80], &[0x67, 0x80, 0, 0]],
            call_registers: Registers::of(&[RA, SP]),
            has_unwind_tables_by_default: false,
            dwarf_stack_pointer: gimli::RiscV::SP,
            dwarf_numbers: &[],
            dwarf_preserved: &[
                2, 8, 9, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 40, 41, 50, 51, 52, 53, 54, 55, 56, 57, 58,
                59,
            ],
            dwarf_vendor: gimli::Vendor::Default,
            mapping_symbols: Some([b"$x", b"$d"]),
            entry_mark: &[],
            hazard: None,
        };
        RiscV { facts, has_compressed }
    }
}

impl Arch for RiscV {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn decode(&self, image: &Image, range: Range<u64>, code: &mut Code) {
        decode::decode(image, range, code);
    }

    fn describe(&self, bytes: &[u8], address: u64) -> (Insn, Effects) {
        let insn = decode::classify(bytes, address);
        (insn, effects::of(bytes, &insn))
    }

    fn fingerprint(&self, bytes: &[u8], address: u64) -> (Insn, Fingerprint) {
        (decode::classify(bytes, address), fingerprint::of(bytes))
    }

    fn traffic(&self, bytes: &[u8]) -> Traffic {
        effects::traffic(Word::read(bytes))
    }

    fn data_relocation(&self, kind: elf::RelocationType) -> DataRelocation {
        match kind {
            elf::R_RISCV_64 => DataRelocation::Absolute(8),
            elf::R_RISCV_32 => DataRelocation::Absolute(4),
            elf::R_RISCV_32_PCREL | elf::R_RISCV_PLT32 => DataRelocation::Relative(4),
            elf::R_RISCV_ADD32 => DataRelocation::Add(4),
            elf::R_RISCV_SUB32 => DataRelocation::Subtract(4),
            elf::R_RISCV_RELATIVE | elf::R_RISCV_IRELATIVE => DataRelocation::Rebased,
            elf::R_RISCV_NONE | elf::R_RISCV_JUMP_SLOT | elf::R_RISCV_GOT32_PCREL => DataRelocation::Inert,
            elf::R_RISCV_ALIGN | elf::R_RISCV_RELAX => DataRelocation::Inert,
            _ => DataRelocation::Unknown,
        }
    }

    fn transfer(&self, insn: &[u8]) -> Transfer {
        encode::transfer(insn)
    }

    fn invert(&self, condition: Condition) -> Condition {
        encode::invert(condition)
    }

    fn encode(&self, transfer: Transfer, site: Site, target: u64) -> Option<Bytes> {
        self.encode_transfer(transfer, site, target)
    }

    fn cost(&self, transfer: Transfer, size: usize) -> Cost {
        let detours = matches!(transfer, Transfer::Branch(_)) && size > 4;
        Cost { instructions: size.div_ceil(4) as u8, detours }
    }

    fn redirect(&self, insn: &[u8], address: u64, target: u64) -> Option<Bytes> {
        let scratch = (insn.len() == 8).then(|| Register(Word::read(insn).rd() as u8));
        let site = Site { address, min_size: insn.len(), scratch };
        self.encode(self.transfer(insn), site, target).filter(|new| new.len() == insn.len())
    }

    fn relocate(
        &self,
        insn: &[u8],
        operand: &Operand,
        site: Site,
        anchor: u64,
        target: u64,
    ) -> Option<Bytes> {
        if operand.is_short {
            let to = Word::read(insn).rd();
            return encode::relative_pair(to, Word::i_type(format::OP_IMM, 0, to, to, 0), site, target);
        }
        let origin = if operand.anchor == 0 { 0 } else { anchor };
        encode::relocate(Word::read(insn), target.wrapping_sub(origin) as i64)
    }

    fn upper_half_of_constant(&self, insn: &[u8]) -> Option<u64> {
        let word = Word::read(insn);
        (word.opcode() == format::LUI).then(|| word.upper() as u64)
    }

    fn lower_half(&self, insn: &[u8]) -> Option<(Register, i64)> {
        let word = Word::read(insn);
        let is_addition = (word.opcode(), word.funct3()) == (format::OP_IMM, 0) && word.rd() != ZERO;
        is_addition.then(|| (Register(word.rs1() as u8), word.get(format::I_IMMEDIATE)))
    }

    fn call_instead(&self, jump: &[u8]) -> Option<Bytes> {
        encode::call_instead(jump)
    }
}
