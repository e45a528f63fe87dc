//! Decides which kinds of place new code may use, from the size of the code and the reach of the ISA's calls.

use std::ops::Range;

use super::Body;
use crate::Options;
use crate::elf::{HUGE_PAGE, Plan, ROOM_MARK_SIZE};
use crate::program::Program;

/// With `-fsanitize=function`, callers read the bytes before a function, so the first one in a segment needs some.
const LEAD_IN: u64 = 64;

/// A file grows by whole pages, so less moved code than this is simply added to it.
const LEAST_TO_SAVE: u64 = 8 << 10;

pub(super) struct Ground {
    /// The part of the host's room that new code may use.
    pub room: Range<u64>,
    /// Where the code of the new segment starts.
    pub segment: u64,
    /// Hot code lies at or above this address.
    pub hot_floor: u64,
    /// Whether new code may lie where old code was.
    pub uses_old_text: bool,
    /// Whether the file's size is worth more than having all moved code in one row.
    pub saves_space: bool,
    /// Whether functions may lose their stubs.
    pub reclaims: bool,
    /// No code lies outside these addresses.
    pub span: Range<u64>,
}

impl Ground {
    pub fn new(
        program: &Program,
        plan: &Plan,
        options: &Options,
        bodies: &[Body],
        has_huge_pages: bool,
    ) -> Ground {
        let (image, facts) = (program.image, program.arch.facts());
        let size: u64 = bodies.iter().map(|body| body.hot.size() + body.cold.size() + body.alignment).sum();
        let ample_size =
            size + size / 4 + bodies.iter().map(|body| body.most_padding.min(LEAD_IN)).sum::<u64>();
        let segment = plan.code_address + LEAD_IN;
        let room = image
            .room
            .as_ref()
            .map_or(0..0, |room| room.range.start + LEAD_IN..room.range.end - ROOM_MARK_SIZE);
        let code = || image.loaded_sections().filter(|section| section.is_code());
        let text_start = code().next().map_or(segment, |section| section.address);

        // Huge pages must lie wholly within the segment of the room.
        let (mut hot_floor, mut row_end) = (0, room.start + ample_size);
        if has_huge_pages {
            let load = image.loads().find(|load| load.memory_range().contains(&room.start));
            let first = code().find(|section| load.is_some_and(|load| load.address <= section.address));
            hot_floor = first.map_or(room.start, |section| section.address).next_multiple_of(HUGE_PAGE);
            row_end = (room.start.max(hot_floor) + ample_size).next_multiple_of(HUGE_PAGE);
        }
        let fits_room = !room.is_empty() && row_end <= room.end;
        // Thunks serve one row of code, not parts that lie all over.
        let end = if fits_room { room.end.min(row_end + ample_size) } else { segment + 2 * ample_size };
        let is_near = !facts.has_thunks || end - text_start.min(end) < facts.jump_reach;
        let uses_room = fits_room || (is_near && !has_huge_pages);

        // Unwind tables that stay would go on describing the old code.
        let uses_old_text = is_near && plan.superseded.is_empty();
        let saves_space = uses_old_text && size >= LEAST_TO_SAVE && bodies.iter().any(|body| body.heat() > 0);
        // Only a host knows that no linker script has stored an address, and it shows that by leaving a room.
        let reclaims_by_default = options.is_gathered || (saves_space && image.room.is_some());
        Ground {
            room: if uses_room { room } else { 0..0 },
            segment,
            hot_floor: if has_huge_pages && !uses_room { segment } else { hot_floor },
            uses_old_text,
            saves_space,
            reclaims: uses_old_text
                && options.instrument.is_none()
                && options.use_old_text.unwrap_or(reclaims_by_default),
            span: image.lowest_address()..segment + 4 * ample_size + HUGE_PAGE,
        }
    }
}

impl Body {
    /// How often it was entered, and how many transfers it ran.
    pub(super) fn heat(&self) -> u64 {
        self.weights.iter().map(|weight| weight.executed).fold(self.count, u64::saturating_add)
    }
}
