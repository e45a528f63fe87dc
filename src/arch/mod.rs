//! Everything that depends on the instruction set, behind one trait.
//!
//! An instruction is a range of the input's bytes. Only control flow and operands that name an address
//! carry meaning; the rest is copied. Relocations say what is a reference and which halves form a pair.
//! The bytes say where it points, because linkers relax instructions and leave the relocations as they were.

mod aarch64;
mod access;
mod code;
mod disassembler;
mod effects;
mod facts;
mod fingerprint;
pub mod micro;
mod reframe;
mod riscv;
#[cfg(test)]
mod tests;
mod x86_64;

use std::ops::Range;

use object::elf;

pub use access::{DataAccess, UnlinkedCode};
pub use code::{Code, Flaw, Flow, Insn, Operand, Usage};
pub use disassembler::disassembler;
pub use effects::{Effects, Memory, Op, Register, RegisterUse, Registers, Traffic, Width};
pub use facts::Facts;
pub use fingerprint::Fingerprint;
use fingerprint::Forms;
pub use reframe::{FrameOp, Reframe, Rename, Slots};

use crate::elf::Image;
use crate::{Error, Result};

pub const CACHE_LINE: u64 = 64;

/// One instruction, or the few that stand for one.
pub type Bytes = arrayvec::ArrayVec<u8, 36>;

#[inline]
pub fn bytes(slice: &[u8]) -> Bytes {
    slice.try_into().expect("no encoding is that long")
}

/// The condition of a branch, in a form that only its ISA reads. Packing it takes eight bytes off each item
/// of a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(2))]
pub struct Condition(u32);

/// A direct transfer of control, whatever its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    Jump,
    /// A jump whose target may lack [`Facts::entry_mark`].
    UnmarkedJump,
    Branch(Condition),
    /// A call that leaves the return address in this register, on ISAs that have a choice.
    Call(Register),
}

/// Where an instruction is encoded.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub address: u64,
    /// Shorter forms are ruled out. Relaxation only raises this, so it ends.
    pub min_size: usize,
    /// A register whose value is not needed.
    pub scratch: Option<Register>,
}

impl Site {
    pub fn at(address: u64) -> Site {
        Site { address, min_size: 0, scratch: None }
    }

    fn after(self, len: usize) -> Site {
        Site { address: self.address + len as u64, min_size: self.min_size.saturating_sub(len), ..self }
    }

    fn distance_to(&self, target: u64) -> i64 {
        target.wrapping_sub(self.address) as i64
    }
}

/// What a relocation outside instructions computes. The number is the field's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataRelocation {
    Absolute(u8),
    /// The target less the field's own address.
    Relative(u8),
    /// The first half of a difference of two addresses.
    Add(u8),
    Subtract(u8),
    /// The loader adds the load address to the addend.
    Rebased,
    /// It does not put the symbol's address anywhere, or the dynamic symbol alone decides.
    Inert,
    /// The loader stores the symbol's address and ignores the addend, where `-z mark-plt` names the PLT entry.
    Slot,
    Unknown,
}

/// How many instructions an encoded [`Transfer`] is, and whether it hops over a jump when not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost {
    pub instructions: u8,
    pub detours: bool,
}

/// An instruction on a path.
#[derive(Clone, Copy)]
pub struct Passed<'a> {
    pub bytes: &'a [u8],
    /// Whether the path goes on at its target.
    pub is_taken: bool,
}

pub trait Arch: micro::Assemble + Reframe + Sync {
    fn facts(&self) -> &Facts;

    /// Appends the instructions in `range`, which holds no marked data, and the addresses that they name.
    fn decode(&self, image: &Image, range: Range<u64>, code: &mut Code);

    /// The first instruction of `bytes`, and what it does to registers.
    fn describe(&self, bytes: &[u8], address: u64) -> (Insn, Effects);

    /// The first instruction of `bytes`, as a stale profile would know it. It needs no relocations.
    fn fingerprint(&self, bytes: &[u8], address: u64) -> (Insn, Fingerprint);

    /// Likewise for all of `bytes`.
    fn fingerprints(&self, bytes: &[u8], address: u64) -> (Vec<Insn>, Vec<Fingerprint>) {
        each_instruction(bytes, address, |bytes, address| self.fingerprint(bytes, address))
    }

    /// What each of these decoded instructions does to registers.
    fn effects(&self, image: &Image, insns: &[Insn]) -> Vec<Effects> {
        insns.iter().map(|insn| self.describe(image.bytes_in(insn.range()), insn.address).1).collect()
    }

