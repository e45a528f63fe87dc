//! Remembers capstone's answers.

use foldhash::HashMap;

use super::insn::{Insn, Operand, Usage};

/// The latest instructions of an ISA whose encodings fit a word, as they decode at address 0.
#[derive(Default)]
pub struct Memo {
    /// Apart from the instructions, so that it fits a cache.
    indices: HashMap<u32, u32>,
    insns: Vec<Insn>,
}

impl Memo {
    pub fn get(&mut self, word: u32, address: u64, decode: impl FnOnce() -> Insn) -> Insn {
        const LARGEST: usize = 400_000;
        if self.insns.len() == LARGEST {
            self.indices.clear();
            self.insns.clear();
        }
        let index = *self.indices.entry(word).or_insert_with(|| {
            self.insns.push(decode());
            self.insns.len() as u32 - 1
        });
        let mut insn = self.insns[index as usize];
        (insn.address, insn.target) = (address, insn.target.wrapping_add(address));
        if let Some(Operand { usage: Usage::Address | Usage::Access | Usage::Anchor, value, .. }) =
            &mut insn.operands[0]
        {
            *value = value.wrapping_add(address);
        }
        insn
    }
}
