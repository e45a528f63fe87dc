//! Remembers what the decoder said about the first bytes of an instruction.
//!
//! Of most instructions, hotlink needs only the length, the flow and where an address is. One prefix, the opcode and
//! the byte after it settle those, and a program has only a few thousand such beginnings. Looking one up is several
//! times quicker than decoding it.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use iced_x86::{FlowControl, Instruction, Register};

use crate::arch::{Flow, Insn};

/// The prefixes that a beginning may have besides REX. They select among vector instructions.
const PREFIXES: [u8; 3] = [0x66, 0xf2, 0xf3];

/// By first byte: 0, or the number of the prefix that it is.
static PREFIX_NUMBERS: [u8; 256] = {
    let (mut numbers, mut index) = ([0; 256], 0);
    while index < 16 + PREFIXES.len() {
        numbers[if index < 16 { 0x40 + index } else { PREFIXES[index - 16] as usize }] = index as u8 + 1;
        index += 1;
    }
    numbers
};

/// No prefix or one, with or without the escape byte, and two more bytes.
const BEGINNINGS: usize = ((17 + PREFIXES.len()) * 2) << 16;

/// The part of an instruction that depends on where something is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    None,
    /// The distance to a direct transfer's target.
    Target,
    /// A memory operand's distance from its base register.
    Displacement,
    /// A memory operand's distance from the end of the instruction.
    Relative,
}

/// An entry's upper half indexes this: the flow, the field, and the size of a target.
const KINDS: [(Flow, Field, u8); 16] = [
    (Flow::Next, Field::None, 0),
    (Flow::Next, Field::Displacement, 0),
    (Flow::Next, Field::Relative, 0),
    (Flow::IndirectCall, Field::None, 0),
    (Flow::IndirectCall, Field::Displacement, 0),
    (Flow::IndirectCall, Field::Relative, 0),
    (Flow::IndirectJump, Field::None, 0),
    (Flow::Return, Field::None, 0),
    (Flow::Nop, Field::Displacement, 0),
    (Flow::Nop, Field::None, 0),
    (Flow::Mark, Field::None, 0),
    (Flow::Call, Field::Target, 4),
    (Flow::Jump, Field::Target, 1),
    (Flow::Jump, Field::Target, 4),
    (Flow::Branch, Field::Target, 1),
    (Flow::Branch, Field::Target, 4),
];

/// An entry's lower half is the length, or 0. Threads can only ever store the same value in an entry.
pub(super) struct Lengths(Box<[AtomicU8]>);

impl Default for Lengths {
    fn default() -> Self {
        Lengths(std::iter::repeat_with(AtomicU8::default).take(BEGINNINGS).collect())
    }
}

#[derive(Clone, Copy)]
struct Beginning {
    prefix_number: u8,
    is_escaped: bool,
    opcode: u8,
    /// These two bytes are only that if the opcode has them.
    modrm: u8,
    sib: u8,
}

/// An instruction whose beginning has been seen before.
#[derive(Clone, Copy)]
pub(super) struct Known {
    pub insn: Insn,
    pub field: Field,
    beginning: Beginning,
}

/// The first bytes as a number, with zeros for those that are missing.
#[inline]
pub(super) fn window(bytes: &[u8]) -> u128 {
    match bytes.first_chunk() {
        Some(&all) => u128::from_le_bytes(all),
        None => bytes.iter().rfold(0, |word, &byte| word << 8 | u128::from(byte)),
    }
}

impl Beginning {
    #[inline]
    fn of(word: u64) -> Beginning {
        let prefix_number = PREFIX_NUMBERS[usize::from(word as u8)];
        let word = select_unpredictable(prefix_number > 0, word >> 8, word);
        let is_escaped = word as u8 == 0x0f;
        let [opcode, modrm, sib, ..] = select_unpredictable(is_escaped, word >> 8, word).to_le_bytes();
        Beginning { prefix_number, is_escaped, opcode, modrm, sib }
    }

    fn index(self) -> usize {
        let row = 2 * usize::from(self.prefix_number) + usize::from(self.is_escaped);
        row << 16 | usize::from(self.opcode) << 8 | usize::from(self.modrm)
    }

    /// The bytes up to the end of the opcode.
    fn len(self) -> u8 {
        u8::from(self.prefix_number > 0) + u8::from(self.is_escaped) + 1
    }

    /// Such an operand has a displacement that its ModRM byte does not announce.
    fn lacks_base(self) -> bool {
        u16::from_le_bytes([self.modrm, self.sib]) & 0x07c7 == 0x0504
    }

    /// Whether no later byte bears on the length.
    fn is_decisive(self) -> bool {
        let is_prefix = match self.is_escaped {
            true => matches!(self.opcode, 0x0f | 0x38..=0x3f),
            false => matches!(
                self.opcode,
                0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x62 | 0x64..=0x67 | 0x8f | 0xc4 | 0xc5 | 0xd5 | 0xf0..=0xf3
            ),
        };
        !self.lacks_base() && !is_prefix
    }
}

