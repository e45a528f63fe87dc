//! AArch64.

mod backtrack;
mod decode;

use capstone::Capstone;

pub use decode::AArch64;

use super::convention::{Convention, IN_ORDER};
use super::decoder::{InsnDecoder, ProbeForms};
use super::dispatch::{Dispatch, History};
use super::form::Form;
use super::insn::{Insn, Move, Operand, Partner, Registers, Usage};
use super::text::Text;
use crate::verify::read::{ElfFile, Relocation};
use decode::{LINKAGE, SP};

static PROBES: ProbeForms = ProbeForms {
    counters: &[
        &["adrp", "ldr", "add", "str"],
        &["adrp", "add", "ldxr", "add", "stxr", "cbnz"],
        &["adrp", "ldr", "cbnz", "sub", "ldr", "add", "str", "add", "str"],
    ],
    red_zone: 0,
    flags: (0, ""),
    thunk_registers: LINKAGE,
};

static CONVENTION: Convention = Convention {
    preserved: 0x3ff8_0000,
    link: 1 << 30,
    second_link: 0,
    expendable: 0xfe00,
    arguments: 0x1ff,
    padding: 0,
    dwarf_numbers: IN_ORDER,
};

impl InsnDecoder for AArch64 {
    fn decode(&mut self, image: &ElfFile, address: u64) -> Insn {
        let first = self.single(image, address);
        let may_jump = first.operands[0].is_some() && first.writes & LINKAGE != 0;
        may_jump.then(|| self.long_jump(image, first)).flatten().unwrap_or(first)
    }

    fn probes(&self) -> &'static ProbeForms {
        &PROBES
    }

    fn capstone(&self) -> &Capstone {
        &self.capstone
    }

    fn alignment(&self) -> usize {
        4
    }

    fn stack_pointer(&self) -> Registers {
        SP
    }

    fn frame_pointer(&self) -> Registers {
        1 << 29
    }

    fn convention(&self) -> &'static Convention {
        &CONVENTION
    }

    fn form(&self, image: &ElfFile, insn: &Insn) -> Option<Form> {
        let sized =
            |name: &str| Some((decode::register(name)?, if name.starts_with('w') { 'w' } else { 'x' }));
        Some(Form::new(&self.text(image, insn.address)?, insn, decode::OPPOSITES, sized))
    }

    fn moves(&self, text: &Text) -> Vec<Move> {
        decode::moves(text).unwrap_or_default()
    }

    fn linkage_registers(&self) -> Registers {
        LINKAGE
    }

    fn partner(&self, relocation: &Relocation, half: &Operand) -> Option<Partner> {
        let mask = if half.usage == Usage::High { !0xfff } else { 0xfff };
        (relocation.target & mask == half.value).then_some(Partner::Target(relocation.target))
    }

    fn widened(&mut self, image: &ElfFile, address: u64, short: &Insn) -> Option<Insn> {
        let first = self.single(image, address);
        let address = self.long_address(image, first)?;
        match short.operands[0]?.usage {
            Usage::Address => Some(address),
            Usage::Access => self.long_load(image, address),
            Usage::Low => (short.writes == address.writes).then_some(Insn { shape: short.shape, ..address }),
            _ => None,
        }
    }

    fn is_dispatch_edit(&self, old: (&ElfFile, u64), new: (&ElfFile, u64)) -> bool {
        let texts = self.text(old.0, old.1).zip(self.text(new.0, new.1));
        texts.is_some_and(|(old, new)| backtrack::is_edit(&old, &new))
    }

    fn dispatches(&mut self, history: &History, jump: &Insn) -> Vec<Vec<Dispatch>> {
        backtrack::dispatches(self, history, jump)
    }
}
