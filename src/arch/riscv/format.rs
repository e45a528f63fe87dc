//! RISC-V instruction formats. Compressed instructions are read as the full ones that they stand for.

use super::{RA, SP, ZERO};
use crate::arch::{field, sign_extend};
use crate::elf::integer;

pub(super) const LOAD: u32 = 0x03;
pub(super) const LOAD_FP: u32 = 0x07;
pub(super) const OP_IMM: u32 = 0x13;
pub(super) const AUIPC: u32 = 0x17;
pub(super) const OP_IMM_32: u32 = 0x1b;
pub(super) const STORE: u32 = 0x23;
pub(super) const STORE_FP: u32 = 0x27;
pub(super) const AMO: u32 = 0x2f;
pub(super) const OP: u32 = 0x33;
pub(super) const LUI: u32 = 0x37;
pub(super) const OP_32: u32 = 0x3b;
pub(super) const BRANCH: u32 = 0x63;
pub(super) const JALR: u32 = 0x67;
pub(super) const JAL: u32 = 0x6f;
pub(super) const SYSTEM: u32 = 0x73;

pub(super) const NOP: Word = Word(OP_IMM);
pub(super) const EBREAK: Word = Word(0x0010_0073);
pub(super) const UNIMP: Word = Word(0xc000_1073);

/// Where the bits of an immediate lie: the position in the instruction, the length, the position in the value.
pub(super) type Scatter = &'static [(u32, u32, u32)];

pub(super) const I_IMMEDIATE: Scatter = &[(20, 12, 0)];
pub(super) const S_IMMEDIATE: Scatter = &[(7, 5, 0), (25, 7, 5)];
pub(super) const B_OFFSET: Scatter = &[(8, 4, 1), (25, 6, 5), (7, 1, 11), (31, 1, 12)];
pub(super) const J_OFFSET: Scatter = &[(21, 10, 1), (20, 1, 11), (12, 8, 12), (31, 1, 20)];
pub(super) const CB_OFFSET: Scatter = &[(3, 2, 1), (10, 2, 3), (2, 1, 5), (5, 2, 6), (12, 1, 8)];
pub(super) const CJ_OFFSET: Scatter =
    &[(3, 3, 1), (11, 1, 4), (2, 1, 5), (7, 1, 6), (6, 1, 7), (9, 2, 8), (8, 1, 10), (12, 1, 11)];

/// The number of bits in the value.
pub(super) fn span(scatter: Scatter) -> u32 {
    scatter.iter().map(|&(_, len, position)| position + len).max().unwrap_or(0)
}

pub(super) fn gather(word: u32, scatter: Scatter) -> u32 {
    scatter.iter().fold(0, |value, &(start, len, position)| value | field(word, start, len) << position)
}

pub(super) fn scatter(value: i64, scatter: Scatter) -> u32 {
    scatter.iter().fold(0, |word, &(start, len, position)| word | field(value as u32, position, len) << start)
}

/// The length of the first instruction, taking the longer encodings for 32-bit ones.
pub(super) fn length(bytes: &[u8]) -> u8 {
    if bytes.first().is_some_and(|byte| byte & 3 == 3) { 4 } else { 2 }
}

/// A 32-bit instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Word(pub u32);

impl Word {
    /// The first instruction of `bytes`; `unimp` if there is none.
    pub fn read(bytes: &[u8]) -> Word {
        match bytes.get(..length(bytes).into()) {
            Some(full @ [_, _, _, _]) => Word(integer(full, false) as u32),
            Some(half) => expand(integer(half, false) as u32),
            None => UNIMP,
        }
    }

    pub fn r_type(opcode: u32, funct3: u32, rd: u32, rs1: u32, rs2: u32) -> Word {
        Word(opcode | rd << 7 | funct3 << 12 | rs1 << 15 | rs2 << 20)
    }

    pub fn i_type(opcode: u32, funct3: u32, rd: u32, rs1: u32, immediate: i64) -> Word {
        Word::r_type(opcode, funct3, rd, rs1, 0).with(I_IMMEDIATE, immediate)
    }

    pub fn store(funct3: u32, base: u32, value: u32, offset: i64) -> Word {
        Word::r_type(STORE, funct3, 0, base, value).with(S_IMMEDIATE, offset)
    }

    pub fn with(self, format: Scatter, value: i64) -> Word {
        Word(self.0 & !scatter(-1, format) | scatter(value, format))
    }

    pub fn get(self, format: Scatter) -> i64 {
        sign_extend(gather(self.0, format).into(), span(format))
    }

    pub fn opcode(self) -> u32 {
        field(self.0, 0, 7)
    }

    pub fn funct3(self) -> u32 {
        field(self.0, 12, 3)
    }

