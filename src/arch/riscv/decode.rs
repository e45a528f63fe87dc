//! Finds control flow and address operands in RISC-V code.
//!
//! A `%pcrel_lo` relocation names the label of its `auipc`, and that is how the two are paired. Without
//! relaxation an assembler resolves references within a section and leaves no relocation; such a pair counts
//! only if the second instruction overwrites the first one's result, which rules out other users. In a file that
//! has no relocations at all, any other `auipc` must yield its old value, which takes an `addi` as well.

use std::ops::Range;

use object::elf;

use super::format::{
    self, AMO, AUIPC, B_OFFSET, BRANCH, EBREAK, I_IMMEDIATE, J_OFFSET, JAL, JALR, LOAD, LUI, NOP, OP_IMM,
    OP_IMM_32, UNIMP, Word,
};
use super::{RA, T1, ZERO};
use crate::arch::{Code, Flaw, Flow, Insn, Operand, Usage, sign_extend};
use crate::elf::{Image, Relocation};

/// The `jalr` that forms a call or a jump with the `auipc` that `bytes` start with.
pub(super) fn paired_jalr(bytes: &[u8]) -> Option<Word> {
    let (first, rest) = (Word::read(bytes), bytes.get(4..8)?);
    let second = Word::read(rest);
    let is_pair = first.opcode() == AUIPC && format::length(rest) == 4 && second.opcode() == JALR;
    let has_no_other_user = [ZERO, first.rd()].contains(&second.rd()) || first.rd() == T1;
    (is_pair && second.rs1() == first.rd() && first.rd() != ZERO && has_no_other_user).then_some(second)
}

pub(super) fn classify(bytes: &[u8], address: u64) -> Insn {
    let word = Word::read(bytes);
    let jump_or_call = |link: Word| if link.rd() == ZERO { Flow::Jump } else { Flow::Call };
    let mut len = format::length(bytes);
    let (flow, distance) = match word.opcode() {
        BRANCH => (Flow::Branch, word.get(B_OFFSET)),
        JAL => (jump_or_call(word), word.get(J_OFFSET)),
        JALR if word.rd() != ZERO => (Flow::IndirectCall, 0),
        JALR if word.rs1() == RA && word.get(I_IMMEDIATE) == 0 => (Flow::Return, 0),
        JALR => (Flow::IndirectJump, 0),
        AUIPC => paired_jalr(bytes).map_or((Flow::Next, 0), |jalr| {
            len = 8;
            (jump_or_call(jalr), word.upper() + jalr.get(I_IMMEDIATE))
        }),
        _ if word == NOP => (Flow::Nop, 0),
        _ if word == UNIMP || word == EBREAK => (Flow::Trap, 0),
        _ => (Flow::Next, 0),
    };
    Insn { address, target: address.wrapping_add_signed(distance), len, flow }
}

pub(super) fn decode(image: &Image, range: Range<u64>, code: &mut Code) {
    let bytes = image.bytes_in(range.clone());
    let first_operand = code.operands.len();
    let mut relocations = image.relocations_in(range.clone()).filter(|r| !is_inert(r.kind)).peekable();
    let mut address = range.start;
    // An `auipc` with no relocation, which only the next instruction can explain.
    let mut unexplained = None;
    while address < range.end {
        let rest = &bytes[(address - range.start) as usize..];
        let (insn, word) = (classify(rest, address), Word::read(rest));
        if insn.end() > range.end || rest[0] & 0x1f == 0x1f {
            code.flag(Flaw::Undecodable);
        }
        let mut is_relocated = false;
        while let Some(relocation) = relocations.next_if(|relocation| relocation.site < insn.end()) {
            is_relocated |= explain(image, &insn, word, &relocation, code);
        }
        if let Some(anchor) = unexplained.take() {
            let overwrites = matches!(word.opcode(), OP_IMM | LOAD) && word.rd() == word.rs1();
            match lower_half(image, &insn, word, anchor).filter(|_| overwrites && !is_relocated) {
                Some(operand) => code.operands.push(operand),
                None => give_up_on(image, anchor, code),
            }
        }
        if word.opcode() == AUIPC && insn.flow == Flow::Next && word.rd() != ZERO {
            code.operands.push(Operand::new(
                &insn,
                Usage::Page,
                address,
                address.wrapping_add_signed(word.upper()),
            ));
            unexplained = Some(address).filter(|_| !is_relocated);
        }
        match (word.opcode(), word.funct7() >> 2) {
            (AMO, 2) => code.reserve(&insn),
            (AMO, 3) => code.commit(&insn),
            _ => {}
        }
        code.insns.push(insn);
        address = insn.end();
    }
    if let Some(anchor) = unexplained {
        give_up_on(image, anchor, code);
    }
    if let Err(flaw) = complete_upper_halves(&mut code.operands[first_operand..]) {
        code.flag(flaw);
    }
}

fn give_up_on(image: &Image, auipc: u64, code: &mut Code) {
    if !image.has_emitted_relocations() {
        let operand = code.operands.iter_mut().rfind(|operand| operand.insn == auipc);
        return operand.into_iter().for_each(|operand| operand.is_short = true);
    }
    let middle = auipc.wrapping_add_signed(Word::read(image.bytes_from(auipc)).upper());
    code.blind_spots.push(middle.saturating_sub(0x800)..middle.saturating_add(0x800));
    code.flag(Flaw::Unsupported);
}

