//! Joins fragments into functions, and decides what each reference to code means for them.

mod checked_calls;
mod guesses;
mod returns;
mod tables;
mod unseen;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use object::elf;
use rayon::prelude::*;

use super::data::References;
use super::extents::is_text;
use super::{Entry, EntryId, Function, FunctionId, Offset, Pointer, Program, Scan, Suspect};
use crate::arch::{Flaw, Flow, Insn, Op, Operand, Usage};
use crate::base::Reason;

/// What is known about an address that may be an entry.
#[derive(Clone, Copy, Default)]
struct Uses {
    is_entered: bool,
    is_address_taken: bool,
    is_address_known: bool,
    keeps_address: bool,
    /// Whether the function's own code leads there.
    is_reached_within: bool,
}

/// What is known about a fragment.
#[derive(Default)]
struct Notes {
    start: Uses,
    inner_entries: Vec<(u64, Uses)>,
    labels: Vec<u64>,
    offsets: Vec<Offset>,
    markers: Vec<u64>,
    guessed_targets: Vec<u64>,
    suspects: Vec<Suspect>,
    pinned: Option<Reason>,
    borders_named_padding: bool,
    /// Of a root: whether its function has an indirect jump.
    dispatches: bool,
}

struct Grouper<'p> {
    program: &'p Program<'p>,
    scans: &'p [Scan],
    /// A union-find forest over fragments. A root is its tree's lowest member.
    parents: Vec<usize>,
    notes: Vec<Notes>,
    /// By fragment, whether it resumes its caller past the return address, as split stacks' `__morestack` does.
    skips_in_caller: Vec<bool>,
    /// Those of [`References::baseless_targets`], and of the relative tables that belong to no function.
    baseless_targets: Vec<u64>,
}

/// Also returns [`Program::table_starts`].
pub(super) fn functions(
    program: &Program,
    scans: &[Scan],
    gaps: &[Scan],
    data: &References,
) -> (Vec<Function>, Vec<(u64, u64)>) {
    let count = scans.len();
    let mut grouper = Grouper {
        program,
        scans,
        parents: (0..count).collect(),
        notes: (0..count).into_par_iter().map(|_| Notes::default()).collect(),
        skips_in_caller: vec![false; count],
        baseless_targets: data.baseless_targets.clone(),
    };
    grouper.add_symbols();
    let is_called: Vec<AtomicBool> = scans.iter().map(|_| AtomicBool::new(false)).collect();
    let transfers: Vec<_> = scans.par_iter().map(|scan| grouper.sift_transfers(scan, &is_called)).collect();
    for (index, scan) in scans.iter().enumerate() {
        grouper.notes[index].start.is_entered |= is_called[index].load(Relaxed);
        grouper.join_bodies(index, scan, &transfers[index]);
    }
    grouper.add_tables(scans, &data.offsets);
    grouper.baseless_targets.sort_unstable();
    for (index, scan) in scans.iter().enumerate() {
        grouper.add_fragment(index, scan, &transfers[index]);
    }
    for (gap, scan) in program.extents.gaps.iter().zip(gaps) {
        grouper.add_gap(gap, scan);
    }
    let mut table_starts = Vec::new();
    if program.knows_references() {
        grouper.add_pointers(&data.pointers);
        grouper.pin_slots();
    } else {
        table_starts = grouper.add_guesses(data);
    }
    grouper.add_data(data);
    grouper.add_final_returns(&data.pointers);
    grouper.add_final_returns(&data.guessed_pointers);
    grouper.pin_bounded_code();
    for index in (0..count).filter(|_| program.knows_references()) {
        if grouper.notes[index].start.is_address_known && grouper.notes[index].start.keeps_address {
            grouper.pin_if_known_by_a_fault(grouper.range(index).start);
        }
    }
    (grouper.finish(), table_starts)
}