    pub fn funct7(self) -> u32 {
        field(self.0, 25, 7)
    }

    pub fn rd(self) -> u32 {
        field(self.0, 7, 5)
    }

    pub fn rs1(self) -> u32 {
        field(self.0, 15, 5)
    }

    pub fn rs2(self) -> u32 {
        field(self.0, 20, 5)
    }

    /// The value of `lui`, or what `auipc` adds to its address.
    pub fn upper(self) -> i64 {
        (self.0 & !0xfff) as i32 as i64
    }

    /// Where the lower 12 bits of an address go, if it can hold them.
    pub fn lower_format(self) -> Option<Scatter> {
        match self.opcode() {
            STORE | STORE_FP => Some(S_IMMEDIATE),
            LOAD | LOAD_FP | JALR => Some(I_IMMEDIATE),
            OP_IMM | OP_IMM_32 if self.funct3() == 0 => Some(I_IMMEDIATE),
            _ => None,
        }
    }
}

/// Control flow, moves, additions and word loads and stores come out exact. Others only keep their registers.
fn expand(half: u32) -> Word {
    let (rd, rs2) = (field(half, 7, 5), field(half, 2, 5));
    let (short_rs1, short_rs2) = (8 + field(half, 7, 3), 8 + field(half, 2, 3));
    let unsigned = |format| i64::from(gather(half, format));
    let immediate = Word(half).get(&[(2, 5, 0), (12, 1, 5)]);
    let (word_offset, double_offset): (Scatter, Scatter) =
        (&[(6, 1, 2), (10, 3, 3), (5, 1, 6)], &[(10, 3, 3), (5, 2, 6)]);
    let arithmetic = |rd, rs1, rs2| Word::r_type(OP, 4, rd, rs1, rs2);
    match (half & 3, half >> 13) {
        (0, 0) if half == 0 => UNIMP,
        (0, 0) => arithmetic(short_rs2, SP, ZERO),
        (0, 2) => Word::i_type(LOAD, 2, short_rs2, short_rs1, unsigned(word_offset)),
        (0, 3) => Word::i_type(LOAD, 3, short_rs2, short_rs1, unsigned(double_offset)),
        (0, 4) if field(half, 11, 1) == 0 => arithmetic(short_rs2, short_rs1, ZERO),
        (0, 4 | 6) => Word::store(2, short_rs1, short_rs2, unsigned(word_offset)),
        (0, 7) => Word::store(3, short_rs1, short_rs2, unsigned(double_offset)),
        (0, _) => Word::i_type(LOAD_FP, 3, 0, short_rs1, 0),
        (1, 0) => Word::i_type(OP_IMM, 0, rd, rd, immediate),
        (1, 1) => Word::i_type(OP_IMM_32, 0, rd, rd, immediate),
        (1, 2) => Word::i_type(OP_IMM, 0, rd, ZERO, immediate),
        // `c.addi16sp`, and Zcmop's operations that may do nothing.
        (1, 3) if rd == SP || immediate == 0 => arithmetic(rd, rd, ZERO),
        (1, 3) => Word(LUI | rd << 7 | (immediate as u32) << 12),
        (1, 4) => arithmetic(short_rs1, short_rs1, if field(half, 10, 2) == 3 { short_rs2 } else { ZERO }),
        (1, 5) => Word(JAL).with(J_OFFSET, Word(half).get(CJ_OFFSET)),
        (1, funct3) => {
            Word::r_type(BRANCH, funct3 - 6, 0, short_rs1, ZERO).with(B_OFFSET, Word(half).get(CB_OFFSET))
        }
        (_, 0) => arithmetic(rd, rd, ZERO),
        (_, 2) => Word::i_type(LOAD, 2, rd, SP, unsigned(&[(4, 3, 2), (12, 1, 5), (2, 2, 6)])),
        (_, 3) => Word::i_type(LOAD, 3, rd, SP, unsigned(&[(5, 2, 3), (12, 1, 5), (2, 3, 6)])),
        (_, 4) => match (field(half, 12, 1), rd, rs2) {
            (1, 0, 0) => EBREAK,
            (links, _, 0) => Word::i_type(JALR, 0, links * RA, rd, 0),
            (0, ..) => Word::i_type(OP_IMM, 0, rd, rs2, 0),
            _ => Word::r_type(OP, 0, rd, rd, rs2),
        },
        (_, 6) => Word::store(2, SP, rs2, unsigned(&[(9, 4, 2), (7, 2, 6)])),
        (_, 7) => Word::store(3, SP, rs2, unsigned(&[(10, 3, 3), (7, 3, 6)])),
        _ => Word::i_type(LOAD_FP, 3, 0, SP, 0),
    }
}
