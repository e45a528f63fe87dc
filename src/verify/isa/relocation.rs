//! What the relocations of each ISA store.

use object::elf;

/// What a relocation stores.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    Pointer(u8),
    /// A 32-bit distance.
    Distance,
    /// A pointer that the loader computes from the addend.
    Addend,
    /// Part of the address of the GOT slot that holds its target.
    SlotAddress,
    Other,
}

pub fn stored_by(machine: elf::Machine, kind: elf::RelocationType) -> Stored {
    match (machine, kind) {
        (elf::EM_X86_64, elf::R_X86_64_64)
        | (elf::EM_AARCH64, elf::R_AARCH64_ABS64)
        | (elf::EM_RISCV, elf::R_RISCV_64) => Stored::Pointer(8),
        (elf::EM_X86_64, elf::R_X86_64_32 | elf::R_X86_64_32S)
        | (elf::EM_AARCH64, elf::R_AARCH64_ABS32)
        | (elf::EM_RISCV, elf::R_RISCV_32) => Stored::Pointer(4),
        (elf::EM_X86_64, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32)
        | (elf::EM_AARCH64, elf::R_AARCH64_PREL32)
        | (elf::EM_RISCV, elf::R_RISCV_ADD32) => Stored::Distance,
        (elf::EM_X86_64, elf::R_X86_64_RELATIVE | elf::R_X86_64_IRELATIVE)
        | (elf::EM_AARCH64, elf::R_AARCH64_RELATIVE | elf::R_AARCH64_IRELATIVE)
        | (elf::EM_RISCV, elf::R_RISCV_RELATIVE | elf::R_RISCV_IRELATIVE) => Stored::Addend,
        // On the other ISAs the instructions themselves show which slot they load.
        (
            elf::EM_AARCH64,
            elf::R_AARCH64_ADR_GOT_PAGE | elf::R_AARCH64_LD64_GOTPAGE_LO15 | elf::R_AARCH64_GOT_LD_PREL19,
        ) => Stored::SlotAddress,
        _ => Stored::Other,
    }
}
