//! Where the input's loaded bytes lie in the output file.
//!
//! No address changes, but bytes that nothing needs leave the file: the old unwind tables, and the part of the room
//! that new code did not fill. A segment shrinks if they are at its edge, and is split if they are in its middle.
//! What follows shifts by whole pages, so that its offsets still match its addresses.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf;

use super::{HUGE_PAGE, Image, Plan, Segment};
use crate::base::sorted::merge;

/// A `PT_LOAD` of the output that stands for one of the input's, or for a part of one.
pub struct LoadPart {
    pub segment: Segment,
    /// Its index among the input's program headers.
    pub origin: usize,
    /// The input's bytes that it starts with. Any further ones are the room.
    pub source: Range<u64>,
}

pub struct Loads {
    /// In the order of the file.
    pub parts: Vec<LoadPart>,
    /// The end of the headers, where no segment holds them.
    headers_end: u64,
}

impl Loads {
    /// The room stays up to the address `room_end`. With `has_huge_pages`, its segment is aligned for those.
    pub fn new(image: &Image, plan: &Plan, room_end: u64, has_huge_pages: bool) -> Loads {
        let mut loads: Vec<_> =
            image.segments.iter().enumerate().filter(|(_, load)| load.is_load()).collect();
        loads.sort_by_key(|(_, load)| load.offset);
        let is_table_loaded = image.load_of_header_table().is_some() || plan.table.moves;
        let headers_end =
            size_of_val(image.header) as u64 + if is_table_loaded { 0 } else { plan.table.size() };

        let (mut parts, mut spare_headers) = (Vec::new(), plan.table.spare);
        // Segments keep their distances in the file, except after one that has changed its size.
        let (mut end, mut shift, mut closes_up) = (headers_end, 0, false);
        for (origin, load) in loads {
            let room = image.room.as_ref().filter(|room| load.memory_range().contains(&room.range.start));
            let filled = load.address + load.file_size;
            let filled = room.map_or(filled, |room| filled.max(room.range.end));
            if filled == load.address {
                // It has no bytes, so its offset need only match its address.
                let segment = Segment { offset: load.offset % plan.page_size, ..*load };
                parts.push(LoadPart { segment, origin, source: load.offset..load.offset });
                continue;
            }
            let mut unused = dead_stretches(image, plan, load);
            unused.extend(room.map(|room| room_end..room.range.end));
            let ranges = remainder(plan, load, unused, &mut spare_headers);
            closes_up |= ranges.is_empty();
            for range in ranges {
                let old_offset = load.offset + (range.start - load.address);
                let file_size = range.end.min(filled).saturating_sub(range.start);
                let mut segment = Segment {
                    offset: old_offset.wrapping_add(shift),
                    address: range.start,
                    physical_address: load.physical_address.wrapping_add(range.start - load.address),
                    file_size,
                    memory_size: range.end - range.start,
                    ..*load
                };
                if old_offset > 0 && (closes_up || range.start > load.address || segment.offset < headers_end)
                {
                    segment.offset = next_congruent(end, old_offset, plan.page_size);
                }
                if has_huge_pages && room.is_some_and(|room| range.contains(&room.range.start)) {
                    align_for_huge_pages(&mut segment, end);
                }
                let source_end = (old_offset + file_size).min(load.file_range().end);
                shift = segment.offset.wrapping_sub(old_offset);
                closes_up = old_offset + file_size != load.file_range().end;
                end = end.max(segment.file_range().end);
                parts.push(LoadPart { segment, origin, source: old_offset.min(source_end)..source_end });
            }
        }
        Loads { parts, headers_end }
    }

    pub fn file_end(&self) -> u64 {
        self.parts.iter().map(|part| part.segment.file_range().end).fold(self.headers_end, u64::max)
    }

    /// Bytes leave the file only in whole pages, so padding remains after read-only data whose end was removed. Lengthens
    /// its segment by `size` bytes of that, if there are so many, and returns their address.
    pub fn take_padding(&mut self, image: &Image, size: u64, alignment: u64) -> Option<u64> {
        let place_after = |part: &LoadPart| {
            let Segment { flags, address, offset, file_size, memory_size, .. } = part.segment;
            let start = (address + file_size).next_multiple_of(alignment);
            let later = self.parts.iter().map(|other| &other.segment).filter(|other| other.file_size > 0);
            let next = later.filter(|other| other.offset > offset).min_by_key(|other| other.offset)?;
            let is_free = start + size <= image.segments[part.origin].memory_range().end
                && self.part_at(start + size).is_some_and(|last| last.segment.address == address)
                && offset + (start + size - address) <= next.offset;
            (flags == elf::PF_R && file_size == memory_size && is_free).then_some(start)
        };
        let (index, start) =
            self.parts.iter().enumerate().find_map(|(index, part)| Some((index, place_after(part)?)))?;
        let segment = &mut self.parts[index].segment;
        segment.file_size = start + size - segment.address;
        segment.memory_size = segment.file_size;
        Some(start)
    }