impl Known {
    /// The bytes of its field.
    #[inline]
    pub fn field_range(&self) -> Range<u8> {
        let Beginning { modrm, .. } = self.beginning;
        let after_opcode = self.beginning.len();
        let start = after_opcode + 1 + u8::from(modrm & 7 == 4);
        let displacement = start..start + select_unpredictable(modrm >> 6 == 1, 1, 4);
        let other = select_unpredictable(self.field == Field::Target, after_opcode..self.insn.len, 0..0);
        select_unpredictable(matches!(self.field, Field::Displacement | Field::Relative), displacement, other)
    }

    pub fn is_lea(&self) -> bool {
        (self.beginning.is_escaped, self.beginning.opcode) == (false, 0x8d)
    }
}

impl Lengths {
    #[inline]
    pub fn get(&self, bytes: &[u8], address: u64) -> Option<Known> {
        let word = window(bytes) as u64;
        let beginning = Beginning::of(word);
        let entry = self.0[beginning.index()].load(Relaxed);
        let (len, (flow, field, size)) = (entry & 0xf, KINDS[usize::from(entry >> 4)]);
        // Which instructions have a target cannot be predicted, so all are treated as if they had one.
        let distance = (word.wrapping_shl(64u32.wrapping_sub(8 * u32::from(len))) as i64)
            .wrapping_shr(64 - 8 * u32::from(size));
        let target =
            select_unpredictable(size > 0, (address + u64::from(len)).wrapping_add_signed(distance), 0);
        let is_known = (1..=bytes.len()).contains(&len.into()) && !beginning.lacks_base();
        is_known.then_some(Known { insn: Insn { address, target, len, flow }, field, beginning })
    }

    /// `bytes` start with `instruction`.
    pub fn learn(&self, bytes: &[u8], instruction: &Instruction, insn: Insn) {
        let beginning = Beginning::of(window(bytes) as u64);
        let is_unusual = instruction.flow_control() == FlowControl::XbeginXabortXend
            || (insn.is_direct() && beginning.prefix_number > 0);
        let (field, size) = match instruction.memory_base() {
            _ if insn.is_direct() => (Field::Target, insn.len - beginning.len()),
            Register::RIP => (Field::Relative, 0),
            Register::None => (Field::None, 0),
            _ if instruction.memory_displ_size() > 0 => (Field::Displacement, 0),
            _ => (Field::None, 0),
        };
        let kind = KINDS.iter().position(|&kind| kind == (insn.flow, field, size));
        if let Some(kind) = kind.filter(|_| beginning.is_decisive() && !is_unusual) {
            self.0[beginning.index()].store((kind as u8) << 4 | insn.len, Relaxed);
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use xxhash_rust::xxh3::xxh3_128;

    use super::super::decode::{classify, decoder};
    use super::*;

    /// Every opcode and ModRM byte after some prefixes, each with several random endings.
    pub fn samples() -> impl Iterator<Item = Vec<u8>> {
        let heads: [&[u8]; 9] = [
            &[],
            &[0x0f],
            &[0x41],
            &[0x4c],
            &[0x48, 0x0f],
            &[0x44, 0x0f],
            &[0x66],
            &[0x66, 0x0f],
            &[0xf3, 0x0f],
        ];
        let beginnings = heads.into_iter().flat_map(|head| (0..=u16::MAX).map(move |rest| (head, rest)));
        beginnings.flat_map(|beginning| [beginning; 3]).zip(0u64..).map(|((head, rest), draw)| {
            [head, &rest.to_le_bytes(), &xxh3_128(&draw.to_le_bytes()).to_le_bytes()].concat()
        })
    }

    #[test]
    fn what_is_learnt_holds_whatever_follows() {
        let (lengths, mut hits) = (Lengths::default(), 0);
        for bytes in samples() {
            let mut decoder = decoder(&bytes, 1 << 40);
            let instruction = decoder.decode();
            let insn = classify(&instruction);
            if let Some(known @ Known { insn: Insn { len, flow, target, .. }, field, .. }) =
                lengths.get(&bytes, 1 << 40)
            {
                assert_eq!((len, flow, target), (insn.len, insn.flow, insn.target), "{bytes:x?}");
                assert_eq!(field == Field::Relative, instruction.is_ip_rel_memory_operand(), "{bytes:x?}");
                assert_eq!(known.is_lea(), instruction.mnemonic() == iced_x86::Mnemonic::Lea, "{bytes:x?}");
                if matches!(field, Field::Displacement | Field::Relative) {
                    let offsets = decoder.get_constant_offsets(&instruction);
                    let start = offsets.displacement_offset() as u8;
                    assert_eq!(
                        known.field_range(),
                        start..start + offsets.displacement_size() as u8,
                        "{bytes:x?}"
                    );
                }
                hits += 1;
            }
            lengths.learn(&bytes, &instruction, insn);
        }
        assert!(hits > 500_000, "{hits}");
    }
}
