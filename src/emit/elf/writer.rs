//! The output while it is being made, and changes to what the input already had.

use std::borrow::Cow;
use std::ops::Range;

use object::elf;

use super::patchwork::{Patchwork, Source};
use crate::elf::{Access, CODE_SECTION, Image, Loads, NewSection, Plan, ROOM_MARK_SIZE, Section, Segment};
use crate::{BuildId, HostOptions};

/// Comes before the name of an unwind section that stays beside its successor.
const SUPERSEDED_PREFIX: &[u8] = b".hotlink.old";

/// A section of the output.
pub(super) struct Placed<'a> {
    /// Its header, with the input's section indices. `index` is 0 for a new section.
    pub header: Section<'a>,
    pub name: Cow<'a, [u8]>,
    /// Its contents, until they are written. Borrowed ones are the input's, at the offset in the header.
    pub bytes: Cow<'a, [u8]>,
}

/// What the writer must know of the layout before it starts.
pub struct NewCode {
    /// The part of the room that holds code.
    pub in_room: Range<u64>,
    /// Whether the room's segment must be fit for huge pages.
    pub has_huge_pages: bool,
}

/// Writes that one thread has collected.
#[derive(Default)]
pub struct Patches {
    /// The address of each, and where it ends in `bytes`.
    places: Vec<(u64, usize)>,
    bytes: Vec<u8>,
}

pub struct Writer<'a> {
    pub(super) image: &'a Image<'a>,
    pub plan: &'a Plan,
    pub(super) host: &'a HostOptions,
    pub(super) loads: Loads,
    pub(super) file: Patchwork,
    /// The sections of the input's segments.
    pub(super) kept: Vec<Placed<'a>>,
    /// The sections of the new segments.
    pub(super) appended: Vec<Placed<'a>>,
    pub(super) unloaded: Vec<Placed<'a>>,
    pub(super) new_segments: Vec<Segment>,
    /// The kind of section that is being appended.
    pub(super) appending: Option<Access>,
    /// The offset and address of the program headers, if they move.
    pub(super) moved_table: Option<(u64, u64)>,
    pub(super) room_end: u64,
    pub entry_point: u64,
}

impl<'a> Placed<'a> {
    pub fn input(section: &Section<'a>) -> Self {
        Placed { header: section.clone(), name: section.name.into(), bytes: section.bytes.into() }
    }

    pub fn new(name: &'static str, header: Section<'a>, bytes: Vec<u8>) -> Self {
        Placed { header, name: name.as_bytes().into(), bytes: bytes.into() }
    }

    pub fn write_at(&mut self, offset: u64, file: &mut Patchwork) {
        let old_offset = std::mem::replace(&mut self.header.offset, offset);
        match std::mem::take(&mut self.bytes) {
            Cow::Borrowed(bytes) => {
                file.copy(offset, Source::Input, old_offset..old_offset + bytes.len() as u64)
            }
            Cow::Owned(bytes) => file.write_owned(offset, bytes),
        }
    }
}

impl Patches {
    pub fn with_capacity(bytes: usize) -> Patches {
        Patches { places: Vec::new(), bytes: Vec::with_capacity(bytes) }
    }

    /// The bytes to fill in for `address`.
    pub fn add(&mut self, address: u64, len: usize) -> &mut [u8] {
        let start = self.bytes.len();
        self.bytes.resize(start + len, 0);
        self.places.push((address, start + len));
        &mut self.bytes[start..]
    }
}

impl<'a> Writer<'a> {
    pub fn new(image: &'a Image<'a>, plan: &'a Plan, host: &'a HostOptions, code: NewCode) -> Self {
        let loads = Loads::new(image, plan, code.in_room.end, code.has_huge_pages);
        let unloaded = image.sections.iter().skip(1).filter(|section| is_kept_unloaded(image, host, section));
        let mut writer = Writer {
            image,
            plan,
            host,
            file: Patchwork::default(),
            loads,
            kept: Vec::new(),
            appended: Vec::new(),
            unloaded: unloaded.map(Placed::input).collect(),
            new_segments: Vec::new(),
            appending: None,
            moved_table: None,
            room_end: code.in_room.end,
            entry_point: image.entry_point(),
        };
        writer.copy_segments();
        writer.keep_sections(code.in_room.clone());
        writer.join_room_to_text(code.in_room);
        writer
    }

