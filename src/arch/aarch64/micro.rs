//! The runtime's operations on AArch64.

use object::elf;

use super::encode::{ADD_IMMEDIATE, adrp, load_address};
use super::{AArch64, BTI_C, RET, SP, word};
use crate::arch::micro::{Assemble, CounterForm, Machine, Micro, Relation, Size, Syscall};
use crate::arch::{Bytes, Condition, Register, Registers, Site, concat, field, words};

const LOAD: u32 = 0xf940_0000;
const STORE: u32 = 0xf900_0000;
const SUBTRACT_IMMEDIATE: u32 = 0xd100_0000;
const UBFM: u32 = 0xd340_0000;
const SYSCALL_NUMBER: Register = Register(8);
const FLAGS_KEEPER: u32 = 14;

/// x0 to x17.
pub(super) const GENERAL_SCRATCH: Registers = Registers(0x3_ffff);

static MACHINE: Machine = Machine {
    stack_pointer: Register(SP as u8),
    red_zone: 0,
    arguments: [Register(0), Register(1), Register(2), Register(3), Register(4), Register(5)],
    syscall_clobbers: Registers::of(&[SYSCALL_NUMBER.0 as u32]),
    flags_keeper: Registers::of(&[FLAGS_KEEPER]),
    counter_candidates: GENERAL_SCRATCH,
    relative_relocation: elf::R_AARCH64_RELATIVE,
};

fn op(opcode: u32, Register(d): Register, Register(n): Register) -> u32 {
    opcode | u32::from(n) << 5 | u32::from(d)
}

fn op3(opcode: u32, d: Register, n: Register, Register(m): Register) -> u32 {
    op(opcode, d, n) | u32::from(m) << 16
}

fn access(opcode: u32, value: Register, base: Register, offset: u32, size: Size) -> u32 {
    match size {
        Size::Byte => op(opcode & 0x3fff_ffff, value, base) | offset << 10,
        Size::Word => op(opcode, value, base) | (offset / 8) << 10,
    }
}

/// `movz` or `movn`, then `movk`.
fn constant(to: Register, value: i32) -> Bytes {
    let (opcode, low) = if value < 0 { (0x9280_0000, !value) } else { (0xd280_0000, value) };
    let first = opcode | field(low as u32, 0, 16) << 5 | u32::from(to.0);
    if low >> 16 == 0 {
        words([first])
    } else {
        words([first, 0xf2a0_0000 | field(value as u32, 16, 16) << 5 | u32::from(to.0)])
    }
}

/// The atomic form is an exclusive loop, which cores without LSE have too.
fn increment(at: Register, offset: u32, value: Register, status: Option<Register>) -> Bytes {
    let add = op(ADD_IMMEDIATE | 1 << 10, value, value);
    match status {
        None => words([
            access(LOAD, value, at, offset, Size::Word),
            add,
            access(STORE, value, at, offset, Size::Word),
        ]),
        Some(status) => {
            let retry = 0x3500_0000 | field(-3i32 as u32, 0, 19) << 5 | u32::from(status.0);
            words([op(0xc85f_7c00, value, at), add, op3(0xc800_7c00, value, at, status), retry])
        }
    }
}

/// A second `adrp` could trip erratum 843419, so the clock's page is found by its distance.
fn rank(at: Register, value: Register, site: Site, clock: u64, rank: u64) -> Option<Bytes> {
    let step = |opcode| words([op(opcode | 1 << 22, at, at) | (((rank >> 12) - (clock >> 12)) as u32) << 10]);
    let reach = |opcode| access(opcode, value, at, rank as u32 & 0xfff, Size::Word);
    let skip_if_set = 0xb500_0000 | 7 << 5 | u32::from(value.0);
    let test = words([adrp(at.0.into(), site, rank)?, reach(LOAD), skip_if_set]);
    let tick = increment(at, clock as u32 & 0xfff, value, None);
    [test, step(SUBTRACT_IMMEDIATE), tick, step(ADD_IMMEDIATE), words([reach(STORE)])]
        .into_iter()
        .reduce(concat)
}

