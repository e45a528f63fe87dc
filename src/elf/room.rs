//! The empty stretch that a host leaves at the end of the linker's code, so that new code needs no segment of its own.

use std::ops::Range;

use object::elf;
use rayon::prelude::*;

use super::{Image, Section, Segment, Symbol, SymbolTable};

/// Its value and size are the room's.
pub const ROOM_SYMBOL: &str = "__hotlink_room";

/// The used part of the room ends with this many bytes that hold no code.
pub const ROOM_MARK_SIZE: u64 = 4;

/// No jump could span more.
const LARGEST_ROOM: u64 = 1 << 31;

#[derive(Clone, Debug)]
pub struct Room {
    pub range: Range<u64>,
    /// The section that the linker put it at the end of.
    pub section: usize,
    /// In `.symtab`.
    pub symbol: u32,
    /// Whether the program uses a symbol at its end. It may then read all that lies below, as a checksum of its code
    /// does, so all of that must stay mapped.
    pub is_measured: bool,
}

impl Room {
    /// Finds the room and cuts it off its section, because it is no part of the program.
    pub(super) fn take(
        symbols: &SymbolTable,
        segments: &[Segment],
        sections: &mut [Section],
    ) -> Option<Room> {
        let symbol = symbols.par_iter().find_first(|symbol| {
            symbol.kind == elf::STT_NOTYPE
                && symbol.size > 0
                && symbols.name(symbol) == ROOM_SYMBOL.as_bytes()
        })?;
        let section = &mut sections[symbol.section?];
        let range = symbol.address..symbol.address.checked_add(symbol.size)?;
        let is_last = section.address <= range.start && range.end == section.range().end;
        let holds = |load: &Segment| load.address <= range.start && range.end <= load.memory_range().end;
        let is_loaded = segments.iter().any(|load| load.is_load() && load.has(elf::PF_X) && holds(load));
        (is_last && is_loaded && (ROOM_MARK_SIZE..=LARGEST_ROOM).contains(&symbol.size)).then(|| {
            section.size -= symbol.size;
            section.bytes = &section.bytes[..section.bytes.len().min(section.size as usize)];
            Room { range, section: section.index, symbol: symbol.index, is_measured: false }
        })
    }

    /// Whether a symbol marks the end of the code, as `etext` does.
    pub fn ends_at(&self, symbol: &Symbol) -> bool {
        symbol.section == Some(self.section) && symbol.address == self.range.end
    }

    pub(super) fn with_users_in(self, image: &Image) -> Room {
        let names_end = |section: &Section| {
            image.relocations_of(section).any(|relocation| self.ends_at(&relocation.symbol))
        };
        // Most linkers define such a symbol only if it is used, but mold always does.
        let is_measured = image.symbols.iter().any(|symbol| self.ends_at(&symbol))
            && (!image.has_emitted_relocations()
                || image.sections.par_iter().filter(|section| section.is_allocated()).any(names_end));
        Room { is_measured, ..self }
    }
}
