//! What a file without relocations seems to say about its code.
//!
//! No pointer changes there, so a guess can only make the rewrite more careful. An inner address that may be named is
//! never covered by an entry jump. One that is named outside any jump table keeps its function from being copied,
//! since the program may compare it with a fault or a return address, or patch the code there.

use super::Grouper;
use crate::arch::Operand;
use crate::base::Reason;
use crate::program::data::References;
use crate::program::{Pointer, Suspect};

/// No table of distances is read further than this many entries.
const LONGEST_TABLE: usize = 1 << 16;

impl Grouper<'_> {
    /// Returns [`crate::program::Program::table_starts`].
    pub(super) fn add_guesses(&mut self, data: &References) -> Vec<(u64, u64)> {
        let anchors = self.dispatch_anchors();
        let mut pointers: Vec<(&Pointer, bool)> =
            data.pointers.iter().map(|pointer| (pointer, true)).collect();
        pointers.extend(data.guessed_pointers.iter().map(|pointer| (pointer, false)));
        pointers.sort_by_key(|(pointer, _)| pointer.word);
        // A jump table is a run of pointers that code with an indirect jump names the start of. It may have gaps.
        let (mut later_anchors, mut table_end) = (&anchors[..], 0);
        for (pointer, is_exact) in pointers {
            let passed = later_anchors.partition_point(|anchor| anchor.0 <= pointer.word);
            let start = later_anchors[..passed].last().map_or(0, |anchor| anchor.0);
            later_anchors = &later_anchors[passed..];
            let is_in_table = pointer.may_be_label && pointer.word < table_end.max(start) + 256 * 8;
            table_end = if is_in_table { pointer.word } else { 0 };
            self.add_guessed_pointer(pointer, is_exact, is_in_table);
        }
        self.add_guessed_distances();
        self.pin_code_made_by_hand();

        let image = self.program.image;
        let mut starts = Vec::new();
        for (address, taker) in anchors {
            let as_distance =
                image.integer_at(address, 4, true).map(|distance| address.wrapping_add(distance));
            let first_targets = as_distance.into_iter().chain(image.integer_at(address, 8, false));
            if first_targets
                .filter_map(|target| self.code_at(target))
                .collect::<Vec<_>>()
                .into_iter()
                .any(|index| self.are_joined(index, taker))
            {
                starts.push((address, self.range(taker).start));
            }
        }
        starts
    }

    fn add_guessed_pointer(&mut self, pointer: &Pointer, is_exact: bool, is_in_table: bool) {
        let Some(index) = self.named_code(pointer.target) else { return };
        if self.uses(index, pointer.target).is_some() {
            return match self.program.extents.is_in_virtual_table(pointer.word) {
                true => self.expose(pointer.target, false),
                false => self.take_address(pointer.target, false),
            };
        }
        let is_read_only = self
            .program
            .image
            .section_at(pointer.word)
            .is_some_and(|section| section.name.starts_with(b".rodata"));
        let has_jump = self.dispatches(index);
        let notes = &mut self.notes[index];
        notes.guessed_targets.push(pointer.target);
        // A function's cold part has no jump of its own, and nothing may join it to the rest.
        if !(is_in_table && (has_jump || is_read_only)) {
            notes
                .suspects
                .push(Suspect { address: pointer.target, is_likely_a_number: !is_exact && is_read_only });
        }
    }

    pub(super) fn add_guessed_operand(&mut self, source: Option<usize>, operand: &Operand) {
        let Some(index) = self.named_code(operand.target) else { return };
        if self.uses(index, operand.target).is_some() {
            return self.take_address(operand.target, false);
        }
        self.notes[index].guessed_targets.push(operand.target);
        if !source.is_some_and(|source| self.are_joined(source, index)) {
            // Only a sum of two halves is sure to be an address.
            self.notes[index]
                .suspects
                .push(Suspect { address: operand.target, is_likely_a_number: !operand.is_short });
        }
    }

    /// Reads every address that code takes as a table of distances, for as long as those lead into code.
    fn add_guessed_distances(&mut self) {
        let program = self.program;
        for (number, &table) in program.anchors.iter().enumerate() {
            let next = program.anchors.get(number + 1).copied().unwrap_or(u64::MAX);
            for site in (table..next).step_by(4).take(LONGEST_TABLE) {
                let target =
                    program.image.integer_at(site, 4, true).map(|distance| table.wrapping_add(distance));
                let Some((index, target)) =
                    target.and_then(|target| Some((program.extents.index_at(target)?, target)))
                else {
                    break;
                };
                self.notes[index].guessed_targets.push(target);
            }
        }
    }

    /// Where compilers describe every function, code with no FDE comes from an assembler or a generator. Virtual
    /// machines know such code by its address.
    fn pin_code_made_by_hand(&mut self) {
        let program = self.program;
        let is_described =
            |index: &usize| !program.frames.fdes_in(&program.fragments()[*index].range).is_empty();
        let (described, others): (Vec<usize>, Vec<usize>) = (0..self.scans.len()).partition(is_described);
        // A small program that was built without the tables still has those of its start-up code.
        const LEAST_DESCRIBED: usize = 100;
        if program.arch.facts().has_unwind_tables_by_default
            && described.len() > others.len().max(LEAST_DESCRIBED)
        {
            others.into_iter().for_each(|index| self.pin(index, Reason::UnwindTable));
        }
    }
}
