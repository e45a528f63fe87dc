//! Builds the output file: the input's loaded bytes with patches, the new segments, then the rest.
//!
//! Every new byte is covered by a section, because GNU `strip` rebuilds a file from its sections.

mod headers;
mod new_id;
mod symtab;

use std::borrow::Cow;

use object::LittleEndian as LE;
use object::elf;
use object::pod::bytes_of_slice;

pub use symtab::{NewSymbol, SymbolEdits};

use crate::elf::{Access, Hole, Image, NewSection, Plan, Section, Segment, Symbol, build_id};
use crate::{BuildId, HostOptions};
use symtab::{SectionMap, Symtab};

/// A section of the output.
struct Placed<'a> {
    /// Its header, with the input's section indices. `index` is 0 for a new section.
    header: Section<'a>,
    name: Cow<'a, [u8]>,
    /// The contents of a section that is not loaded.
    bytes: Cow<'a, [u8]>,
}

pub struct Writer<'a> {
    image: &'a Image<'a>,
    pub plan: &'a Plan,
    host: &'a HostOptions,
    /// The loaded part of the input without the pages that are cut out, and then the new segments.
    file: Vec<u8>,
    /// The input's loaded sections that stay in its segments.
    kept: Vec<Placed<'a>>,
    /// The sections of the new segments.
    appended: Vec<Placed<'a>>,
    unloaded: Vec<Placed<'a>>,
    segments: Vec<(Access, Segment)>,
    pub entry_point: u64,
}

impl<'a> Placed<'a> {
    fn input(section: &Section<'a>) -> Self {
        Placed { header: section.clone(), name: section.name.into(), bytes: section.bytes.into() }
    }
}

impl<'a> Writer<'a> {
    /// `growth` is an ample guess at how much is appended. Room that stays untouched costs no memory.
    pub fn new(image: &'a Image<'a>, plan: &'a Plan, host: &'a HostOptions, growth: u64) -> Self {
        let mut file = Vec::with_capacity(image.bytes.len() + growth as usize);
        let mut start = 0;
        for Hole { range, cut } in
            plan.holes.iter().chain([&Hole { range: plan.loaded_end..plan.loaded_end, cut: 0 }])
        {
            file.extend_from_slice(&image.bytes[start..range.start as usize]);
            file.resize(file.len() + (range.end - range.start - cut) as usize, 0);
            start = range.end as usize;
        }
        let sections = || image.sections.iter().skip(1);
        let stays = |section: &&Section| !plan.moves(section.index) || plan.slid.contains(&section.index);
        let mut kept: Vec<_> =
            sections().filter(|s| s.is_allocated()).filter(stays).map(Placed::input).collect();
        for Placed { header, .. } in kept.iter_mut().filter(|placed| plan.slid.contains(&placed.header.index))
        {
            header.address += BuildId::HEADER_ROOM as u64;
            header.offset += BuildId::HEADER_ROOM as u64;
        }
        let is_dropped = |section: &&Section| {
            let names_symbols = section.link as usize == image.symbols.section && section.link != 0;
            section.is_emitted_relocations()
                || names_symbols
                || (section.is_debug() && (host.strip_all || host.strip_debug))
        };
        let unloaded =
            sections().filter(|s| !s.is_allocated() && !is_dropped(s)).map(Placed::input).collect();
        let entry_point = image.entry_point();
        Writer {
            image,
            plan,
            host,
            file,
            kept,
            appended: Vec::new(),
            unloaded,
            segments: Vec::new(),
            entry_point,
        }
    }

    /// The output's copy of `len` loaded bytes of the input.
    pub fn bytes_mut(&mut self, address: u64, len: usize) -> &mut [u8] {
        let section = self.image.section_at(address).expect("patches lie in loaded sections");
        let start = (address - section.address) as usize;
        let offset = match self.plan.evicted.contains(&section.index) {
            true => {
                let placed = self.appended.iter().find(|placed| placed.header.index == section.index);
                placed.expect("the read-only segment starts before any patch").header.offset
            }
            false => self.plan.new_offset(section.offset),
        };
        &mut self.file[offset as usize + start..][..len]
    }

    pub fn patch(&mut self, address: u64, bytes: &[u8]) {
        self.bytes_mut(address, bytes.len()).copy_from_slice(bytes);
    }

