//! Instructions as capstone reads them, reduced to what a comparison needs.
//!
//! Capstone takes about a microsecond for an instruction, and a large program has tens of millions. So each
//! decoder asks it once about an encoding and remembers the answer.

mod aarch64;
mod convention;
mod decoder;
mod dispatch;
mod form;
mod insn;
mod memo;
pub mod probe;
mod relocation;
mod riscv;
mod text;
mod x86_64;

use object::elf;

pub use decoder::InsnDecoder;
pub use dispatch::{Dispatch, History};
pub use insn::{Flow, Insn, Move, Operand, Partner, Registers, Usage, each_register};
pub use relocation::{Stored, stored_by};
pub use text::Text;

pub type NewDecoder = fn() -> Box<dyn InsnDecoder>;

pub fn for_machine(machine: elf::Machine) -> Option<NewDecoder> {
    match machine {
        elf::EM_X86_64 => Some(|| Box::new(x86_64::X86_64::new())),
        elf::EM_AARCH64 => Some(|| Box::new(aarch64::AArch64::new())),
        elf::EM_RISCV => Some(|| Box::new(riscv::RiscV::new())),
        _ => None,
    }
}
