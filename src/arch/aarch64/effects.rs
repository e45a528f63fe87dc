//! Register effects of AArch64 instructions.
//!
//! The classes that compilers use for integer code are decoded. For the rest, any field that can name an
//! integer register is taken to be read.

use super::{BR, LR, PACIASP, SP};
use crate::arch::{Effects, Memory, Op, Register, Registers, Traffic, Width, field};

struct Fields {
    word: u32,
    d: u32,
    n: u32,
    a: u32,
    m: u32,
}

fn register(number: u32) -> Register {
    Register(number as u8)
}

fn set<const N: usize>(numbers: [u32; N]) -> Registers {
    Registers::of(&numbers)
}

/// `dup`, `ins`, `smov` and `umov`, but for the `ins` between two vectors.
pub(super) fn is_lane_copy(word: u32) -> bool {
    word & 0xbfe0_8400 == 0x0e00_0400
}

pub(super) fn of(word: u32) -> Effects {
    let [d, n, a, m] = [0, 5, 10, 16].map(|start| field(word, start, 5));
    let fields = Fields { word, d, n, a, m };
    let effects = match field(word, 25, 4) {
        0b1000 | 0b1001 => fields.immediate_arithmetic(),
        0b1010 | 0b1011 => fields.branch_or_system(),
        0b0100 | 0b0110 | 0b1100 | 0b1110 => fields.load_or_store(),
        0b0101 | 0b1101 => fields.register_arithmetic(),
        0b0111 | 0b1111 => fields.floating_point(),
        // SVE and SME, which also index through x8 to x15.
        _ => {
            Effects::new(Op::Other, set([d, n, m]) | Registers(0xff00), Registers::NONE).clobbering(set([d]))
        }
    };
    let zero = if fields.may_name_stack_pointer() { Registers::NONE } else { set([SP]) };
    Effects {
        reads: effects.reads - zero,
        writes: effects.writes - set([SP]),
        clobbers: effects.clobbers - zero,
        ..effects
    }
}

impl Fields {
    fn bit(&self, index: u32) -> bool {
        field(self.word, index, 1) == 1
    }

    /// Elsewhere, number 31 is the zero register.
    fn may_name_stack_pointer(&self) -> bool {
        let Fields { word, d, n, .. } = *self;
        match field(word, 25, 4) {
            0b1000 | 0b1001 => match field(word, 23, 3) {
                2 | 3 => n == SP || (d == SP && !self.bit(29)),
                4 => d == SP && field(word, 29, 2) != 3,
                _ => false,
            },
            // Branches name no stack pointer; system instructions may.
            0b1010 | 0b1011 => word >> 24 == 0xd5 || word >> 24 == 0xd7,
            0b0100 | 0b0110 | 0b1100 | 0b1110 => n == SP || word >> 24 == 0xd9,
            // Additions of an extended register, and the operations on pointer tags and signatures.
            0b0101 | 0b1101 => word & 0x1f20_0000 == 0x0b20_0000 || field(word, 21, 8) == 0b1101_0110,
            0b0111 | 0b1111 => false,
            _ => true,
        }
    }

    fn writing(&self, op: Op, reads: Registers) -> Effects {
        Effects::new(op, reads, set([self.d]))
    }

    fn immediate_arithmetic(&self) -> Effects {
        let Fields { word, d, n, m, .. } = *self;
        let (to, from) = (register(d), register(n));
        match field(word, 23, 3) {
            0 | 1 => self.writing(Op::Constant { to }, Registers::NONE),
            2 if self.bit(31) && !self.bit(29) => self.writing(Op::AddImmediate { to, from }, set([n])),
            5 if field(word, 29, 2) == 3 => self.writing(Op::Other, set([d])),
            5 => self.writing(Op::Other, Registers::NONE),
            6 if word & 0xffff_0000 == 0x9340_0000 && matches!(field(word, 10, 6), 7 | 15 | 31) => {
                let width = Width { bytes: (field(word, 10, 6) as u8 + 1) / 8, signed: true };
                self.writing(Op::Move { to, from, width }, set([n]))
            }
            6 if field(word, 29, 2) == 1 => self.writing(Op::Other, set([n, d])),
            7 => self.writing(Op::Other, set([n, m])),
            _ => self.writing(Op::Other, set([n])),
        }
    }