/// Gives each `auipc` its users' target: its own relocation may name a symbol rather than a GOT or PLT slot.
fn complete_upper_halves(operands: &mut [Operand]) -> Result<(), Flaw> {
    for index in 0..operands.len() {
        let Operand { insn, anchor, target, .. } = operands[index];
        if anchor != insn
            && let Ok(upper) = operands.binary_search_by_key(&anchor, |operand| operand.insn)
        {
            if operands[upper].usage != Usage::Page && operands[upper].target != target {
                return Err(Flaw::Unsupported);
            }
            (operands[upper].usage, operands[upper].target) = (Usage::High, target);
        }
    }
    Ok(())
}

fn lower_usage(word: Word) -> Usage {
    if matches!(word.opcode(), OP_IMM | OP_IMM_32 | JALR) { Usage::Low } else { Usage::Access }
}

/// The operand of an instruction that adds its immediate to the result of the `auipc` at `anchor`.
fn lower_half(image: &Image, insn: &Insn, word: Word, anchor: u64) -> Option<Operand> {
    let upper = Word::read(image.bytes_from(anchor));
    let lower = word.get(word.lower_format().filter(|_| insn.len == 4 && upper.opcode() == AUIPC)?);
    let is_user = word.rs1() == upper.rd() || anchor + 4 != insn.address;
    is_user.then(|| {
        Operand::new(insn, lower_usage(word), anchor, anchor.wrapping_add_signed(upper.upper() + lower))
    })
}

/// Adds what a relocation says about an instruction. Returns whether it describes that instruction.
fn explain(image: &Image, insn: &Insn, word: Word, relocation: &Relocation, code: &mut Code) -> bool {
    let target = relocation.target();
    let upper_of = |value: u64| sign_extend(value.wrapping_add(0x800) & !0xfff, 32);
    let is_at_start = relocation.site == insn.address;
    let is_well_placed = match relocation.kind {
        elf::R_RISCV_BRANCH | elf::R_RISCV_RVC_BRANCH => insn.flow == Flow::Branch && is_at_start,
        elf::R_RISCV_JAL | elf::R_RISCV_RVC_JUMP => word.opcode() == JAL && is_at_start,
        // Linkers turn a call to an undefined weak symbol into one through x0, and GNU ld relaxes TLS calls.
        elf::R_RISCV_CALL | elf::R_RISCV_CALL_PLT => {
            is_at_start && (word.opcode() == AUIPC || relocation.symbol.section.is_none())
        }
        elf::R_RISCV_PCREL_HI20
        | elf::R_RISCV_GOT_HI20
        | elf::R_RISCV_TLS_GOT_HI20
        | elf::R_RISCV_TLS_GD_HI20 => is_at_start && matches!(word.opcode(), AUIPC | LUI),
        elf::R_RISCV_PCREL_LO12_I | elf::R_RISCV_PCREL_LO12_S if insn.len < 8 => {
            let operand = lower_half(image, insn, word, relocation.symbol.address);
            code.operands.extend(operand);
            let is_absolute = || Word::read(image.bytes_from(relocation.symbol.address)).opcode() == LUI;
            is_at_start && (operand.is_some() || is_absolute())
        }
        elf::R_RISCV_PCREL_LO12_I => true,
        // Relaxation may put anything under the four relocations of a descriptor sequence.
        elf::R_RISCV_TLSDESC_HI20 => {
            return word.opcode() == AUIPC
                && image.relocations_in(insn.range()).all(|r| r.kind != elf::R_RISCV_TLSDESC_ADD_LO12);
        }
        elf::R_RISCV_TLSDESC_LOAD_LO12 | elf::R_RISCV_TLSDESC_ADD_LO12 => {
            let operand = lower_half(image, insn, word, relocation.symbol.address);
            code.operands.extend(operand);
            return operand.is_some();
        }
        elf::R_RISCV_HI20 if word.opcode() == LUI && insn.len == 4 && word.upper() == upper_of(target) => {
            code.operands.push(Operand::new(insn, Usage::High, 0, target));
            is_at_start
        }
        elf::R_RISCV_LO12_I | elf::R_RISCV_LO12_S
            if word.rs1() != ZERO
                && word.lower_format().is_some_and(|format| word.get(format) == sign_extend(target, 12)) =>
        {
            code.operands.push(Operand::new(insn, lower_usage(word), 0, target));
            is_at_start
        }
        elf::R_RISCV_HI20 | elf::R_RISCV_LO12_I | elf::R_RISCV_LO12_S => {
            code.strays.push(target);
            is_at_start && (word.opcode() == LUI || word.lower_format().is_some())
        }
        // Private types for accesses that became relative to gp or x0: old GNU ld's, new GNU ld's and lld's.
        elf::RelocationType(46..=48 | 67..=69 | 256..=259) => {
            code.strays.push(target);
            return false;
        }
        _ => {
            code.strays.push(target);
            code.flag(Flaw::Unsupported);
            return false;
        }
    };
    if !is_well_placed {
        code.flag(Flaw::MisplacedRelocations);
    }
    is_well_placed
}

fn is_inert(kind: elf::RelocationType) -> bool {
    matches!(
        kind,
        elf::R_RISCV_NONE
            | elf::R_RISCV_RELAX
            | elf::R_RISCV_ALIGN
            | elf::R_RISCV_TPREL_HI20
            | elf::R_RISCV_TPREL_LO12_I
            | elf::R_RISCV_TPREL_LO12_S
            | elf::R_RISCV_TPREL_ADD
            | elf::R_RISCV_TPREL_I
            | elf::R_RISCV_TPREL_S
            | elf::R_RISCV_TLSDESC_CALL
            // What GNU ld now calls the two before that.
            | elf::RelocationType(70 | 71)
    )
}
