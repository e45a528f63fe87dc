//! What an instruction does to integer registers: enough for liveness, and to recognise a dispatch.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

/// An ISA's own number for an integer register, below [`Register::COUNT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Register(pub u8);

impl Register {
    pub const COUNT: usize = 32;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Registers(pub(super) u32);

impl Registers {
    pub const NONE: Registers = Registers(0);
    pub const ALL: Registers = Registers(u32::MAX >> (u32::BITS as usize - Register::COUNT));

    pub(super) const fn of(numbers: &[u32]) -> Registers {
        let (mut bits, mut index) = (0, 0);
        while index < numbers.len() {
            bits |= 1 << numbers[index];
            index += 1;
        }
        Registers(bits)
    }

    pub fn contains(self, register: Register) -> bool {
        self.0 >> register.0 & 1 != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn overlaps(self, other: Registers) -> bool {
        self.0 & other.0 != 0
    }

    pub fn first(self) -> Option<Register> {
        (self.0 != 0).then(|| Register(self.0.trailing_zeros() as u8))
    }

    pub fn iter(mut self) -> impl Iterator<Item = Register> {
        std::iter::from_fn(move || self.first().inspect(|_| self.0 &= self.0 - 1))
    }
}

impl From<Register> for Registers {
    fn from(register: Register) -> Self {
        Registers(1 << register.0)
    }
}

impl FromIterator<Register> for Registers {
    fn from_iter<I: IntoIterator<Item = Register>>(registers: I) -> Self {
        registers.into_iter().fold(Registers::NONE, |all, register| all | register.into())
    }
}

impl BitOr for Registers {
    type Output = Registers;
    fn bitor(self, other: Registers) -> Registers {
        Registers(self.0 | other.0)
    }
}

impl BitOrAssign for Registers {
    fn bitor_assign(&mut self, other: Registers) {
        self.0 |= other.0;
    }
}

impl BitAnd for Registers {
    type Output = Registers;
    fn bitand(self, other: Registers) -> Registers {
        Registers(self.0 & other.0)
    }
}

impl Sub for Registers {
    type Output = Registers;
    fn sub(self, other: Registers) -> Registers {
        Registers(self.0 & !other.0)
    }
}

/// The low bytes of a value that count, and how they are extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Width {
    pub bytes: u8,
    pub signed: bool,
}

impl Width {
    pub const WORD: Width = Width { bytes: 8, signed: false };
    pub const I32: Width = Width { bytes: 4, signed: true };
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    pub base: Option<Register>,
    pub index: Option<Register>,
    pub offset: i64,
}

/// The operations that a dispatch is made of.
#[derive(Clone, Copy, Debug, Default)]
pub enum Op {
    /// Some arithmetic.
    #[default]
    Other,
    /// Passes on values from elsewhere: memory, a callee, or one of several registers.
    Fetch,
    Constant {
        to: Register,
    },
    Move {
        to: Register,
        from: Register,
        width: Width,
    },
    AddImmediate {
        to: Register,
        from: Register,
    },
    /// `left + (right << shift)`, with `right` first cut to `width`.
    Add {
        to: Register,
        left: Register,
        right: Register,
        width: Width,
        shift: u8,
    },
    Load {
        to: Register,
        from: Memory,
        width: Width,
    },
    /// Stores a whole register.
    Store {
        from: Register,
        to: Memory,
    },
    /// Loads or stores two whole registers, and changes no other.
    Pair {
        registers: [Register; 2],
        at: Memory,
        is_load: bool,
    },
    JumpTo(Register),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    /// Every register that it may read.
    pub reads: Registers,
    /// The registers that it always overwrites whole.
    pub writes: Registers,
    /// Every register that it may change.
    pub clobbers: Registers,
    pub op: Op,
}

/// As in [`Effects`].
#[derive(Clone, Copy, Debug)]
pub struct RegisterUse {
    pub reads: Registers,
    pub writes: Registers,
}

impl From<Effects> for RegisterUse {
    fn from(Effects { reads, writes, .. }: Effects) -> Self {
        RegisterUse { reads, writes }
    }
}

/// What it takes to follow a value through the stack, and to see it used as an address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// What it reads, be that into an integer register or not.
    pub reads: Option<Memory>,
    /// The constant that it adds to the stack pointer.
    pub stack_step: i64,
}

impl Effects {
    pub(super) fn new(op: Op, reads: Registers, writes: Registers) -> Self {
        Effects { reads, writes, clobbers: writes, op }
    }

    pub(super) fn clobbering(self, more: Registers) -> Self {
        Effects { clobbers: self.clobbers | more, ..self }
    }
}
