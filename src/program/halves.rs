//! Guesses the addresses that AArch64 and RISC-V code builds from two halves, where no relocation pairs them.

use super::Program;
use crate::arch::{Code, Operand, Usage};

/// How many instructions after the upper half are searched.
const WINDOW: usize = 48;

/// Adds an operand for each addition to one of the upper halves from index `first` on.
pub(super) fn guess(program: &Program, code: &mut Code, first: usize) {
    let Program { arch, image, .. } = program;
    let known = code.operands.len();
    for index in first..known {
        let upper = code.operands[index];
        let Some(at) = code.index_of(upper.insn).filter(|_| upper.usage == Usage::Page) else { continue };
        let page = arch.describe(image.bytes_from(upper.insn), upper.insn).1.writes;
        for insn in code.insns[at + 1..].iter().take(WINDOW) {
            let bytes = image.bytes_from(insn.address);
            if let Some((_, amount)) = arch.lower_half(bytes).filter(|&(from, _)| page.contains(from)) {
                let lower = Operand::new(insn, Usage::Guess, 0, upper.target.wrapping_add_signed(amount));
                code.operands.push(Operand { is_short: true, ..lower });
            }
            if !insn.continues() || !(arch.describe(bytes, insn.address).1.clobbers & page).is_empty() {
                break;
            }
        }
    }
    if code.operands.len() > known {
        code.operands[first..].sort_by_key(|operand| operand.insn);
    }
}
