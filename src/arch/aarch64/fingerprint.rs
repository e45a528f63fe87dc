//! AArch64 instructions as stale profiles know them, under LLVM's names before it applies aliases.

use crate::arch::{Fingerprint, Forms};

const ALL: u32 = u32::MAX;
const ADDRESS: u32 = 0x9f00_001f;
/// Without the 12-bit immediate, which may be the low half of an address.
const NO_LOW_HALF: u32 = 0xffc0_03ff;

#[rustfmt::skip]
const FORMS: &Forms = &[
    // The bits that tell the group, their value, those that pick the name, those that stay, and the names.
    (0x7c00_0000, 0x1400_0000, 0x8000_0000, 0xfc00_0000, &["b", "bl"]),
    (0xff00_0000, 0x5400_0000, 0, 0xff00_001f, &["b."]),
    (0x7c00_0000, 0x3400_0000, 0x0300_0000, 0xff00_001f, &["cbz", "cbnz", "tbz", "tbnz"]),
    (0xff9f_fc1f, 0xd61f_0000, 0x0060_0000, ALL, &["br", "blr", "ret"]),
    (0x1f00_0000, 0x1000_0000, 0x8000_0000, ADDRESS, &["adr", "adrp"]),
    (0xffc0_0000, 0x9100_0000, 0, NO_LOW_HALF, &["add"]),
    (0x1f80_0000, 0x1100_0000, 0x6000_0000, ALL, &["add", "adds", "sub", "subs"]),
    (0x1f00_0000, 0x0b00_0000, 0x6000_0000, ALL, &["add", "adds", "sub", "subs"]),
    (0x1f80_0000, 0x1200_0000, 0x6000_0000, ALL, &["and", "orr", "eor", "ands"]),
    (0x1f00_0000, 0x0a00_0000, 0x6020_0000, ALL, &["and", "bic", "orr", "orn", "eor", "eon", "ands", "bics"]),
    (0x1f80_0000, 0x1280_0000, 0x6000_0000, ALL, &["movn", "", "movz", "movk"]),
    (0x1f80_0000, 0x1300_0000, 0x6000_0000, ALL, &["sbfm", "bfm", "ubfm"]),
    (0x1f80_0000, 0x1380_0000, 0, ALL, &["extr"]),
    (0x3fe0_0800, 0x1a80_0000, 0x4000_0400, ALL, &["csel", "csinc", "csinv", "csneg"]),
    (0x3fe0_0000, 0x3a40_0000, 0x4000_0000, ALL, &["ccmn", "ccmp"]),
    (0x7fe0_f800, 0x1ac0_0800, 0x0000_0400, ALL, &["udiv", "sdiv"]),
    (0x7fe0_f000, 0x1ac0_2000, 0x0000_0c00, ALL, &["lsl", "lsr", "asr", "ror"]),
    (0x7fff_e000, 0x5ac0_0000, 0x0000_1c00, ALL, &["rbit", "rev16", "rev", "rev", "clz", "cls"]),
    (0x7f00_0000, 0x1b00_0000, 0x00e0_8000, ALL,
        &["madd", "msub", "smaddl", "smsubl", "smulh", "", "", "", "", "", "umaddl", "umsubl", "umulh"]),
    (0x3a00_0000, 0x2800_0000, 0x0040_0000, ALL, &["stp", "ldp"]),
    (0x3b00_0000, 0x1800_0000, 0, 0xff00_001f, &["ldr"]),
    (0x3f00_0000, 0x3900_0000, 0xc0c0_0000, NO_LOW_HALF, ACCESSES),
    (0x3f00_0000, 0x3d00_0000, 0x0040_0000, NO_LOW_HALF, &["str", "ldr"]),
    (0x3f20_0c00, 0x3800_0000, 0xc0c0_0000, ALL, UNSCALED_ACCESSES),
    (0x3f20_0c00, 0x3c00_0000, 0x0040_0000, ALL, &["stur", "ldur"]),
    (0x3f00_0000, 0x3800_0000, 0xc0c0_0000, ALL, ACCESSES),
    (0x3f00_0000, 0x3c00_0000, 0x0040_0000, ALL, &["str", "ldr"]),
    (0x9ff8_0400, 0x0f00_0400, 0, ALL, &["movi"]),
    (0xffff_ff3f, 0xd503_233f, 0x0000_00c0, ALL, &["hint#25", "hint#27", "hint#29", "hint#31"]),
    (0xffff_f01f, 0xd503_201f, 0, ALL, &["hint"]),
    (0xfff0_0000, 0xd530_0000, 0, ALL, &["mrs"]),
];

#[rustfmt::skip]
const ACCESSES: &[&str] = &[
    "strb", "ldrb", "ldrsb", "ldrsb", "strh", "ldrh", "ldrsh", "ldrsh", "str", "ldr", "ldrsw", "", "str", "ldr", "prfm",
];

#[rustfmt::skip]
const UNSCALED_ACCESSES: &[&str] = &[
    "sturb", "ldurb", "ldursb", "ldursb", "sturh", "ldurh", "ldursh", "ldursh", "stur", "ldur", "ldursw", "", "stur", "ldur",
];

pub(super) fn of(word: u32) -> Fingerprint {
    Fingerprint::look_up(FORMS, word)
}