    fn copy_segments(&mut self) {
        self.file.extend_to(self.loads.file_end());
        for part in &self.loads.parts {
            self.file.copy(part.segment.offset, Source::Input, part.source.clone());
            // A removed section that was too small to cut out must not look valid.
            let mapped = part.segment.memory_range();
            for section in self.image.loaded_sections().filter(|section| self.plan.removes(section.index)) {
                if mapped.start <= section.address && section.range().end <= mapped.end {
                    self.file.clear(self.loads.offset_of(section.address), section.size);
                }
            }
        }
    }

    fn keep_sections(&mut self, in_room: Range<u64>) {
        let Writer { image, plan, .. } = *self;
        let stays = |section: &&Section| section.is_allocated() && !plan.removes(section.index);
        for section in image.sections.iter().filter(stays) {
            let mut placed = Placed::input(section);
            placed.header.offset = self.loads.follow(section.address, section.offset);
            if plan.table.slid.contains(&section.index) {
                placed.header.address += BuildId::HEADER_ROOM as u64;
                placed.header.offset += BuildId::HEADER_ROOM as u64;
            }
            if plan.superseded.contains(&section.index) {
                placed.name = [SUPERSEDED_PREFIX, section.name].concat().into();
                placed.header.kind = elf::SHT_PROGBITS;
            }
            let held_room = image.room.as_ref().is_some_and(|room| room.section == section.index);
            self.kept.extend((section.size > 0 || !held_room).then_some(placed));
            if held_room {
                let header = Section {
                    // It succeeds a section that held nothing else.
                    index: if section.size == 0 { section.index } else { 0 },
                    kind: elf::SHT_PROGBITS,
                    flags: elf::SHF_ALLOC | elf::SHF_EXECINSTR,
                    address: in_room.start,
                    offset: self.loads.offset_of(in_room.start),
                    size: in_room.end - in_room.start,
                    alignment: 1 << in_room.start.trailing_zeros().min(2),
                    ..Section::default()
                };
                self.kept.push(Placed::new(CODE_SECTION, header, Vec::new()));
            }
        }
    }

    /// valgrind looks for lines only in the section named `.text`, so that takes the room in if it can. GNU ld has `.fini`
    /// in between, which tools do not miss. The section of new code keeps its last bytes, as the mark of a rewrite.
    fn join_room_to_text(&mut self, in_room: Range<u64>) -> Option<()> {
        let text = self.kept.iter().position(|placed| *placed.name == *b".text")?;
        let new = self.kept.iter().position(|placed| *placed.name == *CODE_SECTION.as_bytes())?;
        let Section { address, offset, .. } = self.kept[text].header;
        let mark = in_room.end.checked_sub(ROOM_MARK_SIZE).filter(|&mark| mark >= in_room.start)?;
        let mark_offset = self.loads.offset_of(mark);
        let is_beside = self.kept.get(text + 1..new)?.iter().all(|between| *between.name == *b".fini")
            && mark.checked_sub(address) == mark_offset.checked_sub(offset);
        is_beside.then(|| {
            self.kept[text].header.size = mark - address;
            let header = &mut self.kept[new].header;
            (header.address, header.offset, header.size, header.alignment) =
                (mark, mark_offset, ROOM_MARK_SIZE, 1);
            self.kept.drain(text + 1..new);
        })
    }

