//! Encoders at the edge of every range. Each form is run by a small interpreter that knows only how single
//! instructions decode, so a wrong bit or a wrong choice of form shows as a wrong destination.

use xxhash_rust::xxh3::xxh3_64;

use super::aarch64::AArch64;
use super::riscv::RiscV;
use super::x86_64::X86_64;
use super::*;

const ORIGIN: u64 = 0x1_0000_0000;

/// Distances on both sides of every power of two up to 2 GiB, and some between.
fn distances(step: i64) -> impl Iterator<Item = i64> {
    let edges = (3..31).flat_map(move |bits| (-14..=14).map(move |nudge| (1i64 << bits) + nudge * step));
    let between =
        (0..2000u64).map(move |n| (xxh3_64(&n.to_le_bytes()) >> (34 + n % 28)) as i64 / step * step);
    edges.chain(between).flat_map(|distance| [distance, -distance])
}

fn site(min_size: usize, scratch: u8) -> Site {
    Site { address: ORIGIN, min_size, scratch: Some(Register(scratch)) }
}

/// What AArch64's `adrp; add` at `address` compute.
fn page_pair(code: &[u8], address: u64) -> u64 {
    let [adrp, add] = [0, 4].map(|at| crate::elf::integer(&code[at..at + 4], false) as u32);
    let pages = sign_extend((field(adrp, 5, 19) << 2 | field(adrp, 29, 2)).into(), 21);
    (address & !0xfff).wrapping_add_signed(pages << 12) + u64::from(field(add, 10, 12))
}

/// Where control leaves `code`, if `holds` says whether the original transfer's condition does.
fn destination(arch: &dyn Arch, code: &[u8], transfer: Transfer, holds: bool) -> u64 {
    let mut address = ORIGIN;
    for step in 0.. {
        let Some(rest) =
            code.get(address.wrapping_sub(ORIGIN) as usize..).filter(|rest| !rest.is_empty() && step < 3)
        else {
            break;
        };
        let (insn, _) = arch.describe(rest, address);
        address = match (insn.flow, transfer) {
            (Flow::Next, _) => return page_pair(rest, address),
            (Flow::Branch, Transfer::Branch(condition)) => {
                let actual = arch.transfer(&rest[..insn.len.into()]);
                assert!(
                    [condition, arch.invert(condition)].map(Transfer::Branch).contains(&actual),
                    "{code:x?}"
                );
                if holds == (actual == transfer) { insn.target } else { insn.end() }
            }
            (Flow::Call, _) => {
                assert_eq!(arch.transfer(rest), transfer);
                insn.target
            }
            _ => insn.target,
        };
    }
    address
}

/// `sizes` gives the longest distance that each form reaches, shortest form first.
fn check(arch: &dyn Arch, transfer: Transfer, scratch: u8, sizes: &[(usize, i64)]) {
    for distance in
        distances(arch.facts().instruction_alignment as i64).filter(|distance| !(0..16).contains(distance))
    {
        let target = ORIGIN.wrapping_add_signed(distance);
        let shortest = arch.encode(transfer, site(0, scratch), target).map(|code| code.len());
        // Forms count from different bytes of themselves, so their limits are only known to a few bytes.
        let allowed = |slack: i64| {
            sizes
                .iter()
                .find(|&&(_, reach)| distance.abs() + slack <= reach)
                .map_or(usize::MAX, |form| form.0)
        };
        assert!(
            (allowed(-12)..=allowed(12)).contains(&shortest.unwrap_or(usize::MAX)),
            "{transfer:?} {distance}: {shortest:?}"
        );

        for &(min_size, _) in sizes {
            let Some(code) = arch.encode(transfer, site(min_size, scratch), target) else { continue };
            assert!(code.len() >= min_size && Some(code.len()) >= shortest);
            assert_eq!(arch.encode(transfer, site(code.len(), scratch), target), Some(code.clone()));
            assert_eq!(
                destination(arch, &code, transfer, true),
                target,
                "{transfer:?} {distance}: {code:x?}"
            );
            if let Transfer::Branch(_) = transfer {
                assert_eq!(
                    destination(arch, &code, transfer, false),
                    ORIGIN + code.len() as u64,
                    "{code:x?}"
                );
            }
        }
    }
}