    /// Changes a section that is not loaded.
    pub fn patch_unloaded(&mut self, section: usize, offset: u64, bytes: &[u8]) {
        if let Some(placed) = self.unloaded.iter_mut().find(|placed| placed.header.index == section) {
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

    /// The address that the next section of a new segment gets. Segments are filled in order of `access`.
    pub fn next_address(&mut self, access: Access, alignment: u64) -> u64 {
        if self.segments.last().is_none_or(|(last, _)| *last != access) {
            self.start_segment(access);
        }
        let (_, segment) = self.segments.last().expect("one was just started");
        (segment.address + segment.memory_size).next_multiple_of(alignment)
    }

    pub fn end_address(&self) -> u64 {
        self.segments.last().map_or(self.plan.code_address, |(_, last)| last.address + last.memory_size)
    }

    fn start_segment(&mut self, access: Access) {
        let (offset, address) = match self.segments.last() {
            None => (self.plan.code_offset, self.plan.code_address),
            Some((_, last)) => {
                self.plan.segment_after(last.file_range().end, last.address + last.memory_size, access)
            }
        };
        // Evicted sections keep their distances and alignments, and `objcopy` wants no gap before them.
        let evicted = if access == Access::Read { &self.plan.evicted[..] } else { &[] };
        let block_start = evicted.first().map_or(0, |&first| self.image.sections[first].address);
        let (offset, address) = (offset + block_start % 64, address + block_start % 64);
        let flags = match access {
            Access::Execute => elf::PF_R | elf::PF_X,
            Access::Read => elf::PF_R,
            Access::Write => elf::PF_R | elf::PF_W,
        };
        let alignment =
            if access == Access::Execute { self.plan.code_alignment } else { self.plan.page_size };
        let segment = Segment {
            kind: elf::PT_LOAD,
            flags,
            offset,
            address,
            physical_address: address,
            alignment,
            ..Segment::default()
        };
        self.segments.push((access, segment));
        for section in evicted.iter().map(|&index| &self.image.sections[index]) {
            self.place(Placed::input(section), address + section.address - block_start);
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
        let (index, kind) = match self.image.section_named(name) {
            Some(old) if self.plan.replaced.contains(&old.index) => (old.index, old.kind),
            _ => (0, elf::SHT_PROGBITS),
        };
        if size > 0 {
            let header = Section { index, kind, flags, alignment, size, ..Section::default() };
            self.place(Placed { header, name: name.as_bytes().into(), bytes: bytes.into() }, address);
        }
        address
    }

    /// The contents of a section that was appended.
    pub fn appended_mut(&mut self, name: &str) -> &mut [u8] {
        let placed = self.appended.iter().find(|placed| *placed.name == *name.as_bytes());
        placed.map_or(&mut [], |Placed { header, .. }| {
            &mut self.file[header.offset as usize..][..header.size as usize]
        })
    }

    fn place(&mut self, mut placed: Placed<'a>, address: u64) {
        let (_, segment) = self.segments.last_mut().expect("sections follow the start of a segment");
        placed.header.address = address;
        placed.header.offset = segment.offset + (address - segment.address);
        segment.memory_size = placed.header.range().end - segment.address;
        segment.file_size = segment.memory_size;
        self.file.resize(placed.header.offset as usize, 0);
        self.file.extend_from_slice(&std::mem::take(&mut placed.bytes));
        self.file.resize(segment.file_range().end as usize, 0);
        self.appended.push(placed);
    }

    fn sections(&self) -> impl Iterator<Item = &Placed<'a>> {
        self.kept.iter().chain(&self.appended).chain(&self.unloaded)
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

    pub fn finish(mut self, edits: &SymbolEdits) -> Vec<u8> {
        self.drop_unwanted_sections();
        let numbering = Numbering::new(&self);
        let symbols = symtab::dynamic_symbols(&self.image.dynamic_symbols, edits, &numbering);
        let symtab = (!self.host.strip_all)
            .then(|| Symtab::new(&self.image.symbols, edits, &numbering, !self.host.discard_all));
        let indices = numbering.indices;
        if !symbols.is_empty() {
            self.patch(
                self.image.sections[self.image.dynamic_symbols.section].address,
                bytes_of_slice(&symbols),
            );
        }
        if let Some(symtab) = symtab {
            self.set_symtab(symtab);
        }
        self.update_dynamic_section();
        let digest_len = self.blank_build_id();
        self.move_sections();
        self.write_sections();
        self.write_headers(&indices);

        if let Some(len) = digest_len {
            let note = self.sections().find(|placed| *placed.name == *b".note.gnu.build-id");
            let offset = note.expect("an ID has a note").header.offset as usize + build_id::HEADER_SIZE;
            let id = new_id::digest(&self.file, len);
            self.file[offset..][..len].copy_from_slice(&id);
        }
        self.file
    }

    fn drop_unwanted_sections(&mut self) {
        let symtab = &self.image.sections[self.image.symbols.section];
        if self.host.strip_all {
            let unwanted = [symtab.index, symtab.link as usize];
            self.unloaded.retain(|placed| !unwanted.contains(&placed.header.index));
        }
        if self.host.build_id == Some(BuildId::None) {
            self.kept.retain(|placed| Some(&placed.header.index) != self.plan.slid.last());
        }
    }

    fn set_symtab(&mut self, symtab: Symtab) {
        let old = &self.image.sections[self.image.symbols.section];
        let mut strings = Some(symtab.strings);
        for Placed { header, bytes, .. } in &mut self.unloaded {
            if header.index == old.index {
                header.info = symtab.local_count;
                *bytes = bytes_of_slice(&symtab.symbols).to_vec().into();
            } else if header.index == old.link as usize {
                *bytes = strings.take().unwrap_or_default().into();
            }
        }
    }

    /// Points the loader at its evicted tables.
    fn update_dynamic_section(&mut self) {
        let image = self.image;
        for (slot, _, value) in image.dynamic_entries().filter(|(_, tag, _)| is_table_address(*tag)) {
            if let Some(section) = image.section_at(value).filter(|section| self.plan.moves(section.index)) {
                self.patch(slot, &self.follow_section(section.index, value).to_le_bytes());
            }
        }
    }

    /// Writes the note as it is hashed, and returns the length of the digest that it needs.
    fn blank_build_id(&mut self) -> Option<usize> {
        let (section, len) = build_id::find(self.image)?;
        let (id, digest_len) = match &self.host.build_id {
            None => (vec![0; len], Some(len)),
            Some(BuildId::None) => return None,
            Some(BuildId::Digest(len)) => (vec![0; *len], Some(*len)),
            Some(BuildId::Fixed(id)) => (id.clone(), None),
        };
        self.patch(section.address, &new_id::note(&id));
        digest_len
    }

    /// Slides the sections that give way to program headers, and clears what moved and left no hole.
    fn move_sections(&mut self) {
        let file_range = |index: usize| {
            let section = &self.image.sections[index];
            section.offset as usize..(section.offset + section.size) as usize
        };
        if let (Some(&first), Some(&note)) = (self.plan.slid.first(), self.plan.slid.last()) {
            let (start, end) = (file_range(first).start, file_range(note).end);
            self.file.copy_within(start..end - BuildId::HEADER_ROOM, start + BuildId::HEADER_ROOM);
            if let Some(placed) = self.kept.iter_mut().find(|placed| placed.header.index == note) {
                placed.header.size -= BuildId::HEADER_ROOM as u64;
            }
        }
        for &index in self.plan.evicted.iter().chain(&self.plan.replaced) {
            let old = file_range(index);
            if self
                .plan
                .holes
                .iter()
                .all(|hole| old.end as u64 <= hole.range.start || hole.range.end <= old.start as u64)
            {
                self.file[self.plan.new_offset(old.start as u64) as usize..][..old.len()].fill(0);
            }
        }
        for placed in &mut self.kept {
            placed.header.offset = self.plan.new_offset(placed.header.offset);
        }
    }

    fn write_sections(&mut self) {
        let mut names = vec![0];
        for placed in self.sections() {
            names.extend_from_slice(&placed.name);
            names.push(0);
        }
        let names_section = usize::from(self.image.header.e_shstrndx.get(LE).0);
        if let Some(placed) = self.unloaded.iter_mut().find(|placed| placed.header.index == names_section) {
            placed.bytes = names.into();
        }
        for Placed { header, bytes, .. } in &mut self.unloaded {
            header.offset = (self.file.len() as u64).next_multiple_of(header.alignment.clamp(1, 4096));
            if header.kind != elf::SHT_NOBITS {
                header.size = bytes.len() as u64;
            }
            self.file.resize(header.offset as usize, 0);
            self.file.extend_from_slice(&std::mem::take(bytes));
        }
    }
}

fn is_table_address(tag: elf::DynamicTag) -> bool {
    matches!(
        tag,
        elf::DT_SYMTAB
            | elf::DT_STRTAB
            | elf::DT_HASH
            | elf::DT_GNU_HASH
            | elf::DT_VERSYM
            | elf::DT_VERNEED
            | elf::DT_VERDEF
            | elf::DT_RELA
            | elf::DT_JMPREL
            | elf::DT_RELR
    )
}

/// The output's section numbers.
struct Numbering<'w, 'a> {
    writer: &'w Writer<'a>,
    /// By input index; 0 for a section that is gone.
    indices: Vec<u16>,
    /// The start and number of each code section, by address.
    code: Vec<(u64, u16)>,
}

impl<'w, 'a> Numbering<'w, 'a> {
    fn new(writer: &'w Writer<'a>) -> Self {
        let mut indices = vec![0; writer.image.sections.len()];
        let mut code = Vec::new();
        for (number, Placed { header, .. }) in (1..).zip(writer.sections()) {
            if header.index != 0 {
                indices[header.index] = number;
            }
            if header.has(elf::SHF_EXECINSTR) && header.size > 0 {
                code.push((header.address, number));
            }
        }
        code.sort_unstable();
        Numbering { writer, indices, code }
    }
}

impl SectionMap for Numbering<'_, '_> {
    fn follow(&self, section: usize, symbol: &Symbol) -> Option<(u16, u64)> {
        let number = Some(self.indices[section]).filter(|&number| number != 0)?;
        // Linkers give `__ehdr_start` the first section, although it lies before that.
        let old = self.writer.image.sections[section].range();
        let moves = self.writer.plan.moves(section) && (old.start..=old.end).contains(&symbol.address);
        Some((
            number,
            if moves { self.writer.follow_section(section, symbol.address) } else { symbol.address },
        ))
    }

    fn code_section(&self, address: u64) -> u16 {
        self.code[self.code.partition_point(|&(start, _)| start <= address).saturating_sub(1)].1
    }
}
