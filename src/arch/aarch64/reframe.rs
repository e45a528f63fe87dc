//! Frames and renaming on AArch64.

use super::decode::is_flag_branch;
use super::encode::ADD_IMMEDIATE;
use super::{AArch64, PACIASP, SP, word};
use crate::arch::{
    Bytes, Condition, FrameOp, Reframe, Register, Registers, Rename, Slots, field, fits, sign_extend, words,
};

const AUTIASP: u32 = 0xd503_23bf;
const MOV: u32 = 0xaa00_03e0;
/// `fmov x0, v0.d[1]`.
const MOVE_UPPER_HALF: u32 = 0x9eae_0000;
const SUBTRACTS: u32 = 1 << 30;
const LOADS: u32 = 1 << 22;
const STP: u32 = 0xa800_0000;
const STR_SCALED: u32 = 0xf900_0000;
const STR_UNSCALED: u32 = 0xf800_0000;

/// Where the fields start that can name an integer register.
const D: u32 = 0;
const N: u32 = 5;
const A: u32 = 10;
const M: u32 = 16;

/// When an access changes its base, numbered as in its encoding.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Indexing {
    After = 1,
    Never = 2,
    Before = 3,
}

/// A load or a store of one register or a pair.
struct Access {
    /// The fields of its integer registers, without the base.
    fields: &'static [u32],
    offset: i64,
    indexing: Indexing,
}

fn bit(word: u32, index: u32) -> bool {
    field(word, index, 1) == 1
}

fn register(word: u32, start: u32) -> Register {
    Register(field(word, start, 5) as u8)
}

fn access(word: u32) -> Option<Access> {
    let (size, is_vector) = (field(word, 30, 2), bit(word, 26));
    let indexing = |code| match code {
        1 => Indexing::After,
        3 => Indexing::Before,
        _ => Indexing::Never,
    };
    if word & 0x3a00_0000 == 0x2800_0000 && (is_vector || size != 1 || bit(word, 22)) && size != 3 {
        let scale = 2 + if is_vector { size } else { size / 2 };
        let offset = sign_extend(field(word, 15, 7).into(), 7) << scale;
        let fields: &[u32] = if is_vector { &[] } else { &[D, A] };
        return Some(Access { fields, offset, indexing: indexing(field(word, 23, 2)) });
    }
    // `ldar` and `stlr`.
    if word & 0x3fbf_fc00 == 0x089f_fc00 {
        return Some(Access { fields: &[D], offset: 0, indexing: Indexing::Never });
    }
    (word & 0x3a00_0000 == 0x3800_0000).then_some(())?;
    let has_data = !is_vector && (size, field(word, 22, 2)) != (3, 2);
    let fields: &[u32] = if has_data { &[D] } else { &[] };
    match (bit(word, 24), bit(word, 21), field(word, 10, 2)) {
        (true, ..) => {
            let scale = if is_vector && bit(word, 23) { 4 } else { size };
            Some(Access {
                fields,
                offset: i64::from(field(word, 10, 12)) << scale,
                indexing: Indexing::Never,
            })
        }
        (_, false, code) => Some(Access {
            fields,
            offset: sign_extend(field(word, 12, 9).into(), 9),
            indexing: indexing(code),
        }),
        (_, true, 2) => Some(Access {
            fields: if has_data { &[D, M] } else { &[M] },
            offset: 0,
            indexing: Indexing::Never,
        }),
        _ => None,
    }
}

/// The fields of an instruction other than an access that name integer registers.
fn register_fields(word: u32) -> Option<&'static [u32]> {
    Some(match field(word, 25, 4) {
        0b1000 | 0b1001 => match field(word, 23, 3) {
            0 | 1 | 5 => &[D],
            2 | 4 | 6 => &[D, N],
            7 => &[D, N, M],
            _ => return None,
        },
        0b0101 => &[D, N, M],
        0b1101 => match field(word, 21, 4) {
            0b0000 if field(word, 10, 6) == 0 => &[D, N, M],
            0b0010 if bit(word, 11) => &[N],
            0b0010 => &[N, M],
            0b0100 => &[D, N, M],
            // Those that are left out work on pointer tags and signatures, or came later.
            0b0110 if field(word, 29, 2) == 0 && matches!(field(word, 10, 6), 2 | 3 | 8..=11 | 16..=23) => {
                &[D, N, M]
            }
            0b0110 if field(word, 29, 2) == 2 && field(word, 10, 11) <= 5 => &[D, N],
            0b1000.. => &[D, N, M, A],
            _ => return None,
        },
        0b0111 | 0b1111 => {
            let effects = super::effects::of(word);
            let copies = super::effects::is_lane_copy(word);
            // FEAT_FPRCVT has conversions between vector registers where there was room among these.
            let is_later_conversion = word & 0x5f20_fc00 == 0x1e20_0000
                && field(word, 19, 2) != 0
                && field(word, 16, 3) >= 2
                && word & !0x1_03ff != MOVE_UPPER_HALF;
            match () {
                _ if is_later_conversion => return None,
                _ if !effects.clobbers.is_empty() => &[D],
                _ if copies && !matches!(field(word, 11, 4), 1 | 3) => &[],
                _ if !effects.reads.is_empty() && (copies || matches!(field(word, 16, 3), 2 | 3 | 7)) => &[N],
                _ => &[],
            }
        }
        // Hints, `br` and `ret`, and reading the thread pointer.
        _ if word & 0xffff_f01f == 0xd503_201f => &[],
        _ if word & 0xffbf_fc1f == 0xd61f_0000 => &[N],
        _ if word & !31 == 0xd53b_d040 => &[D],
        _ => return None,
    })
}

