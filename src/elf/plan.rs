//! Decides where new segments go, and finds room for their program headers.
//!
//! The header table cannot move: GNU `strip` rebuilds a file from its sections and puts the table back at
//! the start. So it grows in place, and what follows it gives way. A host has the linker emit an oversized
//! build ID, and the sections before that note slide up into the surplus. In a file that is already linked,
//! the loader's tables are evicted to the new read-only segment instead.
//!
//! `.eh_frame` grows, so it is written anew in that segment too. Its old pages are cut out of the file,
//! which splits the segment that held them; no address changes.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf;

use super::{Image, Section, Segment, build_id};
use crate::{BuildId, Error, HostOptions, Options, Result};

pub const PROGRAM_HEADER_SIZE: u64 = 56;

/// On all three ISAs, with base pages of 4 KiB.
pub const HUGE_PAGE: u64 = 2 << 20;

/// The new segments, in address order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Execute,
    Read,
    Write,
}

/// File bytes that no section needs any more, in one segment.
pub struct Hole {
    pub range: Range<u64>,
    /// How many of them leave the file: whole pages, so that later offsets still match their addresses.
    pub cut: u64,
}

pub struct Plan {
    /// The largest page size that the image supports.
    pub page_size: u64,
    /// The length of the new header table.
    pub header_count: usize,
    /// Sections that slide up by [`BuildId::HEADER_ROOM`].
    pub slid: Vec<usize>,
    /// Sections that move to the start of the read-only segment, as one block.
    pub evicted: Vec<usize>,
    /// The unwind sections, which are written anew.
    pub replaced: Vec<usize>,
    pub holes: Vec<Hole>,
    /// The end of the loaded part of the input file.
    pub loaded_end: u64,
    /// Where the new code starts.
    pub code_address: u64,
    pub code_offset: u64,
    pub code_alignment: u64,
    /// Whether code must not share a page of the file with data.
    separate_code: bool,
}

impl Plan {
    pub fn new(image: &Image, options: &Options) -> Result<Plan> {
        let (host, writable) = (&options.host, options.instrument.is_some());
        let page_size = image.loads().map(|segment| segment.alignment).fold(0x1000, u64::max);
        if !page_size.is_power_of_two() || page_size > 1 << 30 {
            return Err(super::malformed("a segment has an impossible alignment"));
        }
        let table_start = image.header.e_phoff.get(LE);
        let table_end = table_start + image.segments.len() as u64 * PROGRAM_HEADER_SIZE;
        let holds_table = |load: &&Segment| load.offset <= table_start && table_end <= load.file_range().end;
        let Some(Range { end: load_end, .. }) = image.loads().find(holds_table).map(Segment::file_range)
        else {
            return Err(Error::Declined("the program headers are not loaded".into()));
        };
        let replaced = [".eh_frame", ".eh_frame_hdr"].iter().filter_map(|name| image.section_named(name));
        let mut plan = Plan {
            page_size,
            header_count: 0,
            slid: Vec::new(),
            evicted: Vec::new(),
            replaced: replaced
                .filter(|section| section.is_allocated())
                .map(|section| section.index)
                .collect(),
            holes: Vec::new(),
            loaded_end: image.loads().map(|segment| segment.file_range().end).max().unwrap_or(0),
            code_address: 0,
            code_offset: 0,
            code_alignment: page_size,
            separate_code: image.loads().all(|load| !load.has(elf::PF_X) || load.offset % page_size == 0)
                && image.loads().any(|load| load.has(elf::PF_X) && load.offset > 0),
        };

        let used = image.segments.iter().filter(|segment| segment.kind != elf::PT_NULL).count();
        let has_unwind_header = image.segments.iter().any(|segment| segment.kind == elf::PT_GNU_EH_FRAME);
        let needed = used + 2 + usize::from(writable) + usize::from(!has_unwind_header);
        let most = needed + plan.replaced.len();
        let mut following: Vec<_> = image
            .loaded_sections()
            .filter(|section| (table_end..load_end).contains(&section.offset))
            .collect();
        following.sort_by_key(|section| section.offset);
        plan.header_count = if host.build_id.is_some() {
            plan.slide(image, host, &following)?;
            image.segments.len() + BuildId::HEADER_ROOM / PROGRAM_HEADER_SIZE as usize
        } else {
            let room = plan
                .evict(image, &following, table_start + most as u64 * PROGRAM_HEADER_SIZE)
                .unwrap_or(load_end);
            (((room - table_start) / PROGRAM_HEADER_SIZE) as usize).min(most).max(image.segments.len())
        };
        if plan.header_count < needed {
            return Err(Error::Declined(
                "the file has no room for more program headers; link it with hotlink, which makes some"
                    .into(),
            ));
        }
        plan.find_holes(image, table_start + plan.header_count as u64 * PROGRAM_HEADER_SIZE, needed);

        let file_end = plan.first_free_offset(image, host);
        let memory_end =
            image.loads().map(|segment| segment.address + segment.memory_size).max().unwrap_or(0);
        (plan.code_offset, plan.code_address) = plan.segment_after(file_end, memory_end, Access::Execute);
        if options.wants_huge_pages() {
            // The kernel maps a file's huge page only where its offset is aligned too.
            plan.code_alignment = page_size.max(HUGE_PAGE);
            [plan.code_offset, plan.code_address] =
                [file_end, memory_end].map(|end| end.next_multiple_of(plan.code_alignment));
        }
        Ok(plan)
    }