    /// The last part that starts at or below an address.
    fn part_at(&self, address: u64) -> Option<&LoadPart> {
        self.parts
            .iter()
            .filter(|part| part.segment.address <= address)
            .max_by_key(|part| part.segment.address)
    }

    /// The offset of an address that stays loaded.
    pub fn offset_of(&self, address: u64) -> u64 {
        self.part_at(address).map_or(0, |part| part.segment.offset + (address - part.segment.address))
    }

    /// The new offset in a header that has this address and offset, and may describe no bytes of the file.
    pub fn follow(&self, address: u64, offset: u64) -> u64 {
        // mold gives the offset 0 to what has no bytes.
        let part = self.part_at(address).filter(|_| offset > 0);
        part.map_or(offset, |part| (offset + part.segment.offset).saturating_sub(part.source.start))
    }
}

/// The first offset from `start` on that matches `address` in its low bits.
pub(super) fn next_congruent(start: u64, address: u64, alignment: u64) -> u64 {
    start + (address.wrapping_sub(start) & (alignment - 1))
}

/// The kernel maps a file's huge page only where its offset is aligned too. The first segment cannot shift.
fn align_for_huge_pages(segment: &mut Segment, file_end: u64) {
    let alignment = segment.alignment.max(HUGE_PAGE);
    let offset = next_congruent(if segment.offset == 0 { 0 } else { file_end }, segment.address, alignment);
    if segment.offset > 0 || offset == 0 {
        (segment.offset, segment.alignment) = (offset, alignment);
    }
}

/// The addresses of a segment's removed sections, with the padding around them.
fn dead_stretches(image: &Image, plan: &Plan, load: &Segment) -> Vec<Range<u64>> {
    let (room, is_measured) =
        image.room.as_ref().map_or((0..0, false), |room| (room.range.clone(), room.is_measured));
    // Old kernels find a table that is not in the first segment by its distance from the start of the file.
    let table_load = image.load_of_header_table();
    if table_load.is_some_and(|load| load.offset > 0) || (is_measured && load.address < room.end) {
        return Vec::new();
    }
    let bounds = load.address..load.address + load.file_size;
    let mut start = match table_load.filter(|_| load.offset == 0) {
        Some(_) if !plan.table.moves => load.address + image.header.e_phoff.get(LE) + plan.table.size(),
        _ if load.offset == 0 => load.address + size_of_val(image.header) as u64,
        _ => load.address,
    };
    let sections = image.loaded_sections().map(|section| (section.range(), plan.removes(section.index)));
    let mut contents: Vec<_> = sections.chain([(room, false)]).collect();
    contents.retain(|(range, _)| !range.is_empty() && bounds.contains(&range.start));
    contents.sort_by_key(|(range, _)| range.start);
    contents.push((bounds.end..bounds.end, false));

    let (mut stretches, mut is_dead) = (Vec::new(), false);
    for (range, is_removed) in contents {
        if !is_removed {
            stretches.extend(is_dead.then_some(start..range.start));
            start = start.max(range.end);
        }
        is_dead = is_removed;
    }
    stretches
}

/// The addresses of a segment that stay mapped. Splitting it takes a header, and pays only for a whole page.
fn remainder(
    plan: &Plan,
    load: &Segment,
    mut unused: Vec<Range<u64>>,
    spare_headers: &mut usize,
) -> Vec<Range<u64>> {
    let bounds = load.memory_range();
    unused.retain(|range| !range.is_empty() && !load.has(elf::PF_W));
    merge(&mut unused);
    let (mut parts, mut start) = (Vec::new(), bounds.start);
    for range in unused {
        let splits = range.start > bounds.start && range.end < bounds.end;
        if !splits || (range.end - range.start >= plan.page_size && *spare_headers > 0) {
            *spare_headers -= usize::from(splits);
            parts.push(start..range.start);
            start = range.end;
        }
    }
    parts.push(start..bounds.end);
    parts.retain(|part| !part.is_empty());
    parts
}
