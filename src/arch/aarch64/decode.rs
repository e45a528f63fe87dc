//! Finds control flow and address operands in AArch64 code.
//!
//! Each half of `adrp; add` has its own relocation, and neither depends on where the other is. A half counts
//! as a reference only if its bytes agree with that relocation.

use std::ops::Range;

use object::elf;

use super::{BTI, BTI_C, BTI_J, BTI_JC, NOP, PACIASP, PACIBSP, word};
use crate::arch::{Code, Flaw, Flow, Insn, Operand, Usage, field, sign_extend};
use crate::elf::{Image, Relocation};

pub(super) fn is_adr(word: u32) -> bool {
    word & 0x9f00_0000 == 0x1000_0000
}

pub(super) fn is_adrp(word: u32) -> bool {
    word & 0x9f00_0000 == 0x9000_0000
}

pub(super) fn is_add_immediate(word: u32) -> bool {
    word & 0xffc0_0000 == 0x9100_0000
}

pub(super) fn is_literal_load(word: u32) -> bool {
    word & 0x3b00_0000 == 0x1800_0000
}

pub(super) fn is_test_branch(word: u32) -> bool {
    word & 0x7e00_0000 == 0x3600_0000
}

pub(super) fn is_flag_branch(word: u32) -> bool {
    word & 0xff00_0000 == 0x5400_0000
}

/// FEAT_CMPBR's compare and branch, which reaches 1 KiB and has no opposite for every immediate.
fn is_compare_branch(word: u32) -> bool {
    word & 0x7e00_0000 == 0x7400_0000
}

/// The forms of FEAT_PAuth_LR, which name the instruction that signed the return address.
fn signs_with_pc(word: u32) -> bool {
    word & 0xffc0_001f == 0x5500_001f || word & 0xffc0_001f == 0xf380_001f || word == 0xd503_24ff
}

fn offset_target(word: u32, address: u64, start: u32, bits: u32) -> u64 {
    address.wrapping_add_signed(sign_extend(field(word, start, bits).into(), bits) * 4)
}

/// The address that `adr` or `adrp` computes.
fn adr_target(word: u32, address: u64) -> u64 {
    let immediate = sign_extend((field(word, 5, 19) << 2 | field(word, 29, 2)).into(), 21);
    if is_adrp(word) {
        (address & !0xfff).wrapping_add_signed(immediate << 12)
    } else {
        address.wrapping_add_signed(immediate)
    }
}

pub(super) fn classify(word: u32, address: u64) -> Insn {
    let (flow, target) = match word {
        _ if word & 0x7c00_0000 == 0x1400_0000 => {
            (if word >> 31 == 0 { Flow::Jump } else { Flow::Call }, offset_target(word, address, 0, 26))
        }
        _ if is_flag_branch(word) => {
            (if word & 0xe == 0xe { Flow::Jump } else { Flow::Branch }, offset_target(word, address, 5, 19))
        }
        _ if word & 0x7e00_0000 == 0x3400_0000 => (Flow::Branch, offset_target(word, address, 5, 19)),
        _ if is_test_branch(word) => (Flow::Branch, offset_target(word, address, 5, 14)),
        _ if word & 0xfe1f_0000 == 0xd61f_0000 => match field(word, 21, 3) {
            0 => (Flow::IndirectJump, 0),
            1 => (Flow::IndirectCall, 0),
            // Through another register than the link register, it may be a jump in disguise.
            2 if field(word, 5, 5) < 30 => (Flow::IndirectJump, 0),
            _ => (Flow::Return, 0),
        },
        NOP => (Flow::Nop, 0),
        BTI | BTI_C | BTI_J | BTI_JC | PACIASP | PACIBSP => (Flow::Mark, 0),
        // `udf`, lld's filler, and `brk`.
        0..=0xffff | 0xd4d4_d4d4 => (Flow::Trap, 0),
        _ if word & 0xffe0_001f == 0xd420_0000 => (Flow::Trap, 0),
        _ => (Flow::Next, 0),
    };
    Insn { address, target, len: 4, flow }
}

pub(super) fn decode(image: &Image, range: Range<u64>, code: &mut Code) {
    let bytes = image.bytes_in(range.clone());
    if !range.start.is_multiple_of(4) || !bytes.len().is_multiple_of(4) {
        code.flag(Flaw::Undecodable);
    }
    let mut relocations = image.relocations_in(range.clone()).filter(|r| !is_inert(r.kind)).peekable();
    let mut address = range.start.next_multiple_of(4);
    while address + 4 <= range.end {
        let rest = &bytes[(address - range.start) as usize..];
        let (this, next) = (word(rest), word(&rest[4..]));
        let relocation = relocations.peek().filter(|relocation| relocation.site == address).copied();
        let mut insn = classify(this, address);

        let was_adrp =
            |r: Relocation| matches!(r.kind, elf::R_AARCH64_ADR_PREL_PG_HI21 | elf::R_AARCH64_ADR_GOT_PAGE);
        let operand = if this == NOP && is_adr(next) && relocation.is_some_and(was_adrp) {
            (insn.len, insn.flow) = (8, Flow::Next);
            Some(Operand::new(&insn, Usage::Whole, address, adr_target(next, address + 4)))
        } else {
            operand(&insn, this, next, relocation)
        };
        if let Some(relocation) = relocation.filter(|r| insn.is_direct() && is_long_branch(r.kind)) {
            insn.target = past_thunk(image, insn.target, relocation.target());
        }
        while let Some(relocation) = relocations.next_if(|relocation| relocation.site < insn.end()) {
            check(&relocation, &insn, operand.as_ref(), code);
        }

        if is_compare_branch(this) || signs_with_pc(this) {
            code.flag(Flaw::Unsupported);
            code.strays.push(offset_target(this, address, 5, 9));
        }
        // The exclusive loads and stores, but not compare-and-swap, which shares their class.
        if this & 0x3f80_0000 == 0x0800_0000 && (this >> 31 == 1 || field(this, 21, 1) == 0) {
            if field(this, 22, 1) == 1 { code.reserve(&insn) } else { code.commit(&insn) }
        }
        code.operands.extend(operand);
        code.insns.push(insn);
        address = insn.end();
    }
}

