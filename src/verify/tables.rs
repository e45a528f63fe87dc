//! Jump tables whose entries are whole words: addresses, or distances from the table's own start.

use std::ops::Range;

use super::both::Both;
use super::claim::{Claim, Obligations};
use super::isa::{self, Stored};
use super::read::ElfFile;
use super::rewrite::Rewrite;
use super::survey::Survey;

#[derive(Clone, Copy, PartialEq)]
pub enum EntryFormat {
    Distance,
    Address { size: u8 },
}

impl EntryFormat {
    /// Where two of them fit a table equally well, the later one is right.
    pub const ALL: [EntryFormat; 3] =
        [EntryFormat::Address { size: 4 }, EntryFormat::Address { size: 8 }, EntryFormat::Distance];

    pub fn size(self) -> u64 {
        match self {
            EntryFormat::Distance => 4,
            EntryFormat::Address { size } => size.into(),
        }
    }

    pub fn target(self, image: &ElfFile, table: u64, index: u64) -> Option<u64> {
        let site = table + index * self.size();
        match self {
            EntryFormat::Distance => Some(table.wrapping_add(image.signed(site, 4)?)),
            EntryFormat::Address { size } => image.unsigned(site, size),
        }
    }

    /// Where an old table leads, for as long as it leads to code and nothing else starts.
    pub fn targets(self, rewrite: &Rewrite, survey: &Survey, table: u64) -> impl Iterator<Item = u64> {
        let image = rewrite.images.old;
        let count = (survey.end_of_object(rewrite, table) - table) / self.size();
        (0..count)
            .map_while(move |index| self.target(image, table, index).filter(|&target| image.is_code(target)))
    }

    /// Without relocations, the format is the one under which most entries lead into the function.
    pub fn guess(rewrite: &Rewrite, survey: &Survey, table: u64, group: usize) -> Option<EntryFormat> {
        let own = |format: &EntryFormat| {
            let targets = format.targets(rewrite, survey, table);
            targets.filter(|&target| survey.group_at(rewrite, target) == group).count()
        };
        Self::ALL.into_iter().max_by_key(own).filter(|format| own(format) > 0)
    }
}

/// Raises a claim for each entry of the tables of distances, and returns their extents.
///
/// Each entry has a relocation, but one that does not say where the table starts. That is an address which some
/// function takes, and from which the first entry leads back into that function.
pub fn check_relative(rewrite: &Rewrite, survey: &Survey, found: &mut Obligations) -> Vec<Range<u64>> {
    let Both { old: before, new: after } = rewrite.images;
    let is_entry = |table: u64, site: u64| {
        // A relocation names either the target, or the target as seen from the entry.
        let targets = [table, site].map(|base| base.wrapping_add(before.signed(site, 4).unwrap_or(0)));
        before.relocations_in(site..site.saturating_add(1)).iter().any(|entry| {
            entry.names_code
                && targets.contains(&entry.target)
                && isa::stored_by(before.machine(), entry.kind) == Stored::Distance
        })
    };
    let is_start = |&&(table, taker): &&(u64, usize)| {
        let target = table.wrapping_add(before.signed(table, 4).unwrap_or(0));
        // A case that cannot happen may lead to the very end.
        let is_own = |address| survey.group_at(rewrite, address) == survey.group_of(taker);
        let is_cold = || {
            rewrite
                .tiles
                .function_before(target)
                .is_some_and(|symbol| !rewrite.tiles.is_function(symbol.range.start))
        };
        (is_own(target.wrapping_sub(1))
            || before.is_code(target) && !rewrite.tiles.is_function(target) && (is_own(target) || is_cold()))
            && is_entry(table, table)
    };
    let mut starts: Vec<u64> = survey.taken.iter().filter(is_start).map(|&(table, _)| table).collect();
    starts.dedup();

    let mut tables = Vec::new();
    for (index, &table) in starts.iter().enumerate() {
        let limit = starts.get(index + 1).copied().unwrap_or(u64::MAX);
        let mut end = table;
        for site in (table..limit).step_by(4).take_while(|&site| is_entry(table, site)) {
            let at = Both { old: before, new: after }
                .map(|image| table.wrapping_add(image.signed(site, 4).unwrap_or(0)));
            let is_at_end =
                || rewrite.tiles.at(at.old.wrapping_sub(1)).is_some_and(|tile| tile.range.end == at.old);
            if at.differ() || !is_at_end() {
                found.summary.references += usize::from(at.differ());
                found.claims.push(Claim::indirect(at, Both::same(site)));
            }
            end = site + 4;
        }
        tables.push(table..end);
    }
    tables
}
