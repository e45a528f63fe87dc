//! Encodes RISC-V branches and address operands. A [`Condition`] is the full branch with an offset of zero.

use super::decode::paired_jalr;
use super::format::{
    self, AUIPC, B_OFFSET, BRANCH, CB_OFFSET, CJ_OFFSET, J_OFFSET, JAL, JALR, LUI, Scatter, Word,
};
use super::{RA, RiscV, ZERO};
use crate::arch::{Bytes, Condition, Register, Site, Transfer, bytes, concat, fits, words};

const C_J: u32 = 0xa001;
const C_BEQZ: u32 = 0xc001;

pub(super) fn transfer(insn: &[u8]) -> Transfer {
    let word = paired_jalr(insn).unwrap_or_else(|| Word::read(insn));
    match (word.opcode(), word.rd()) {
        (BRANCH, _) => Transfer::Branch(Condition(word.with(B_OFFSET, 0).0)),
        (_, ZERO) => Transfer::Jump,
        (_, link) => Transfer::Call(Register(link as u8)),
    }
}

pub(super) fn invert(condition: Condition) -> Condition {
    Condition(condition.0 ^ 1 << 12)
}

pub(super) fn call_instead(jump: &[u8]) -> Option<Bytes> {
    let word = Word::read(jump);
    // A jump through t0 returns from millicode.
    (word.opcode() == JALR && word.rd() == ZERO && word.rs1() != 5).then(|| match *jump {
        [low, high] => bytes(&[low, high | 0x10]),
        _ => words([word.0 | RA << 7]),
    })
}

/// An instruction of `len` bytes with the distance to `target` in it.
fn with_offset(opcode: u32, len: usize, format: Scatter, site: Site, target: u64) -> Option<Bytes> {
    let distance = site.distance_to(target);
    (len >= site.min_size && distance % 2 == 0 && fits(distance, format::span(format)))
        .then(|| bytes(&(opcode | format::scatter(distance, format)).to_le_bytes()[..len]))
}

/// `auipc` into `register`, then `lower` with the rest of the distance to `target`.
pub(super) fn relative_pair(register: u32, lower: Word, site: Site, target: u64) -> Option<Bytes> {
    let distance = site.distance_to(target);
    Some(concat(relocate(Word(AUIPC | register << 7), distance)?, relocate(lower, distance)?))
}

impl RiscV {
    pub(super) fn encode_transfer(&self, transfer: Transfer, site: Site, target: u64) -> Option<Bytes> {
        let jal = |link: u32| with_offset(JAL | link << 7, 4, J_OFFSET, site, target);
        let pair = |link: u32, through: u32| {
            relative_pair(through, Word::i_type(JALR, 0, link, through, 0), site, target)
        };
        match transfer {
            Transfer::Call(Register(link)) => jal(link.into()).or_else(|| pair(link.into(), link.into())),
            Transfer::Jump | Transfer::UnmarkedJump => with_offset(C_J, 2, CJ_OFFSET, site, target)
                .filter(|_| self.has_compressed)
                .or_else(|| jal(ZERO))
                .or_else(|| pair(ZERO, site.scratch?.0.into())),
            Transfer::Branch(condition) => self.branch(condition, site, target).or_else(|| {
                let len = if self.compressed_branch(condition).is_some() { 2 } else { 4 };
                let rest = site.after(len);
                let jump = self.encode_transfer(
                    Transfer::Jump,
                    Site { min_size: rest.min_size.max(4), ..rest },
                    target,
                )?;
                let hop = self.branch(invert(condition), Site::at(0), (len + jump.len()) as u64)?;
                Some(concat(hop, jump))
            }),
        }
    }

    fn branch(&self, condition: Condition, site: Site, target: u64) -> Option<Bytes> {
        self.compressed_branch(condition)
            .and_then(|opcode| with_offset(opcode, 2, CB_OFFSET, site, target))
            .or_else(|| with_offset(condition.0, 4, B_OFFSET, site, target))
    }

    fn compressed_branch(&self, condition: Condition) -> Option<u32> {
        let word = Word(condition.0);
        let tests_zero = word.funct3() < 2 && word.rs2() == ZERO && (8..16).contains(&word.rs1());
        (self.has_compressed && tests_zero).then(|| C_BEQZ | word.funct3() << 13 | (word.rs1() - 8) << 7)
    }
}

/// Puts the upper or the lower part of `value` into an instruction.
pub(super) fn relocate(word: Word, value: i64) -> Option<Bytes> {
    let upper = value.checked_add(0x800).filter(|&upper| fits(upper, 32))?;
    Some(words([match word.opcode() {
        AUIPC | LUI => word.0 & 0xfff | upper as u32 & !0xfff,
        _ => word.with(word.lower_format()?, value).0,
    }]))
}