    pub(super) fn sections(&self) -> impl Iterator<Item = &Placed<'a>> {
        self.kept.iter().chain(&self.appended).chain(&self.unloaded)
    }

    /// Where the output has the byte at an address of the input, of the room or of a new segment.
    pub(super) fn offset_of(&self, address: u64) -> u64 {
        let mut evicted = self.plan.table.evicted.iter().map(|&index| &self.image.sections[index]);
        let address = match evicted.find(|section| section.range().contains(&address)) {
            Some(section) => self.follow_section(section.index, address),
            None => address,
        };
        match self.new_segments.iter().rfind(|segment| segment.address <= address) {
            Some(segment) => segment.offset + (address - segment.address),
            None => self.loads.offset_of(address),
        }
    }

    /// With the patches so far.
    pub fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.file.read(self.image.bytes, self.offset_of(address), &mut bytes);
        bytes
    }

    pub fn patch(&mut self, address: u64, bytes: &[u8]) {
        self.file.write(self.offset_of(address), bytes);
    }

    pub fn apply(&mut self, patches: Patches) {
        let (source, mut start) = (self.file.keep(patches.bytes), 0);
        for (address, end) in patches.places {
            self.file.copy(self.offset_of(address), source, start..end as u64);
            start = end as u64;
        }
    }

    /// Repeats a pattern from the start of each range on.
    pub fn fill(&mut self, ranges: impl Iterator<Item = Range<u64>>, pattern: &'static [u8]) {
        let source = self.file.repeat(pattern);
        for range in ranges.filter(|range| !range.is_empty()) {
            self.file.copy(self.offset_of(range.start), source, 0..range.end - range.start);
        }
    }

    pub(super) fn unloaded_mut(&mut self, section: usize) -> Option<&mut Placed<'a>> {
        self.unloaded.iter_mut().find(|placed| placed.header.index == section)
    }

    /// Changes a section that is not loaded.
    pub fn patch_unloaded(&mut self, section: usize, offset: u64, bytes: &[u8]) {
        if let Some(placed) = self.unloaded_mut(section) {
            placed.bytes.to_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    pub fn set_unloaded(&mut self, new: NewSection) {
        let position =
            self.unloaded.iter().position(|placed| *placed.name == new.name).unwrap_or_else(|| {
                self.unloaded.push(Placed { name: new.name.into(), ..Placed::input(&Section::default()) });
                self.unloaded.len() - 1
            });
        let Placed { header, bytes, .. } = &mut self.unloaded[position];
        (header.kind, header.flags, header.alignment) = (new.kind, new.flags, new.alignment);
        *bytes = new.bytes.into();
    }

    /// The output's address for an address in an input section, once the read-only segment is filled.
    pub fn follow_section(&self, section: usize, address: u64) -> u64 {
        let old = &self.image.sections[section];
        match self.sections().find(|placed| placed.header.index == section) {
            // Start-up code registers `.eh_frame` from some entry on; the new one is in another order.
            Some(new) if self.plan.replaced.contains(&section) && address != old.range().end => {
                new.header.address
            }
            Some(new) if self.plan.replaced.contains(&section) => new.header.range().end,
            Some(new) => address.wrapping_sub(old.address).wrapping_add(new.header.address),
            None => address,
        }
    }
}

/// Whether a section that is not loaded is still true of the output, and wanted there.
fn is_kept_unloaded(image: &Image, host: &HostOptions, section: &Section) -> bool {
    let symtab = image.sections.get(image.symbols.section).filter(|symtab| symtab.index != 0);
    let is_symtab =
        symtab.is_some_and(|symtab| [symtab.index, symtab.link as usize].contains(&section.index));
    let names_symbols = symtab.is_some_and(|symtab| section.link as usize == symtab.index);
    let keeps_debug = !host.strip_all && !host.strip_debug;
    match section.name {
        _ if section.is_allocated() || section.is_emitted_relocations() || names_symbols => false,
        // They describe the old code.
        b".gnu_debuglink" | b".gnu_debugdata" => false,
        // It names the part of this file's own DWARF that `dwz` took out, which has no addresses.
        b".gnu_debugaltlink" => keeps_debug && image.section_named(".debug_info").is_some(),
        _ if section.is_debug() => keeps_debug,
        _ => !(is_symtab && host.strip_all),
    }
}