fn with_registers(word: u32, fields: &[u32], rename: Rename) -> u32 {
    fields
        .iter()
        .fold(word, |new, &start| new & !(31 << start) | u32::from(rename(register(word, start)).0) << start)
}

/// What a 64-bit `add` or `sub` adds to its source.
fn addend(word: u32) -> Option<i64> {
    let amount = i64::from(field(word, 10, 12)) << (12 * field(word, 22, 1));
    (word & 0xbf80_0000 == ADD_IMMEDIATE).then_some(if word & SUBTRACTS == 0 { amount } else { -amount })
}

fn add_to_stack_pointer(to: u32, amount: i64) -> Option<u32> {
    let opcode = ADD_IMMEDIATE | if amount < 0 { SUBTRACTS } else { 0 };
    (amount.abs() < 1 << 12).then(|| opcode | (amount.unsigned_abs() as u32) << 10 | SP << N | to)
}

fn store(Slots { first, second, offset }: Slots, step: i64, stepping: Indexing) -> Option<u32> {
    let (indexing, offset) = match (step, offset) {
        (0, _) => (Indexing::Never, offset),
        (_, 0) => (stepping, step),
        _ => return None,
    };
    let (code, scaled) = (indexing as u32, (offset / 8) as u32);
    let opcode = match second {
        _ if offset % 8 != 0 => return None,
        Some(second) if fits(offset / 8, 7) => {
            STP | code << 23 | field(scaled, 0, 7) << 15 | u32::from(second.0) << A
        }
        None if step == 0 && scaled < 1 << 12 => STR_SCALED | scaled << 10,
        None if step != 0 && fits(offset, 9) => STR_UNSCALED | field(offset as u32, 0, 9) << 12 | code << 10,
        _ => return None,
    };
    Some(opcode | SP << N | u32::from(first.0))
}

impl Reframe for AArch64 {
    fn frame_op(&self, insn: &[u8]) -> Option<FrameOp> {
        let word = word(insn);
        let general = |start| Some(register(word, start)).filter(|register| u32::from(register.0) != SP);
        match word {
            PACIASP => return Some(FrameOp::Sign),
            AUTIASP => return Some(FrameOp::Authenticate),
            _ if word & 0xffe0_ffe0 == MOV => {
                return Some(FrameOp::Copy { to: general(D)?, from: general(M)? });
            }
            _ => general(N).is_none().then_some(())?,
        }
        if let Some(offset) = addend(word) {
            return Some(general(D).map_or(FrameOp::Step(offset), |to| FrameOp::Point { to, offset }));
        }
        let Access { fields, offset, indexing } = access(word)?;
        let second = match fields {
            [D, A] if field(word, 30, 2) == 2 => Some(general(A)?),
            [D] if word & 0xfe80_0000 == STR_UNSCALED => None,
            _ => return None,
        };
        let slots = |offset| Some(Slots { first: general(D)?, second, offset });
        match (word & LOADS != 0, indexing) {
            (false, Indexing::Never) => Some(FrameOp::Store { step: 0, slots: slots(offset)? }),
            (false, Indexing::Before) => Some(FrameOp::Store { step: offset, slots: slots(0)? }),
            (true, Indexing::Never) => Some(FrameOp::Load { slots: slots(offset)?, step: 0 }),
            (true, Indexing::After) => Some(FrameOp::Load { slots: slots(0)?, step: offset }),
            _ => None,
        }
    }

    fn encode_frame_op(&self, op: FrameOp) -> Option<Bytes> {
        Some(words([match op {
            FrameOp::Step(step) => add_to_stack_pointer(SP, step)?,
            FrameOp::Point { to, offset } => add_to_stack_pointer(to.0.into(), offset)?,
            FrameOp::Copy { to, from } => MOV | u32::from(from.0) << M | u32::from(to.0),
            FrameOp::Store { step, slots } => store(slots, step, Indexing::Before)?,
            FrameOp::Load { slots, step } => store(slots, step, Indexing::After)? | LOADS,
            FrameOp::Sign => PACIASP,
            FrameOp::Authenticate => AUTIASP,
        }]))
    }

    fn rename(&self, insn: &[u8], rename: Rename) -> Option<Bytes> {
        let old = word(insn);
        (insn.len() == 4).then_some(())?;
        let Some(Access { fields, indexing, .. }) = access(old) else {
            return Some(words([with_registers(old, register_fields(old)?, rename)]));
        };
        let new = with_registers(with_registers(old, fields, rename), &[N], rename);
        // An access that changes its base is unpredictable if that is its data too.
        let is_base = |&start: &u32| register(new, start) == register(new, N) && field(new, N, 5) != SP;
        (indexing == Indexing::Never || !fields.iter().any(is_base)).then(|| words([new]))
    }

    fn offset_from(&self, insn: &[u8], base: Register) -> Option<i64> {
        let word = word(insn);
        // Number 31 is the stack pointer as a base, and zero as data.
        let is_base = |&start: &u32| register(word, start) == base;
        is_base(&N).then_some(())?;
        if let Some(amount) = addend(word) {
            return Some(amount).filter(|_| !is_base(&D));
        }
        let Access { fields, offset, indexing } = access(word)?;
        (indexing == Indexing::Never && (u32::from(base.0) == SP || !fields.iter().any(is_base)))
            .then_some(offset)
    }

    fn tested(&self, Condition(word): Condition) -> Registers {
        if is_flag_branch(word) {
            Registers::NONE
        } else {
            Registers::from(register(word, D)) - Registers::of(&[SP])
        }
    }

    fn rename_condition(&self, Condition(word): Condition, rename: Rename) -> Condition {
        Condition(if is_flag_branch(word) { word } else { with_registers(word, &[D], rename) })
    }
}
