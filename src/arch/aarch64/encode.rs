//! Encodes AArch64 branches and address operands. A [`Condition`] is the branch with an offset of zero.

use super::decode::{
    classify, is_add_immediate, is_adr, is_adrp, is_flag_branch, is_literal_load, is_test_branch,
};
use super::{LR, SP};
use crate::arch::{Bytes, Condition, Flow, Register, Site, Transfer, concat, field, fits, words};

const B: u32 = 0x1400_0000;
const BL: u32 = 0x9400_0000;
pub(super) const BR: u32 = 0xd61f_0000;
pub(super) const RET: u32 = 0xd65f_0000;
const ADR: u32 = 0x1000_0000;
const ADRP: u32 = 0x9000_0000;
pub(super) const ADD_IMMEDIATE: u32 = 0x9100_0000;

fn offset_bits(branch: u32) -> u32 {
    if is_test_branch(branch) { 14 } else { 19 }
}

pub(super) fn transfer(word: u32) -> Transfer {
    match classify(word, 0).flow {
        Flow::Call => Transfer::Call(Register(LR as u8)),
        Flow::Branch => Transfer::Branch(Condition(word & !(((1 << offset_bits(word)) - 1) << 5))),
        _ => Transfer::Jump,
    }
}

pub(super) fn invert(Condition(word): Condition) -> Condition {
    Condition(word ^ if is_flag_branch(word) { 1 } else { 1 << 24 })
}

/// `word` with a distance in words in a field of `bits` bits at `start`.
fn with_offset(word: u32, start: u32, bits: u32, site: Site, target: u64) -> Option<Bytes> {
    let distance = site.distance_to(target);
    (site.min_size <= 4 && distance % 4 == 0 && fits(distance, bits + 2))
        .then(|| words([word | field((distance >> 2) as u32, 0, bits) << start]))
}

pub(super) fn encode(transfer: Transfer, site: Site, target: u64) -> Option<Bytes> {
    let through_scratch = |jump: u32| {
        let scratch = u32::from(site.scratch?.0);
        Some(concat(load_address(scratch, site, target)?, words([jump | scratch << 5])))
    };
    match transfer {
        Transfer::Call(_) => with_offset(BL, 0, 26, site, target),
        Transfer::Jump => with_offset(B, 0, 26, site, target).or_else(|| through_scratch(BR)),
        // `ret` may land anywhere, at the price of a misprediction.
        Transfer::UnmarkedJump => with_offset(B, 0, 26, site, target).or_else(|| through_scratch(RET)),
        Transfer::Branch(condition) => with_offset(condition.0, 5, offset_bits(condition.0), site, target)
            .or_else(|| {
                let jump = encode(Transfer::Jump, site.after(4), target)?;
                Some(concat(words([invert(condition).0 | (1 + jump.len() as u32 / 4) << 5]), jump))
            }),
    }
}

fn adr(opcode: u32, register: u32, immediate: i64) -> Option<u32> {
    let bits = immediate as u32;
    fits(immediate, 21).then_some(opcode | field(bits, 0, 2) << 29 | field(bits, 2, 19) << 5 | register)
}

pub(super) fn adrp(register: u32, site: Site, target: u64) -> Option<u32> {
    adr(ADRP, register, (target as i64 >> 12) - (site.address as i64 >> 12))
}

pub(super) fn load_address(register: u32, site: Site, target: u64) -> Option<Bytes> {
    let add = ADD_IMMEDIATE | (target as u32 & 0xfff) << 10 | register << 5 | register;
    Some(words([adrp(register, site, target)?, add]))
}

pub(super) fn relocate(word: u32, site: Site, target: u64) -> Option<Bytes> {
    let result = field(word, 0, 5);
    if is_adrp(word) {
        Some(words([adrp(result, site, target)?]))
    } else if is_adr(word) {
        let short = adr(ADR, result, site.distance_to(target)).filter(|_| site.min_size <= 4);
        short
            .map(|word| words([word]))
            .or_else(|| load_address(result, site, target).filter(|_| result != SP))
    } else if is_literal_load(word) {
        with_offset(word & 0xff00_001f, 5, 19, site, target).or_else(|| {
            let base = site.scratch.map_or(result, |scratch| scratch.0.into());
            let load: u32 = match (field(word, 26, 1), field(word, 30, 2)) {
                (0, size) => [0xb940_0000, 0xf940_0000, 0xb980_0000, 0xf980_0000][size as usize],
                (_, size) => *[0xbd40_0000, 0xfd40_0000, 0x3dc0_0000].get(size as usize)?,
            };
            Some(concat(load_address(base, site, target)?, words([load | base << 5 | result])))
        })
    } else {
        is_add_immediate(word).then(|| words([word & !(0xfff << 10) | (target as u32 & 0xfff) << 10]))
    }
}

/// Turns a load with a register offset into `ldrsw` with a scaled one, and makes the addition take all of it.
pub(super) fn widen_dispatch(load: u32, add: u32) -> Option<[[u8; 4]; 2]> {
    let (size, is_scaled) = (field(load, 30, 2), field(load, 12, 1) == 1);
    let is_indexed = load & 0x3f20_0c00 == 0x3820_0800 && (is_scaled || size == 0);
    let is_extended = add & 0xffe0_0000 == 0x8b20_0000;
    let add = if is_extended { add | 0b111 << 13 } else { add };
    is_indexed.then(|| [load & 0x001f_e3ff | 0xb8a0_1800, add].map(u32::to_le_bytes))
}
