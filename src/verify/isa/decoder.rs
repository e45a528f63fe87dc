//! What each ISA provides.

use super::convention::Convention;
use super::dispatch::{Dispatch, History};
use super::form::Form;
use super::insn::{Insn, Move, Operand, Partner, Registers, Usage};
use super::text::Text;
use crate::verify::both::Both;
use crate::verify::read::{ElfFile, Relocation};

/// What an ISA's probes look like.
pub struct ProbeForms {
    /// The mnemonics of each way to add one to a word, or to give a function its rank.
    pub counters: &'static [&'static [&'static str]],
    /// How many bytes below the stack pointer a program may use.
    pub red_zone: u64,
    /// The flags, where they count as a register, and the instruction that brings them back.
    pub flags: (Registers, &'static str),
    /// The registers that a linker's thunk loads its target into.
    pub thunk_registers: Registers,
}

pub trait InsnDecoder {
    /// The instruction at `address`. A long jump or call counts as one.
    fn decode(&mut self, image: &ElfFile, address: u64) -> Insn;

    fn capstone(&self) -> &capstone::Capstone;

    fn probes(&self) -> &'static ProbeForms;

    /// Instructions start at multiples of this.
    fn alignment(&self) -> usize;

    fn stack_pointer(&self) -> Registers;

    fn frame_pointer(&self) -> Registers;

    fn convention(&self) -> &'static Convention;

    fn form(&self, image: &ElfFile, insn: &Insn) -> Option<Form>;

    /// The copies, additions, loads and stores that an instruction amounts to, as far as they are simple.
    fn moves(&self, text: &Text) -> Vec<Move>;

    /// This is slow: a decoder remembers instructions, but not their listings.
    fn text(&self, image: &ElfFile, address: u64) -> Option<Text> {
        Text::read(self.capstone(), image.memory(address), address)
    }

    /// The registers that the ABI lets a linker overwrite on the way to a function.
    fn linkage_registers(&self) -> Registers {
        0
    }

    /// What a relocation says about half of an address.
    fn partner(&self, _relocation: &Relocation, _half: &Operand) -> Option<Partner> {
        None
    }

    /// The sequence at `address` as one instruction, if it is a longer form of `short`.
    fn widened(&mut self, _image: &ElfFile, _address: u64, _short: &Insn) -> Option<Insn> {
        None
    }

    /// Whether two instructions differ only in the size of the jump table entry that they read or add.
    fn is_dispatch_edit(&self, _old: (&ElfFile, u64), _new: (&ElfFile, u64)) -> bool {
        false
    }

    /// The tables of distances between labels that an indirect jump may go through, the likeliest first.
    fn dispatches(&mut self, _history: &History, _jump: &Insn) -> Vec<Vec<Dispatch>> {
        Vec::new()
    }

    /// Whether a return does nothing but go back to where a call came from.
    fn undoes_call(&self, image: &ElfFile, call: &Insn, back: &Insn) -> bool {
        let text = self.text(image, back.address);
        let is_plain = |text: Text| {
            text.last_number().is_none() && text.is_any(&["ret", "repz ret", "rep ret", "c.jr", "jr"])
        };
        text.is_some_and(is_plain) && back.reads & !call.writes == 0
    }

    /// Whether an indirect call goes where an indirect jump does, given that their operands agree.
    fn is_call_for(&self, images: Both<&ElfFile>, jump: &Insn, call: &Insn) -> bool {
        const PAIRS: [[&str; 2]; 3] = [["jmp", "call"], ["br", "blr"], ["jr", "jalr"]];
        let words = |image: &ElfFile, insn: &Insn, side: usize| {
            let text = self.text(image, insn.address)?;
            let (pair, prefix) = (0..)
                .zip(PAIRS)
                .find_map(|(pair, names)| Some((pair, text.mnemonic.strip_suffix(names[side])?)))?;
            let is_relative = insn.operand(Usage::Access).is_some();
            let operands =
                if is_relative { String::new() } else { text.to_string().split_off(text.mnemonic.len()) };
            Some((pair, prefix.to_owned(), is_relative, operands))
        };
        // Under BTI, `br` wants another mark than `blr` does, except through x16 and x17.
        let lands_alike = |(pair, _, _, operands): &(usize, String, bool, String)| {
            PAIRS[*pair][0] != "br" || !images.old.guards_jumps() || matches!(operands.trim(), "x16" | "x17")
        };
        words(images.old, jump, 0)
            .filter(lands_alike)
            .is_some_and(|jump| Some(jump) == words(images.new, call, 1))
    }

    fn describe(&self, image: &ElfFile, address: u64) -> String {
        let bytes = image.memory(address);
        match self.text(image, address) {
            Some(text) => text.to_string(),
            None if bytes.is_empty() => "(not loaded)".into(),
            None => format!("{:02x?}", &bytes[..bytes.len().min(4)]),
        }
    }
}
