//! Instructions as text, for people.

use capstone::Capstone;
use capstone::arch::{BuildsCapstone, BuildsCapstoneExtraMode, BuildsCapstoneSyntax, arm64, riscv, x86};
use object::elf;

use crate::elf::Image;
use crate::{Error, Result};

pub fn disassembler(image: &Image) -> Result<Capstone> {
    match image.machine() {
        elf::EM_X86_64 => {
            Capstone::new().x86().mode(x86::ArchMode::Mode64).syntax(x86::ArchSyntax::Att).build()
        }
        elf::EM_AARCH64 => Capstone::new().arm64().mode(arm64::ArchMode::Arm).build(),
        _ => {
            let compressed = [riscv::ArchExtraMode::RiscVC].into_iter();
            Capstone::new().riscv().mode(riscv::ArchMode::RiscV64).extra_mode(compressed).build()
        }
    }
    .map_err(|error| Error::Internal(error.to_string()))
}