impl Assemble for AArch64 {
    fn machine(&self) -> &Machine {
        &MACHINE
    }

    fn assemble(&self, micro: Micro, address: u64, target: u64) -> Option<Bytes> {
        let site = Site::at(address);
        let single = match micro {
            Micro::Constant(to, value) => return Some(constant(to, value)),
            Micro::Address(to) => return load_address(to.0.into(), site, target),
            Micro::Count { scratch, is_atomic } => {
                let mut scratch = scratch.iter();
                let (at, value) = (scratch.next()?, scratch.next()?);
                return Some(match is_atomic {
                    true => concat(
                        load_address(at.0.into(), site, target)?,
                        increment(at, 0, value, Some(scratch.next()?)),
                    ),
                    false => concat(
                        words([adrp(at.0.into(), site, target)?]),
                        increment(at, target as u32 & 0xfff, value, None),
                    ),
                });
            }
            Micro::TestRank { .. } => return None,
            Micro::Rank { scratch, distance } => {
                let mut scratch = scratch.iter();
                return rank(scratch.next()?, scratch.next()?, site, target, target + u64::from(distance));
            }
            Micro::Increment { at, scratch: [value, status], is_atomic } => {
                return Some(increment(at, 0, value, is_atomic.then_some(status)));
            }
            Micro::Syscall(call) => {
                return Some(concat(constant(SYSCALL_NUMBER, call.generic_number()), words([0xd400_0001])));
            }
            Micro::Copy { to, from } => op(ADD_IMMEDIATE, to, from),
            Micro::AddImmediate(to, value) => {
                op(if value < 0 { SUBTRACT_IMMEDIATE } else { ADD_IMMEDIATE }, to, to)
                    | u32::from(value.unsigned_abs()) << 10
            }
            Micro::Load { to, base, offset, size } => access(LOAD, to, base, offset.into(), size),
            Micro::Store { from, base, offset, size } => access(STORE, from, base, offset.into(), size),
            Micro::Add(to, from) => op3(0x8b00_0000, to, to, from),
            Micro::Subtract(to, from) => op3(0xcb00_0000, to, to, from),
            Micro::Multiply(to, from) => op3(0x9b00_7c00, to, to, from),
            Micro::ShiftLeft(to, count) => {
                op(UBFM, to, to) | u32::from((64 - count) % 64) << 16 | u32::from(63 - count) << 10
            }
            Micro::ShiftRight(to, count) => op(UBFM, to, to) | u32::from(count) << 16 | 63 << 10,
            Micro::Enter => BTI_C,
            Micro::Return => RET,
            Micro::SaveFlags => 0xd53b_4200 | FLAGS_KEEPER,
            Micro::RestoreFlags => 0xd51b_4200 | FLAGS_KEEPER,
        };
        Some(words([single]))
    }

    fn compare(&self, left: Register, relation: Relation, right: Register) -> (Bytes, Condition) {
        let code = match relation {
            Relation::Equal => 0x0,
            Relation::NotEqual => 0x1,
            Relation::NotLess => 0xa,
            Relation::Less => 0xb,
        };
        (words([op3(0xeb00_0000, Register(31), left, right)]), Condition(0x5400_0000 | code))
    }

    /// A `movz` of either width, to any register.
    fn names_syscall(&self, insn: &[u8], call: Syscall) -> bool {
        word(insn) & 0x7fff_ffe0 == 0x5280_0000 | (call.generic_number() as u32) << 5
    }

    fn counter_form(&self, dead: Registers, is_atomic: bool) -> CounterForm {
        CounterForm::choose(2 + usize::from(is_atomic), GENERAL_SCRATCH, dead)
    }

    fn capture_target(&self, insn: &[u8], to: Register, _depth: u16) -> Option<Bytes> {
        Some(words([op(ADD_IMMEDIATE, to, Register(field(word(insn), 5, 5) as u8))]))
    }
}
