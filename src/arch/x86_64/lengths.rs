//! Remembers what the decoder said about the first bytes of an instruction.
//!
//! Most instructions name no address, and all that hotlink needs of them is their length and their flow. A REX
//! prefix, the opcode and the byte after it settle both, and a program has only a few thousand such beginnings.
//! Looking one up is several times quicker than decoding it.

use std::hint::select_unpredictable;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use iced_x86::{FlowControl, Instruction};

use crate::arch::{Flow, Insn};

/// No REX prefix or one of 16, with or without the escape byte, and two more bytes.
const BEGINNINGS: usize = (17 * 2) << 16;

/// An entry's upper half indexes this: the flow, and the size of the displacement that ends a direct transfer.
const KINDS: [(Flow, u8); 8] = [
    (Flow::Next, 0),
    (Flow::Return, 0),
    (Flow::IndirectCall, 0),
    (Flow::Call, 4),
    (Flow::Jump, 1),
    (Flow::Jump, 4),
    (Flow::Branch, 1),
    (Flow::Branch, 4),
];

/// An entry's lower half is the length, or 0. Threads can only ever store the same value in an entry.
pub(super) struct Lengths(Box<[AtomicU8]>);

impl Default for Lengths {
    fn default() -> Self {
        Lengths(std::iter::repeat_with(AtomicU8::default).take(BEGINNINGS).collect())
    }
}

struct Beginning {
    index: usize,
    has_rex: bool,
    is_escaped: bool,
    opcode: u8,
    /// The ModRM byte, if the opcode has one.
    next: u8,
}

impl Beginning {
    fn of(bytes: &[u8]) -> Option<Beginning> {
        let word = u32::from_le_bytes(*bytes.first_chunk()?);
        let has_rex = word & 0xf0 == 0x40;
        let rex = if has_rex { 1 + (word & 0xf) } else { 0 };
        let word = word >> (8 * u32::from(has_rex));
        let is_escaped = word & 0xff == 0x0f;
        let word = word >> (8 * u32::from(is_escaped));
        let index = (rex << 17 | u32::from(is_escaped) << 16 | (word as u16).swap_bytes() as u32) as usize;
        Some(Beginning { index, has_rex, is_escaped, opcode: word as u8, next: (word >> 8) as u8 })
    }

    /// Whether no later byte bears on the length.
    fn is_decisive(&self) -> bool {
        // With this ModRM byte, the SIB byte says whether a displacement follows.
        let depends_on_sib = self.next & 0xc7 == 0x04;
        let is_prefix = match self.is_escaped {
            true => matches!(self.opcode, 0x0f | 0x38..=0x3f),
            false => matches!(
                self.opcode,
                0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x62 | 0x64..=0x67 | 0x8f | 0xc4 | 0xc5 | 0xd5 | 0xf0..=0xf3
            ),
        };
        !depends_on_sib && !is_prefix
    }
}

impl Lengths {
    #[inline]
    pub fn get(&self, bytes: &[u8], address: u64) -> Option<Insn> {
        let entry = self.0[Beginning::of(bytes)?.index].load(Relaxed);
        let (len, (flow, size)) = (entry & 0xf, KINDS[usize::from(entry >> 4 & 7)]);
        // Which instructions have a target cannot be predicted, so all are treated as if they had one.
        let field = i64::from_le_bytes(*bytes.get(usize::from(len - size)..)?.first_chunk()?);
        let unused = (64 - 8 * u32::from(size)) % 64;
        let target = (address + u64::from(len)).wrapping_add_signed(field << unused >> unused);
        (len > 0).then_some(Insn { address, target: select_unpredictable(size > 0, target, 0), len, flow })
    }

    /// `bytes` start with `instruction`.
    pub fn learn(&self, bytes: &[u8], instruction: &Instruction, insn: Insn) {
        let Some(beginning) = Beginning::of(bytes).filter(Beginning::is_decisive) else { return };
        let is_unusual = instruction.is_ip_rel_memory_operand()
            || instruction.flow_control() == FlowControl::XbeginXabortXend
            || (insn.is_direct() && beginning.has_rex);
        let size = if insn.is_direct() { insn.len - 1 - u8::from(beginning.is_escaped) } else { 0 };
        if let Some(kind) = KINDS.iter().position(|&kind| kind == (insn.flow, size)).filter(|_| !is_unusual) {
            self.0[beginning.index].store((kind as u8) << 4 | insn.len, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_128;

    use super::super::decode::{classify, decoder};
    use super::*;

    #[test]
    fn what_is_learnt_holds_whatever_follows() {
        let lengths = Lengths::default();
        let (mut draws, mut hits) = (0u64.., 0);
        let heads: [&[u8]; 6] = [&[], &[0x0f], &[0x41], &[0x4c], &[0x48, 0x0f], &[0x44, 0x0f]];
        for (head, rest) in heads.into_iter().flat_map(|head| (0..=u16::MAX).map(move |rest| (head, rest))) {
            for draw in draws.by_ref().take(4) {
                let bytes =
                    [head, &rest.to_le_bytes(), &xxh3_128(&draw.to_le_bytes()).to_le_bytes()].concat();
                let instruction = decoder(&bytes, 1 << 40).decode();
                let insn = classify(&instruction);
                if let Some(known) = lengths.get(&bytes, 1 << 40) {
                    assert_eq!(
                        (known.len, known.flow, known.target),
                        (insn.len, insn.flow, insn.target),
                        "{bytes:x?}"
                    );
                    assert!(!instruction.is_ip_rel_memory_operand(), "{bytes:x?}");
                    hits += 1;
                }
                lengths.learn(&bytes, &instruction, insn);
            }
        }
        assert!(hits > 500_000, "{hits}");
    }
}