fn operand(insn: &Insn, this: u32, next: u32, relocation: Option<Relocation>) -> Option<Operand> {
    let relative = |usage, target| Operand::new(insn, usage, insn.address, target);
    if is_adr(this) {
        return Some(Operand { is_short: true, ..relative(Usage::Whole, adr_target(this, insn.address)) });
    }
    if is_literal_load(this) {
        let operand = relative(Usage::Access, offset_target(this, insn.address, 5, 19));
        let has_no_integer_result =
            field(this, 26, 1) == 1 || field(this, 30, 2) == 3 || field(this, 0, 5) == 31;
        return Some(Operand { is_short: true, needs_scratch: has_no_integer_result, ..operand });
    }
    let named =
        |kinds: [elf::RelocationType; 2]| relocation.filter(|r| kinds.contains(&r.kind)).map(|r| r.target());
    if is_adrp(this) {
        // A GOT load that the linker relaxed is always followed by its `add`.
        let relaxed = if is_add_immediate(next) {
            elf::R_AARCH64_ADR_GOT_PAGE
        } else {
            elf::R_AARCH64_ADR_PREL_PG_HI21_NC
        };
        let page = adr_target(this, insn.address);
        let target =
            named([elf::R_AARCH64_ADR_PREL_PG_HI21, relaxed]).filter(|target| target & !0xfff == page);
        return Some(target.map_or(relative(Usage::Page, page), |target| relative(Usage::High, target)));
    }
    let relocation = relocation?;
    if is_access(relocation.kind) {
        return Some(Operand::new(insn, Usage::Access, 0, relocation.target()));
    }
    let target = named([elf::R_AARCH64_ADD_ABS_LO12_NC, elf::R_AARCH64_LD64_GOT_LO12_NC])?;
    (is_add_immediate(this) && target & 0xfff == u64::from(field(this, 10, 12)))
        .then(|| Operand::new(insn, Usage::Low, 0, target))
}

/// Records a relocation that the instruction does not account for.
fn check(relocation: &Relocation, insn: &Insn, operand: Option<&Operand>, code: &mut Code) {
    let is_explained =
        operand.is_some_and(|operand| operand.usage != Usage::Page && operand.target == relocation.target());
    match relocation.kind {
        _ if is_explained => {}
        elf::R_AARCH64_CONDBR19 | elf::R_AARCH64_TSTBR14 if insn.is_direct() => {}
        kind if is_long_branch(kind) => {}
        // What is left of these loads the address from the GOT, where it is found separately.
        elf::R_AARCH64_ADR_GOT_PAGE | elf::R_AARCH64_GOT_LD_PREL19 | elf::R_AARCH64_LD64_GOTPAGE_LO15 => {}
        elf::R_AARCH64_LD64_GOT_LO12_NC => {}
        kind => {
            code.strays.push(relocation.target());
            let is_absolute = (elf::R_AARCH64_MOVW_UABS_G0..=elf::R_AARCH64_ADD_ABS_LO12_NC).contains(&kind);
            if !is_absolute {
                code.flag(Flaw::Unsupported);
            }
        }
    }
}

fn is_inert(kind: elf::RelocationType) -> bool {
    kind == elf::R_AARCH64_NONE
        || (elf::R_AARCH64_TLSGD_ADR_PREL21..elf::R_AARCH64_COPY).contains(&kind) && kind.0 < 580
}

fn is_long_branch(kind: elf::RelocationType) -> bool {
    matches!(kind, elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26)
}

fn is_access(kind: elf::RelocationType) -> bool {
    matches!(
        kind,
        elf::R_AARCH64_LDST8_ABS_LO12_NC
            | elf::R_AARCH64_LDST16_ABS_LO12_NC
            | elf::R_AARCH64_LDST32_ABS_LO12_NC
            | elf::R_AARCH64_LDST64_ABS_LO12_NC
            | elf::R_AARCH64_LDST128_ABS_LO12_NC
    )
}

/// `wanted`, if `target` is a linker's thunk that leads there; else `target`.
fn past_thunk(image: &Image, target: u64, wanted: u64) -> u64 {
    // A thunk may go to a landing pad that the linker made for it, which then jumps or falls through.
    let mut hops = std::iter::successors(Some(target), |&address| thunk_step(image, address)).take(4);
    if hops.any(|address| address == wanted) { wanted } else { target }
}

pub(super) fn thunk_step(image: &Image, address: u64) -> Option<u64> {
    const BR_X16: u32 = 0xd61f_0200;
    let [first, second, third] = [0, 4, 8].map(|offset| word(image.bytes_from(address.wrapping_add(offset))));
    if is_adrp(first) && is_add_immediate(second) && third == BR_X16 {
        Some(adr_target(first, address) + u64::from(field(second, 10, 12)))
    } else if is_literal_load(first) && second == BR_X16 {
        image.integer_at(offset_target(first, address, 5, 19), 8, false)
    } else if first == BTI_C {
        Some(address + 4)
    } else {
        Some(classify(first, address)).filter(|insn| insn.flow == Flow::Jump).map(|insn| insn.target)
    }
}
