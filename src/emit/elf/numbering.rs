//! The output's section numbers, and where symbols go with their sections.

use object::elf;

use super::writer::{Placed, Writer};
use crate::elf::Symbol;

pub(super) struct Numbering<'w, 'a> {
    writer: &'w Writer<'a>,
    /// By input index; 0 for a section that is gone.
    numbers: Vec<u16>,
    /// The start and number of each code section, by address.
    code: Vec<(u64, u16)>,
}

impl<'w, 'a> Numbering<'w, 'a> {
    pub fn new(writer: &'w Writer<'a>) -> Self {
        // A new symbol table and its strings are indexed after the input's sections.
        let mut numbers = vec![0; writer.image.sections.len() + 2];
        let mut code = Vec::new();
        for (number, Placed { header, .. }) in (1..).zip(writer.sections()) {
            if header.index != 0 {
                numbers[header.index] = number;
            }
            if header.has(elf::SHF_EXECINSTR) && header.size > 0 {
                code.push((header.address, number));
            }
        }
        code.sort_unstable();
        Numbering { writer, numbers, code }
    }

    pub fn into_numbers(self) -> Vec<u16> {
        self.numbers
    }

    /// The new section and address of a symbol that was not edited, unless its section is gone.
    pub fn follow(&self, section: usize, symbol: &Symbol) -> Option<(u16, u64)> {
        let Writer { image, plan, room_end, .. } = *self.writer;
        if image.room.as_ref().is_some_and(|room| room.ends_at(symbol)) {
            return Some((self.code_section(room_end), room_end));
        }
        let number = match self.numbers[section] {
            // Its section has become part of `.text`.
            0 if image.sections[section].is_code() => self.code_section(symbol.address),
            0 => return None,
            number => number,
        };
        // Linkers give `__ehdr_start` the first section, although it lies before that.
        let old = image.sections[section].range();
        let moves = plan.moves(section) && (old.start..=old.end).contains(&symbol.address);
        Some((
            number,
            if moves { self.writer.follow_section(section, symbol.address) } else { symbol.address },
        ))
    }

    /// The section that holds code at an output address.
    pub fn code_section(&self, address: u64) -> u16 {
        self.code[self.code.partition_point(|&(start, _)| start <= address).saturating_sub(1)].1
    }
}
