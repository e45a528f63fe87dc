//! A few operations that every ISA can encode. The counting runtime is written in them once, so a
//! cross-link needs no library for the target.

use object::elf;

use super::{Bytes, Condition, Register, Registers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Micro {
    Constant(Register, i32),
    /// Loads the address that comes with the operation. Like those down to `Count`, it spares the flags.
    Address(Register),
    Copy {
        to: Register,
        from: Register,
    },
    /// At most 11 bits.
    AddImmediate(Register, i16),
    /// The offset is a multiple of the size.
    Load {
        to: Register,
        base: Register,
        offset: u8,
        size: Size,
    },
    Store {
        from: Register,
        base: Register,
        offset: u8,
        size: Size,
    },
    /// Adds one to the word at the address that comes with it, with the registers of a [`CounterForm`].
    Count {
        scratch: Registers,
        is_atomic: bool,
    },
    /// If the word `distance` bytes above the address that comes with it is 0: adds one to the word at that address,
    /// and copies the sum there. It has the registers of [`Assemble::rank_form`].
    Rank {
        scratch: Registers,
        distance: u32,
    },
    /// Only looks at that word, for a branch on [`Assemble::unranked`].
    TestRank {
        distance: u32,
    },
    /// Adds one to the word that `at` points to. It may change `at` and two more registers.
    Increment {
        at: Register,
        scratch: [Register; 2],
        is_atomic: bool,
    },
    Add(Register, Register),
    Subtract(Register, Register),
    Multiply(Register, Register),
    ShiftLeft(Register, u8),
    ShiftRight(Register, u8),
    /// Keeps the flags in [`Machine::flags_keeper`].
    SaveFlags,
    RestoreFlags,
    /// Takes [`Machine::arguments`], and leaves the result in the first.
    Syscall(Syscall),
    /// The first instruction of a function that is called through a pointer.
    Enter,
    Return,
}

/// The most that [`Micro::Rank`] spans on every ISA.
pub const LARGEST_RANK_DISTANCE: u32 = 0xfff << 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Byte,
    Word,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Equal,
    NotEqual,
    /// Signed.
    Less,
    NotLess,
}

impl Relation {
    pub fn inverse(self) -> Relation {
        match self {
            Relation::Equal => Relation::NotEqual,
            Relation::NotEqual => Relation::Equal,
            Relation::Less => Relation::NotLess,
            Relation::NotLess => Relation::Less,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syscall {
    Close,
    Fallocate,
    Fcntl,
    Fstat,
    Getcwd,
    Getpid,
    Madvise,
    Mkdirat,
    Mmap,
    Mprotect,
    Mremap,
    Munmap,
    Openat,
    Pread,
    Prctl,
    Pwrite,
    Read,
    Seccomp,
    Sigprocmask,
    Sigtimedwait,
    Unlinkat,
    Write,
}

impl Syscall {
    /// Its number in the table that Linux's newer ports share.
    pub(super) fn generic_number(self) -> i32 {
        match self {
            Syscall::Getcwd => 17,
            Syscall::Fcntl => 25,
            Syscall::Mkdirat => 34,
            Syscall::Unlinkat => 35,
            Syscall::Fallocate => 47,
            Syscall::Openat => 56,
            Syscall::Close => 57,
            Syscall::Read => 63,
            Syscall::Write => 64,
            Syscall::Pread => 67,
            Syscall::Pwrite => 68,
            Syscall::Fstat => 80,
            Syscall::Sigprocmask => 135,
            Syscall::Sigtimedwait => 137,
            Syscall::Prctl => 167,
            Syscall::Getpid => 172,
            Syscall::Munmap => 215,
            Syscall::Mremap => 216,
            Syscall::Mmap => 222,
            Syscall::Mprotect => 226,
            Syscall::Madvise => 233,
            Syscall::Seccomp => 277,
        }
    }
}

/// The registers that the operations are used with.
pub struct Machine {
    pub stack_pointer: Register,
    /// The bytes below the stack pointer that a function may be using.
    pub red_zone: u16,
    /// Those of a system call. A function gets its first three in the same ones, and need preserve none.
    pub arguments: [Register; 6],
    /// What a system call changes besides its arguments.
    pub syscall_clobbers: Registers,
    pub flags_keeper: Registers,
    /// The registers and flags of which a counter can use dead ones.
    pub counter_candidates: Registers,
    /// The dynamic relocation that adds the load address to its addend.
    pub relative_relocation: elf::RelocationType,
}

/// What one counter needs at a place.
#[derive(Clone, Copy, Debug)]
pub struct CounterForm {
    pub scratch: Registers,
    /// Those of them that are live, and must be saved.
    pub spilled: Registers,
}

impl CounterForm {
    /// Takes `count` of `usable`, dead ones first.
    pub(super) fn choose(count: usize, usable: Registers, dead: Registers) -> CounterForm {
        let scratch: Registers = (usable & dead).iter().chain((usable - dead).iter()).take(count).collect();
        CounterForm { scratch, spilled: scratch - dead }
    }
}

pub trait Assemble {
    fn machine(&self) -> &Machine;

    /// An operation at `address`. Its length does not depend on either address.
    fn assemble(&self, micro: Micro, address: u64, target: u64) -> Option<Bytes>;

    /// Code that compares two registers, and the condition for the branch that follows it.
    fn compare(&self, left: Register, relation: Relation, right: Register) -> (Bytes, Condition);

    /// Whether an instruction holds the number of a system call as a constant.
    fn names_syscall(&self, insn: &[u8], call: Syscall) -> bool;

    fn counter_form(&self, dead: Registers, is_atomic: bool) -> CounterForm;

    /// The condition under which [`Micro::TestRank`] found 0. `None` if it would take more than is `dead`.
    fn unranked(&self, _dead: Registers) -> Option<Condition> {
        None
    }

    fn rank_form(&self, dead: Registers) -> CounterForm {
        self.counter_form(dead, false)
    }

    /// An instruction that loads where an indirect call or jump will go, while `depth` more bytes are on the
    /// stack. An address operand stays as far from its end as it was.
    fn capture_target(&self, insn: &[u8], to: Register, depth: u16) -> Option<Bytes>;
}
