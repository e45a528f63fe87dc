//! Guesses the addresses that AArch64 and RISC-V code builds from two halves, where no relocation pairs them.

use super::Program;
use crate::arch::{Code, Insn, Operand, Usage};

/// How many instructions after the upper half are searched.
const WINDOW: usize = 48;

/// Adds an operand for each addition to one of the upper halves from index `first` on.
pub(super) fn guess(program: &Program, code: &mut Code, first: usize) {
    let known = code.operands.len();
    for index in first..known {
        let upper = code.operands[index];
        let Some(at) = code.index_of(upper.insn).filter(|_| upper.usage == Usage::Page) else { continue };
        let lowers = sums(program, &code.insns[at..], upper.target);
        code.operands.extend(lowers.into_iter().map(|lower| Operand { is_short: true, ..lower }));
    }
    if code.operands.len() > known {
        code.operands[first..].sort_by_key(|operand| operand.insn);
    }
}

/// The constants that are built from two halves and lie in the code. They need no change in a copy, but each may be
/// the address of a function.
pub(super) fn constants(program: &Program, insns: &[Insn]) -> Vec<Operand> {
    let Program { arch, image, .. } = program;
    if program.knows_references() || image.is_position_independent() {
        return Vec::new();
    }
    let built = insns.iter().enumerate().filter_map(|(at, insn)| {
        Some(sums(program, &insns[at..], arch.upper_half_of_constant(image.bytes_from(insn.address))?))
    });
    let is_code = |sum: &Operand| image.section_at(sum.target).is_some_and(|section| section.is_code());
    built.flatten().filter(is_code).collect()
}

/// What the later instructions add to `upper`, which the first one computes.
fn sums(program: &Program, insns: &[Insn], upper: u64) -> Vec<Operand> {
    let Program { arch, image, .. } = program;
    let page = arch.describe(image.bytes_from(insns[0].address), insns[0].address).1.writes;
    let mut sums = Vec::new();
    for insn in insns[1..].iter().take(WINDOW) {
        let bytes = image.bytes_from(insn.address);
        if let Some((_, amount)) = arch.lower_half(bytes).filter(|&(from, _)| page.contains(from)) {
            sums.push(Operand::new(insn, Usage::Guess, 0, upper.wrapping_add_signed(amount)));
        }
        if !insn.continues() || !(arch.describe(bytes, insn.address).1.clobbers & page).is_empty() {
            break;
        }
    }
    sums
}