    fn register_arithmetic(&self) -> Effects {
        let Fields { word, d, n, a, m } = *self;
        let (to, left, right) = (register(d), register(n), register(m));
        let op = if word & 0xffe0_ffe0 == 0xaa00_03e0 {
            Op::Move { to, from: right, width: Width::WORD }
        } else if word & 0xffe0_0000 == 0x8b00_0000 {
            Op::Add { to, left, right, width: Width::WORD, shift: field(word, 10, 6) as u8 }
        } else if word & 0xffe0_0000 == 0x8b20_0000 {
            let width = Width { bytes: 1 << field(word, 13, 2), signed: self.bit(15) };
            Op::Add { to, left, right, width, shift: field(word, 10, 3) as u8 }
        } else if word & 0xffe0_0c00 == 0x9a80_0000 {
            Op::Fetch
        } else {
            Op::Other
        };
        match (self.bit(28), field(word, 21, 4)) {
            (false, _) | (true, 0b0100) => self.writing(op, set([n, m])),
            (true, 0b1000..) => self.writing(op, set([n, m, a])),
            (true, 0b0010) => Effects::new(op, set([n, m]), Registers::NONE),
            _ => Effects::new(op, set([d, n, m]), Registers::NONE).clobbering(set([d])),
        }
    }

    fn branch_or_system(&self) -> Effects {
        let Fields { word, d, n, .. } = *self;
        let reading = |reads| Effects::new(Op::Other, reads, Registers::NONE);
        let call = |reads| Effects::new(Op::Fetch, reads, set([LR])).clobbering(set([0, 1]));
        match word >> 24 {
            0x94..=0x97 => call(Registers::NONE),
            0x14..=0x17 | 0x54 => reading(Registers::NONE),
            0xd6 | 0xd7 if field(word, 21, 3) == 1 => call(set([n, d])),
            0xd6 if word & !(31 << 5) == BR => {
                Effects::new(Op::JumpTo(register(n)), set([n]), Registers::NONE)
            }
            0xd6 | 0xd7 => Effects::new(Op::JumpTo(register(n)), set([n, d, LR]), Registers::NONE),
            // `svc`, with its arguments.
            0xd4 => Effects::new(Op::Fetch, Registers(0x1ff), Registers::NONE).clobbering(set([0])),
            // Hints. Those below `paciaz` include pointer authentication of x17 with x16.
            0xd5 if word & 0xffff_f01f == 0xd503_201f => match field(word, 5, 7) {
                8..=15 | 40 => reading(set([16, 17])),
                7 => reading(set([LR])),
                hint if hint >> 3 == field(PACIASP, 8, 4) => reading(set([LR, SP])),
                _ => reading(Registers::NONE),
            },
            // The guarded control stack grows with each call, as the other does on x86-64.
            0xd5 if word & 0xffdf_ffe0 == 0xd51b_2520 || word & 0xffdf_ff00 == 0xd50b_7700 => {
                Effects::new(Op::Fetch, set([d, SP]), Registers::NONE).clobbering(set([d]))
            }
            0xd5 => Effects::new(Op::Fetch, set([d, (d + 1) % 32]), Registers::NONE).clobbering(set([d])),
            0x34..=0x37 | 0xb4..=0xb7 => reading(set([d])),
            _ => reading(Registers::ALL),
        }
    }

