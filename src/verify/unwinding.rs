//! Code that is still in place must unwind as it did. Moved code is checked as it is walked.

use object::elf;
use rayon::prelude::*;

use super::both::Both;
use super::mismatch::Mismatch;
use super::read::ElfFile;
use super::rewrite::Rewrite;
use super::survey::Survey;

pub const RULES_DIFFER: &str = "the unwind rules differ";
pub const STACK_TRACE_DIFFERS: &str = "the rules in .sframe differ";

pub fn check_code_in_place(rewrite: &Rewrite, survey: &Survey) -> Result<(), Mismatch> {
    let Both { old, new } = rewrite.frames;
    let is_searched = rewrite.images.map(|image| image.segment(elf::PT_GNU_EH_FRAME).is_some());
    if (is_searched.old || is_searched.new) && !new.has_right_search_table(rewrite.images.new) {
        let start =
            |image: &ElfFile| image.section_named(b".eh_frame_hdr").map_or(0, |table| table.range.start);
        return Err(Mismatch::at(rewrite.images.map(start), "the search table does not match .eh_frame"));
    }
    let stays = |&address: &u64| rewrite.tiles.at(address).is_some() && !survey.is_vacated(rewrite, address);
    let remains = |address| survey.overwritten_at(address).is_none();
    let starts: Vec<u64> = old.ranges().map(|range| range.start).collect();
    if let Some(start) =
        starts.into_par_iter().find_first(|start| stays(start) && !old.is_kept_in(new, *start, remains))
    {
        return Err(Mismatch::at(Both::same(start), RULES_DIFFER));
    }

    let tables = rewrite.stack_traces;
    let rows = tables.old.rows.iter().chain(&tables.new.rows);
    let mut ends = rows.flat_map(|(range, _)| [range.start, range.end - 1]).filter(stays);
    let is_misdescribed = |&address: &u64| {
        let rules = tables.map(|table| table.rule(address));
        rules.old.is_some() && rules.differ() && remains(address)
    };
    ends.find(is_misdescribed)
        .map_or(Ok(()), |address| Err(Mismatch::at(Both::same(address), STACK_TRACE_DIFFERS)))
}