impl Grouper<'_> {
    fn root(&mut self, mut index: usize) -> usize {
        while self.parents[index] != index {
            self.parents[index] = self.parents[self.parents[index]];
            index = self.parents[index];
        }
        index
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.root(a), self.root(b));
        self.parents[a.max(b)] = a.min(b);
    }

    fn are_joined(&mut self, a: usize, b: usize) -> bool {
        self.root(a) == self.root(b)
    }

    fn range(&self, index: usize) -> &Range<u64> {
        &self.program.fragments()[index].range
    }

    /// The fragment whose code holds `address`. Padding and marked data stay where they are.
    fn code_at(&self, address: u64) -> Option<usize> {
        let index =
            self.program.extents.index_at(address).filter(|&index| self.range(index).contains(&address))?;
        self.program.islands_in(&(address..address + 1)).next().is_none().then_some(index)
    }

    fn pin(&mut self, index: usize, reason: Reason) {
        self.notes[index].pinned.get_or_insert(reason);
    }

    /// The uses of `address`, if it is the fragment's start or has a function symbol.
    fn uses(&mut self, index: usize, address: u64) -> Option<&mut Uses> {
        if address == self.range(index).start {
            return Some(&mut self.notes[index].start);
        }
        let entries = &mut self.notes[index].inner_entries;
        let position = entries.binary_search_by_key(&address, |entry| entry.0).ok()?;
        Some(&mut entries[position].1)
    }

    fn add_inner_entry(&mut self, index: usize, address: u64) {
        let entries = &mut self.notes[index].inner_entries;
        if let Err(position) = entries.binary_search_by_key(&address, |entry| entry.0) {
            entries.insert(position, (address, Uses { is_entered: true, ..Uses::default() }));
        }
    }

    /// Notes a pointer to `address` that the program holds, outside the function.
    fn take_address(&mut self, address: u64, can_update: bool) {
        self.note_final_return(address);
        self.expose(address, can_update);
        if let Some(uses) = self.code_at(address).and_then(|index| self.uses(index, address)) {
            uses.is_address_known = true;
        }
    }

    /// Likewise for one that only the loader or a virtual call uses.
    fn expose(&mut self, address: u64, can_update: bool) {
        let Some(index) = self.named_code(address) else { return };
        match self.uses(index, address) {
            Some(uses) => {
                *uses = Uses {
                    is_entered: true,
                    is_address_taken: true,
                    keeps_address: uses.keeps_address || !can_update,
                    ..*uses
                }
            }
            None => self.pin(index, Reason::InnerReference),
        }
    }

    /// Whether a fragment is named as compilers name cold parts. This only ever resolves a doubt.
    fn is_named_cold(&self, index: usize) -> bool {
        let symbols = &self.program.image.symbols;
        let first = self.program.function_symbols_in(self.range(index)).first();
        first.is_none_or(|symbol| memchr::memmem::find(symbols.name(symbol), b".cold").is_some())
    }

    /// Whether hand-written code gives its first instruction a second name, as a JVM does to know a fault there.
    fn starts_with_label(&self, index: usize) -> bool {
        let start = self.range(index).start;
        matches!(self.program.function_symbols_in(&(start..start + 1)), [_, .., last] if last.size == 0)
    }

    fn add_symbols(&mut self) {
        let image = self.program.image;
        for symbol in &self.program.extents.symbols {
            let Some(index) = self.program.extents.index_at(symbol.address) else { continue };
            self.skips_in_caller[index] |= image.symbols.name_starts_with(symbol, b"__morestack");
            if symbol.address != self.range(index).start {
                self.add_inner_entry(index, symbol.address);
            } else if !symbol.is_local() {
                self.notes[index].start.is_entered = true;
            }
        }
        for symbol in &self.program.extents.foreign_symbols {
            let Some(index) = self.code_at(symbol.address) else { continue };
            if symbol.kind == elf::STT_OBJECT && symbol.size > 0 {
                self.pin(index, Reason::DataInCode);
            } else if self.uses(index, symbol.address).is_some() {
                // It may mean the end of what comes before, as `__stop_x` does.
                self.take_address(symbol.address, false);
            }
        }
        for symbol in image.dynamic_symbols.iter().filter(|symbol| symbol.has_address()) {
            self.expose(symbol.address, symbol.is_function());
        }
        self.expose(image.entry_point(), true);
    }

    /// Most transfers call the start of a fragment, and say only that it `is_called`. Returns the others that lead to
    /// a fragment, each with its index.
    fn sift_transfers(&self, scan: &Scan, is_called: &[AtomicBool]) -> Vec<(Insn, usize)> {
        let sift = |insn: &Insn| {
            let target = self.program.extents.index_at(insn.target)?;
            let range = self.range(target);
            let is_plain = insn.flow == Flow::Call && insn.target == range.start && !range.is_empty();
            if !is_plain || self.skips_in_caller[target] {
                return Some((*insn, target));
            }
            // Writing every time would make the threads fight over the line.
            if !is_called[target].load(Relaxed) {
                is_called[target].store(true, Relaxed);
            }
            None
        };
        scan.transfers.iter().filter_map(sift).collect()
    }

    fn join_bodies(&mut self, index: usize, scan: &Scan, transfers: &[(Insn, usize)]) {
        for &(insn, target) in transfers {
            if insn.flow != Flow::Call && self.uses(target, insn.target).is_none() {
                self.join(index, target);
            }
        }
        for &address in &scan.links {
            match self.program.extents.index_at(address) {
                Some(target) => self.join_at(index, target, address),
                None => self.pin(index, Reason::UnsupportedInstruction),
            }
        }
    }

    fn join_at(&mut self, index: usize, target: usize, address: u64) {
        self.join(index, target);
        if let Some(uses) = self.uses(target, address) {
            uses.is_reached_within = true;
        }
    }

    fn add_fragment(&mut self, index: usize, scan: &Scan, transfers: &[(Insn, usize)]) {
        let fragment = &self.program.fragments()[index];
        let flaw = scan.flaw.map(|flaw| {
            if flaw == Flaw::Unsupported { Reason::UnsupportedInstruction } else { Reason::Undecodable }
        });
        let is_in_text = self.program.image.section_at(fragment.range.start).is_some_and(is_text);
        if let Some(reason) = (!is_in_text).then_some(Reason::OutsideText).or(flaw).or(scan.pinned) {
            self.pin(index, reason);
        }
        for (insn, target) in transfers {
            self.add_transfer(index, insn, *target);
        }
        for operand in scan
            .operands
            .iter()
            .filter(|operand| !scan.section_references.iter().any(|r| r.0 == operand.insn))
        {
            let has_all_halves = operand.anchor == 0 || fragment.range.contains(&operand.anchor);
            self.add_operand(
                Some(index),
                operand,
                scan.flaw.is_none() && has_all_halves && !operand.is_short,
            );
        }
        if scan.falls_through {
            // What runs into a function may also be a tag that callers read through its address.
            self.expose(fragment.padded_end, false);
        }
        self.add_doubts(scan);
    }

    fn add_transfer(&mut self, index: usize, insn: &Insn, target: usize) {
        let is_own = self.are_joined(index, target);
        let is_call = insn.flow == Flow::Call;
        if self.skips_in_caller[target] {
            self.pin(index, Reason::InnerCall);
        }
        let is_padding = !self.range(target).contains(&insn.target);
        if is_padding {
            self.note_named_padding(target);
        }
        match self.uses(target, insn.target) {
            Some(uses) if is_own && !is_call => uses.is_reached_within = true,
            Some(uses) => uses.is_entered = true,
            None if is_padding => self.pin(target, Reason::InnerReference),
            None if is_call && is_own => self.pin(index, Reason::InnerCall),
            None if is_call => self.add_inner_entry(target, insn.target),
            None => {}
        }
    }

    fn add_operand(&mut self, source: Option<usize>, operand: &Operand, can_update: bool) {
        if !self.program.knows_references() {
            self.pin_if_known_by_a_fault(operand.target);
        }
        if operand.usage == Usage::Guess {
            return self.add_guessed_operand(source, operand);
        }
        self.note_final_return(operand.target);
        let Some(target) = self.named_code(operand.target) else { return };
        let is_own = source.is_some_and(|source| self.are_joined(source, target));
        if operand.usage == Usage::Access {
            self.pin(target, Reason::DataInCode);
        } else if !is_own || self.uses(target, operand.target).is_some() {
            self.take_address(operand.target, can_update);
        }
    }

    /// For an address that goes on naming the old code. A signal handler may know a small function that starts with a
    /// memory access by the address of the fault, which in new code would be another.
    fn pin_if_known_by_a_fault(&mut self, address: u64) {
        const LARGEST: usize = 32;
        let Some(index) = self.code_at(address).filter(|&index| self.range(index).start == address) else {
            return;
        };
        let (arch, bytes) = (self.program.arch, self.program.image.bytes_in(self.range(index).clone()));
        let (_, effects) = arch.describe(bytes, address);
        let is_access = matches!(effects.op, Op::Store { .. }) || arch.traffic(bytes).reads.is_some();
        let is_in_frame = !(effects.reads & arch.facts().call_registers).is_empty();
        if is_access && !is_in_frame && bytes.len() <= LARGEST && self.scans[index].transfers.is_empty() {
            self.pin(index, Reason::InnerReference);
        }
    }

    fn add_gap(&mut self, gap: &Range<u64>, scan: &Scan) {
        for insn in &scan.transfers {
            let Some(target) = self.program.extents.index_at(insn.target) else { continue };
            if !self.range(target).contains(&insn.target) {
                self.note_named_padding(target);
            }
            match self.uses(target, insn.target) {
                Some(uses) => uses.is_entered = true,
                None => self.pin(target, Reason::InnerReference),
            }
        }
        for operand in &scan.operands {
            self.add_operand(None, operand, false);
        }
        for &address in &scan.links {
            self.take_address(address, false);
        }
        // Data before an entry is read through the function's address; and a table may end there.
        if self.program.image.section_at(gap.start).is_some_and(|section| section.range().contains(&gap.end))
        {
            self.expose(gap.end, false);
        }
        self.add_doubts(scan);
    }

    fn add_doubts(&mut self, scan: &Scan) {
        for &address in &scan.strays {
            self.take_address(address, false);
        }
        for spot in &scan.blind_spots {
            let fragments = self.program.fragments();
            let first = fragments.partition_point(|fragment| fragment.range.end <= spot.start);
            for index in (first..fragments.len()).take_while(|&index| fragments[index].range.start < spot.end)
            {
                self.pin(index, Reason::InnerReference);
            }
        }
    }

    fn add_pointers(&mut self, pointers: &[Pointer]) {
        for pointer in pointers {
            let Some(index) = self.named_code(pointer.target) else { continue };
            let is_cold_start = self.notes[index].start.is_reached_within && self.is_named_cold(index);
            if pointer.may_be_label && (self.uses(index, pointer.target).is_none() || is_cold_start) {
                self.notes[index].labels.push(pointer.target);
            } else if self.program.extents.is_in_virtual_table(pointer.word) {
                self.expose(pointer.target, true);
            } else {
                self.take_address(pointer.target, true);
            }
        }
    }

    fn add_data(&mut self, data: &References) {
        for marker in &data.markers {
            if let Some(index) = self.code_at(marker.target) {
                self.notes[index].markers.push(marker.target);
            }
        }
        for &address in &data.strays {
            self.take_address(address, false);
        }
        let fragments = self.program.fragments();
        for &(address, reason) in &data.pins {
            // Between functions, it is the end of one or the patchable no-ops before the next.
            let after = fragments.partition_point(|fragment| fragment.range.start <= address);
            let is_between = after == 0 || address >= fragments[after - 1].range.end;
            for index in after.saturating_sub(1)..(after + usize::from(is_between)).min(fragments.len()) {
                self.pin(index, reason);
            }
        }
    }

    fn finish(mut self) -> Vec<Function> {
        let mut members: Vec<(usize, usize)> =
            (0..self.parents.len()).map(|index| (self.root(index), index)).collect();
        members.sort_unstable();
        members
            .par_chunk_by(|a, b| a.0 == b.0)
            .map(|group| self.function(group.iter().map(|member| member.1)))
            .collect()
    }

    fn function(&self, members: impl Iterator<Item = usize> + Clone) -> Function {
        let is_entry = |index: &usize| {
            self.notes[*index].start.is_entered || !self.notes[*index].start.is_reached_within
        };
        let has_entry = members.clone().any(|index| is_entry(&index));
        let size = |index: &usize| self.range(*index).end - self.range(*index).start;
        let main = members.clone().filter(|index| is_entry(index) || !has_entry).max_by_key(size);

        // Nearly all have one of each, and a list that grows starts with room for four.
        let (fragments, entries) = (Vec::with_capacity(1), Vec::with_capacity(1));
        let mut function = Function { fragments, entries, ..Function::default() };
        for index in members {
            let (notes, range) = (&self.notes[index], self.range(index));
            let start = (range.start, notes.start);
            let entry = |&(address, uses): &(u64, Uses)| Entry {
                id: EntryId::default(),
                function: FunctionId::default(),
                address,
                symbol: self
                    .program
                    .function_symbols_in(&(address..address + 1))
                    .first()
                    .map(|symbol| symbol.index),
                is_address_taken: uses.is_address_taken,
                is_address_known: uses.is_address_known,
                keeps_address: uses.keeps_address || !self.program.knows_references(),
            };
            if Some(index) == main {
                function.entries.insert(0, entry(&start));
            } else if is_entry(&index) {
                function.entries.push(entry(&start));
            }
            function.entries.extend(notes.inner_entries.iter().map(entry));
            function.fragments.push(range.clone());
            function.labels.extend(&notes.labels);
            function.offsets.extend(&notes.offsets);
            function.markers.extend(&notes.markers);
            function.guessed_targets.extend(&notes.guessed_targets);
            function.suspects.extend(&notes.suspects);
            function.pinned = function.pinned.or(notes.pinned);
            function.may_be_entered_unseen |= self.may_be_entered_unseen(index);
            if notes.start.is_address_taken && self.starts_with_label(index) {
                function.pinned.get_or_insert(Reason::InnerReference);
            }
        }
        function.labels.sort_unstable();
        function.labels.dedup();
        function.markers.sort_unstable();
        function.guessed_targets.sort_unstable();
        function.guessed_targets.dedup();
        function.offsets.sort_by_key(|offset| offset.site);
        function
    }
}
