//! Jump tables that hold distances from their own start, as position-independent code has them.
//!
//! Each entry has a relocation, but one that does not say where the table starts. That is an address which
//! some function takes, and from which the first entry leads back into that function.

use std::ops::Range;

use super::isa::{self, Stored};
use super::sweep::Survey;
use super::{Both, Claim, Findings, Subject};

/// Raises a claim for each entry, and returns the tables' extents.
pub(super) fn check_relative(subject: &Subject, survey: &Survey, found: &mut Findings) -> Vec<Range<u64>> {
    let Both { old: before, new: after } = subject.images;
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
        let is_own = |address| survey.group_at(subject, address) == survey.group_of(taker);
        let is_cold = || {
            subject
                .units
                .function_before(target)
                .is_some_and(|symbol| subject.units.is_cold_fragment(symbol.range.start))
        };
        (is_own(target.wrapping_sub(1))
            || before.is_code(target) && !subject.is_function(target) && (is_own(target) || is_cold()))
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
                || subject.units.at(at.old.wrapping_sub(1)).is_some_and(|unit| unit.range.end == at.old);
            if at.differ() || !is_at_end() {
                found.summary.references += usize::from(at.differ());
                found.claims.push(Claim { at, is_indirect: true, from: Both::same(site) });
            }
            end = site + 4;
        }
        tables.push(table..end);
    }
    tables
}