fn check_branch(arch: &dyn Arch, insn: &[u8], scratch: u8, sizes: &[(usize, i64)]) {
    let Transfer::Branch(condition) = arch.transfer(insn) else { panic!("{insn:x?} is a branch") };
    assert_eq!(arch.invert(arch.invert(condition)), condition);
    check(arch, Transfer::Branch(condition), scratch, sizes);
}

const ANY: i64 = 1 << 31;

#[test]
fn x86_64_transfers_reach_their_targets() {
    let arch = X86_64::default();
    check(&arch, Transfer::Jump, 0, &[(2, 128), (5, ANY)]);
    check(&arch, Transfer::Call(Register(0)), 0, &[(5, ANY)]);
    for opcode in 0x70..0x80 {
        check_branch(&arch, &[opcode, 0], 0, &[(2, 128), (6, ANY)]);
        assert_eq!(arch.transfer(&[0x0f, opcode + 0x10, 1, 2, 3, 4]), arch.transfer(&[opcode, 0]));
    }
    for opcode in 0xe0..=0xe3 {
        check_branch(&arch, &[opcode, 0], 0, &[(2, 128), (9, ANY)]);
    }
}

#[test]
fn aarch64_transfers_reach_their_targets() {
    let arch = AArch64::new(true, false);
    check(&arch, Transfer::Jump, 16, &[(4, 1 << 27), (12, ANY)]);
    check(&arch, Transfer::Call(Register(30)), 16, &[(4, 1 << 27)]);
    // `b.ne`, `cbz x3` and `tbnz x5, #40`.
    for (word, reach) in [(0x5400_0001u32, 1 << 20), (0xb400_0003, 1 << 20), (0xb740_0005, 1 << 15)] {
        check_branch(&arch, &word.to_le_bytes(), 17, &[(4, reach), (8, 1 << 27), (16, ANY)]);
    }
    assert_eq!(arch.encode(Transfer::Jump, Site::at(ORIGIN), ORIGIN + (1 << 27)), None);
    assert!(arch.encode(Transfer::Jump, Site::at(ORIGIN), ORIGIN - (1 << 27)).is_some());
    assert_eq!(AArch64::new(true, true).encode(Transfer::UnmarkedJump, site(0, 16), 0x1000), None);
}

#[test]
fn riscv_transfers_reach_their_targets() {
    let (with_c, without_c) = (RiscV::new(true), RiscV::new(false));
    check(&with_c, Transfer::Jump, 6, &[(2, 1 << 11), (4, 1 << 20), (8, ANY)]);
    check(&without_c, Transfer::Jump, 28, &[(4, 1 << 20), (8, ANY)]);
    for link in [1, 5] {
        check(&with_c, Transfer::Call(Register(link)), 0, &[(4, 1 << 20), (8, ANY)]);
    }
    // `beqz a0` has a compressed form, and `bltu a0, t2` has none.
    let (tests_zero, compares) = (0x0005_0063u32.to_le_bytes(), 0x0075_6063u32.to_le_bytes());
    check_branch(&with_c, &tests_zero, 6, &[(2, 1 << 8), (4, 1 << 12), (6, 1 << 20), (10, ANY)]);
    check_branch(&with_c, &compares, 6, &[(4, 1 << 12), (8, 1 << 20), (12, ANY)]);
    check_branch(&without_c, &tests_zero, 6, &[(4, 1 << 12), (8, 1 << 20), (12, ANY)]);
    assert_eq!(with_c.encode(Transfer::Jump, Site::at(ORIGIN), ORIGIN + (1 << 20)), None);
}

