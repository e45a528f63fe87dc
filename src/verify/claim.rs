//! What one check leaves for others to settle.

use super::both::Both;
use super::isa::{Insn, InsnDecoder, Registers};
use super::summary::Summary;

/// That the new image, run from one address, does what the old one does from another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub at: Both<u64>,
    pub way: Way,
    /// The instruction or word that leads there.
    pub from: Both<u64>,
}

/// How control comes to a claim's addresses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Direct,
    Indirect,
    /// Another function's walk has followed it this far, past any jumps and padding.
    HandedOver,
}

/// An address that an instruction or a word holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PointerPair {
    pub value: Both<u64>,
    pub site: Both<u64>,
}

/// A call in moved code.
#[derive(Clone, Copy)]
pub struct MovedCall {
    pub site: Both<u64>,
    /// Where it returns to. For an inlined call, the new address is 0.
    pub end: Both<u64>,
    /// The old target of a direct call.
    pub callee: Option<u64>,
    pub link: Registers,
}

/// The way into a function whose address the program computes.
pub struct Passage {
    pub entry: u64,
    /// The instructions that the new code runs, up to the function's first real one.
    pub route: Vec<u64>,
    pub from: Both<u64>,
}

#[derive(Default)]
pub struct Obligations {
    pub claims: Vec<Claim>,
    /// Those that point to code.
    pub pointers: Vec<PointerPair>,
    pub calls: Vec<MovedCall>,
    pub passages: Vec<Passage>,
    pub summary: Summary,
}

impl Claim {
    pub fn direct(at: Both<u64>, from: Both<u64>) -> Claim {
        Claim { at, way: Way::Direct, from }
    }

    pub fn indirect(at: Both<u64>, from: Both<u64>) -> Claim {
        Claim { at, way: Way::Indirect, from }
    }

    /// That an old address still works, because something at `site` goes on naming it.
    pub fn unchanged(address: u64, site: u64) -> Claim {
        Claim::indirect(Both::same(address), Both::same(site))
    }
}

impl MovedCall {
    pub fn new(decoder: &dyn InsnDecoder, old: &Insn, new_site: u64, new_end: u64) -> MovedCall {
        MovedCall {
            site: Both { old: old.address, new: new_site },
            end: Both { old: old.end(), new: new_end },
            callee: Some(old.target).filter(|_| old.is_direct()),
            link: old.writes & !decoder.stack_pointer(),
        }
    }
}

impl Obligations {
    pub fn absorb(&mut self, other: Obligations) {
        self.claims.extend(other.claims);
        self.pointers.extend(other.pointers);
        self.calls.extend(other.calls);
        self.passages.extend(other.passages);
        self.summary += other.summary;
    }
}
