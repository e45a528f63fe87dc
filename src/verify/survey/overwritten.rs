//! Finds the jumps that lead from old code to its copy, in a rewrite that keeps the old code.

use std::ops::Range;

use crate::verify::both::Both;
use crate::verify::isa::{Flow, Insn, InsnDecoder};
use crate::verify::mismatch::Mismatch;
use crate::verify::read::ElfFile;

/// Whole old instructions that are gone.
pub struct Overwritten {
    pub range: Range<u64>,
    /// Whether nothing ran there, so that it may hold the far half of a short jump. Otherwise control may
    /// come to its start, but to no other part of it.
    pub is_padding: bool,
}

/// Follows the instructions of one tile in order.
pub struct Tracker {
    pub found: Vec<Overwritten>,
    /// Where the latest run of padding starts, if control cannot fall into it.
    padding_start: Option<u64>,
    falls_in: bool,
}

impl Tracker {
    pub fn new(is_gap: bool) -> Tracker {
        Tracker { found: Vec::new(), padding_start: None, falls_in: !is_gap }
    }

    /// Returns whether `old` is overwritten. It `is_replaced` if the new image has another instruction there.
    pub fn step(
        &mut self,
        decoder: &mut dyn InsnDecoder,
        images: Both<&ElfFile>,
        old: &Insn,
        is_replaced: bool,
    ) -> Result<bool, Mismatch> {
        let is_zeros = || images.old.memory(old.address).iter().take(old.len.into()).all(|&byte| byte == 0);
        let is_padding = !self.falls_in && (matches!(old.flow, Flow::Nop | Flow::Trap) || is_zeros());
        self.padding_start = is_padding.then(|| self.padding_start.unwrap_or(old.address));
        self.falls_in = !is_padding && old.continues() && old.flow != Flow::Trap;

        if let Some(last) = self.found.last_mut()
            && (last.range.contains(&old.address)
                || is_replaced && self.padding_start == Some(last.range.start))
        {
            last.range.end = last.range.end.max(old.end());
            return Ok(true);
        }
        if is_replaced {
            let range = match self.padding_start {
                Some(start) => start.max(self.found.last().map_or(0, |last| last.range.end))..old.end(),
                None => old.address..end_of_jump(decoder, images.new, old.address)?.max(old.end()),
            };
            self.found.push(Overwritten { range, is_padding });
        }
        Ok(is_replaced)
    }
}

fn end_of_jump(decoder: &mut dyn InsnDecoder, image: &ElfFile, address: u64) -> Result<u64, Mismatch> {
    let first = decoder.decode(image, address);
    let jump = if first.flow == Flow::Mark { decoder.decode(image, first.end()) } else { first };
    (jump.flow == Flow::Jump)
        .then(|| jump.end())
        .ok_or(Mismatch::at(Both::same(address), "the old code has changed"))
}
