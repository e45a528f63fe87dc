//! Frames and renaming on RISC-V.

use super::format::{
    AUIPC, BRANCH, I_IMMEDIATE, JALR, LOAD, LOAD_FP, LUI, OP, OP_32, OP_IMM, OP_IMM_32, S_IMMEDIATE, STORE,
    STORE_FP, Scatter, Word, gather, length, scatter,
};
use super::{RiscV, SP, ZERO};
use crate::arch::{
    Bytes, Condition, FrameOp, Reframe, Register, Registers, Rename, Slots, bytes, field, fits, words,
};

/// Where the register fields start.
const RD: u32 = 7;
const RS1: u32 = 15;
const RS2: u32 = 20;

const DOUBLE: u32 = 3;
const ALTERNATE: u32 = 1 << 30;

/// The immediates of compressed instructions.
const SMALL: Scatter = &[(2, 5, 0), (12, 1, 5)];
const STACK_STEP: Scatter = &[(6, 1, 4), (2, 1, 5), (5, 1, 6), (3, 2, 7), (12, 1, 9)];
const STACK_ADDRESS: Scatter = &[(6, 1, 2), (5, 1, 3), (11, 2, 4), (7, 4, 6)];
const STACK_LOAD: Scatter = &[(5, 2, 3), (12, 1, 5), (2, 3, 6)];
const STACK_STORE: Scatter = &[(10, 3, 3), (7, 3, 6)];
const DOUBLE_OFFSET: Scatter = &[(10, 3, 3), (5, 2, 6)];

/// The full instruction that does just what the first of `insn` does. This adds to [`Word::read`], which keeps only
/// the registers of some compressed ones.
fn full_form(insn: &[u8]) -> Option<Word> {
    if length(insn) == 4 {
        return Some(Word::read(insn)).filter(|_| insn.len() == 4);
    }
    let half = u32::from(u16::from_le_bytes(*insn.first_chunk()?));
    let (rd, rs2, left, right) =
        (field(half, 7, 5), field(half, 2, 5), 8 + field(half, 7, 3), 8 + field(half, 2, 3));
    let unsigned = |format| i64::from(gather(half, format));
    let float_store = |base, value, offset| Word(Word::store(DOUBLE, base, value, offset).0 | STORE_FP);
    let alternate = |word: Word| Word(word.0 | ALTERNATE);
    Some(match (half & 3, half >> 13) {
        (0, 0) if half != 0 => Word::i_type(OP_IMM, 0, right, SP, unsigned(STACK_ADDRESS)),
        (0, 1) => Word::i_type(LOAD_FP, DOUBLE, right, left, unsigned(DOUBLE_OFFSET)),
        (0, 5) => float_store(left, right, unsigned(DOUBLE_OFFSET)),
        (1, 3) if rd == SP => Word::i_type(OP_IMM, 0, SP, SP, Word(half).get(STACK_STEP)),
        (1, 4) => match (field(half, 10, 2), field(half, 12, 1), field(half, 5, 2)) {
            (0, ..) => Word::i_type(OP_IMM, 5, left, left, unsigned(SMALL)),
            (1, ..) => alternate(Word::i_type(OP_IMM, 5, left, left, unsigned(SMALL))),
            (2, ..) => Word::i_type(OP_IMM, 7, left, left, Word(half).get(SMALL)),
            (_, is_narrow, 0) => {
                alternate(Word::r_type([OP, OP_32][is_narrow as usize], 0, left, left, right))
            }
            (_, 0, kind) => Word::r_type(OP, [4, 6, 7][kind as usize - 1], left, left, right),
            (_, _, 1) => Word::r_type(OP_32, 0, left, left, right),
            _ => return None,
        },
        (2, 0) => Word::i_type(OP_IMM, 1, rd, rd, unsigned(SMALL)),
        (2, 1) => Word::i_type(LOAD_FP, DOUBLE, rd, SP, unsigned(STACK_LOAD)),
        (2, 5) => float_store(SP, rs2, unsigned(STACK_STORE)),
        // Zcb and Zcmop.
        (0, 0 | 4) => return None,
        (1, 3) if unsigned(SMALL) == 0 => return None,
        _ => Word::read(insn),
    })
}

/// The fields that name integer registers.
fn register_fields(word: Word) -> Option<&'static [u32]> {
    Some(match (word.opcode(), word.funct3()) {
        (LUI | AUIPC, _) => &[RD],
        (LOAD | OP_IMM | OP_IMM_32 | JALR, _) => &[RD, RS1],
        (STORE | BRANCH, _) => &[RS1, RS2],
        (OP | OP_32, _) => &[RD, RS1, RS2],
        (LOAD_FP | STORE_FP, 2 | DOUBLE) => &[RS1],
        _ => return None,
    })
}

