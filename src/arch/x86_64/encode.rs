//! Encodes x86-64 branches, and patches address operands.
//!
//! A [`Condition`] is the opcode of the branch's short form. `jrcxz` and `loop` have neither a long form nor
//! an opposite, so those are built from the short form and jumps.

use super::decode::decoder;
use crate::arch::{Bytes, Condition, Cost, Operand, Register, Site, Transfer, bytes, concat, fits};

const SHORT_JUMP: u8 = 0xeb;
const LONG_JUMP: u8 = 0xe9;
const CALL: u8 = 0xe8;
const SHORT_BRANCH: u8 = 0x70;
const INVERTED: u32 = 0x100;

pub(super) fn tests_counter(condition: Condition) -> bool {
    condition.0 & 0xf0 != u32::from(SHORT_BRANCH)
}

pub(super) fn transfer(insn: &[u8]) -> Transfer {
    let is_prefix =
        |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0..=0xf3);
    match insn[insn.iter().take_while(is_prefix).count()..] {
        [CALL, ..] => Transfer::Call(Register(0)),
        [0x0f, opcode, ..] => Transfer::Branch(Condition((SHORT_BRANCH | opcode & 0xf).into())),
        [SHORT_JUMP | LONG_JUMP, ..] | [] => Transfer::Jump,
        [opcode, ..] => Transfer::Branch(Condition(opcode.into())),
    }
}

pub(super) fn invert(condition: Condition) -> Condition {
    Condition(condition.0 ^ if tests_counter(condition) { INVERTED } else { 1 })
}

/// `opcode` followed by a displacement of `size` bytes.
#[inline(always)]
pub(super) fn relative(opcode: &[u8], size: usize, site: Site, target: u64) -> Option<Bytes> {
    let len = opcode.len() + size;
    let displacement = site.after(len).distance_to(target);
    (len >= site.min_size && fits(displacement, 8 * size as u32))
        .then(|| concat(bytes(opcode), bytes(&displacement.to_le_bytes()[..size])))
}

pub(super) fn encode(transfer: Transfer, site: Site, target: u64) -> Option<Bytes> {
    let jump =
        |site| relative(&[SHORT_JUMP], 1, site, target).or_else(|| relative(&[LONG_JUMP], 4, site, target));
    match transfer {
        Transfer::Call(_) => relative(&[CALL], 4, site, target),
        Transfer::Jump | Transfer::UnmarkedJump => jump(site),
        Transfer::Branch(condition) if condition.0 & INVERTED != 0 => {
            let jump = jump(site.after(2))?;
            Some(concat(bytes(&[condition.0 as u8, jump.len() as u8]), jump))
        }
        Transfer::Branch(condition) => {
            let opcode = condition.0 as u8;
            relative(&[opcode], 1, site, target).or_else(|| match tests_counter(condition) {
                true => relative(&[opcode, 2, SHORT_JUMP, 5, LONG_JUMP], 4, site, target),
                false => relative(&[0x0f, opcode + 0x10], 4, site, target),
            })
        }
    }
}

pub(super) fn cost(transfer: Transfer, size: usize) -> Cost {
    let detours = matches!(transfer, Transfer::Branch(condition) if tests_counter(condition) && size > 2);
    Cost { instructions: 1 + u8::from(detours), detours }
}

pub(super) fn redirect(insn: &[u8], address: u64, target: u64) -> Option<Bytes> {
    let opcode = &insn[..insn.len().checked_sub(4)?];
    let is_long = matches!(opcode, [.., CALL | LONG_JUMP] | [.., 0x0f, 0x80..=0x8f]);
    match *opcode {
        // A length that is known here saves a call to `memcpy`.
        [only] => relative(&[only], 4, Site::at(address), target),
        _ => relative(opcode, 4, Site::at(address), target),
    }
    .filter(|_| is_long)
}

pub(super) fn call_instead(jump: &[u8]) -> Option<Bytes> {
    // The two differ in the ModRM byte's opcode extension, which is 4 or 2.
    const DIFFERENCE: u8 = (4 ^ 2) << 3;
    decoder(jump, 0).decode().is_jmp_near_indirect().then_some(())?;
    let mut call = bytes(jump);
    call[jump.iter().position(|&byte| byte == 0xff)? + 1] ^= DIFFERENCE;
    Some(call)
}

pub(super) fn relocate(insn: &[u8], operand: &Operand, address: u64, target: u64) -> Option<Bytes> {
    let (start, size) = (usize::from(operand.field.0), usize::from(operand.field.1));
    let origin = if operand.anchor == 0 { 0 } else { address + insn.len() as u64 };
    let value = target.wrapping_sub(origin) as i64;
    let mut patched = bytes(insn);
    patched[start..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
    fits(value, 8 * size as u32).then_some(patched)
}
