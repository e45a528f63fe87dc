//! The runtime's operations on x86-64.

use object::elf;

use super::decode::decoder;
use super::encode::relative;
use super::{ENDBR64, FACTS, OTHER_FLAGS, RAX, RSP, X86_64};
use crate::arch::micro::{Assemble, CounterForm, Machine, Micro, Relation, Size, Syscall};
use crate::arch::{Bytes, Condition, Register, Registers, Site, bytes, concat};

const LOAD: u8 = 0x8b;
const STORE: u8 = 0x89;
const LEA: u8 = 0x8d;
const LOCK: &[u8] = &[0xf0];
/// `lahf; seto %al`, which is several times quicker to undo than `pushf`.
const SAVE_FLAGS: &[u8] = &[0x9f, 0x0f, 0x90, 0xc0];
/// `add $127, %al; sahf`.
const RESTORE_FLAGS: &[u8] = &[0x04, 0x7f, 0x9e];
const ACCUMULATOR: Register = Register(RAX as u8);
/// `jrcxz` tests this register and needs no flags.
const TESTED_WITHOUT_FLAGS: Register = Register(1);

static MACHINE: Machine = Machine {
    stack_pointer: Register(RSP as u8),
    red_zone: 128,
    arguments: [Register(7), Register(6), Register(2), Register(10), Register(8), Register(9)],
    syscall_clobbers: Registers::of(&[RAX, 1, 11]),
    flags_keeper: Registers::of(&[RAX]),
    counter_candidates: Registers(FACTS.general_scratch.0 | 1 << OTHER_FLAGS),
    relative_relocation: elf::R_X86_64_RELATIVE,
};

/// A 64-bit operation's prefix, opcode and ModRM byte.
fn head(opcode: &[u8], mode: u8, Register(reg): Register, Register(rm): Register) -> Bytes {
    let (rex, modrm) = (0x48 | reg >> 3 << 2 | rm >> 3, mode << 6 | (reg & 7) << 3 | rm & 7);
    match *opcode {
        [only] => bytes(&[rex, only, modrm]),
        _ => bytes(&[&[rex], opcode, &[modrm]].concat()),
    }
}

fn between(opcode: &[u8], reg: Register, rm: Register) -> Bytes {
    head(opcode, 3, reg, rm)
}

fn memory(opcode: &[u8], reg: Register, base: Register, offset: i32) -> Bytes {
    let (mode, size) = if i8::try_from(offset).is_ok() { (1, 1) } else { (2, 4) };
    let mut code = head(opcode, mode, reg, base);
    code.extend((u32::from(base.0 & 7) == RSP).then_some(0x24));
    concat(code, bytes(&offset.to_le_bytes()[..size]))
}

/// `code` followed by an operation on the word at `target`.
#[inline(always)]
fn then_relative(code: Bytes, opcode: u8, reg: Register, address: u64, target: u64) -> Option<Bytes> {
    relative(&concat(code, head(&[opcode], 0, reg, Register(5))), 4, Site::at(address), target)
}

/// `cmp $0`, whose displacement counts from after the immediate.
fn test_word(address: u64, target: u64) -> Option<Bytes> {
    Some(concat(then_relative(Bytes::new(), 0x83, Register(7), address, target - 1)?, bytes(&[0])))
}

fn rank(value: Register, address: u64, clock: u64, rank: u64) -> Option<Bytes> {
    let then = |code, opcode, reg, target| then_relative(code, opcode, reg, address, target);
    let code = if value == TESTED_WITHOUT_FLAGS {
        // `jrcxz` over a `jmp` to the end.
        let code = concat(then(Bytes::new(), LOAD, value, rank)?, bytes(&[0xe3, 2, 0xeb, 25]));
        let code = concat(then(code, LOAD, value, clock)?, memory(&[LEA], value, value, 1));
        then(code, STORE, value, clock)?
    } else {
        // `jne` to the end.
        let code = concat(test_word(address, rank)?, bytes(&[0x75, 21]));
        then(then(code, 0xff, Register(0), clock)?, LOAD, value, clock)?
    };
    then(code, STORE, value, rank)
}

fn number(call: Syscall) -> i32 {
    match call {
        Syscall::Read => 0,
        Syscall::Write => 1,
        Syscall::Close => 3,
        Syscall::Fstat => 5,
        Syscall::Mmap => 9,
        Syscall::Mprotect => 10,
        Syscall::Munmap => 11,
        Syscall::Sigprocmask => 14,
        Syscall::Pread => 17,
        Syscall::Pwrite => 18,
        Syscall::Mremap => 25,
        Syscall::Madvise => 28,
        Syscall::Getpid => 39,
        Syscall::Fcntl => 72,
        Syscall::Getcwd => 79,
        Syscall::Sigtimedwait => 128,
        Syscall::Prctl => 157,
        Syscall::Openat => 257,
        Syscall::Mkdirat => 258,
        Syscall::Unlinkat => 263,
        Syscall::Fallocate => 285,
        Syscall::Seccomp => 317,
    }
}

impl Assemble for X86_64 {
    fn machine(&self) -> &Machine {
        &MACHINE
    }

