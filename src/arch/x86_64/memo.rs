//! Remembers what was worked out about whole instructions.
//!
//! Decoding an instruction and listing its registers costs more than most analyses do with the answer. But the answer
//! depends only on the instruction's bytes, and nine in ten have been seen just before.

use std::sync::{Mutex, MutexGuard};

use iced_x86::{Instruction, InstructionInfoFactory};

use super::decode::{classify, decoder};
use super::lengths::{Field, Known, Lengths, window};
use super::{effects, fingerprint};
use crate::arch::{Effects, Fingerprint, Insn, RegisterUse, Traffic};

/// Further threads share these.
const TABLES: usize = 64;

/// Something that follows from an instruction.
pub(super) trait Fact: Copy {
    /// Its table has `1 << SLOT_BITS` slots, and should fit the second-level cache.
    const SLOT_BITS: u32;
    /// Whether it holds for any displacement in the instruction's memory operand.
    const IGNORES_DISPLACEMENT: bool;

    fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self;
}

impl Fact for (Effects, Traffic) {
    const SLOT_BITS: u32 = 12;
    const IGNORES_DISPLACEMENT: bool = false;

    fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        (effects::of(instruction, factory), effects::traffic(instruction))
    }
}

impl Fact for (RegisterUse, Fingerprint) {
    const SLOT_BITS: u32 = 13;
    const IGNORES_DISPLACEMENT: bool = true;

    fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        (effects::of(instruction, factory).into(), fingerprint::of(instruction))
    }
}

pub(super) struct Memo<T>(Box<[OwnCacheLine<T>; TABLES]>);

#[repr(align(128))]
struct OwnCacheLine<T>(Mutex<Table<T>>);

struct Table<T> {
    /// Each holds the last instruction that hashed to it.
    slots: Vec<Option<(u128, T)>>,
    factory: InstructionInfoFactory,
}

/// The current thread's table.
pub(super) struct Recall<'m, T> {
    lengths: &'m Lengths,
    table: MutexGuard<'m, Table<T>>,
}

impl<T> Default for Memo<T> {
    fn default() -> Self {
        let table = || Table { slots: Vec::new(), factory: InstructionInfoFactory::new() };
        Memo(Box::new(std::array::from_fn(|_| OwnCacheLine(Mutex::new(table())))))
    }
}

impl<T: Fact> Memo<T> {
    pub fn open<'m>(&'m self, lengths: &'m Lengths) -> Recall<'m, T> {
        let own = &self.0[rayon::current_thread_index().unwrap_or(0) % TABLES];
        let mut table = own.0.lock().expect("a panic ends the rewrite");
        table.slots.resize(1 << T::SLOT_BITS, None);
        Recall { lengths, table }
    }
}

impl<T: Fact> Recall<'_, T> {
    /// For the first instruction of `bytes`.
    #[inline]
    pub fn get(&mut self, bytes: &[u8], address: u64) -> (Insn, T) {
        let known = self.lengths.get(bytes, address);
        // Such an instruction's facts hold the address that it names.
        let Some(known) = known.filter(|known| T::IGNORES_DISPLACEMENT || known.field != Field::Relative)
        else {
            return self.work_out(bytes, address);
        };
        let key = Self::key(bytes, &known);
        let hash = ((key >> 64) as u64 ^ key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = (hash >> (64 - T::SLOT_BITS)) as usize;
        match self.table.slots[slot] {
            Some((held, fact)) if held == key => (known.insn, fact),
            _ => {
                let (insn, fact) = self.work_out(bytes, address);
                self.table.slots[slot] = Some((key, fact));
                (insn, fact)
            }
        }
    }

    /// The bytes that matter. Those that settle the length are among them.
    #[inline]
    fn key(bytes: &[u8], known: &Known) -> u128 {
        let below = |offset: u8| (1u128 << (8 * offset)) - 1;
        let is_ignored = T::IGNORES_DISPLACEMENT || known.field == Field::Target;
        let field = known.field_range();
        let ignored = if is_ignored { below(field.end) - below(field.start) } else { 0 };
        window(bytes) & below(known.insn.len) & !ignored
    }

    fn work_out(&mut self, bytes: &[u8], address: u64) -> (Insn, T) {
        let instruction = decoder(bytes, address).decode();
        let insn = classify(&instruction);
        self.lengths.learn(bytes, &instruction, insn);
        (insn, T::of(&instruction, &mut self.table.factory))
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use xxhash_rust::xxh3::xxh3_64;

    use super::super::lengths::tests::samples;
    use super::*;

    fn check<T: Fact + Debug>() {
        let (lengths, memo, mut factory) =
            (Lengths::default(), Memo::<T>::default(), InstructionInfoFactory::new());
        let mut recall = memo.open(&lengths);
        // The endings of one beginning follow each other, so a key that leaves out too much finds a neighbour's facts.
        for (address, bytes) in (1u64 << 40..)
            .zip(samples())
            .filter(|(_, bytes)| xxh3_64(&bytes[..bytes.len() - 16]).is_multiple_of(16))
        {
            let instruction = decoder(&bytes, address).decode();
            let expected = (classify(&instruction), T::of(&instruction, &mut factory));
            assert_eq!(format!("{:?}", recall.get(&bytes, address)), format!("{expected:?}"), "{bytes:x?}");
        }
    }

    #[test]
    fn what_is_recalled_is_what_the_decoder_says() {
        check::<(Effects, Traffic)>();
        check::<(RegisterUse, Fingerprint)>();
    }
}
