//! Compares the operands of two instructions, and puts the halves of addresses together.
//!
//! The halves may be far apart and run in any order. The old image's relocations say which belong together.
//! Without relocations, a half that has changed is followed to the instructions that read its register.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::both::Both;
use super::claim::PointerPair;
use super::isa::{Flow, Insn, InsnDecoder, Operand, Partner, Registers, Usage};
use super::mismatch::Mismatch;
use super::read::{Relocation, within};
use super::rewrite::Rewrite;

const OPERAND: &str = "an operand differs";

#[derive(Clone, Default)]
pub struct OperandLog<'a> {
    /// Each upper half, and whether a lower one has been seen.
    highs: HashMap<Partner, (PointerPair, bool)>,
    lows: Vec<(Partner, PointerPair)>,
    whole: Vec<PointerPair>,
    last_anchor: Option<Insn>,
    /// The anchors whose users no relocation names. Each must be completed by the next instruction, or stay.
    unstated: HashSet<u64>,
    /// Without relocations: the upper halves that have changed, and the lower ones by their old address.
    changed_highs: Vec<PointerPair>,
    changed_lows: HashMap<u64, PointerPair>,
    /// The old addresses of the pairs of those that have been put together.
    joined: HashSet<[u64; 2]>,
    /// The relocations of the tile that was looked at last.
    nearby: (Range<u64>, &'a [Relocation]),
}

