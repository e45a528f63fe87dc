//! Reads the entries of a relative jump table whose dispatch has been recognised.

use super::Draft;
use crate::arch::Width;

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

        if !program.knows_references() && (self.base == self.table || self.base == 0) {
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
            let next = program.anchors.get(program.anchors.partition_point(|&anchor| anchor <= self.table));
            let likely_len =
                next.map_or(usize::MAX, |next| ((next - self.table) / u64::from(self.entry.bytes)) as usize);
            (!targets.is_empty()).then(|| table(true, targets, likely_len))
        }
    }

    /// Nothing marks the end of such a table, and a switch that covers every value has no check of its bounds. So the
    /// copy runs on to the next jump table, or past the next address that code takes to where entries stop leading to
    /// code. Every entry keeps its meaning, so a copy that is too long does no harm.
    fn read_without_relocations(&self, draft: &Draft) -> Option<RawTable> {
        const LONGEST: usize = 1 << 16;
        const LONGEST_GAP: usize = 1 << 10;
        let (program, stride) = (draft.program, u64::from(self.entry.bytes));
        let section =
            program.image.section_at(self.table).filter(|section| !section.has(object::elf::SHF_WRITE))?;
        let is_absolute = self.base == 0;
        (self.shift == 0 && self.entry == if is_absolute { Width::WORD } else { Width::I32 }).then_some(())?;
        // An index may count from an address before a table of addresses, so one of the function's own proves no end.
        let later =
            &program.table_starts[program.table_starts.partition_point(|start| start.0 <= self.table)..];
        let next_table = later.iter().find(|start| !is_absolute || !draft.function.contains(start.1));
        let end = next_table.map_or(u64::MAX, |start| start.0).min(section.range().end);
        let next_anchor =
            program.anchors.get(program.anchors.partition_point(|&anchor| anchor <= self.table));
        let next_anchor = next_anchor.copied().unwrap_or(u64::MAX);

        let (mut old_targets, mut gap) = (Vec::new(), 0);
        for site in (self.table..end).step_by(stride as usize).take_while(|site| site + stride <= end) {
            let target = self.base.wrapping_add(program.image.integer_at(site, self.entry.bytes, true)?);
            gap = if program.image.section_at(target).is_some_and(|section| section.is_code()) {
                0
            } else {
                gap + 1
            };
            if gap > 0 && (site >= next_anchor || gap > LONGEST_GAP) {
                gap -= 1;
                break;
            }
            (old_targets.len() < LONGEST).then(|| old_targets.push(target))?;
        }
        old_targets.truncate(old_targets.len() - gap);
        let likely_len =
            if is_absolute { usize::MAX } else { ((next_anchor - self.table) / stride) as usize };
        // A pointer to a function must keep its value.
        let is_case = |&(index, &target): &(usize, &u64)| {
            let is_other_entry = program.entry_at(target).is_some();
            index < likely_len && !is_other_entry && draft.code.index_of(target).is_some()
        };
        let targets: Vec<_> =
            old_targets.iter().enumerate().map(|entry| is_case(&entry).then_some(*entry.1)).collect();
        let (address, base, shift) = (self.table, self.base, 0);
        targets.iter().any(Option::is_some).then(|| RawTable {
            address,
            base,
            shift,
            is_copied: true,
            likely_len: targets.len(),
            targets,
            old_targets,
        })
    }
}
