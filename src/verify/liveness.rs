//! Whether the old code needs the value of a register that the new code overwrites.

use foldhash::HashSet;

use super::image::Image;
use super::isa::{Decoder, Flow, Registers};

/// Later ones are graver.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liveness {
    /// Every path overwrites it first.
    Dead,
    /// Some path meets an instruction that capstone does not know.
    Unknown,
    /// No path is seen to read it, but some cannot be followed to the end.
    Unread,
    Read,
}

/// The gravest answer for any of `registers`.
pub fn at(decoder: &mut dyn Decoder, image: &Image, start: u64, registers: Registers) -> Liveness {
    let each = (0..Registers::BITS).map(|number| registers & 1 << number).filter(|&register| register != 0);
    each.map(|register| search(decoder, image, start, register)).max().unwrap_or(Liveness::Dead)
}

fn search(decoder: &mut dyn Decoder, image: &Image, start: u64, register: Registers) -> Liveness {
    const BUDGET: usize = 1024;
    let (mut worst, mut seen, mut pending) = (Liveness::Dead, HashSet::default(), vec![start]);
    while let Some(address) = pending.pop() {
        if !seen.insert(address) {
            continue;
        }
        let insn = decoder.decode(image, address);
        match insn.flow {
            _ if insn.reads & register != 0 => return Liveness::Read,
            _ if (insn.writes | insn.scratch) & register != 0 => {}
            _ if seen.len() > BUDGET => return worst.max(Liveness::Unread),
            Flow::Next | Flow::Nop | Flow::Mark | Flow::Probe => pending.push(insn.end()),
            Flow::Jump | Flow::Call => pending.push(insn.target),
            Flow::Branch => pending.extend([insn.target, insn.end()]),
            Flow::Unknown => worst = worst.max(Liveness::Unknown),
            Flow::Trap | Flow::IndirectCall | Flow::IndirectJump | Flow::Return => worst = Liveness::Unread,
        }
    }
    worst
}
