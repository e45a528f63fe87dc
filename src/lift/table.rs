//! Reads the entries of a relative jump table whose dispatch has been recognised.

use super::Draft;
use crate::arch::Width;
use crate::elf::integer;
use crate::program::Program;

/// In entries. A longer table is not copied.
pub(super) const LONGEST_COPY: usize = 1 << 16;

/// How a dispatch computes its target: `base + (table[i] << shift)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Formula {
    pub table: u64,
    pub entry: Width,
    pub base: u64,
    pub shift: u8,
}

/// See [`crate::ir::JumpTable`], which has blocks where this has addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct RawTable {
    pub address: u64,
    pub base: u64,
    pub shift: u8,
    pub is_copied: bool,
    pub targets: Vec<Option<u64>>,
    pub old_targets: Vec<u64>,
    pub likely_len: usize,
}

impl Formula {
    /// Whether it is a program's own table of label differences. A compiler's dispatch has one table on
    /// every path that leads to it; a program may choose among several.
    pub fn is_written_by_hand(&self, draft: &Draft) -> bool {
        // Clang's widest AArch64 tables are not scaled, and count from the instruction that loads the base.
        let names_itself = || {
            draft.code.operands[draft.code.operands_of(self.base)]
                .iter()
                .any(|operand| operand.target == self.base)
        };
        self.base != self.table && self.shift == 0 && !names_itself()
    }

    pub fn read(&self, draft: &Draft) -> Option<RawTable> {
        let program = draft.program;
        let (size, limit) = program.object_at(self.table);
        let is_target = |address: &u64| draft.code.index_of(*address).is_some();
        let entries = |end: u64| {
            (self.table..end).step_by(self.entry.bytes.into()).map_while(|site| {
                let entry = program.image.integer_at(site, self.entry.bytes, self.entry.signed)?;
                Some(self.base.wrapping_add(entry << self.shift))
            })
        };
        let table = |is_copied, targets: Vec<Option<u64>>, likely_len: usize| {
            let likely_len = likely_len.min(targets.len());
            RawTable {
                address: self.table,
                base: self.base,
                shift: self.shift,
                is_copied,
                targets,
                old_targets: Vec::new(),
                likely_len,
            }
        };

        if !program.knows_references() && self.base == self.table {
            self.read_without_relocations(draft)
        } else if self.base == self.table {
            let offsets = &draft.function.offsets;
            let first = offsets.binary_search_by_key(&self.table, |offset| offset.site).ok()?;
            let own = offsets[first..]
                .iter()
                .zip((self.table..).step_by(4))
                .take_while(|(offset, site)| offset.site == *site && offset.base == self.base);
            let targets = own.map(|(offset, _)| Some(offset.target).filter(is_target)).collect();
            (self.entry == Width::I32 && self.shift == 0).then(|| table(false, targets, usize::MAX))
        } else if self.is_written_by_hand(draft) {
            let targets = entries(self.table.checked_add(size?)?)
                .map(|target| is_target(&target).then_some(Some(target)));
            Some(table(false, targets.collect::<Option<_>>()?, usize::MAX))
                .filter(|_| self.entry == Width::I32 && program.knows_references())
        } else {
            // Nothing marks the end. The next address that code takes is almost surely it, but may be a
            // biased pointer to the next object; so the copy runs on while entries could be targets.
            let is_end = |address: &u64| draft.function.fragments.iter().any(|range| range.end == *address);
            let valid = entries(limit).take_while(|target| is_target(target) || is_end(target));
            let targets: Vec<_> = valid.map(|target| Some(target).filter(is_target)).collect();
            let likely_len =
                ((program.next_anchor(self.table) - self.table) / u64::from(self.entry.bytes)) as usize;
            (!targets.is_empty()).then(|| table(true, targets, likely_len))
        }
    }

    /// Nothing marks the end of such a table, and a switch that covers every value has no check of its bounds. But all
    /// its entries lead to code. So the copy runs on for as long as they do, unless another function's table starts.
    fn read_without_relocations(&self, draft: &Draft) -> Option<RawTable> {
        let program = draft.program;
        (self.shift == 0 && self.entry == Width::I32).then_some(())?;
        // An address that this function takes may lie in the table, if it is that of the next array less one element.
        let later =
            &program.table_starts[program.table_starts.partition_point(|start| start.0 <= self.table)..];
        let end =
            later.iter().find(|start| !draft.function.contains(start.1)).map_or(u64::MAX, |start| start.0);
        let next_anchor = program.next_anchor(self.table).min(end);

        let entries = constants_from(program, self.table).chunks_exact(4).zip((self.table..end).step_by(4));
        let targets = entries.map(|(entry, site)| (site, self.base.wrapping_add(integer(entry, true))));
        // A table that was written by hand may have holes.
        let mut targets: Vec<u64> = targets
            .take_while(|&(site, target)| site < next_anchor || is_code(program, target))
            .map(|entry| entry.1)
            .take(LONGEST_COPY)
            .collect();
        (targets.len() < LONGEST_COPY).then_some(())?;
        targets.truncate(targets.iter().rposition(|&target| is_code(program, target))? + 1);
        RawTable::copy(draft, self.table, self.base, targets, ((next_anchor - self.table) / 4) as usize)
    }
}

impl RawTable {
    /// A copy for a function whose old code stays. Each entry keeps its meaning, so one that is too long does no harm.
    pub fn copy(
        draft: &Draft,
        address: u64,
        base: u64,
        old_targets: Vec<u64>,
        likely_len: usize,
    ) -> Option<RawTable> {
        // A pointer to a function must keep its value.
        let case = |(index, &target): (usize, &u64)| {
            (index < likely_len
                && draft.program.entry_at(target).is_none()
                && draft.code.index_of(target).is_some())
            .then_some(target)
        };
        let targets: Vec<_> = old_targets.iter().enumerate().map(case).collect();
        let likely_len = targets.iter().rposition(Option::is_some)? + 1;
        Some(RawTable { address, base, shift: 0, is_copied: true, targets, old_targets, likely_len })
    }

    pub fn truncate(&mut self, len: usize) {
        self.targets.truncate(len);
        self.old_targets.truncate(len);
        self.likely_len = self.likely_len.min(len);
    }
}

/// The bytes from `address` on, unless the program can change them.
pub(super) fn constants_from<'p>(program: &Program<'p>, address: u64) -> &'p [u8] {
    let is_constant =
        program.image.section_at(address).is_some_and(|section| !section.has(object::elf::SHF_WRITE));
    if is_constant { program.image.bytes_from(address) } else { &[] }
}

pub(super) fn is_code(program: &Program, address: u64) -> bool {
    program.image.section_at(address).is_some_and(|section| section.is_code())
}
