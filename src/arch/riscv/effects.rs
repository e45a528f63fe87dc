//! Register effects of RISC-V instructions. One that is not known here is taken to read every register.

use super::decode::paired_jalr;
use super::format::{
    AMO, AUIPC, BRANCH, EBREAK, I_IMMEDIATE, JAL, JALR, LOAD, LOAD_FP, LUI, OP, OP_32, OP_IMM, OP_IMM_32,
    S_IMMEDIATE, STORE, STORE_FP, SYSTEM, Word,
};
use super::{A0, RA, ZERO};
use crate::arch::{Effects, Insn, Memory, Op, Register, Registers, Traffic, Width};

const MISC_MEM: u32 = 0x0f;
const OP_FP: u32 = 0x53;
const OP_V: u32 = 0x57;

pub(super) fn of(bytes: &[u8], insn: &Insn) -> Effects {
    let word = Word::read(bytes);
    let link = paired_jalr(bytes).unwrap_or(word).rd();
    let mut effects = of_word(word);
    if insn.is_call() {
        // Millicode, which links through t0, leaves the result registers alone.
        let results = if link == RA { Registers::of(&[A0, A0 + 1]) } else { Registers::NONE };
        effects = Effects::new(Op::Fetch, effects.reads, effects.writes | Registers::of(&[link]))
            .clobbering(results);
    }
    let zero = Registers::of(&[ZERO]);
    Effects { writes: effects.writes - zero, clobbers: effects.clobbers - zero, ..effects }
}

fn of_word(word: Word) -> Effects {
    let [to, left, right] = [word.rd(), word.rs1(), word.rs2()].map(|number| Register(number as u8));
    let (one, two) = (Registers::from(left), Registers::from(left) | right.into());
    let writing = |op, reads| Effects::new(op, reads, to.into());
    let reading = |op, reads| Effects::new(op, reads, Registers::NONE);
    let memory = |format| Memory { base: Some(left), index: None, offset: word.get(format) };
    let has_no_immediate = word.get(I_IMMEDIATE) == 0;
    match (word.opcode(), word.funct3()) {
        (LUI | AUIPC | JAL, _) => writing(Op::Constant { to }, Registers::NONE),
        (JALR, _) if has_no_immediate => writing(Op::JumpTo(left), one),
        (BRANCH, _) => reading(Op::Other, two),
        (LOAD, funct3) => {
            let width = Width { bytes: 1 << (funct3 & 3), signed: funct3 < 3 };
            writing(Op::Load { to, from: memory(I_IMMEDIATE), width }, one)
        }
        (STORE, 3) => reading(Op::Store { from: right, to: memory(S_IMMEDIATE) }, two),
        (OP_IMM, 0) if has_no_immediate => writing(Op::Move { to, from: left, width: Width::WORD }, one),
        (OP_IMM, 0) => writing(Op::AddImmediate { to, from: left }, one),
        (OP_IMM_32, 0) if has_no_immediate => writing(Op::Move { to, from: left, width: Width::I32 }, one),
        (OP_IMM | OP_IMM_32 | JALR, _) => writing(Op::Other, one),
        (OP, 0) if word.funct7() == 0 => {
            writing(Op::Add { to, left, right, width: Width::WORD, shift: 0 }, two)
        }
        // Zba's `shNadd` and `shNadd.uw`, which shift their first operand.
        (OP | OP_32, funct3 @ (2 | 4 | 6)) if word.funct7() == 0x10 => writing(
            Op::Add { to, left: right, right: left, width: Width::WORD, shift: funct3 as u8 / 2 },
            two,
        ),
        (OP | OP_32, _) => writing(Op::Other, two),
        // Zacas compares with its destination, which may be a pair.
        (AMO, _) if word.funct7() >> 2 == 5 => reading(Op::Fetch, Registers::ALL).clobbering(to.into()),
        (AMO, _) => writing(Op::Fetch, two),
        // Vector loads and stores, whose widths these are, may have a stride register.
        (LOAD_FP | STORE_FP, 0 | 5..) | (STORE, _) => reading(Op::Other, two),
        (LOAD_FP | STORE_FP | MISC_MEM, _) => reading(Op::Other, one),
        (0x43 | 0x47 | 0x4b | 0x4f, _) => Effects::default(),
        (OP_FP, _) => match word.funct7() >> 2 {
            0x14 | 0x18 | 0x1c => reading(Op::Fetch, Registers::NONE).clobbering(to.into()),
            // With Zfinx any operand is an integer register.
            _ => reading(Op::Other, two),
        },
        (OP_V, 7) => reading(Op::Other, two).clobbering(to.into()),
        (OP_V, 2) if word.funct7() >> 1 == 0x10 => reading(Op::Fetch, Registers::NONE).clobbering(to.into()),
        (OP_V, _) => reading(Op::Other, one),
        (SYSTEM, 1..=3 | 5..) => writing(Op::Fetch, one),
        _ if word == EBREAK => Effects::default(),
        // `ecall`, with its arguments.
        _ if word == Word(SYSTEM) => {
            reading(Op::Fetch, Registers(0xff << A0)).clobbering(Registers::of(&[A0]))
        }
        _ => reading(Op::Fetch, Registers::ALL).clobbering(Registers::from(to) | Registers::of(&[A0])),
    }
}

/// A return address arrives in a register here, so the steps of the stack pointer are of no interest.
pub(super) fn traffic(word: Word) -> Traffic {
    let from = Memory { base: Some(Register(word.rs1() as u8)), index: None, offset: word.get(I_IMMEDIATE) };
    Traffic { reads: matches!(word.opcode(), LOAD | LOAD_FP).then_some(from), stack_step: 0 }
}
