//! What a walk knows, and the claims that it has yet to follow.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::labels::Labels;
use crate::verify::both::Both;
use crate::verify::callers::Callers;
use crate::verify::claim::{Claim, Obligations, Way};
use crate::verify::isa::Registers;
use crate::verify::isa::{Flow, Insn, InsnDecoder};
use crate::verify::liveness::{self, Need};
use crate::verify::mismatch::Mismatch;
use crate::verify::operands::OperandLog;
use crate::verify::read::Unwinder;
use crate::verify::rewrite::Rewrite;
use crate::verify::survey::Survey;

/// What is known of one group of tiles. It lasts from one round of claims to the next.
#[derive(Clone)]
pub struct Walk<'a> {
    pub group: usize,
    pub incoming: Vec<Claim>,
    pub seen: HashSet<Both<u64>>,
    pub operands: OperandLog<'a>,
    pub labels: Labels,
    /// Whether the function at an address overwrites a register.
    pub overwritten: HashMap<(u64, Registers), bool>,
}

/// A walk at work.
pub struct Walker<'w, 'a> {
    pub walk: &'w mut Walk<'a>,
    pub rewrite: &'w Rewrite<'a>,
    pub survey: &'w Survey,
    pub callers: &'w Callers<'w>,
    pub decoder: &'w mut dyn InsnDecoder,
    pub unwinders: Both<Unwinder<'a>>,
    /// Each with whether the instruction that leads there is the walk's own.
    pub pending: Vec<(Claim, bool)>,
    pub found: Obligations,
    /// The tile of the old instruction.
    pub tile: Range<u64>,
    /// The jumps and padding that each side has just passed.
    pub passed: Both<Vec<Insn>>,
}

impl Walk<'_> {
    pub fn new(survey: &Survey, group: usize) -> Self {
        let (incoming, seen, operands, overwritten) = Default::default();
        Walk {
            group,
            incoming,
            seen,
            operands,
            overwritten,
            labels: Labels::new(survey.jumps_indirectly(group)),
        }
    }
}

/// Where two instructions go on that do the same. A branch may be the opposite of the other.
pub fn successors(old: &Insn, new: &Insn) -> impl Iterator<Item = Both<u64>> + use<> {
    let [taken, next] =
        if old.is_negated == new.is_negated { [new.target, new.end()] } else { [new.end(), new.target] };
    let taken = Some(Both { old: old.target, new: taken }).filter(|_| old.flow == Flow::Branch);
    taken.into_iter().chain([Both { old: old.end(), new: next }])
}

impl Walker<'_, '_> {
    pub fn decode(&mut self, at: Both<u64>) -> Both<Insn> {
        let old = self.decoder.decode(self.rewrite.images.old, at.old);
        Both { old, new: self.rewrite.decode_new(self.decoder, at.new) }
    }

    pub fn is_own(&self, address: u64) -> bool {
        self.survey.group_at(self.rewrite, address) == self.walk.group
    }

    /// Whether the old code needs any of `registers` from `address` on.
    pub fn need(&mut self, address: u64, registers: Registers) -> Need {
        liveness::at(self.rewrite, self.callers, self.decoder, address, registers)
    }

    pub fn push(&mut self, claim: Claim, is_own: bool) -> Result<(), Mismatch> {
        let overwritten = self.survey.overwritten_at(claim.at.new);
        if overwritten.is_some_and(|jump| !jump.is_padding && jump.range.start != claim.at.new)
            && claim.way != Way::HandedOver
        {
            return Err(
                Mismatch::at(claim.at, "control comes to an instruction under a jump").from(claim.from)
            );
        }
        if claim.way == Way::Indirect {
            self.check_mark(claim)?;
        }
        if is_own {
            self.walk.labels.add_edge(claim.from.old, claim.at.old);
        }
        if self.walk.seen.insert(claim.at) {
            self.pending.push((claim, is_own));
        }
        Ok(())
    }

    pub fn check_mark(&mut self, claim: Claim) -> Result<(), Mismatch> {
        let insns = self.decode(claim.at);
        match insns.old.accepts & !insns.new.accepts {
            0 => Ok(()),
            _ => Err(Mismatch::at(claim.at, "the mark for indirect branches is missing").from(claim.from)),
        }
    }

    /// Whether `longjmp` may come back to `address`, which follows a call, with an indirect jump.
    pub fn is_resumed(&mut self, address: u64) -> bool {
        let is_mark = self.decoder.decode(self.rewrite.images.old, address).flow == Flow::Mark;
        // Where the function jumps indirectly, the mark may be for that, and is checked with its tables.
        is_mark
            && !self.survey.jumps_indirectly(self.walk.group)
            && self.tile.contains(&address)
            && !self.rewrite.tiles.is_function(address)
            && self
                .unwinders
                .old
                .frame(address)
                .is_none_or(|frame| frame.landing_pads().all(|pad| pad != address))
    }
}