impl<'a> OperandLog<'a> {
    fn relocations(&mut self, rewrite: &Rewrite<'a>, site: u64) -> &'a [Relocation] {
        if !self.nearby.0.contains(&site) {
            let range = rewrite.tiles.at(site).map_or(0..0, |tile| tile.range.clone());
            self.nearby = (range.clone(), rewrite.images.old.relocations_in(range));
        }
        within(self.nearby.1, site..site + 1)
    }

    /// Compares two instructions of the same shape.
    pub fn compare(
        &mut self,
        rewrite: &Rewrite<'a>,
        decoder: &dyn InsnDecoder,
        insns: Both<&Insn>,
    ) -> Result<(), Mismatch> {
        let site = insns.map(|insn| insn.address);
        for (old, new) in insns.old.operands.iter().flatten().zip(insns.new.operands.iter().flatten()) {
            let pointer = PointerPair { value: Both { old: old.value, new: new.value }, site };
            let is_explained = match old.usage {
                Usage::Address => {
                    self.whole.push(pointer);
                    true
                }
                Usage::Access => rewrite.reads_the_same(pointer.value),
                Usage::Constant => self.constant(rewrite, old, pointer),
                Usage::High | Usage::Anchor if rewrite.keeps_old_code => {
                    self.changed_highs.extend(Some(pointer).filter(|half| half.value.differ()));
                    true
                }
                Usage::Low if rewrite.keeps_old_code => {
                    !pointer.value.differ()
                        || self.changed_lows.entry(site.old).or_insert(pointer).value == pointer.value
                }
                // GNU ld calls an undefined weak function through the zero register, and leaves its anchor unused.
                Usage::Anchor
                    if old.value == site.old
                        && (decoder.text(rewrite.images.old, insns.old.end()))
                            .is_some_and(|next| next.is_any(&["jalr", "jr"]) && next.operands == "zero") =>
                {
                    true
                }
                Usage::Anchor => {
                    let relocations = self.relocations(rewrite, site.old);
                    let has_stated_users =
                        relocations.iter().any(|relocation| decoder.partner(relocation, old).is_some());
                    self.last_anchor = Some(*insns.old).filter(|_| !has_stated_users);
                    self.unstated.extend(self.last_anchor.map(|anchor| anchor.address));
                    self.add_high(Partner::Anchor(site.old), pointer)
                }
                Usage::High | Usage::Low => match self.partner(rewrite, decoder, insns.old, old) {
                    Some(partner) if old.usage == Usage::High => self.add_high(partner, pointer),
                    Some(partner) => {
                        self.lows.push((partner, pointer));
                        true
                    }
                    None => !pointer.value.differ(),
                },
            };
            if !is_explained {
                return Err(Mismatch::at(site, OPERAND));
            }
        }
        Ok(())
    }

    fn constant(&mut self, rewrite: &Rewrite<'a>, operand: &Operand, pointer: PointerPair) -> bool {
        let image = rewrite.images.old;
        let matters = pointer.value.differ()
            || !image.is_position_independent() && image.section_at(operand.value).is_some();
        let site = pointer.site.old + u64::from(operand.offset);
        // Without relocations a number may be anything. Only the address of a table is worth a guess.
        let may_be_table = || rewrite.keeps_old_code && !image.is_code(operand.value);
        if matters && (may_be_table() || !self.relocations(rewrite, site).is_empty()) {
            self.whole.push(pointer);
            return true;
        }
        !pointer.value.differ()
    }

    fn partner(
        &mut self,
        rewrite: &Rewrite<'a>,
        decoder: &dyn InsnDecoder,
        insn: &Insn,
        half: &Operand,
    ) -> Option<Partner> {
        let relocations = self.relocations(rewrite, insn.address);
        // No relocation ties an `auipc` to the next instruction if an assembler or a linker resolved the pair.
        let neighbour =
            self.last_anchor.filter(|anchor| anchor.end() == insn.address && anchor.writes & insn.reads != 0);
        let stated = relocations.iter().find_map(|relocation| decoder.partner(relocation, half));
        stated.or(neighbour.map(|anchor| Partner::Anchor(anchor.address)))
    }

    fn add_high(&mut self, partner: Partner, half: PointerPair) -> bool {
        self.highs.entry(partner).or_insert((half, false)).0.value == half.value
    }

    /// Completes each changed upper half with its readers. `cases` are where an indirect jump may go.
    pub fn pair_by_flow(
        &mut self,
        rewrite: &Rewrite,
        decoder: &mut dyn InsnDecoder,
        cases: &[u64],
    ) -> Result<(), Mismatch> {
        for high in &self.changed_highs {
            for (reader, is_sure) in readers(rewrite, decoder, high.site.old, cases) {
                let low = match (self.changed_lows.get(&reader.address), reader.operand(Usage::Low)) {
                    (Some(&low), _) => low,
                    (None, _) if !is_sure => continue,
                    (None, Some(offset)) => PointerPair {
                        value: Both::same(offset),
                        site: Both { old: reader.address, ..high.site },
                    },
                    (None, None) => return Err(Mismatch::at(high.site, OPERAND)),
                };
                if self.joined.insert([high.site.old, reader.address]) {
                    self.whole.push(PointerPair { value: high.value.plus(low.value), site: low.site });
                }
            }
        }
        Ok(())
    }

    /// The addresses that have become known since the last call.
    pub fn take_pointers(&mut self) -> Vec<PointerPair> {
        self.lows.retain(|(partner, low)| {
            let Some((high, is_used)) = self.highs.get_mut(partner) else { return true };
            *is_used = true;
            self.whole.push(PointerPair { value: high.value.plus(low.value), site: low.site });
            false
        });
        std::mem::take(&mut self.whole)
    }

    /// Judges the halves that are still alone. Returns how many of them cannot be judged.
    pub fn finish(&self, rewrite: &Rewrite) -> Result<usize, Mismatch> {
        let joined: HashSet<u64> = self.joined.iter().flatten().copied().collect();
        let changed = self.changed_highs.iter().chain(self.changed_lows.values());
        if let Some(site) = changed.map(|half| half.site).filter(|site| !joined.contains(&site.old)).min() {
            return Err(Mismatch::at(site, OPERAND));
        }
        let highs = self
            .highs
            .iter()
            .filter(|(_, (_, is_used))| !is_used)
            .map(|(partner, (half, _))| (partner, half));
        let lone = highs.chain(self.lows.iter().map(|(partner, half)| (partner, half)));
        let judge = |(partner, half): (&Partner, &PointerPair)| match *partner {
            Partner::Target(target) if !rewrite.images.old.is_code(target) => {
                Err(Mismatch::at(half.site, OPERAND))
            }
            Partner::Anchor(anchor) if self.unstated.contains(&anchor) => {
                Err(Mismatch::at(half.site, OPERAND))
            }
            _ => Ok(()),
        };
        Ok(Mismatch::first(lone.filter(|(_, half)| half.value.differ()).map(judge).collect())?.len())
    }
}

/// The old instructions that may read the result of the one at `writer`. One is not sure if the way to it
/// leads through a call, which may not return, or through an indirect jump.
fn readers(
    rewrite: &Rewrite,
    decoder: &mut dyn InsnDecoder,
    writer: u64,
    cases: &[u64],
) -> Vec<(Insn, bool)> {
    let writer = decoder.decode(rewrite.images.old, writer);
    let (mut found, mut seen, mut pending) = (Vec::new(), HashSet::default(), vec![(writer.end(), true)]);
    while let Some((address, is_sure)) = pending.pop() {
        if !seen.insert((address, is_sure)) {
            continue;
        }
        let insn = decoder.decode(rewrite.images.old, address);
        found.extend((insn.reads & writer.writes != 0).then_some((insn, is_sure)));
        match insn.flow {
            _ if insn.writes & writer.writes != 0 => {}
            Flow::Trap | Flow::Return => {}
            Flow::IndirectJump => pending.extend(cases.iter().map(|&case| (case, false))),
            _ => {
                let is_next = insn.flow != Flow::Jump && !rewrite.tiles.ends_at(insn.end());
                let jumps = insn.is_direct() && !insn.is_call() && !rewrite.is_entry(insn.target);
                pending.extend(is_next.then_some((insn.end(), is_sure && !insn.is_call())));
                pending.extend(jumps.then_some((insn.target, is_sure)));
            }
        }
    }
    found
}

/// Guesses the addresses that code without relocations builds from halves, by reading it in order.
#[derive(Default)]
pub struct LatestHalves {
    /// By register.
    values: [u64; Registers::BITS as usize],
    known: Registers,
}

impl LatestHalves {
    pub fn forget(&mut self, registers: Registers) {
        self.known &= !registers;
    }

    /// The address that `insn` completes.
    pub fn complete(&mut self, insn: &Insn) -> Option<u64> {
        let base = self.values.get((insn.reads & self.known).trailing_zeros() as usize);
        let address = base.zip(insn.operand(Usage::Low)).map(|(high, low)| high.wrapping_add(low));
        self.known &= !insn.writes;
        if let Some(high) = insn.operand(Usage::High).or(insn.operand(Usage::Anchor))
            && let Some(value) = self.values.get_mut(insn.writes.trailing_zeros() as usize)
        {
            (*value, self.known) = (high, self.known | insn.writes);
        }
        address
    }
}
