//! The output's file header, program headers and section headers.

use object::LittleEndian as LE;
use object::elf;
use object::pod::{bytes_of, bytes_of_slice};
use object::{U32, U64};

use super::{Placed, Writer};
use crate::elf::PROGRAM_HEADER_SIZE;
use crate::elf::{Section, Segment};

impl Writer<'_> {
    /// `indices` maps the input's section numbers to the output's.
    pub(super) fn write_headers(&mut self, indices: &[u16]) {
        let renumber = |index: u32| indices.get(index as usize).map_or(0, |&number| number.into());
        let mut name = 1;
        let mut sections = vec![section_header(&Section::default(), 0)];
        for placed in self.sections() {
            let mut header = Section { link: renumber(placed.header.link), ..placed.header.clone() };
            if header.kind == elf::SHT_RELA || header.has(elf::SHF_INFO_LINK) {
                header.info = renumber(header.info);
            }
            sections.push(section_header(&header, name));
            name += placed.name.len() as u32 + 1;
        }
        let segments: Vec<_> = self.all_segments().iter().map(program_header).collect();

        let mut header = *self.image.header;
        self.file.resize(self.file.len().next_multiple_of(8), 0);
        header.e_entry.set(LE, self.entry_point);
        header.e_phnum.set(LE, segments.len() as u16);
        header.e_shoff.set(LE, self.file.len() as u64);
        header.e_shnum.set(LE, sections.len() as u16);
        header.e_shstrndx.set(LE, elf::SymbolSection(renumber(header.e_shstrndx.get(LE).0.into()) as u16));
        self.file.extend_from_slice(bytes_of_slice(&sections));
        for (offset, bytes) in [(0, bytes_of(&header)), (header.e_phoff.get(LE), bytes_of_slice(&segments))] {
            self.file[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn all_segments(&self) -> Vec<Segment> {
        let mut all = Vec::new();
        let last_load = self.image.segments.iter().rposition(Segment::is_load);
        for (index, segment) in self.image.segments.iter().enumerate() {
            match segment.kind {
                elf::PT_NULL | elf::PT_GNU_EH_FRAME => {}
                elf::PT_LOAD => all.extend(self.without_holes(segment)),
                elf::PT_PHDR => {
                    let size = self.plan.header_count as u64 * PROGRAM_HEADER_SIZE;
                    all.push(Segment { file_size: size, memory_size: size, ..*segment });
                }
                _ => all.extend(self.follow_segment(segment)),
            }
            if Some(index) == last_load {
                all.extend(self.segments.iter().map(|(_, new)| *new).filter(|new| new.memory_size > 0));
            }
        }
        if let Some(table) = self.appended.iter().find(|placed| *placed.name == *b".eh_frame_hdr") {
            let template =
                Segment { kind: elf::PT_GNU_EH_FRAME, flags: elf::PF_R, alignment: 4, ..Segment::default() };
            all.push(covering(&template, table, table));
        }
        // A gap after the table would make `objcopy --only-keep-debug` fail.
        all.resize(self.plan.header_count, Segment::default());
        all
    }

    /// The parts of a `PT_LOAD` that are left between holes.
    fn without_holes(&self, load: &Segment) -> Vec<Segment> {
        let part = |start: u64, end: u64| Segment {
            offset: self.plan.new_offset(start),
            address: load.address + (start - load.offset),
            physical_address: load.physical_address.wrapping_add(start - load.offset),
            file_size: end - start,
            memory_size: (end - start + load.memory_size).saturating_sub(load.file_size),
            ..*load
        };
        let mut parts = Vec::new();
        let mut start = load.offset;
        for hole in self.plan.holes.iter().filter(|hole| load.file_range().contains(&hole.range.start)) {
            parts.push(part(start, hole.range.start));
            start = hole.range.end;
        }
        parts.push(part(start, load.file_range().end));
        parts.retain(|part| part.memory_size > 0);
        parts
    }

    /// A segment that describes sections, such as `PT_NOTE`, where they are now.
    fn follow_segment(&self, segment: &Segment) -> Option<Segment> {
        // The offset alone will not do: mold gives 0 to a segment that starts with `.tbss`.
        let memory = segment.address..segment.address.saturating_add(segment.memory_size);
        let holds = |section: &Section| {
            !section.bytes.is_empty()
                && segment.file_range().contains(&section.offset)
                && if section.is_allocated() {
                    memory.contains(&section.address)
                } else {
                    segment.address == 0
                }
        };
        let has_moved = |section: &Section| self.plan.moves(section.index) || !section.is_allocated();
        if !self.image.sections.iter().any(|section| holds(section) && has_moved(section)) {
            return Some(Segment { offset: self.plan.new_offset(segment.offset), ..*segment });
        }
        let mut members = self.sections().filter(|placed| holds(&self.image.sections[placed.header.index]));
        let first = members.next()?;
        Some(covering(segment, first, members.last().unwrap_or(first)))
    }
}

fn covering(segment: &Segment, first: &Placed, last: &Placed) -> Segment {
    let (offset, address) = (first.header.offset, first.header.address);
    let file_size = last.header.offset + last.header.size - offset;
    let memory_size = if first.header.is_allocated() { file_size } else { segment.memory_size };
    Segment { offset, address, physical_address: address, file_size, memory_size, ..*segment }
}

fn program_header(segment: &Segment) -> elf::ProgramHeader64<LE> {
    elf::ProgramHeader64 {
        p_type: U32::new(LE, segment.kind),
        p_flags: U32::new(LE, segment.flags),
        p_offset: U64::new(LE, segment.offset),
        p_vaddr: U64::new(LE, segment.address),
        p_paddr: U64::new(LE, segment.physical_address),
        p_filesz: U64::new(LE, segment.file_size),
        p_memsz: U64::new(LE, segment.memory_size),
        p_align: U64::new(LE, segment.alignment),
    }
}

fn section_header(section: &Section, name: u32) -> elf::SectionHeader64<LE> {
    elf::SectionHeader64 {
        sh_name: U32::new(LE, name),
        sh_type: U32::new(LE, section.kind),
        sh_flags: U64::new(LE, section.flags),
        sh_addr: U64::new(LE, section.address),
        sh_offset: U64::new(LE, section.offset),
        sh_size: U64::new(LE, section.size),
        sh_link: U32::new(LE, section.link),
        sh_info: U32::new(LE, section.info),
        sh_addralign: U64::new(LE, section.alignment),
        sh_entsize: U64::new(LE, section.entry_size),
    }
}
