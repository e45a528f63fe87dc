//! Finds program headers for the segments that a rewrite adds.
//!
//! The header table should not move: GNU `strip` rebuilds a file from its sections, and puts the table back at the
//! start. So it grows in place, and what follows it gives way. A host has the linker emit an oversized build ID, and
//! the sections before that note slide up into the surplus. In a file that is already linked, the loader's tables are
//! evicted to the new read-only segment instead. Where that is not enough, the output makes do with fewer headers.

use object::LittleEndian as LE;
use object::elf;

use super::{Image, Section, Segment, build_id};
use crate::BuildId;

const PROGRAM_HEADER_SIZE: u64 = 56;

/// What a rewrite asks of the table.
pub(super) struct Demand<'d> {
    /// The length that the table needs, with a segment each for new code, read-only data and counters.
    pub needed: usize,
    /// With the headers that it takes to cut unused pages out of segments.
    pub wanted: usize,
    /// The sections that are written anew, and so need not be evicted.
    pub replaced: &'d [usize],
    pub may_move_sections: bool,
    pub build_id: Option<&'d BuildId>,
}

#[derive(Default)]
pub struct HeaderTable {
    pub count: usize,
    /// Sections that slide up by [`BuildId::HEADER_ROOM`]. The last is the build ID note.
    pub slid: Vec<usize>,
    /// Sections that move to the start of the new read-only data, as one block.
    pub evicted: Vec<usize>,
    /// Whether new read-only data shares the segment of the new code.
    pub merges_segments: bool,
    /// How many `PT_NOTE` headers are given up. The notes stay, and tools that read sections still find them.
    pub dropped_notes: usize,
    /// Whether the table moves to the new read-only segment, which is the last resort.
    pub moves: bool,
    /// How many headers are left for cutting pages out.
    pub(super) spare: usize,
}

impl HeaderTable {
    pub(super) fn new(image: &Image, demand: &Demand) -> HeaderTable {
        let table = HeaderTable::grown(image, demand);
        let Some(missing @ 1..) = demand.needed.checked_sub(table.count) else {
            return HeaderTable { spare: table.count - demand.needed, ..table };
        };
        let notes = image.segments.iter().filter(|segment| segment.kind == elf::PT_NOTE).count();
        if missing - 1 <= notes {
            HeaderTable { merges_segments: true, dropped_notes: missing - 1, ..table }
        } else {
            HeaderTable { count: demand.needed, moves: true, ..HeaderTable::default() }
        }
    }

    /// The longest table that can stay in its place, up to the length that is wanted.
    fn grown(image: &Image, demand: &Demand) -> HeaderTable {
        let old_count = image.segments.len();
        let start = image.header.e_phoff.get(LE);
        let end_with = |count: usize| start + count as u64 * PROGRAM_HEADER_SIZE;
        let Some(load) = image.load_of_header_table() else {
            // If the file header is not loaded either, all segments can start later in the file.
            let is_free = image.loads().all(|load| load.offset > 0);
            return HeaderTable { count: if is_free { demand.wanted } else { 0 }, ..HeaderTable::default() };
        };
        let rest = end_with(old_count)..load.file_range().end;
        let mut following: Vec<_> =
            image.loaded_sections().filter(|section| rest.contains(&section.offset)).collect();
        following.sort_by_key(|section| section.offset);

        if let Some(slid) = sliding(image, demand, &following) {
            let count = old_count + BuildId::HEADER_ROOM / PROGRAM_HEADER_SIZE as usize;
            return HeaderTable { count, slid, ..HeaderTable::default() };
        }
        let (leaving, staying) =
            following.split_at(count_leaving(image, demand, &following, end_with(demand.wanted)));
        let limit = staying.first().map_or(rest.end, |section| section.offset);
        let count = (((limit - start) / PROGRAM_HEADER_SIZE) as usize).min(demand.wanted).max(old_count);
        let evicted = leaving.iter().map(|section| section.index);
        let evicted = evicted.filter(|index| count > old_count && !demand.replaced.contains(index)).collect();
        HeaderTable { count, evicted, ..HeaderTable::default() }
    }

    pub fn size(&self) -> u64 {
        self.count as u64 * PROGRAM_HEADER_SIZE
    }
}

impl Image<'_> {
    pub fn load_of_header_table(&self) -> Option<&Segment> {
        let start = self.header.e_phoff.get(LE);
        let end = start + self.segments.len() as u64 * PROGRAM_HEADER_SIZE;
        self.loads().find(|load| load.offset <= start && end <= load.file_range().end)
    }
}

/// The sections up to the oversized build ID, if they can all slide.
fn sliding(image: &Image, demand: &Demand, following: &[&Section]) -> Option<Vec<usize>> {
    let placeholder = demand.build_id.filter(|_| demand.may_move_sections)?.placeholder_len();
    let (note, _) = build_id::find(image).filter(|&(_, len)| len == placeholder)?;
    let sections = &following[..=following.iter().position(|section| section.index == note.index)?];
    let can_slide = |section: &&Section| {
        (section.kind == elf::SHT_NOTE || section.name == b".interp")
            && image.relocations_of(section).next().is_none()
            && (BuildId::HEADER_ROOM as u64).is_multiple_of(section.alignment)
    };
    sections.iter().all(can_slide).then(|| sections.iter().map(|section| section.index).collect())
}

/// How many of the sections after the table must go, and can, for the table to end at the offset `wanted`.
fn count_leaving(image: &Image, demand: &Demand, following: &[&Section], wanted: u64) -> usize {
    // The notes of one `PT_NOTE` stay together.
    let continues_notes = |section: &Section| {
        let mut notes = image.segments.iter().filter(|segment| segment.kind == elf::PT_NOTE);
        notes.any(|note| note.offset < section.offset && section.offset < note.file_range().end)
    };
    let leaves = |section: &&&Section| {
        (section.offset < wanted || continues_notes(section))
            && (demand.replaced.contains(&section.index)
                || (demand.may_move_sections && is_loader_table(image, section)))
    };
    let mut count = following.iter().take_while(leaves).count();
    while count > 0 && following.get(count).is_some_and(|section| continues_notes(section)) {
        count -= 1;
    }
    count
}

/// Whether only program headers, `.dynamic` and relocated instructions lead to a section.
fn is_loader_table(image: &Image, section: &Section) -> bool {
    let is_table = match section.kind {
        elf::SHT_NOTE
        | elf::SHT_DYNSYM
        | elf::SHT_STRTAB
        | elf::SHT_HASH
        | elf::SHT_GNU_HASH
        | elf::SHT_GNU_VERSYM
        | elf::SHT_GNU_VERNEED
        | elf::SHT_GNU_VERDEF => true,
        // A static program applies these itself, and only relocations show the code that finds them.
        elf::SHT_RELA | elf::SHT_RELR => image.has_emitted_relocations(),
        _ => section.name == b".interp",
    };
    // A static program's `.rela.plt` may name its own relocations as its subject's.
    is_table && section.alignment <= 64 && image.relocations_of(section).next().is_none()
}
