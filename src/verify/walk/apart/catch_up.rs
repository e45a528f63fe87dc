//! Chooses where the two sides meet when the old one enters another function.
//!
//! The new side may still have some of the last function's bookkeeping to do, and nothing says where that ends and the next
//! function's begins. All that this file does is guess. The two sides are proven to be together at any place that it
//! chooses, so a wrong guess can only make a sound rewrite fail.

use super::{Apart, Path};
use crate::verify::both::Both;
use crate::verify::isa::{Flow, Insn, Move, each_register};
use crate::verify::read::ElfFile;

/// A place at which the two sides are together.
pub(super) struct Meeting {
    pub path: Path,
    /// From where they have come there, past jumps alone.
    pub from: Both<u64>,
}

/// The register copies with which some code starts.
#[derive(Default)]
struct Opening {
    /// Their shapes.
    copies: Vec<u128>,
    /// How many come before a jump.
    forwarded: usize,
    /// Whether a return follows them.
    returns: bool,
}

fn distance(path: &Path) -> u32 {
    (path.state.differing_registers() & !path.scratch).count_ones()
}

/// The plain walk knows no two registers to be equal. So it must get the path when both sides have made the same copies,
/// even those that changed nothing. But a copy that the old side has not made belongs to the next function.
fn keep_closer(best: &mut Option<Meeting>, later: &Path, from: Both<u64>) {
    let is_closer = |Meeting { path, .. }: &Meeting| {
        let is_overwritten = |register| {
            ![&path.state.new, &later.state.old]
                .map(|side| side.get(register))
                .contains(&later.state.new.get(register))
        };
        let [before, after] = [path, later].map(distance);
        before < after || before == after && each_register(!later.scratch).any(is_overwritten)
    };
    if !best.as_ref().is_some_and(is_closer) {
        *best = Some(Meeting { path: later.clone(), from });
    }
}

impl Apart<'_, '_, '_> {
    /// Runs the new side's bookkeeping alone. The old side has entered a function, or else is about to call one.
    pub(super) fn catch_up(
        &mut self,
        mut path: Path,
        mut from: Both<u64>,
        has_entered: bool,
    ) -> Option<Meeting> {
        const LONGEST: usize = 64;
        let (mut at_new_entry, mut elsewhere) = (None, None);
        // How many registers differed when the two sides were first about to do the same.
        let mut when_shared = None;
        for _ in 0..LONGEST {
            let insns = self.walker.decode(path.at);
            if (has_entered && path.has_jumped || self.calls_alike(&insns)) && self.may_rejoin(&path) {
                let is_as_close = when_shared.is_none_or(|before| distance(&path) <= before);
                // A PLT may have no unwind entry.
                let is_in_place = !path.at.differ();
                if has_entered && is_as_close && (is_in_place || self.has_jumped_to_unwind_entry(&path)) {
                    keep_closer(&mut at_new_entry, &path, from);
                }
                if when_shared.is_none() {
                    keep_closer(&mut elsewhere, &path, from);
                }
            }
            // What looks shared may still be the rest of the function that the old side has left.
            if self.is_shared(&path, &insns) {
                when_shared.get_or_insert(distance(&path));
            }
            if when_shared.is_some() && !has_entered || self.keep_new_books(&mut path, &insns.new) != Ok(true)
            {
                break;
            }
            from = path.at;
            if !matches!(self.skip(&mut path), Ok(Some(_))) {
                break;
            }
        }
        // A cold part has an unwind entry too, and a function may have none.
        let is_better = |entry: &Meeting| {
            elsewhere.as_ref().is_none_or(|other| distance(&entry.path) <= distance(&other.path))
        };
        at_new_entry.filter(is_better).or(elsewhere)
    }

    /// In a stripped file, a compiler's cold fragment looks like a function. But most of them have a frame.
    pub(super) fn starts_function(&mut self, old: u64) -> bool {
        let (convention, stack) = (self.walker.decoder.convention(), self.walker.decoder.stack_pointer());
        self.walker.rewrite.is_entry(old)
            && self.walker.unwinders.old.saved(old).is_none_or(|saved| {
                convention.register(saved.base) == Some(stack) && saved.offset == convention.call_depth()
            })
    }

    fn has_jumped_to_unwind_entry(&mut self, path: &Path) -> bool {
        // A branch may have led to the first of those instructions.
        let first = path.passed.new.first().map_or(path.at.new, |insn| insn.address);
        let jumps = path.passed.new.iter().filter(|insn| insn.flow == Flow::Jump);
        let mut targets = jumps.map(|jump| jump.target).chain([first]);
        targets.any(|to| self.walker.unwinders.new.frame(to).is_some_and(|frame| frame.range.start == to))
    }

    /// Whether both sides are about to do the same, so that it is the bookkeeping of neither alone.
    pub(super) fn is_shared(&self, path: &Path, Both { old, new }: &Both<Insn>) -> bool {
        let uses_stack = (old.reads | old.updates) & self.walker.decoder.stack_pointer() != 0;
        old.flow == Flow::Next && old.shape == new.shape && (!uses_stack || path.state.is_level())
    }

    /// Whether both are about to call the same function.
    fn calls_alike(&mut self, Both { old, new }: &Both<Insn>) -> bool {
        (old.flow, new.flow) == (Flow::Call, Flow::Call)
            && !self.is_other_call(old.target, new)
            && !self.skips_forwarder(old.target, new)
    }

    fn opening(&mut self, image: &ElfFile, mut address: u64) -> Opening {
        const LONGEST: usize = 16;
        let (decoder, mut opening) = (&mut *self.walker.decoder, Opening::default());
        for _ in 0..LONGEST {
            let insn = decoder.decode(image, address);
            let copies =
                |text| matches!(decoder.moves(&text)[..], [Move::Add { to: 1.., from: 1.., amount: 0 }]);
            match insn.flow {
                Flow::Return => return Opening { returns: true, ..opening },
                Flow::Jump => opening.forwarded = opening.copies.len(),
                Flow::Nop | Flow::Mark => {}
                Flow::Next if decoder.text(image, address).is_some_and(copies) => {
                    opening.copies.push(insn.shape)
                }
                _ => break,
            }
            address = if insn.flow == Flow::Jump { insn.target } else { insn.end() };
        }
        opening
    }

    /// A callee may be copied to its end before any pair has run. A call of the new side is then the caller's next one.
    pub(super) fn is_other_call(&mut self, callee: u64, call: &Insn) -> bool {
        let images = self.walker.rewrite.images;
        let old = self.opening(images.old, callee);
        old.returns && {
            let new = self.opening(images.new, call.target);
            !new.returns || new.copies != old.copies
        }
    }

    /// Whether the old callee only passes its arguments on in other registers, and the new call leads past that.
    fn skips_forwarder(&mut self, callee: u64, call: &Insn) -> bool {
        let images = self.walker.rewrite.images;
        let old = self.opening(images.old, callee);
        old.forwarded > 0
            && !self.opening(images.new, call.target).copies.starts_with(&old.copies[..old.forwarded])
    }
}
