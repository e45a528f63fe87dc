//! RISC-V instructions as stale profiles know them, under LLVM's names before it applies aliases.

use super::format;
use crate::arch::{Fingerprint, Forms};
use crate::elf::integer;

const ALL: u32 = u32::MAX;
const FUNCT3: u32 = 0x7000;
/// These leave out an immediate that may be part of an address.
const NO_I: u32 = 0x000f_ffff;
const NO_S: u32 = 0x01ff_f07f;
const NO_U: u32 = 0x0000_0fff;

#[rustfmt::skip]
const FORMS: &Forms = &[
    // The bits that tell the group, their value, those that pick the name, those that stay, and the names.
    (0x0003, 0x0000, 0xe000, ALL, &["c.addi4spn", "c.fld", "c.lw", "c.ld", "", "c.fsd", "c.sw", "c.sd"]),
    (0xef83, 0x6101, 0, ALL, &["c.addi16sp"]),
    (0x8003, 0x0001, 0x6000, ALL, &["c.addi", "c.addiw", "c.li", "c.lui"]),
    (0xec03, 0x8c01, 0x1060, ALL, &["c.sub", "c.xor", "c.or", "c.and", "c.subw", "c.addw"]),
    (0xe003, 0x8001, 0x0c00, ALL, &["c.srli", "c.srai", "c.andi"]),
    (0x0003, 0x0001, 0x6000, 0xe003, &["", "c.j", "c.beqz", "c.bnez"]),
    (0xe07f, 0x8002, 0x1000, ALL, &["c.jr", "c.jalr"]),
    (0xe003, 0x8002, 0x1000, ALL, &["c.mv", "c.add"]),
    (0x0003, 0x0002, 0xe000, ALL, &["c.slli", "c.fldsp", "c.lwsp", "c.ldsp", "", "c.fsdsp", "c.swsp", "c.sdsp"]),
    (0x007f, 0x0003, FUNCT3, NO_I, &["lb", "lh", "lw", "ld", "lbu", "lhu", "lwu"]),
    (0x007f, 0x0023, FUNCT3, NO_S, &["sb", "sh", "sw", "sd"]),
    (0x007f, 0x0007, FUNCT3, NO_I, &["", "flh", "flw", "fld"]),
    (0x007f, 0x0027, FUNCT3, NO_S, &["", "fsh", "fsw", "fsd"]),
    (0x707f, 0x0013, 0, NO_I, &["addi"]),
    (0x4000_7077, 0x4000_5013, 0x0008, ALL, &["srai", "sraiw"]),
    (0x007f, 0x0013, FUNCT3, ALL, &["", "slli", "slti", "sltiu", "xori", "srli", "ori", "andi"]),
    (0x007f, 0x001b, FUNCT3, ALL, &["addiw", "slliw", "", "", "", "srliw"]),
    (0xfe00_007f, 0x0000_0033, FUNCT3, ALL, &["add", "sll", "slt", "sltu", "xor", "srl", "or", "and"]),
    (0xfe00_007f, 0x0000_003b, FUNCT3, ALL, &["addw", "sllw", "", "", "", "srlw"]),
    (0xfe00_007f, 0x0200_0033, FUNCT3, ALL, &["mul", "mulh", "mulhsu", "mulhu", "div", "divu", "rem", "remu"]),
    (0xfe00_007f, 0x0200_003b, FUNCT3, ALL, &["mulw", "", "", "", "divw", "divuw", "remw", "remuw"]),
    (0xfe00_0077, 0x4000_0033, 0x1008, ALL, &["sub", "subw", "sra", "sraw"]),
    (0x005f, 0x0017, 0x0020, NO_U, &["auipc", "lui"]),
    (0x007f, 0x0063, FUNCT3, NO_S, &["beq", "bne", "", "", "blt", "bge", "bltu", "bgeu"]),
    (0x007f, 0x006f, 0, NO_U, &["jal"]),
    (0x007f, 0x0067, 0, NO_I, &["jalr"]),
    (0x707f, 0x000f, 0, ALL, &["fence"]),
];

pub(super) fn of(bytes: &[u8]) -> Fingerprint {
    let word = bytes.get(..format::length(bytes).into()).map_or(0, |insn| integer(insn, false));
    Fingerprint::look_up(FORMS, word as u32)
}
