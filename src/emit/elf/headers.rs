//! The output's file header, program headers and section headers.

use object::LittleEndian as LE;
use object::elf;
use object::pod::{bytes_of, bytes_of_slice};
use object::{U32, U64};

use super::writer::{Placed, Writer};
use crate::elf::{Section, Segment, build_id};

/// If this is appended, the loader reads it in place of `.dynamic`.
pub const DYNAMIC_COPY_SECTION: &str = ".hotlink.dynamic";

impl Writer<'_> {
    /// `numbers` maps the input's section numbers to the output's.
    pub(super) fn write_headers(&mut self, numbers: &[u16]) {
        let renumber = |index: u32| numbers.get(index as usize).map_or(0, |&number| number.into());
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
        let (table_offset, table_address) = self.table_place();
        let segments = self.all_segments(table_offset, table_address);
        let segments: Vec<_> = segments.iter().map(program_header).collect();

        let (mut header, sections_offset) = (*self.image.header, self.file.end().next_multiple_of(8));
        header.e_entry.set(LE, self.entry_point);
        header.e_phoff.set(LE, table_offset);
        header.e_phnum.set(LE, segments.len() as u16);
        header.e_shoff.set(LE, sections_offset);
        header.e_shnum.set(LE, sections.len() as u16);
        header.e_shstrndx.set(LE, elf::SymbolSection(renumber(header.e_shstrndx.get(LE).0.into()) as u16));
        self.file.write(0, bytes_of(&header));
        self.file.write(table_offset, bytes_of_slice(&segments));
        self.file.write(sections_offset, bytes_of_slice(&sections));
    }

    /// The offset and address of the program headers.
    fn table_place(&self) -> (u64, u64) {
        self.moved_table.unwrap_or_else(|| match self.image.load_of_header_table() {
            Some(load) => {
                let address = load.address + (self.image.header.e_phoff.get(LE) - load.offset);
                (self.loads.offset_of(address), address)
            }
            None => (size_of_val(self.image.header) as u64, 0),
        })
    }

    fn all_segments(&self, offset: u64, address: u64) -> Vec<Segment> {
        let (table, old) = (&self.plan.table, &self.image.segments);
        let last_load = old.iter().rposition(Segment::is_load);
        let (mut all, dropped_notes) = (Vec::new(), self.dropped_notes());
        let dynamic = self.appended.iter().find(|placed| *placed.name == *DYNAMIC_COPY_SECTION.as_bytes());
        for (index, segment) in old.iter().enumerate() {
            match segment.kind {
                elf::PT_NULL | elf::PT_GNU_EH_FRAME => {}
                elf::PT_NOTE if dropped_notes.contains(&index) => {}
                elf::PT_LOAD => {
                    let parts = self.loads.parts.iter().filter(|part| part.origin == index);
                    all.extend(parts.map(|part| part.segment));
                }
                elf::PT_DYNAMIC if dynamic.is_some() => {
                    all.extend(dynamic.map(|copy| covering(segment, copy, copy)))
                }
                elf::PT_PHDR => {
                    let (file_size, memory_size) = (table.size(), table.size());
                    all.push(Segment {
                        offset,
                        address,
                        physical_address: address,
                        file_size,
                        memory_size,
                        ..*segment
                    });
                }
                _ => all.extend(self.follow_segment(segment)),
            }
            if Some(index) == last_load {
                all.extend(self.new_segments.iter().filter(|new| new.memory_size > 0));
            }
        }
        if let Some(table) = self.sections().find(|placed| *placed.name == *b".eh_frame_hdr") {
            let template =
                Segment { kind: elf::PT_GNU_EH_FRAME, flags: elf::PF_R, alignment: 4, ..Segment::default() };
            all.push(covering(&template, table, table));
        }
        assert!(all.len() <= table.count, "the plan counts every header");
        // A gap after the table would make `objcopy --only-keep-debug` fail.
        all.resize(table.count, Segment::default());
        all
    }

    /// The `PT_NOTE` headers that are given up. Core dumps need that of the build ID, so it goes last.
    fn dropped_notes(&self) -> Vec<usize> {
        let (segments, id) = (&self.image.segments, build_id::find(self.image));
        let mut notes: Vec<usize> =
            (0..segments.len()).filter(|&at| segments[at].kind == elf::PT_NOTE).collect();
        notes.sort_by_key(|&at| id.is_some_and(|(note, _)| segments[at].file_range().contains(&note.offset)));
        notes.truncate(self.plan.table.dropped_notes);
        notes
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
        // The build ID note may have shrunk.
        let has_changed = |section: &Section| {
            self.plan.moves(section.index) || !section.is_allocated() || segment.kind == elf::PT_NOTE
        };
        if !self.image.sections.iter().any(|section| holds(section) && has_changed(section)) {
            return Some(Segment { offset: self.loads.follow(segment.address, segment.offset), ..*segment });
        }
        let mut members =
            self.sections().filter(|placed| self.image.sections.get(placed.header.index).is_some_and(holds));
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
