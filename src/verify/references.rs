//! Compares the operands of two instructions, and puts the halves of addresses together.
//!
//! The halves may be far apart and run in any order. The old image's relocations say which belong together,
//! so no data flow is needed.

use std::ops::Range;

use foldhash::HashMap;

use super::image::{Relocation, within};
use super::isa::{Decoder, Insn, Operand, Pairing, Usage};
use super::{Both, Fault, Findings, Pointer, Subject};

const OPERAND: &str = "an operand differs";

#[derive(Clone, Default)]
pub struct References<'a> {
    /// Each upper half, and whether a lower one has been seen.
    highs: HashMap<Pairing, (Pointer, bool)>,
    lows: Vec<(Pairing, Pointer)>,
    whole: Vec<Pointer>,
    last_anchor: Option<Insn>,
    /// The relocations of the unit that was looked at last.
    nearby: (Range<u64>, &'a [Relocation]),
}

impl<'a> References<'a> {
    fn relocations(&mut self, subject: &Subject<'a>, site: u64) -> &'a [Relocation] {
        if !self.nearby.0.contains(&site) {
            let range = subject.units.at(site).map_or(0..0, |unit| unit.range.clone());
            self.nearby = (range.clone(), subject.images.old.relocations_in(range));
        }
        within(self.nearby.1, site..site + 1)
    }

    /// Compares two instructions of the same shape.
    pub fn compare(
        &mut self,
        subject: &Subject<'a>,
        decoder: &dyn Decoder,
        insns: Both<&Insn>,
    ) -> Result<(), Fault> {
        let site = insns.map(|insn| insn.address);
        for (old, new) in insns.old.operands.iter().flatten().zip(insns.new.operands.iter().flatten()) {
            let pointer = Pointer { value: Both { old: old.value, new: new.value }, site };
            let is_explained = match old.usage {
                Usage::Address => {
                    self.whole.push(pointer);
                    true
                }
                Usage::Access => subject.reads_the_same(pointer.value),
                Usage::Constant => self.constant(subject, old, pointer),
                Usage::Anchor => {
                    let relocations = self.relocations(subject, site.old);
                    let has_stated_users =
                        relocations.iter().any(|relocation| decoder.pairing(relocation, old).is_some());
                    self.last_anchor = Some(*insns.old).filter(|_| !has_stated_users);
                    self.add_high(Pairing::Anchor(site.old), pointer)
                }
                Usage::High | Usage::Low => match self.pairing(subject, decoder, insns.old, old) {
                    Some(pairing) if old.usage == Usage::High => self.add_high(pairing, pointer),
                    Some(pairing) => {
                        self.lows.push((pairing, pointer));
                        true
                    }
                    None => !pointer.value.differ(),
                },
            };
            if !is_explained {
                return Err(Fault::at(site, OPERAND));
            }
        }
        Ok(())
    }

    fn constant(&mut self, subject: &Subject<'a>, operand: &Operand, pointer: Pointer) -> bool {
        let image = subject.images.old;
        let matters =
            pointer.value.differ() || !image.is_position_independent() && image.is_code(operand.value);
        if matters && !self.relocations(subject, pointer.site.old + u64::from(operand.offset)).is_empty() {
            self.whole.push(pointer);
            return true;
        }
        !pointer.value.differ()
    }

    fn pairing(
        &mut self,
        subject: &Subject<'a>,
        decoder: &dyn Decoder,
        insn: &Insn,
        half: &Operand,
    ) -> Option<Pairing> {
        let relocations = self.relocations(subject, insn.address);
        // No relocation ties an `auipc` to the next instruction if an assembler or a linker resolved the pair.
        let neighbour =
            self.last_anchor.filter(|anchor| anchor.end() == insn.address && anchor.writes & insn.reads != 0);
        let stated = relocations.iter().find_map(|relocation| decoder.pairing(relocation, half));
        stated.or(neighbour.map(|anchor| Pairing::Anchor(anchor.address)))
    }

    fn add_high(&mut self, pairing: Pairing, half: Pointer) -> bool {
        self.highs.entry(pairing).or_insert((half, false)).0.value == half.value
    }

    /// The addresses that have become known since the last call.
    pub fn take_pointers(&mut self) -> Vec<Pointer> {
        self.lows.retain(|(pairing, low)| {
            let Some((high, is_used)) = self.highs.get_mut(pairing) else { return true };
            *is_used = true;
            let (old, new) =
                (high.value.old.wrapping_add(low.value.old), high.value.new.wrapping_add(low.value.new));
            self.whole.push(Pointer { value: Both { old, new }, site: low.site });
            false
        });
        std::mem::take(&mut self.whole)
    }

    /// Judges the halves that are still alone. Returns how many of them cannot be judged.
    pub fn finish(&self, subject: &Subject) -> Result<usize, Fault> {
        let highs = self
            .highs
            .iter()
            .filter(|(_, (_, is_used))| !is_used)
            .map(|(pairing, (half, _))| (pairing, half));
        let lone = highs.chain(self.lows.iter().map(|(pairing, half)| (pairing, half)));
        let judge = |(pairing, half): (&Pairing, &Pointer)| match *pairing {
            Pairing::Target(target) if !subject.images.old.is_code(target) => {
                Err(Fault::at(half.site, OPERAND))
            }
            _ => Ok(()),
        };
        Ok(Fault::first(lone.filter(|(_, half)| half.value.differ()).map(judge).collect())?.len())
    }
}

impl Subject<'_> {
    /// Whether an address has gone along with its section. The end of one section may be the start of another.
    pub(super) fn follows_section(&self, value: Both<u64>) -> bool {
        self.relocated.iter().any(|Both { old, new }| {
            let is_unwind_table =
                self.images.old.section_at(old.start).is_some_and(|s| s.name == b".eh_frame");
            match value.old.checked_sub(old.start).filter(|_| value.old <= old.end) {
                // Start-up code registers the table from any entry on.
                Some(_) if is_unwind_table && value.old < old.end => value.new == new.start,
                Some(offset) => {
                    value.new == new.start + offset || value == Both { old: old.end, new: new.end }
                }
                None => false,
            }
        })
    }

    fn reads_the_same(&self, address: Both<u64>) -> bool {
        if address.differ() {
            return self.follows_section(address);
        }
        let is_code = self.images.old.is_code(address.old) && !self.units.is_island(address.old);
        !is_code || !self.images.map(|image| image.unsigned(address.old, 4)).differ()
    }

    /// Passes a pointer to code on, and checks any other.
    pub(super) fn check_pointer(&self, pointer: Pointer, found: &mut Findings) -> Result<(), Fault> {
        let Pointer { value, site } = pointer;
        found.summary.references += usize::from(value.differ());
        if value.differ() && self.follows_section(value) {
            return Ok(());
        }
        if self.images.old.is_code(value.old) && !self.units.is_island(value.old) {
            found.pointers.push(pointer);
        } else if value.differ() {
            return Err(Fault::at(site, "an address of data has changed"));
        }
        Ok(())
    }
}
