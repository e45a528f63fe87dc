//! Adds sections to the new segments, which lie above all of the input's.

use object::elf;

use super::writer::{Placed, Writer};
use crate::elf::{Access, Section, Segment};

impl<'a> Writer<'a> {
    /// The address that the next section of a new segment gets. Segments are filled in order of `access`.
    pub fn next_address(&mut self, access: Access, alignment: u64) -> u64 {
        if self.appending.replace(access) != Some(access) {
            self.start(access);
        }
        self.end_address().next_multiple_of(alignment)
    }

    pub fn end_address(&self) -> u64 {
        self.new_segments.last().map_or_else(|| self.image.memory_end(), |last| last.memory_range().end)
    }

    fn start(&mut self, access: Access) {
        let table = &self.plan.table;
        if access != Access::Read || !table.merges_segments || self.new_segments.is_empty() {
            self.start_segment(access);
        }
        if access != Access::Read {
            return;
        }
        if table.moves {
            let address = self.end_address();
            self.moved_table = Some((self.extend_segment(address, table.size()), address));
        }
        // Evicted sections keep their distances and alignments, and `objcopy` wants no gap before them.
        let evicted = table.evicted.iter().map(|&index| &self.image.sections[index]);
        let Some(old_start) = evicted.clone().next().map(|first| first.address) else { return };
        let new_start = self.end_address().next_multiple_of(64) + old_start % 64;
        if let Some(segment) = self.new_segments.last_mut().filter(|segment| segment.memory_size == 0) {
            segment.offset += new_start - segment.address;
            (segment.address, segment.physical_address) = (new_start, new_start);
        }
        evicted
            .for_each(|section| self.place(Placed::input(section), new_start + section.address - old_start));
    }

    fn start_segment(&mut self, access: Access) {
        let plan = self.plan;
        let (mut offset, mut address) = match access {
            Access::Execute => (plan.code_offset(&self.loads, self.host), plan.code_address),
            _ => plan.segment_after(self.file.end(), self.end_address(), access),
        };
        if access == Access::Read && plan.table.moves {
            (offset, address) = self.at_distance_of_first_segment(offset, address);
        }
        self.new_segments.push(Segment {
            kind: elf::PT_LOAD,
            flags: match access {
                Access::Execute => elf::PF_R | elf::PF_X,
                Access::Read => elf::PF_R,
                Access::Write => elf::PF_R | elf::PF_W,
            },
            offset,
            address,
            physical_address: address,
            alignment: if access == Access::Execute { plan.code_alignment } else { plan.page_size },
            ..Segment::default()
        });
    }

    /// Before 5.18, Linux looks for the program headers as if the whole file were mapped like its first segment.
    fn at_distance_of_first_segment(&self, offset: u64, address: u64) -> (u64, u64) {
        const LARGEST_GAP: u64 = 64 << 20;
        let base = self
            .loads
            .parts
            .first()
            .map_or(0, |first| first.segment.address.saturating_sub(first.segment.offset));
        match address.saturating_sub(base).max(offset) {
            matching if matching - offset <= LARGEST_GAP => (matching, matching + base),
            _ => (offset, address),
        }
    }

    /// Adds a section at [`Self::next_address`]. It succeeds the input's unwind section of that name.
    pub fn append(&mut self, access: Access, name: &'static str, alignment: u64, bytes: Vec<u8>) -> u64 {
        self.append_padded(access, name, alignment, bytes.len() as u64, bytes)
    }

    /// Likewise, for a section that is filled in later, if at all.
    pub fn append_zeros(&mut self, access: Access, name: &'static str, alignment: u64, size: u64) -> u64 {
        self.append_padded(access, name, alignment, size, Vec::new())
    }

    fn append_padded(
        &mut self,
        access: Access,
        name: &'static str,
        alignment: u64,
        size: u64,
        bytes: Vec<u8>,
    ) -> u64 {
        let address = self.next_address(access, alignment);
        let flags = match access {
            Access::Execute => elf::SHF_ALLOC | elf::SHF_EXECINSTR,
            Access::Read => elf::SHF_ALLOC,
            Access::Write => elf::SHF_ALLOC | elf::SHF_WRITE,
        };
        let (index, kind) = self.predecessor(name);
        if size > 0 {
            let header = Section { index, kind, flags, alignment, size, ..Section::default() };
            self.place(Placed::new(name, header, bytes), address);
        }
        address
    }

    /// Adds read-only data in padding of the file if it fits there, and otherwise as [`Self::append`] does. `make` gives
    /// its `size` bytes for an address.
    pub fn tuck_in(
        &mut self,
        name: &'static str,
        alignment: u64,
        size: u64,
        make: impl FnOnce(u64) -> Vec<u8>,
    ) {
        // Smaller pages leave too little to be worth it.
        let has_large_pages = self.plan.page_size > 0x1000;
        let padding = has_large_pages.then(|| self.loads.take_padding(self.image, size, alignment)).flatten();
        let Some(address) = padding else {
            let bytes = make(self.next_address(Access::Read, alignment));
            self.append(Access::Read, name, alignment, bytes);
            return;
        };
        let (index, kind) = self.predecessor(name);
        let header =
            Section { index, kind, flags: elf::SHF_ALLOC, address, alignment, size, ..Section::default() };
        let mut placed = Placed::new(name, header, make(address));
        placed.write_at(self.loads.offset_of(address), &mut self.file);
        let before = self.kept.iter().rposition(|other| other.header.address < address);
        self.kept.insert(before.map_or(0, |before| before + 1), placed);
    }

    /// The index and the type of the input's section that a new one succeeds.
    fn predecessor(&self, name: &str) -> (usize, elf::SectionType) {
        match self.image.section_named(name) {
            Some(old) if self.plan.replaced.contains(&old.index) => (old.index, old.kind),
            _ => (0, elf::SHT_PROGBITS),
        }
    }

    fn place(&mut self, mut placed: Placed<'a>, address: u64) {
        placed.header.address = address;
        placed.write_at(self.extend_segment(address, placed.header.size), &mut self.file);
        self.appended.push(placed);
    }

    /// Makes the last segment end with `size` bytes at `address`, and returns their offset.
    fn extend_segment(&mut self, address: u64, size: u64) -> u64 {
        let segment = self.new_segments.last_mut().expect("sections follow the start of a segment");
        segment.memory_size = address + size - segment.address;
        segment.file_size = segment.memory_size;
        self.file.extend_to(segment.file_range().end);
        segment.offset + (address - segment.address)
    }
}