    /// Where new code can start in the file without confusing the tools that know code by its offset.
    fn first_free_offset(&self, image: &Image, host: &HostOptions) -> u64 {
        const LARGEST_GAP: u64 = 16 << 20;
        let end = self.loaded_end - self.holes.iter().map(|hole| hole.cut).sum::<u64>();
        let claim = |load: &Segment| {
            let end = self.new_offset(load.file_range().end);
            match load.memory_size.saturating_sub(load.file_size) {
                // valgrind loses the symbols of two executable segments that share a page.
                _ if load.has(elf::PF_X) => end.next_multiple_of(0x1000),
                // perf gives the symbols of `.bss` the offsets after their segment, and blames them for code there.
                zeroed @ ..=LARGEST_GAP if !host.strip_all => end + zeroed,
                _ => end,
            }
        };
        image.loads().map(claim).fold(end, u64::max)
    }

    /// Whether a section gets a new address.
    pub fn moves(&self, section: usize) -> bool {
        self.moving().any(|moving| moving == section)
    }

    pub fn moving(&self) -> impl Iterator<Item = usize> {
        self.slid.iter().chain(&self.evicted).chain(&self.replaced).copied()
    }

    /// The file offset and address of a new segment that follows these ends.
    pub fn segment_after(&self, file_end: u64, memory_end: u64, access: Access) -> (u64, u64) {
        // A file may be mapped over the writable segment, so that one starts on a page.
        let own_page = self.separate_code || access == Access::Write;
        let offset = file_end.next_multiple_of(if own_page { self.page_size } else { 64 });
        (offset, memory_end.next_multiple_of(self.page_size) + offset % self.page_size)
    }

    fn slide(&mut self, image: &Image, host: &HostOptions, following: &[&Section]) -> Result<()> {
        let placeholder = host.build_id.as_ref().map(BuildId::placeholder_len);
        let note = build_id::find(image).filter(|(_, len)| Some(*len) == placeholder);
        let position = note.and_then(|(note, _)| following.iter().position(|s| s.index == note.index));
        let can_slide = |section: &&Section| {
            (section.kind == elf::SHT_NOTE || section.name == b".interp")
                && image.relocations_of(section).next().is_none()
                && (BuildId::HEADER_ROOM as u64).is_multiple_of(section.alignment)
        };
        match position.map(|last| &following[..=last]) {
            Some(sections) if sections.iter().all(can_slide) => {
                self.slid = sections.iter().map(|section| section.index).collect();
                Ok(())
            }
            _ => Err(Error::Declined(
                "the build ID note does not follow the program headers, so there is no room for more".into(),
            )),
        }
    }

    /// Evicts sections until the header table can grow to `wanted`. Returns the offset of the first that stays.
    fn evict(&mut self, image: &Image, following: &[&Section], wanted: u64) -> Option<u64> {
        for section in following {
            // The notes of one `PT_NOTE` stay together.
            let continues = |note: &Segment| {
                note.kind == elf::PT_NOTE
                    && note.offset < section.offset
                    && section.offset < note.file_range().end
            };
            let is_needed = section.offset < wanted || image.segments.iter().any(continues);
            if !is_needed || !(self.replaced.contains(&section.index) || is_loader_table(image, section)) {
                return Some(section.offset);
            }
            if !self.replaced.contains(&section.index) {
                self.evicted.push(section.index);
            }
        }
        None
    }

    fn find_holes(&mut self, image: &Image, table_end: u64, mut header_count: usize) {
        let is_dead = |section: &&Section| {
            self.evicted.contains(&section.index) || self.replaced.contains(&section.index)
        };
        let mut holes = Vec::new();
        for load in image.loads().filter(|load| !load.has(elf::PF_W) && load.file_size == load.memory_size) {
            let sections: Vec<_> =
                image.loaded_sections().filter(|s| load.file_range().contains(&s.offset)).collect();
            let mut start = load.offset.max(table_end);
            let mut runs = sections.chunk_by(|a, b| is_dead(a) == is_dead(b)).peekable();
            while let Some(run) = runs.next() {
                let end = runs.peek().map_or(load.file_range().end, |next| next[0].offset);
                if !is_dead(&run[0]) {
                    start = run.iter().map(|section| section.offset + section.size).fold(start, u64::max);
                    continue;
                }
                let cut = end.saturating_sub(start) / self.page_size * self.page_size;
                let splits = start > load.offset && end < load.file_range().end;
                if !splits || (cut > 0 && header_count < self.header_count) {
                    header_count += usize::from(splits);
                    holes.push(Hole { range: start..end.max(start), cut });
                }
            }
        }
        holes.sort_by_key(|hole| hole.range.start);
        self.holes = holes;
    }

    /// Where a byte of the input's loaded part lies in the output file.
    pub fn new_offset(&self, offset: u64) -> u64 {
        offset - self.holes.iter().filter(|hole| hole.range.end <= offset).map(|hole| hole.cut).sum::<u64>()
    }
}

/// Whether only program headers, `.dynamic` and relocated instructions lead to a section.
fn is_loader_table(image: &Image, section: &Section) -> bool {
    let is_table = matches!(
        section.kind,
        elf::SHT_NOTE
            | elf::SHT_DYNSYM
            | elf::SHT_STRTAB
            | elf::SHT_HASH
            | elf::SHT_GNU_HASH
            | elf::SHT_GNU_VERSYM
            | elf::SHT_GNU_VERNEED
            | elf::SHT_GNU_VERDEF
            | elf::SHT_RELA
            | elf::SHT_RELR
    );
    // A static program's `.rela.plt` may name its own relocations as its subject's.
    (is_table || section.name == b".interp")
        && section.alignment <= 64
        && image.relocations_of(section).next().is_none()
}
