//! Decides, before any code is read, which sections move and where new code may go.
//!
//! New code goes into the [`Room`](super::Room) if the host left one, and otherwise into a segment above `.bss`.
//! `.eh_frame` grows, so it is written anew in a read-only segment up there.

use object::elf;

use super::header_table::{Demand, HeaderTable};
use super::loads::{Loads, next_congruent};
use super::{Image, Segment};
use crate::{Error, HostOptions, Options, Result};

/// On all three ISAs, with base pages of 4 KiB.
pub const HUGE_PAGE: u64 = 2 << 20;

/// Why a plan is declined if the program has such a reference to a section that moves.
pub const CANNOT_FOLLOW: &str =
    "the program refers to its notes or unwind tables in a way that cannot follow them";

const UNWIND_SECTIONS: [&str; 2] = [".eh_frame", ".eh_frame_hdr"];

/// Beyond this gap in the file, true answers from `perf` are not worth the bytes that it adds.
const LARGEST_LASTING_GAP: u64 = 1 << 20;

/// The new segments, in address order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Execute,
    Read,
    Write,
}

/// The sections that may get a new address. A program that refers to one in a way that cannot follow needs the next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mobility {
    UnwindAndLoaderTables,
    LoaderTables,
    Nothing,
}

pub struct Plan {
    /// The largest page size that the image supports.
    pub page_size: u64,
    pub table: HeaderTable,
    /// The unwind sections that make way for new ones.
    pub replaced: Vec<usize>,
    /// The unwind sections that stay beside the new ones, under another name.
    pub superseded: Vec<usize>,
    /// Whether the output gets an `.eh_frame_hdr`.
    pub has_search_table: bool,
    /// Where a new segment for code starts.
    pub code_address: u64,
    pub code_alignment: u64,
    least_code_offset: u64,
    /// Whether code must not share a page of the file with data.
    separate_code: bool,
    mobility: Mobility,
}

impl Plan {
    pub fn new(image: &Image, options: &Options) -> Result<Plan> {
        let page_size = image.loads().map(|segment| segment.alignment).fold(0x1000, u64::max);
        if !page_size.is_power_of_two() || page_size > 1 << 30 {
            return Err(super::malformed("a segment has an impossible alignment"));
        }
        // Without relocations, nothing shows whether start-up code registers the unwind tables.
        let mobility = match image.has_emitted_relocations() {
            true => Mobility::UnwindAndLoaderTables,
            false => Mobility::LoaderTables,
        };
        Ok(Plan::with_mobility(image, options, page_size, mobility))
    }

    /// Goes on to plans that move fewer sections, for as long as `read` finds a reference that cannot follow one.
    pub fn or_more_cautious<T>(
        self,
        image: &Image,
        options: &Options,
        read: impl Fn(&Plan) -> Result<T>,
    ) -> Result<(Plan, T)> {
        let mobility = match (read(&self), self.mobility) {
            (Err(Error::Declined(cause)), Mobility::UnwindAndLoaderTables) if cause == CANNOT_FOLLOW => {
                Mobility::LoaderTables
            }
            (Err(Error::Declined(cause)), Mobility::LoaderTables) if cause == CANNOT_FOLLOW => {
                Mobility::Nothing
            }
            (result, _) => return Ok((self, result?)),
        };
        Plan::with_mobility(image, options, self.page_size, mobility).or_more_cautious(image, options, read)
    }

    fn with_mobility(image: &Image, options: &Options, page_size: u64, mobility: Mobility) -> Plan {
        let unwind = UNWIND_SECTIONS.iter().filter_map(|name| image.section_named(name));
        let unwind: Vec<usize> =
            unwind.filter(|section| section.is_allocated()).map(|section| section.index).collect();
        let (mut replaced, superseded) = match mobility {
            Mobility::UnwindAndLoaderTables => (unwind, Vec::new()),
            _ => (Vec::new(), unwind),
        };
        // Nothing but its program header leads to this one.
        replaced.extend(
            image
                .section_named(".sframe")
                .filter(|section| section.is_allocated())
                .map(|section| section.index),
        );
        // A program without a search table registers its frames at start-up, which finds only the old ones if they stay.
        let had_search_table = image.segments.iter().any(|segment| segment.kind == elf::PT_GNU_EH_FRAME);
        let has_search_table = had_search_table || !superseded.is_empty();

        let used = image.segments.iter().filter(|segment| segment.kind != elf::PT_NULL).count();
        // Counters, or the constructor that a library may need for its start-up code.
        let may_add_data = options.instrument.is_some() || options.wants_huge_pages();
        let needed =
            used + 2 + usize::from(may_add_data) + usize::from(has_search_table && !had_search_table);
        let demand = Demand {
            needed,
            wanted: needed + replaced.len() + usize::from(image.room.is_some()),
            replaced: &replaced,
            may_move_sections: mobility != Mobility::Nothing,
            build_id: options.host.build_id.as_ref(),
        };
        let mut plan = Plan {
            page_size,
            table: HeaderTable::new(image, &demand),
            replaced,
            superseded,
            has_search_table,
            code_address: 0,
            code_alignment: page_size,
            least_code_offset: 0,
            separate_code: image.loads().all(|load| !load.has(elf::PF_X) || load.offset % page_size == 0)
                && image.loads().any(|load| load.has(elf::PF_X) && load.offset > 0),
            mobility,
        };
        plan.place_code_segment(image, options);
        plan
    }

