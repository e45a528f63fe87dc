//! x86-64. Instructions are decoded with `iced-x86`, then copied and patched.
//!
//! A 32-bit displacement reaches the whole image, so nothing here needs a thunk or a scratch register.

mod bound;
mod decode;
mod effects;
mod encode;
mod fingerprint;
mod lengths;
mod memo;
mod micro;
mod reframe;

use std::ops::Range;

use object::elf;

use super::{
    Arch, Bytes, Code, Condition, Cost, DataRelocation, Effects, Facts, Fingerprint, Insn, Operand, Passed,
    Register, RegisterUse, Registers, Site, Traffic, Transfer,
};
use crate::elf::Image;

const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];

const RAX: u32 = 0;
const RCX: u32 = 1;
const RDX: u32 = 2;
const RSP: u32 = 4;
const RBP: u32 = 5;
/// The status flags count as two registers, because `inc` leaves the carry alone.
const CARRY: u32 = 16;
const OTHER_FLAGS: u32 = 17;

#[derive(Default)]
pub struct X86_64 {
    lengths: lengths::Lengths,
    details: memo::Memo<(Effects, Traffic)>,
    outlines: memo::Memo<(RegisterUse, Fingerprint)>,
}

static FACTS: Facts = Facts {
    instruction_alignment: 1,
    longest_instruction: 15,
    trap: &[0xcc],
    nops: &[
        &[0x90],
        &[0x66, 0x90],
        &[0x0f, 0x1f, 0x00],
        &[0x0f, 0x1f, 0x40, 0],
        &[0x0f, 0x1f, 0x44, 0, 0],
        &[0x66, 0x0f, 0x1f, 0x44, 0, 0],
        &[0x0f, 0x1f, 0x80, 0, 0, 0, 0],
        &[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
    ],
    branch_reach: 1 << 31,
    jump_reach: 1 << 31,
    has_thunks: false,
    jump_scratch: Registers::NONE,
    jump_scratch_once_saved: Registers::NONE,
    general_scratch: Registers::of(&[RAX, RCX, RDX, 6, 7, 8, 9, 10, 11]),
    linkage_scratch: Registers::NONE,
    preserved: Registers::of(&[3, RBP, 12, 13, 14, 15]),
    // Swift returns in r8 too.
    expendable: Registers::of(&[6, 7, 9, 10, 11]),
    expendable_arguments: Registers::of(&[6, 7, 9]),
    stack_padding: Registers::of(&[RAX]),
    stack_alignment: 8,
    tls_descriptor: elf::R_X86_64_TLSDESC,
    frame_registers: Registers::of(&[RSP, RBP]),
    plain_call: Transfer::Call(Register(0)),
    plain_returns: &[&[0xc3], &[0xf3, 0xc3]],
    call_registers: Registers::of(&[RSP]),
    has_unwind_tables_by_default: true,
    dwarf_stack_pointer: gimli::X86_64::RSP,
    dwarf_numbers: &[0, 2, 1, 3, 7, 6, 4, 5],
    dwarf_preserved: &[3, 6, 7, 12, 13, 14, 15],
    dwarf_vendor: gimli::Vendor::Default,
    mapping_symbols: None,
    entry_mark: &[],
    hazard: None,
};

impl Arch for X86_64 {
    fn facts(&self) -> &Facts {
        &FACTS
    }

    fn decode(&self, image: &Image, range: Range<u64>, code: &mut Code) {
        decode::decode(&self.lengths, image, range, code);
    }

    fn describe(&self, bytes: &[u8], address: u64) -> (Insn, Effects) {
        let (insn, (effects, _)) = self.details.open(&self.lengths).get(bytes, address);
        (insn, effects)
    }

    fn effects(&self, image: &Image, insns: &[Insn]) -> Vec<Effects> {
        let mut details = self.details.open(&self.lengths);
        insns.iter().map(|insn| details.get(image.bytes_from(insn.address), insn.address).1.0).collect()
    }

    fn register_uses(&self, image: &Image, insns: &[Insn]) -> Vec<RegisterUse> {
        let mut outlines = self.outlines.open(&self.lengths);
        insns.iter().map(|insn| outlines.get(image.bytes_from(insn.address), insn.address).1.0).collect()
    }

    fn fingerprint(&self, bytes: &[u8], address: u64) -> (Insn, Fingerprint) {
        let (insn, (_, print)) = self.outlines.open(&self.lengths).get(bytes, address);
        (insn, print)
    }

    fn fingerprints(&self, bytes: &[u8], address: u64) -> (Vec<Insn>, Vec<Fingerprint>) {
        let mut outlines = self.outlines.open(&self.lengths);
        super::each_instruction(bytes, address, |bytes, address| {
            let (insn, (_, print)) = outlines.get(bytes, address);
            (insn, print)
        })
    }

    fn traffic(&self, bytes: &[u8]) -> Traffic {
        self.details.open(&self.lengths).get(bytes, 0).1.1
    }

    fn data_relocation(&self, kind: elf::RelocationType) -> DataRelocation {
        match kind {
            elf::R_X86_64_64 => DataRelocation::Absolute(8),
            elf::R_X86_64_32 | elf::R_X86_64_32S => DataRelocation::Absolute(4),
            elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 => DataRelocation::Relative(4),
            elf::R_X86_64_PC64 => DataRelocation::Relative(8),
            elf::R_X86_64_RELATIVE | elf::R_X86_64_IRELATIVE => DataRelocation::Rebased,
            elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT => DataRelocation::Slot,
            elf::R_X86_64_NONE | elf::R_X86_64_GOTPCREL => DataRelocation::Inert,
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
        encode::encode(transfer, site, target)
    }

    fn cost(&self, transfer: Transfer, size: usize) -> Cost {
        encode::cost(transfer, size)
    }

    fn redirect(&self, insn: &[u8], address: u64, target: u64) -> Option<Bytes> {
        encode::redirect(insn, address, target)
    }

    fn relocate(
        &self,
        insn: &[u8],
        operand: &Operand,
        site: Site,
        _anchor: u64,
        target: u64,
    ) -> Option<Bytes> {
        encode::relocate(insn, operand, site.address, target)
    }

    fn largest_index(&self, path: &mut dyn Iterator<Item = Passed>, index: Register) -> Option<u64> {
        bound::largest(path, index)
    }

    fn call_instead(&self, jump: &[u8]) -> Option<Bytes> {
        encode::call_instead(jump)
    }

    fn landing_mark(&self, code: &[u8]) -> &'static [u8] {
        if code.starts_with(ENDBR64) { ENDBR64 } else { &[] }
    }
}