    /// The part of those that liveness needs, which may be quicker to find.
    fn register_uses(&self, image: &Image, insns: &[Insn]) -> Vec<RegisterUse> {
        insns.iter().map(|insn| self.describe(image.bytes_in(insn.range()), insn.address).1.into()).collect()
    }

    /// How the first instruction of `bytes` uses memory.
    fn traffic(&self, bytes: &[u8]) -> Traffic;

    fn data_relocation(&self, kind: elf::RelocationType) -> DataRelocation;

    /// What a direct jump, branch or call does.
    fn transfer(&self, insn: &[u8]) -> Transfer;

    fn invert(&self, condition: Condition) -> Condition;

    /// The shortest form that is allowed at `site` and reaches `target`.
    fn encode(&self, transfer: Transfer, site: Site, target: u64) -> Option<Bytes>;

    fn cost(&self, transfer: Transfer, size: usize) -> Cost;

    /// A direct jump, branch or call with another target and the same length.
    fn redirect(&self, insn: &[u8], address: u64, target: u64) -> Option<Bytes>;

    /// An instruction as it must be at `site` for its operand to name `target`. `anchor` is the new address
    /// of the operand's anchor. With a `min_size` of the old length it keeps that length if it can.
    fn relocate(&self, insn: &[u8], operand: &Operand, site: Site, anchor: u64, target: u64)
    -> Option<Bytes>;

    /// The number that an instruction loads, if it can be the upper half of an absolute address.
    fn upper_half_of_constant(&self, _insn: &[u8]) -> Option<u64> {
        None
    }

    /// What an instruction adds to a register, if it can be the lower half of an address.
    fn lower_half(&self, _insn: &[u8]) -> Option<(Register, i64)> {
        None
    }

    /// The largest value that `index` can have after a path, which is given from its last instruction back.
    fn largest_index(&self, _path: &mut dyn Iterator<Item = Passed>, _index: Register) -> Option<u64> {
        None
    }

    /// The call of the same length that goes where an indirect jump does.
    fn call_instead(&self, jump: &[u8]) -> Option<Bytes>;

    /// Where a linker's long thunk at `address` leads, if one starts there. It has no relocations.
    fn thunk_target(&self, _image: &Image, _address: u64) -> Option<u64> {
        None
    }

    /// Whether an instruction trips a processor erratum if it comes to follow certain others.
    fn needs_lead_in(&self, _insn: &[u8]) -> bool {
        false
    }

    /// The mark that code must start with to stand in for `code` as the target of an indirect transfer.
    fn landing_mark(&self, _code: &[u8]) -> &'static [u8] {
        &[]
    }

    /// The load and the addition of a jump table dispatch, changed to use signed 32-bit entries.
    fn widen_dispatch(&self, _load: &[u8], _add: &[u8]) -> Option<[[u8; 4]; 2]> {
        None
    }
}

pub fn for_image(image: &Image) -> Result<Box<dyn Arch>> {
    match image.machine() {
        elf::EM_X86_64 => Ok(Box::new(x86_64::X86_64::default())),
        elf::EM_AARCH64 => Ok(Box::new(aarch64::AArch64::for_image(image))),
        elf::EM_RISCV => Ok(Box::new(riscv::RiscV::for_image(image)?)),
        machine => Err(Error::Declined(format!("machine {machine:?} is not supported"))),
    }
}

fn each_instruction<T>(
    bytes: &[u8],
    address: u64,
    mut read: impl FnMut(&[u8], u64) -> (Insn, T),
) -> (Vec<Insn>, Vec<T>) {
    let (mut insns, mut facts) = (Vec::with_capacity(bytes.len() / 3), Vec::with_capacity(bytes.len() / 3));
    let mut offset = 0;
    while offset < bytes.len() {
        let (insn, fact) = read(&bytes[offset..], address + offset as u64);
        offset += usize::from(insn.len.max(1));
        insns.push(insn);
        facts.push(fact);
    }
    (insns, facts)
}

/// Whether `value` fits in a signed field of `bits` bits.
fn fits(value: i64, bits: u32) -> bool {
    sign_extend(value as u64, bits) == value
}

fn sign_extend(value: u64, bits: u32) -> i64 {
    (value << (64 - bits)) as i64 >> (64 - bits)
}

/// `len` bits of `word`, from bit `start` up.
fn field(word: u32, start: u32, len: u32) -> u32 {
    word >> start & ((1 << len) - 1)
}

fn words<const N: usize>(words: [u32; N]) -> Bytes {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

#[inline]
fn concat(mut first: Bytes, second: Bytes) -> Bytes {
    first.try_extend_from_slice(&second).expect("no encoding is that long");
    first
}