/// The edges above are checked through hotlink's own decoders, so these tie both to an assembler's output.
#[test]
fn extreme_encodings_are_the_assemblers() {
    let (aarch64, riscv) = (AArch64::new(false, false), RiscV::new(true));
    let beqz = riscv.transfer(&0x0005_0063u32.to_le_bytes());
    let tbnz = aarch64.transfer(&0xb740_0005u32.to_le_bytes());
    let cases: [(&dyn Arch, Transfer, i64, u64); 9] = [
        (&riscv, Transfer::Jump, 2046, 0xaffd),
        (&riscv, Transfer::Jump, -2048, 0xb001),
        (&riscv, Transfer::Jump, -(1 << 20), 0x8000_006f),
        (&riscv, Transfer::Jump, (1 << 20) - 2, 0x7fff_f06f),
        (&riscv, beqz, 254, 0xcd7d),
        (&riscv, beqz, 4094, 0x7e05_0fe3),
        (&riscv, Transfer::Call(Register(1)), (1 << 20) + 0x800, 0x8000_80e7_0010_1097),
        (&aarch64, tbnz, -(1 << 15), 0xb744_0005),
        (&aarch64, Transfer::Call(Register(30)), (1 << 27) - 4, 0x95ff_ffff),
    ];
    for (arch, transfer, distance, expected) in cases {
        let code = arch.encode(transfer, Site::at(ORIGIN), ORIGIN.wrapping_add_signed(distance)).unwrap();
        assert_eq!(crate::elf::integer(&code, false), expected, "{transfer:?} {distance}");
    }
}

fn operand(anchor: u64) -> Operand {
    Operand::new(&Insn { address: anchor, target: 0, len: 4, flow: Flow::Next }, Usage::Whole, anchor, 0)
}

#[test]
fn aarch64_addresses_widen_past_one_mebibyte() {
    let arch = AArch64::new(false, false);
    for distance in distances(4) {
        let target = ORIGIN.wrapping_add_signed(distance);
        // `adr x3` and `ldr d2`, each with the length of its long form.
        for (word, long) in [(0x1000_0003u32, 8), (0x5c00_0002, 12)] {
            let code =
                arch.relocate(&word.to_le_bytes(), &operand(ORIGIN), site(4, 9), ORIGIN, target).unwrap();
            let first = crate::elf::integer(&code[..4], false) as u32;
            if (-(1 << 20)..1 << 20).contains(&distance) {
                assert_eq!((code.len(), sign_extend(field(first, 5, 19).into(), 19) * 4), (4, distance));
            } else {
                assert_eq!((code.len(), page_pair(&code, ORIGIN)), (long, target));
            }
        }
    }
}

#[test]
fn riscv_halves_add_up_to_the_distance() {
    let arch = RiscV::new(true);
    for distance in distances(1) {
        // The user lies elsewhere than its `auipc`, and may be a load or a store.
        let half = |word: u32, address| {
            let code = arch.relocate(
                &word.to_le_bytes(),
                &operand(ORIGIN),
                Site::at(address),
                ORIGIN,
                ORIGIN.wrapping_add_signed(distance),
            );
            crate::elf::integer(&code.unwrap(), true) as i64
        };
        let (upper, load, store) =
            (half(0x0000_0297, ORIGIN), half(0x0002_b303, 0x1234), half(0x00a2_b023, ORIGIN + 64));
        assert_eq!((upper & !0xfff) + (load >> 20), distance);
        assert_eq!(store >> 25 << 5 | store >> 7 & 31, load >> 20);
    }
}

/// Vector registers have their fields in the same places, so a class that is mistaken for another renames those.
#[test]
fn aarch64_renames_the_integer_registers_that_capstone_sees() {
    use capstone::arch::{BuildsCapstone, arm64};
    let (arch, mut renamed) = (AArch64::new(false, false), 0);
    let capstone = capstone::Capstone::new().arm64().mode(arm64::ArchMode::Arm).build().unwrap();
    let text = |code: &[u8]| Some(capstone.disasm_all(code, 0).ok()?.first()?.op_str()?.to_owned());
    let swap = |Register(number)| Register(if number < 28 { number ^ 1 } else { number });
    let named = regex::Regex::new(r"\b([wx])(\d+)\b").unwrap();
    for code in (0..300_000u64).map(|n| (xxh3_64(&n.to_le_bytes()) as u32).to_le_bytes()) {
        let Some((new, old)) = arch.rename(&code, &swap).zip(text(&code)) else { continue };
        let effects = arch.describe(&code, 0).1;
        let expected = named.replace_all(&old, |name: &regex::Captures| {
            let register = Register(name[2].parse().unwrap());
            assert!((effects.reads | effects.clobbers).contains(register), "{code:x?}: {old}");
            format!("{}{}", &name[1], swap(register).0)
        });
        assert_eq!(text(&new).as_deref(), Some(&*expected), "{code:x?}");
        renamed += usize::from(expected != old);
    }
    assert!(renamed > 30_000, "{renamed}");
}
