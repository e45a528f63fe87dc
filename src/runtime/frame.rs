//! Stack that inserted code borrows: the registers that it changes, any variables, then the program's red zone.

use super::assembler::Assembler;
use crate::arch::micro::{Micro, Size};
use crate::arch::{Arch, Register, Registers};
use crate::ir::{Inserted, NewCode};

#[derive(Clone, Copy)]
pub struct Frame {
    saved: Registers,
    stack_pointer: Register,
    pub size: u16,
}

impl Frame {
    pub fn new(arch: &dyn Arch, saved: Registers) -> Frame {
        Frame::of_words(arch, saved, saved.iter().count() as u16)
    }

    /// The saved registers take the first of the words.
    pub fn of_words(arch: &dyn Arch, saved: Registers, words: u16) -> Frame {
        let machine = arch.machine();
        let size = machine.red_zone + (8 * words).next_multiple_of(16);
        Frame { saved, stack_pointer: machine.stack_pointer, size }
    }

    /// `code`, between the instructions that take and give back the stack.
    pub fn around(self, origin: u64, code: impl IntoIterator<Item = NewCode>) -> Vec<Inserted> {
        let adjust = |size: i16| NewCode::Micro(Micro::AddImmediate(self.stack_pointer, size), None);
        let open = Inserted { code: adjust(-(self.size as i16)), origin, depth: 0 };
        let rest = code.into_iter().chain([adjust(self.size as i16)]);
        std::iter::once(open).chain(rest.map(|code| Inserted { code, origin, depth: self.size })).collect()
    }

    pub fn save(self) -> impl Iterator<Item = Micro> {
        self.slots().map(move |(from, offset)| Micro::Store {
            from,
            base: self.stack_pointer,
            offset,
            size: Size::Word,
        })
    }

    pub fn saving_code(self, arch: &dyn Arch) -> Vec<u8> {
        let mut asm = Assembler::new(arch);
        asm.emit(self.save());
        asm.finish()
    }

    pub fn restore(self) -> impl Iterator<Item = Micro> {
        self.slots().map(move |(to, offset)| Micro::Load {
            to,
            base: self.stack_pointer,
            offset,
            size: Size::Word,
        })
    }

    /// Each saved register, and its offset from the stack pointer.
    pub fn slots(self) -> impl Iterator<Item = (Register, u8)> {
        self.saved.iter().zip((0..=u8::MAX).step_by(8))
    }
}