fn register(word: Word, start: u32) -> Register {
    Register(field(word.0, start, 5) as u8)
}

fn with_registers(word: Word, fields: &[u32], rename: Rename) -> Word {
    let place =
        |new: u32, &start: &u32| new & !(31 << start) | u32::from(rename(register(word, start)).0) << start;
    Word(fields.iter().fold(word.0, place))
}

impl RiscV {
    /// Compresses the forms that take any register.
    fn shortest(&self, word: Word) -> Bytes {
        let (rd, rs1, rs2) = (word.rd(), word.rs1(), word.rs2());
        let candidates = [
            0x8002 | rd << 7 | rs1 << 2,
            0x9002 | rd << 7 | rs2 << 2,
            0x0001 | rd << 7 | scatter(word.get(I_IMMEDIATE), SMALL),
            0x4001 | rd << 7 | scatter(word.get(I_IMMEDIATE), SMALL),
            0x6101 | scatter(word.get(I_IMMEDIATE), STACK_STEP),
            0x6002 | rd << 7 | scatter(word.get(I_IMMEDIATE), STACK_LOAD),
            0xe002 | rs2 << 2 | scatter(word.get(S_IMMEDIATE), STACK_STORE),
        ];
        let halves = candidates.map(|half| (half as u16).to_le_bytes());
        let short = halves
            .iter()
            .find(|half| self.has_compressed && rd != ZERO && full_form(&half[..]) == Some(word));
        short.map_or_else(|| words([word.0]), |half| bytes(half))
    }
}

impl Reframe for RiscV {
    fn frame_op(&self, insn: &[u8]) -> Option<FrameOp> {
        let word = full_form(insn)?;
        let general =
            |start| Some(register(word, start)).filter(|register| ![ZERO, SP].contains(&register.0.into()));
        let offset = word.get(I_IMMEDIATE);
        Some(match (word.opcode(), word.funct3(), word.rs1()) {
            (OP_IMM, 0, SP) if word.rd() == SP => FrameOp::Step(offset),
            (OP_IMM, 0, SP) => FrameOp::Point { to: general(RD)?, offset },
            (OP_IMM, 0, _) if offset == 0 => FrameOp::Copy { to: general(RD)?, from: general(RS1)? },
            (LOAD, DOUBLE, SP) => FrameOp::Load { slots: Slots::one(general(RD)?, offset), step: 0 },
            (STORE, DOUBLE, SP) => {
                FrameOp::Store { step: 0, slots: Slots::one(general(RS2)?, word.get(S_IMMEDIATE)) }
            }
            _ => return None,
        })
    }

    fn encode_frame_op(&self, op: FrameOp) -> Option<Bytes> {
        let add = |to, from, amount| (Word::i_type(OP_IMM, 0, to, from, amount), amount);
        let (word, immediate) = match op {
            FrameOp::Step(step) => add(SP, SP, step),
            FrameOp::Point { to, offset } => add(to.0.into(), SP, offset),
            FrameOp::Copy { to, from } => add(to.0.into(), from.0.into(), 0),
            FrameOp::Store { step: 0, slots: Slots { first, second: None, offset } } => {
                (Word::store(DOUBLE, SP, first.0.into(), offset), offset)
            }
            FrameOp::Load { slots: Slots { first, second: None, offset }, step: 0 } => {
                (Word::i_type(LOAD, DOUBLE, first.0.into(), SP, offset), offset)
            }
            _ => return None,
        };
        fits(immediate, 12).then(|| self.shortest(word))
    }

    /// An instruction that had its full length keeps it, since it may hold half of an address.
    fn rename(&self, insn: &[u8], rename: Rename) -> Option<Bytes> {
        let old = full_form(insn)?;
        Some(match with_registers(old, register_fields(old)?, rename) {
            new if new == old => bytes(insn),
            new if insn.len() == 2 => self.shortest(new),
            new => words([new.0]),
        })
    }

    fn offset_from(&self, insn: &[u8], base: Register) -> Option<i64> {
        let word = full_form(insn)?;
        let is_only_base =
            register_fields(word)?.iter().all(|&start| (register(word, start) == base) == (start == RS1));
        let format = word.lower_format().filter(|_| !matches!(word.opcode(), JALR | OP_IMM_32))?;
        is_only_base.then(|| word.get(format))
    }

    fn tested(&self, Condition(word): Condition) -> Registers {
        [RS1, RS2].map(|start| register(Word(word), start)).into_iter().collect()
    }

    fn rename_condition(&self, Condition(word): Condition, rename: Rename) -> Condition {
        Condition(with_registers(Word(word), &[RS1, RS2], rename).0)
    }
}
