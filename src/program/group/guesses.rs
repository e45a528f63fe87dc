//! What a file without relocations seems to say about its code.
//!
//! No pointer changes there, so a guess can only make the rewrite more careful. An inner address that may be named is
//! never covered by an entry jump. One that is named outside any jump table keeps its function from being copied,
//! since the program may compare it with a fault or a return address, or patch the code there.

use foldhash::HashSet;

use super::Grouper;
use crate::arch::Operand;
use crate::base::Reason;
use crate::base::sorted::starting_in;
use crate::elf::integer;
use crate::program::data::References;
use crate::program::{Pointer, Program, Suspect};

/// No table of distances is read further than this many entries.
const LONGEST_TABLE: usize = 1 << 16;
/// How many zero bytes a table of labels may have between two of them.
const LONGEST_GAP: usize = 8 << 8;
/// How far before a table the address may lie from which its index counts.
const LARGEST_BIAS: u64 = 8 << 8;

impl Grouper<'_> {
    /// Returns [`Program::table_starts`].
    pub(super) fn add_guesses(&mut self, data: &References) -> Vec<(u64, u64)> {
        let anchors = self.dispatch_anchors();
        let mut pointers: Vec<(&Pointer, bool)> =
            data.pointers.iter().map(|pointer| (pointer, true)).collect();
        pointers.extend(data.guessed_pointers.iter().map(|pointer| (pointer, false)));
        pointers.sort_by_key(|(pointer, _)| pointer.word);
        pointers.dedup_by_key(|(pointer, _)| pointer.word);
        let image = self.program.image;
        let are_neighbours = |(before, _): &(&Pointer, bool), (after, _): &(&Pointer, bool)| {
            let gap =
                image.bytes_from(before.word + 8).get(..after.word.saturating_sub(before.word + 8) as usize);
            gap.is_some_and(|gap| gap.len() <= LONGEST_GAP && gap.iter().all(|&byte| byte == 0))
        };
        for run in pointers.chunk_by(are_neighbours) {
            // Pointers that follow each other are jump tables, for the functions with an indirect jump that name them.
            let words = run[0].0.word.saturating_sub(LARGEST_BIAS)..run[run.len() - 1].0.word;
            let takers = starting_in(&anchors, &words, |anchor| anchor.0).iter().filter(|_| run.len() > 1);
            let owners: HashSet<usize> = takers.map(|&(_, taker)| self.root(taker)).collect();
            // A string of three letters is a small number too.
            let is_text = run.len() == 1
                && run[0].0.target.to_le_bytes()[..3].iter().all(|byte| (b' '..=b'~').contains(byte));
            run.iter().for_each(|&(pointer, is_exact)| {
                self.add_guessed_pointer(pointer, is_exact, is_text, &owners)
            });
        }
        self.add_guessed_distances();
        self.add_guessed_short_pointers();
        self.add_guessed_returns();
        self.pin_code_made_by_hand();

        let mut starts = Vec::new();
        for (address, taker) in anchors {
            let first = image
                .integer_at(address, 4, true)
                .and_then(|distance| self.code_at(address.wrapping_add(distance)));
            if first.is_some_and(|index| self.are_joined(index, taker)) {
                starts.push((address, self.range(taker).start));
            }
        }
        starts
    }

    fn add_guessed_pointer(
        &mut self,
        pointer: &Pointer,
        is_exact: bool,
        is_text: bool,
        owners: &HashSet<usize>,
    ) {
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
        // Nothing may join a function's cold part to the rest, so any table of constants may lead there.
        let is_in_table = pointer.may_be_label
            && (owners.contains(&self.root(index)) || (is_read_only && !owners.is_empty()));
        let notes = &mut self.notes[index];
        notes.guessed_targets.push(pointer.target);
        if !is_in_table {
            notes.suspects.push(Suspect {
                address: pointer.target,
                is_likely_a_number: !is_exact && (is_read_only || is_text),
            });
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
            // The address of an array less a few elements may lie in the table before it.
            let next = program.anchors.get(number + 1).map_or(u64::MAX, |next| next + 64);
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

    /// Code that is not position-independent may keep a table of addresses in 32 bits each.
    fn add_guessed_short_pointers(&mut self) {
        let Program { image, extents, .. } = self.program;
        for section in image
            .loaded_sections()
            .filter(|section| section.name.starts_with(b".rodata") && !image.is_position_independent())
        {
            for target in section.bytes.chunks_exact(4).map(|word| integer(word, false)) {
                if let Some(index) = extents.index_at(target) {
                    self.notes[index].guessed_targets.push(target);
                }
            }
        }
    }

    /// A collector's table in `.data` may hold each return address as a distance from the word itself.
    fn add_guessed_returns(&mut self) {
        let Program { image, extents, .. } = self.program;
        for section in image.loaded_sections().filter(|section| section.name == b".data") {
            for (site, word) in (section.address..).step_by(4).zip(section.bytes.chunks_exact(4)) {
                let address = site.wrapping_add(integer(word, true));
                if let Some(index) = extents.index_at(address) {
                    self.notes[index].suspects.push(Suspect { address, is_likely_a_number: true });
                }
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
