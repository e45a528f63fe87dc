//! Counts where an indirect call or jump goes, in a hash table with linear probing.
//!
//! The code is inlined at each site: a call would need a link register, which unwind tables cannot follow
//! there. A pair that finds no slot within [`PROBES`] is not counted.

use super::assembler::Assembler;
use super::frame::Frame;
use crate::arch::micro::Micro::{
    Add, AddImmediate, Constant, Copy, Increment, Load, Multiply, RestoreFlags, SaveFlags, ShiftLeft,
    ShiftRight, Store, Subtract,
};
use crate::arch::micro::Relation::{Equal, Less, NotEqual, NotLess};
use crate::arch::micro::Size::Word;
use crate::arch::{Arch, Register, Registers};
use crate::profile::counts::{SLOT_SIZE, TRACE_PROBES as PROBES};

/// Odd, with well-mixed bits.
const MULTIPLIER: i32 = 0x61c8_8647;

/// The registers that a site fills in before it runs [`Trace::record`].
#[derive(Clone, Copy)]
pub struct Trace {
    pub frame: Frame,
    pub target: Register,
    pub table: Register,
    pub image_start: Register,
    /// The site's offset in the image.
    pub site: Register,
    keeps_flags: bool,
}

impl Trace {
    pub fn new(arch: &dyn Arch, keeps_flags: bool) -> Trace {
        let [target, table, image_start, site, ..] = arch.machine().arguments;
        let keeper = if keeps_flags { arch.machine().flags_keeper } else { Registers::NONE };
        let saved = Registers::from_iter([target, table, image_start, site]) | keeper;
        Trace { frame: Frame::new(arch, saved), target, table, image_start, site, keeps_flags }
    }

    /// Counts the pair in a table of `1 << bits` slots, and restores the registers.
    pub fn record(&self, arch: &dyn Arch, bits: u8, is_atomic: bool) -> Vec<u8> {
        let &Trace { target: key, table: slot, image_start: start, site, .. } = self;
        let mut asm = Assembler::new(arch);
        let [outside, inside, found, done] = [(); 4].map(|()| asm.label());
        // Addresses in other files change from run to run, so they all count as offset 0.
        asm.emit(self.keeps_flags.then_some(SaveFlags));
        asm.jump_if(key, Less, start, outside);
        asm.jump_if(key, Less, slot, inside);
        asm.bind(outside);
        asm.emit([Copy { to: key, from: start }]);
        asm.bind(inside);
        asm.emit([Subtract(key, start)]);

        let hash = start;
        let slot_bits = SLOT_SIZE.ilog2() as u8;
        asm.emit([Constant(hash, MULTIPLIER), Multiply(hash, key), ShiftRight(hash, 16), Add(hash, site)]);
        asm.emit([ShiftLeft(hash, 64 - bits), ShiftRight(hash, 64 - bits - slot_bits), Add(slot, hash)]);
        asm.emit([ShiftLeft(site, 32), Add(key, site)]);

        // No key is 0, and none is below 2^32; so a small count of probes also serves to tell an empty slot.
        let (probes, stored) = (hash, site);
        asm.emit([Constant(probes, PROBES as i32)]);
        let (probe, next) = (asm.label(), asm.label());
        asm.emit([Load { to: stored, base: slot, offset: 0, size: Word }]);
        asm.jump_if(stored, Equal, key, found);
        asm.jump_if(stored, NotLess, probes, next);
        asm.emit([Store { from: key, base: slot, offset: 0, size: Word }]);
        asm.jump(found);
        asm.bind(next);
        asm.emit([AddImmediate(slot, SLOT_SIZE as i16), AddImmediate(probes, -1), Constant(stored, 0)]);
        asm.jump_if(probes, NotEqual, stored, probe);
        asm.jump(done);

        asm.bind(found);
        asm.emit([AddImmediate(slot, 8), Increment { at: slot, scratch: [probes, stored], is_atomic }]);
        asm.bind(done);
        asm.emit(self.keeps_flags.then_some(RestoreFlags).into_iter().chain(self.frame.restore()));
        asm.finish()
    }
}