    fn assemble(&self, micro: Micro, address: u64, target: u64) -> Option<Bytes> {
        let constant =
            |to, value: i32| concat(between(&[0xc7], Register(0), to), bytes(&value.to_le_bytes()));
        let lock_if = |is_atomic| bytes(if is_atomic { LOCK } else { &[] });
        Some(match micro {
            Micro::Constant(to, value) => constant(to, value),
            Micro::Address(to) => then_relative(Bytes::new(), LEA, to, address, target)?,
            Micro::Copy { to, from } => between(&[LOAD], to, from),
            Micro::AddImmediate(to, value) => memory(&[LEA], to, to, value.into()),
            Micro::Load { to, base, offset, size } => {
                memory(if size == Size::Byte { &[0x0f, 0xb6] } else { &[LOAD] }, to, base, offset.into())
            }
            Micro::Store { from, base, offset, size } => {
                memory(&[if size == Size::Byte { 0x88 } else { STORE }], from, base, offset.into())
            }
            Micro::Count { scratch, is_atomic } => match scratch.first() {
                None if is_atomic => then_relative(bytes(LOCK), 0xff, Register(0), address, target)?,
                None => then_relative(Bytes::new(), 0xff, Register(0), address, target)?,
                Some(_) if is_atomic => concat(
                    then_relative(
                        concat(bytes(SAVE_FLAGS), bytes(LOCK)),
                        0xff,
                        Register(0),
                        address,
                        target,
                    )?,
                    bytes(RESTORE_FLAGS),
                ),
                Some(value) => {
                    let code = concat(
                        then_relative(Bytes::new(), LOAD, value, address, target)?,
                        memory(&[LEA], value, value, 1),
                    );
                    then_relative(code, STORE, value, address, target)?
                }
            },
            Micro::TestRank { distance } => test_word(address, target + u64::from(distance))?,
            Micro::Rank { scratch, distance } => {
                rank(scratch.first()?, address, target, target + u64::from(distance))?
            }
            Micro::Increment { at, is_atomic, .. } => {
                concat(lock_if(is_atomic), memory(&[0xff], Register(0), at, 0))
            }
            Micro::Add(to, from) => between(&[0x03], to, from),
            Micro::Subtract(to, from) => between(&[0x2b], to, from),
            Micro::Multiply(to, from) => between(&[0x0f, 0xaf], to, from),
            Micro::ShiftLeft(to, count) => concat(between(&[0xc1], Register(4), to), bytes(&[count])),
            Micro::ShiftRight(to, count) => concat(between(&[0xc1], Register(5), to), bytes(&[count])),
            Micro::Enter => bytes(ENDBR64),
            Micro::Return => bytes(&[0xc3]),
            Micro::SaveFlags => bytes(SAVE_FLAGS),
            Micro::RestoreFlags => bytes(RESTORE_FLAGS),
            Micro::Syscall(call) => concat(
                concat(constant(ACCUMULATOR, number(call)), bytes(&[0x0f, 0x05])),
                between(&[LOAD], MACHINE.arguments[0], ACCUMULATOR),
            ),
        })
    }

    fn compare(&self, left: Register, relation: Relation, right: Register) -> (Bytes, Condition) {
        let opcode = match relation {
            Relation::Equal => 0x74,
            Relation::NotEqual => 0x75,
            Relation::Less => 0x7c,
            Relation::NotLess => 0x7d,
        };
        (between(&[0x3b], left, right), Condition(opcode))
    }

    /// An immediate comes last.
    fn names_syscall(&self, insn: &[u8], call: Syscall) -> bool {
        insn.ends_with(&number(call).to_le_bytes())
    }

    /// `inc` where the flags are dead. Otherwise a register carries the count or, to stay atomic, the flags.
    fn counter_form(&self, dead: Registers, is_atomic: bool) -> CounterForm {
        let count = usize::from(!dead.contains(Register(OTHER_FLAGS as u8)));
        CounterForm::choose(count, if is_atomic { MACHINE.flags_keeper } else { FACTS.general_scratch }, dead)
    }

    fn unranked(&self, dead: Registers) -> Option<Condition> {
        dead.contains(Register(OTHER_FLAGS as u8)).then_some(Condition(0x74))
    }

    fn rank_form(&self, dead: Registers) -> CounterForm {
        let (tested, are_flags_dead) =
            (Registers::from_iter([TESTED_WITHOUT_FLAGS]), dead.contains(Register(OTHER_FLAGS as u8)));
        let others = FACTS.general_scratch - tested;
        CounterForm::choose(
            1,
            if are_flags_dead && !(others & dead).is_empty() { others } else { tested },
            dead,
        )
    }

    fn capture_target(&self, insn: &[u8], to: Register, depth: u16) -> Option<Bytes> {
        let instruction = decoder(insn, 0).decode();
        let (prefixes, rest) = insn.split_at(insn.iter().position(|&byte| byte == 0xff)?);
        let (modrm, rest) = rest[1..]
            .split_first()
            .filter(|_| instruction.is_call_near_indirect() || instruction.is_jmp_near_indirect())?;
        let extensions = prefixes.last().filter(|&&prefix| prefix & 0xf0 == 0x40).map_or(0, |rex| rex & 3);
        // Of the other prefixes, only the segments and the address size bear on a load.
        let mut code: Bytes =
            prefixes.iter().copied().filter(|prefix| matches!(prefix, 0x64 | 0x65 | 0x67)).collect();
        let start = code.len();
        if instruction.memory_base() == iced_x86::Register::RSP {
            code.extend(head(&[LOAD], 2, to, Register(RSP as u8)));
            code.push(rest[0]);
            code.extend(instruction.memory_displacement32().wrapping_add(depth.into()).to_le_bytes());
        } else {
            code.extend(head(&[LOAD], modrm >> 6, to, Register(modrm & 7)));
            code.extend(rest.iter().copied());
        }
        code[start] |= extensions;
        Some(code)
    }
}
