//! Compares the bytes of one tile in the two images, and notes what its code refers to.

use super::overwritten::{Overwritten, Tracker};
use crate::verify::both::Both;
use crate::verify::claim::{Claim, Obligations};
use crate::verify::isa::{Flow, Insn, InsnDecoder, Registers, Usage};
use crate::verify::mismatch::Mismatch;
use crate::verify::operands::{LatestHalves, OperandLog};
use crate::verify::read::Tile;
use crate::verify::rewrite::Rewrite;

#[derive(Default)]
pub struct Inspection {
    pub is_changed: bool,
    pub is_vacated: bool,
    /// What is wrong with it, unless it turns out to be vacated.
    pub fault: Option<Mismatch>,
    pub jumps_indirectly: bool,
    pub may_hold_data: bool,
    pub overwritten: Vec<Overwritten>,
    pub found: Obligations,
    pub calls: Vec<DirectCall>,
    pub exits: Vec<Exit>,
    pub taken: Vec<u64>,
    pub loaded_slots: Vec<u64>,
}

#[derive(Clone, Copy)]
pub struct DirectCall {
    pub target: u64,
    pub end: u64,
    /// The registers that it writes, which include the one that takes the return address.
    pub link: Registers,
}

/// A jump or a branch that leaves its tile.
pub struct Exit {
    pub jump: u64,
    pub target: u64,
}

pub fn tile(rewrite: &Rewrite, decoder: &mut dyn InsnDecoder, tile: &Tile) -> Result<Inspection, Mismatch> {
    let is_changed = rewrite.images.map(|image| image.bytes(&tile.range)).differ();
    // Another function there may happen to look the same.
    let compared = (!rewrite.images.new.has_reclaimed(tile.range.start))
        .then(|| compare(rewrite, decoder, tile, is_changed));
    let fault = match compared {
        Some(Ok(Some(inspection))) => return Ok(inspection),
        Some(Err(fault)) => Some(fault),
        _ => None,
    };
    let old = compare(rewrite, decoder, tile, false)?.unwrap_or_default();
    Ok(Inspection { is_changed, is_vacated: fault.is_none(), fault, found: Obligations::default(), ..old })
}

/// Gives `None` if the tile is vacated.
fn compare(
    rewrite: &Rewrite,
    decoder: &mut dyn InsnDecoder,
    tile: &Tile,
    is_changed: bool,
) -> Result<Option<Inspection>, Mismatch> {
    let Both { old: before, new: after } = rewrite.images;
    let got = before.section_named(b".got").map_or(0..0, |section| section.range.clone());
    let mut inspection = Inspection { is_changed, may_hold_data: tile.is_gap, ..Inspection::default() };
    let (mut operands, mut halves) = (OperandLog::default(), LatestHalves::default());
    let (mut tracker, mut runs_on) = (Tracker::new(tile.is_gap), false);
    for part in rewrite.tiles.code_in(&tile.range) {
        let mut address = part.start;
        while address < part.end {
            let old = decoder.decode(before, address);
            let within = address..old.end().min(part.end);
            let mut differs = is_changed && before.bytes(&within) != after.bytes(&within)
                || is_changed && rewrite.keeps_old_code && starts_long_jump(rewrite, decoder, &old);
            let mut new = if differs { &decoder.decode(after, address) } else { &old };
            let is_replaced = differs && !is_alike(&old, new);
            if rewrite.keeps_old_code {
                inspection.taken.extend(halves.complete(&old));
                if is_changed && tracker.step(decoder, rewrite.images, &old, is_replaced)? {
                    (new, differs) = (&old, false);
                }
            } else if is_replaced {
                return Ok(None);
            }

            // What cannot be decoded may be data, and so may what follows it.
            inspection.may_hold_data |= old.flow == Flow::Unknown && old.len == 1;
            let matters = !inspection.may_hold_data || rewrite.keeps_old_code;
            if old.is_direct() && (matters || differs) {
                inspection.add_transfer(tile, Both { old: &old, new }, &tracker.found);
            }
            if old.operands[0].is_some() && (matters || is_changed) {
                match operands.compare(rewrite, decoder, Both { old: &old, new }) {
                    Err(mismatch) if rewrite.keeps_old_code => return Err(mismatch),
                    Err(_) if is_changed => return Ok(None),
                    _ => {}
                }
                let slot =
                    old.operand(Usage::Access).filter(|slot| old.flow == Flow::Next && got.contains(slot));
                inspection.loaded_slots.extend(slot);
            }
            inspection.jumps_indirectly |= old.flow == Flow::IndirectJump;
            if old.flow != Flow::Nop {
                // A last call seldom returns, but an entry is not given up on that hope.
                let returns = old.is_call()
                    && old.end() == part.end
                    && rewrite.is_lost_entry(rewrite.past_padding(part.end));
                runs_on = returns || matches!(old.flow, Flow::Next | Flow::Branch) && old.end() <= part.end;
            }
            address = old.end();
        }
        if runs_on && !inspection.may_hold_data && address == tile.range.end {
            inspection.found.claims.push(Claim::direct(Both::same(address), Both::same(tile.range.start)));
        }
    }
    operands.pair_by_flow(rewrite, decoder, &[])?;
    for pointer in operands.take_pointers() {
        rewrite.check_pointer(pointer, &mut inspection.found)?;
        inspection.taken.push(pointer.value.old);
    }
    inspection.found.summary.undecided += operands.finish(rewrite)?;
    inspection.overwritten = tracker.found;
    Ok(Some(inspection))
}

/// A no-op's operand is no reference, so it may not change.
/// The first instruction of a long jump may by chance be the one that it was written over.
fn starts_long_jump(rewrite: &Rewrite, decoder: &mut dyn InsnDecoder, old: &Insn) -> bool {
    const LONGEST_REST: u64 = 8;
    let differ = |end| rewrite.images.map(|image| image.bytes(&(old.end()..end))).differ();
    differ(old.end() + LONGEST_REST) && {
        let new = decoder.decode(rewrite.images.new, old.address);
        new.flow == Flow::Jump && new.len > old.len && differ(new.end())
    }
}

fn is_alike(old: &Insn, new: &Insn) -> bool {
    let traits = |insn: &Insn| (insn.len, insn.flow, insn.shape, insn.is_negated, insn.scratch);
    traits(old) == traits(new) && old.flow != Flow::Nop
}

impl Inspection {
    fn add_transfer(&mut self, tile: &Tile, insns: Both<&Insn>, overwritten: &[Overwritten]) {
        let (at, old) = (insns.map(|insn| insn.target), insns.old);
        let leaves = !tile.range.contains(&at.old);
        match old.flow {
            Flow::Call => self.calls.push(DirectCall { target: at.old, end: old.end(), link: old.writes }),
            _ => self.exits.extend(leaves.then_some(Exit { jump: old.address, target: at.old })),
        }
        // Nothing runs a branch that is gone itself.
        let is_gone = overwritten.last().is_some_and(|last| last.range.contains(&old.address));
        if !is_gone && (leaves || at.differ() || self.is_changed) {
            self.found.summary.references += usize::from(at.differ());
            self.found.claims.push(Claim::direct(at, Both::same(old.address)));
        }
    }
}
