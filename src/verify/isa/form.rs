//! An instruction with its integer registers and its numbers taken out, so that it can be compared with a renamed one.

use super::insn::{Flow, Insn, Registers};
use super::text::{Text, number};

pub struct Form {
    /// Each register has left its size behind.
    pub template: String,
    pub registers: Vec<Registers>,
    pub numbers: Vec<u64>,
}

impl Form {
    /// `register` knows a name's register and size. A branch has the form of its opposite, and no target.
    pub fn new(
        text: &Text,
        insn: &Insn,
        opposites: &[[&str; 2]],
        register: impl Fn(&str) -> Option<(Registers, char)>,
    ) -> Form {
        let mnemonic =
            opposites.iter().find(|pair| pair[1] == text.mnemonic).map_or(&text.mnemonic[..], |pair| pair[0]);
        let mut form = Form { template: format!("{mnemonic} "), registers: Vec::new(), numbers: Vec::new() };
        let operands = text.operands.replace(" - ", " + -");
        for piece in operands.split_inclusive(|c: char| !c.is_ascii_alphanumeric() && c != '-') {
            let word = piece.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
            match (register(word), number(word)) {
                (Some((register, size)), _) => {
                    form.registers.push(register);
                    form.template.extend(['%', size]);
                }
                (_, Some(number)) => {
                    form.numbers.push(number);
                    form.template.push('$');
                }
                _ => form.template.push_str(word),
            }
            form.template.push_str(&piece[word.len()..]);
        }
        form.numbers.pop_if(|_| insn.flow == Flow::Branch);
        form
    }
}
