//! What an instruction does to the set of dead registers.
//!
//! Asking the decoder costs more than all the rest of the analysis. But the answer depends only on the instruction's
//! bytes, and most instructions have been seen before, so answers are remembered.

use std::sync::Mutex;

use crate::arch::{Flow, Insn, Registers};
use crate::elf::integer;
use crate::program::Program;
use crate::runtime::Runtime;

const SLOT_BITS: u32 = 15;

/// How code maps the registers that are dead after it to those that are dead before it.
#[derive(Clone, Copy)]
pub struct Passage {
    /// Dead before it in any case.
    pub frees: Registers,
    /// Dead before it if dead after it.
    pub spares: Registers,
}

impl Passage {
    pub const EMPTY: Passage = Passage { frees: Registers::NONE, spares: Registers::ALL };

    pub fn apply(self, after: Registers) -> Registers {
        self.frees | (after & self.spares)
    }

    pub fn then(self, next: Passage) -> Passage {
        Passage { frees: self.apply(next.frees), spares: self.spares & next.spares }
    }
}

/// An instruction's bytes and its passage. A slot holds the last one that hashed to it.
type Slot = (u64, Passage);

/// A table for each thread.
pub struct KnownPassages(Vec<Mutex<Vec<Slot>>>);

impl Default for KnownPassages {
    fn default() -> Self {
        KnownPassages((0..rayon::current_num_threads()).map(|_| Mutex::default()).collect())
    }
}

impl KnownPassages {
    pub fn of(&self, program: &Program, runtime: &Runtime, insns: &[Insn]) -> Vec<Passage> {
        let thread = rayon::current_thread_index().unwrap_or(0) % self.0.len();
        let mut table = self.0[thread].lock().expect("a panic ends the rewrite");
        table.resize(1 << SLOT_BITS, (0, Passage::EMPTY));

        let (mut unknown, mut places) = (Vec::new(), Vec::new());
        let look_up = |(index, insn): (usize, &Insn)| {
            // A call may come out in another form than it had, and so does not count as writing anything.
            if insn.flow == Flow::Call {
                return Passage { frees: runtime.dead_at(program, insn.target), spares: Registers::NONE };
            }
            let key = key(program, insn);
            let (known, passage) = table[slot(key)];
            if known != key || key == 0 {
                unknown.push(*insn);
                places.push((index, key));
            }
            passage
        };
        let mut all: Vec<Passage> = insns.iter().enumerate().map(look_up).collect();

        for ((index, key), effects) in places.into_iter().zip(program.arch.effects(program.image, &unknown)) {
            let goes_on =
                matches!(insns[index].flow, Flow::Next | Flow::Nop | Flow::Mark | Flow::Jump | Flow::Branch);
            let spares = if goes_on { Registers::ALL - effects.reads } else { Registers::NONE };
            all[index] = Passage { frees: effects.writes - effects.reads, spares };
            table[slot(key)] = (key, all[index]);
        }
        all
    }
}

/// The bytes as a number, or 0 if there are too many.
fn key(program: &Program, insn: &Insn) -> u64 {
    if insn.len <= 8 { integer(program.image.bytes_in(insn.range()), false) } else { 0 }
}

fn slot(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
}
