//! What an ISA's calling convention says about its registers.

use super::insn::Registers;

pub struct Convention {
    /// Those that a function gives back as it got them.
    pub preserved: Registers,
    /// Where a call leaves its return address, unless that is on the stack.
    pub link: Registers,
    /// Where a call to outlined code leaves it.
    pub second_link: Registers,
    /// Those that a call may overwrite, and that never hold a result.
    pub expendable: Registers,
    pub arguments: Registers,
    /// What compilers push to align the stack.
    pub padding: Registers,
    /// The number of each integer register in unwind tables.
    pub dwarf_numbers: &'static [u16],
}

/// For an ISA whose unwind tables number its 32 registers as its instructions do.
pub const IN_ORDER: &[u16] = &[
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28,
    29, 30, 31,
];

impl Convention {
    /// How many bytes a call pushes.
    pub fn call_depth(&self) -> i64 {
        if self.link == 0 { 8 } else { 0 }
    }

    pub fn number(&self, register: Registers) -> u16 {
        self.dwarf_numbers[register.trailing_zeros() as usize]
    }

    pub fn register(&self, number: u16) -> Option<Registers> {
        Some(1 << self.dwarf_numbers.iter().position(|&other| other == number)?)
    }
}
