//! Capstone's listing of an instruction. It is more uniform, and more often right, than its operand details.

use std::fmt;
use std::hash::Hash;

use capstone::Capstone;

use super::insn::{Flow, Insn};
use crate::verify::read::digest;

pub struct Text {
    pub mnemonic: String,
    pub operands: String,
}

impl Text {
    pub fn read(capstone: &Capstone, bytes: &[u8], address: u64) -> Option<Text> {
        let insns = capstone.disasm_count(&bytes[..bytes.len().min(15)], address, 1).ok()?;
        let insn = insns.first()?;
        Some(Text { mnemonic: insn.mnemonic()?.into(), operands: insn.op_str()?.into() })
    }

    /// The registers, numbers and keywords among its operands.
    pub fn words(&self) -> impl DoubleEndedIterator<Item = &str> {
        words(&self.operands)
    }

    pub fn has(&self, part: &str) -> bool {
        self.operands.contains(part)
    }

    pub fn last_number(&self) -> Option<u64> {
        self.words().rev().find_map(number)
    }

    pub fn is_any(&self, mnemonics: &[&str]) -> bool {
        mnemonics.contains(&self.mnemonic.as_str())
    }

    pub fn starts_with_any(&self, prefixes: &[&str]) -> bool {
        prefixes.iter().any(|prefix| self.mnemonic.starts_with(prefix))
    }

    /// Its mnemonic, and its operands without the last number.
    pub fn shape_without_number(&self) -> u128 {
        let last = self.words().rev().position(|word| number(word).is_some());
        let words = self.words().rev().enumerate().filter(|&(index, _)| Some(index) != last);
        words.fold(shape(&self.mnemonic), |so_far, (_, word)| shape((so_far, word)))
    }

    /// The conditional branch that it is, given the pairs of opposite mnemonics.
    pub fn branch(&self, mnemonic: &str, opposites: &[[&str; 2]]) -> Option<Insn> {
        let pair = opposites.iter().find(|pair| pair.contains(&mnemonic))?;
        let tested: Vec<_> = self.words().rev().skip(1).collect();
        Some(Insn {
            flow: Flow::Branch,
            shape: shape((pair[0], tested)),
            is_negated: mnemonic == pair[1],
            target: self.last_number()?,
            ..Insn::default()
        })
    }
}

impl fmt::Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(format!("{} {}", self.mnemonic, self.operands).trim_end())
    }
}

pub fn words(operands: &str) -> impl DoubleEndedIterator<Item = &str> {
    operands.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').filter(|word| !word.is_empty())
}

pub fn number(word: &str) -> Option<u64> {
    let digits = word.trim_start_matches('-');
    let value = digits.strip_prefix("0x").map_or(digits.parse(), |hex| u64::from_str_radix(hex, 16)).ok()?;
    Some(if digits == word { value } else { value.wrapping_neg() })
}

/// A shape that differs from those that are an instruction's bytes.
pub fn shape(description: impl Hash) -> u128 {
    u128::from(digest(description)) | 1 << 127
}