    fn place_code_segment(&mut self, image: &Image, options: &Options) {
        let memory_end = image.memory_end();
        if options.wants_huge_pages() {
            // The kernel maps a file's huge page only where its offset is aligned too.
            self.code_alignment = self.page_size.max(HUGE_PAGE);
            self.code_address = memory_end.next_multiple_of(self.code_alignment);
            return;
        }
        let loads = Loads::new(image, self, image.room.as_ref().map_or(0, |room| room.range.end), false);
        let offset =
            first_free_offset(&loads, &options.host).next_multiple_of(self.offset_step(Access::Execute));
        // `strip` closes a gap in the file, unless the segment's alignment asks for it.
        let page_size = self.page_size;
        let alignment_for = |offset: u64| match offset - loads.file_end() {
            gap @ ..LARGEST_LASTING_GAP => page_size.max((gap + 1).next_power_of_two()),
            _ => page_size,
        };
        self.code_alignment = alignment_for(offset);
        self.code_address = memory_end.next_multiple_of(self.code_alignment) + offset % self.code_alignment;

        // To find a sample's line, perf takes all code to be as far from its offset as `.text` is.
        let text = image.section_named(".text").filter(|_| image.room.is_none() && !options.host.strip_all);
        let Some(distance) = text.and_then(|text| text.address.checked_sub(loads.offset_of(text.address)))
        else {
            return;
        };
        let lowest_address = memory_end.next_multiple_of(page_size) + offset % page_size;
        let matching = offset.max(lowest_address.saturating_sub(distance));
        let alignment = if self.code_alignment > page_size { alignment_for(matching) } else { page_size };
        if matching - offset <= LARGEST_LASTING_GAP
            && alignment >= self.code_alignment
            && distance.is_multiple_of(alignment)
        {
            (self.least_code_offset, self.code_address, self.code_alignment) =
                (matching, matching + distance, alignment);
        }
    }

    /// Where the new segment for code starts in the file.
    pub fn code_offset(&self, loads: &Loads, host: &HostOptions) -> u64 {
        let least = first_free_offset(loads, host).max(self.least_code_offset);
        next_congruent(least, self.code_address, self.code_alignment)
    }

    /// The file offset and address of a new segment that follows these ends.
    pub fn segment_after(&self, file_end: u64, memory_end: u64, access: Access) -> (u64, u64) {
        let offset = file_end.next_multiple_of(self.offset_step(access));
        (offset, memory_end.next_multiple_of(self.page_size) + offset % self.page_size)
    }

    fn offset_step(&self, access: Access) -> u64 {
        // A file may be mapped over the writable segment, so that one starts on a page.
        if self.separate_code || access == Access::Write { self.page_size } else { 64 }
    }

    /// Whether a section gets a new address.
    pub fn moves(&self, section: usize) -> bool {
        self.table.slid.contains(&section) || self.removes(section)
    }

    /// Whether nothing needs a section's old bytes any more.
    pub fn removes(&self, section: usize) -> bool {
        self.table.evicted.contains(&section) || self.replaced.contains(&section)
    }
}

/// Where new code can start in the file without confusing the tools that know code by its offset.
fn first_free_offset(loads: &Loads, host: &HostOptions) -> u64 {
    const LARGEST_GAP: u64 = 16 << 20;
    let claim = |load: &Segment| {
        let end = load.file_range().end;
        match load.memory_size.saturating_sub(load.file_size) {
            // valgrind loses the symbols of two executable segments that share a page.
            _ if load.has(elf::PF_X) => end.next_multiple_of(0x1000),
            // perf gives the symbols of `.bss` the offsets after their segment, and blames them for code there.
            zeroed @ ..=LARGEST_GAP if !host.strip_all => end + zeroed,
            _ => end,
        }
    };
    loads.parts.iter().map(|part| claim(&part.segment)).fold(loads.file_end(), u64::max)
}
