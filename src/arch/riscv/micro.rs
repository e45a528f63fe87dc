//! The runtime's operations on RISC-V. None is compressed, so they suit every target.

use object::elf;

use super::encode::{relative_pair, relocate};
use super::format::{
    AMO, B_OFFSET, BRANCH, I_IMMEDIATE, JALR, LOAD, LUI, OP, OP_IMM, OP_IMM_32, SYSTEM, Word,
};
use super::{RA, RiscV, SP, ZERO};
use crate::arch::micro::{Assemble, CounterForm, Machine, Micro, Relation, Size, Syscall};
use crate::arch::{Bytes, Condition, Register, Registers, Site, concat, fits, words};

const SYSCALL_NUMBER: Register = Register(17);

/// The temporaries and the arguments.
pub(super) const GENERAL_SCRATCH: Registers = Registers(0xf003_fce0);

static MACHINE: Machine = Machine {
    stack_pointer: Register(SP as u8),
    red_zone: 0,
    arguments: [Register(10), Register(11), Register(12), Register(13), Register(14), Register(15)],
    syscall_clobbers: Registers::of(&[SYSCALL_NUMBER.0 as u32]),
    flags_keeper: Registers::NONE,
    counter_candidates: GENERAL_SCRATCH,
    relative_relocation: elf::R_RISCV_RELATIVE,
};

fn immediate(opcode: u32, funct3: u32, to: Register, from: Register, value: i64) -> Word {
    Word::i_type(opcode, funct3, to.0.into(), from.0.into(), value)
}

fn add_immediate(to: Register, from: Register, value: i64) -> Word {
    immediate(OP_IMM, 0, to, from, value)
}

fn arithmetic(funct7: u32, to: Register, from: Register) -> Word {
    Word(Word::r_type(OP, 0, to.0.into(), to.0.into(), from.0.into()).0 | funct7 << 25)
}

fn constant(to: Register, value: i32) -> Bytes {
    match fits(value.into(), 12) {
        true => words([add_immediate(to, Register(0), value.into()).0]),
        false => words([
            LUI | u32::from(to.0) << 7 | value.wrapping_add(0x800) as u32 & !0xfff,
            immediate(OP_IMM_32, 0, to, to, value.into()).0,
        ]),
    }
}

fn atomic_increment(at: Register, value: Register) -> Bytes {
    concat(constant(value, 1), words([Word::r_type(AMO, 3, ZERO, at.0.into(), value.0.into()).0]))
}

fn increment(at: Register, value: Register) -> [Word; 3] {
    [
        immediate(LOAD, 3, value, at, 0),
        add_immediate(value, value, 1),
        Word::store(3, at.0.into(), value.0.into(), 0),
    ]
}

fn count(at: Register, value: Register, site: Site, target: u64) -> Option<Bytes> {
    let [load, add, store] = increment(at, value);
    let code = concat(relative_pair(at.0.into(), load, site, target)?, words([add.0]));
    Some(concat(code, relocate(store, site.distance_to(target))?))
}

fn rank(at: Register, value: Register, site: Site, clock: u64, rank: u64) -> Option<Bytes> {
    let [load, _, store] = increment(at, value);
    let reach = |access, offset| relative_pair(at.0.into(), access, site.after(offset), rank);
    let skip_if_set = Word::r_type(BRANCH, 1, 0, value.0.into(), ZERO).with(B_OFFSET, 28);
    let tick = count(at, value, site.after(12), clock)?;
    [reach(load, 0)?, words([skip_if_set.0]), tick, reach(store, 28)?].into_iter().reduce(concat)
}

impl Assemble for RiscV {
    fn machine(&self) -> &Machine {
        &MACHINE
    }

    fn assemble(&self, micro: Micro, address: u64, target: u64) -> Option<Bytes> {
        let site = Site::at(address);
        let load_address = |to: Register| relative_pair(to.0.into(), add_immediate(to, to, 0), site, target);
        let single = match micro {
            Micro::Constant(to, value) => return Some(constant(to, value)),
            Micro::Address(to) => return load_address(to),
            Micro::Count { scratch, is_atomic } => {
                let mut scratch = scratch.iter();
                let (at, value) = (scratch.next()?, scratch.next()?);
                if is_atomic {
                    return Some(concat(load_address(at)?, atomic_increment(at, value)));
                }
                return count(at, value, site, target);
            }
            Micro::TestRank { .. } => return None,
            Micro::Rank { scratch, distance } => {
                let mut scratch = scratch.iter();
                return rank(scratch.next()?, scratch.next()?, site, target, target + u64::from(distance));
            }
            Micro::Increment { at, scratch: [value, _], is_atomic } => {
                return Some(if is_atomic {
                    atomic_increment(at, value)
                } else {
                    words(increment(at, value).map(|word| word.0))
                });
            }
            Micro::Syscall(call) => {
                return Some(concat(constant(SYSCALL_NUMBER, call.generic_number()), words([SYSTEM])));
            }
            Micro::SaveFlags | Micro::RestoreFlags | Micro::Enter => return Some(Bytes::new()),
            Micro::Return => Word::i_type(JALR, 0, ZERO, RA, 0),
            Micro::Copy { to, from } => add_immediate(to, from, 0),
            Micro::AddImmediate(to, value) => add_immediate(to, to, value.into()),
            Micro::Load { to, base, offset, size } => {
                immediate(LOAD, if size == Size::Byte { 4 } else { 3 }, to, base, offset.into())
            }
            Micro::Store { from, base, offset, size } => Word::store(
                if size == Size::Byte { 0 } else { 3 },
                base.0.into(),
                from.0.into(),
                offset.into(),
            ),
            Micro::Add(to, from) => arithmetic(0, to, from),
            Micro::Subtract(to, from) => arithmetic(0x20, to, from),
            Micro::Multiply(to, from) => arithmetic(1, to, from),
            Micro::ShiftLeft(to, count) => immediate(OP_IMM, 1, to, to, count.into()),
            Micro::ShiftRight(to, count) => immediate(OP_IMM, 5, to, to, count.into()),
        };
        Some(words([single.0]))
    }

    fn compare(&self, left: Register, relation: Relation, right: Register) -> (Bytes, Condition) {
        let funct3 = match relation {
            Relation::Equal => 0,
            Relation::NotEqual => 1,
            Relation::Less => 4,
            Relation::NotLess => 5,
        };
        (Bytes::new(), Condition(Word::r_type(BRANCH, funct3, 0, left.0.into(), right.0.into()).0))
    }

    fn names_syscall(&self, insn: &[u8], call: Syscall) -> bool {
        let word = Word::read(insn);
        word == add_immediate(Register(word.rd() as u8), Register(0), call.generic_number().into())
    }

    fn counter_form(&self, dead: Registers, _is_atomic: bool) -> CounterForm {
        CounterForm::choose(2, GENERAL_SCRATCH, dead)
    }

    fn capture_target(&self, insn: &[u8], to: Register, _depth: u16) -> Option<Bytes> {
        let jalr = Word::read(insn);
        Some(words([add_immediate(to, Register(jalr.rs1() as u8), jalr.get(I_IMMEDIATE)).0]))
    }
}