    fn load_or_store(&self) -> Effects {
        let Fields { word, d, n, a, m } = *self;
        let is_vector = self.bit(26);
        let base_if = |writes_back: bool| if writes_back { set([n]) } else { Registers::NONE };
        match field(word, 28, 2) {
            0b01 if !self.bit(24) && !is_vector && field(word, 30, 2) < 3 => {
                self.writing(Op::Fetch, Registers::NONE)
            }
            0b01 if !self.bit(24) => Effects::default(),
            0b10 => {
                let (reads, writes) = match (is_vector, self.bit(22)) {
                    (true, _) => (set([n]), Registers::NONE),
                    (false, true) => (set([n]), set([d, a])),
                    (false, false) => (set([n, d, a]), Registers::NONE),
                };
                let at = Memory {
                    base: Some(register(n)),
                    index: None,
                    offset: 8 * crate::arch::sign_extend(field(word, 15, 7).into(), 7),
                };
                let is_plain = !is_vector && field(word, 30, 2) == 2 && !self.bit(23);
                let op = if is_plain {
                    Op::Pair { registers: [d, a].map(register), at, is_load: self.bit(22) }
                } else {
                    Op::Fetch
                };
                Effects::new(op, reads, writes).clobbering(base_if(self.bit(23)))
            }
            0b11 if self.bit(24) => {
                let offset = i64::from(field(word, 10, 12)) << field(word, 30, 2);
                self.single(Memory { base: Some(register(n)), index: None, offset })
            }
            0b11 if !self.bit(21) => {
                let offset = crate::arch::sign_extend(field(word, 12, 9).into(), 9);
                self.single(Memory { base: Some(register(n)), index: None, offset })
                    .clobbering(base_if(self.bit(10)))
            }
            0b11 if field(word, 10, 2) == 2 => {
                self.single(Memory { base: Some(register(n)), index: Some(register(m)), offset: 0 })
            }
            0b00 if is_vector => {
                Effects::new(Op::Other, set([n, m]), Registers::NONE).clobbering(base_if(self.bit(23)))
            }
            // Atomics and the like. The 64-byte forms take eight registers from `d` on.
            _ => {
                let many =
                    if word & 0xffe0_8c00 == 0xf820_8000 { Registers(0xff << d) } else { Registers::NONE };
                let reads = set([d, (d + 1) % 32, n, a, m, (m + 1) % 32]) | many;
                Effects::new(Op::Fetch, reads, Registers::NONE).clobbering(set([d, m]))
            }
        }
    }

    /// A load, store or prefetch of one register.
    fn single(&self, memory: Memory) -> Effects {
        let reads = set([self.n]) | memory.index.map_or(Registers::NONE, Registers::from);
        let (size, opcode) = (field(self.word, 30, 2), field(self.word, 22, 2));
        match (size, opcode) {
            _ if self.bit(26) => Effects::new(Op::Other, reads, Registers::NONE),
            (3, 0) => Effects::new(
                Op::Store { from: register(self.d), to: memory },
                reads | set([self.d]),
                Registers::NONE,
            ),
            (_, 0) | (3, 2..) => Effects::new(Op::Other, reads | set([self.d]), Registers::NONE),
            _ => {
                let width = Width { bytes: 1 << size, signed: opcode >= 2 };
                self.writing(Op::Load { to: register(self.d), from: memory, width }, reads)
            }
        }
    }

    fn floating_point(&self) -> Effects {
        let converts = self.word & 0x5f20_fc00 == 0x1e20_0000 || self.word & 0x5f20_0000 == 0x1e00_0000;
        let copies = is_lane_copy(self.word);
        let to_integer = (converts && !matches!(field(self.word, 16, 3), 2 | 3 | 7))
            || (copies && matches!(field(self.word, 11, 4), 5 | 7));
        let reads = if converts || copies { set([self.n]) } else { Registers::NONE };
        Effects::new(Op::Fetch, reads, Registers::NONE).clobbering(if to_integer {
            set([self.d])
        } else {
            Registers::NONE
        })
    }
}

/// A return address arrives in a register here, so the steps of the stack pointer are of no interest.
pub(super) fn traffic(word: u32) -> Traffic {
    let is_load = word & 0x0a40_0000 == 0x0840_0000 && word & 0x3b00_0000 != 0x1800_0000;
    let reads = match of(word).op {
        Op::Load { from, .. } | Op::Pair { at: from, is_load: true, .. } => Some(from),
        _ => is_load.then(|| Memory { base: Some(register(field(word, 5, 5))), ..Memory::default() }),
    };
    Traffic { reads, stack_step: 0 }
}
