//! Completes the file once all loaded sections have their places: symbols, unloaded sections and the build ID.

use object::LittleEndian as LE;
use object::elf;
use object::pod::bytes_of_slice;

use super::new_id;
use super::numbering::Numbering;
use super::output::Blueprint;
use super::symtab::{self, SymbolEdits, Symtab};
use super::writer::{Placed, Writer};
use crate::BuildId;
use crate::elf::{Section, build_id};

impl Writer<'_> {
    pub fn finish(mut self, edits: &SymbolEdits) -> Blueprint {
        let digest = self.blank_build_id();
        let symtab_index = self.symtab_index(edits);
        let numbering = Numbering::new(&self);
        let dynamic_symbols = symtab::dynamic_symbols(&self.image.dynamic_symbols, edits, &numbering);
        let symtab = symtab_index
            .map(|index| (index, Symtab::new(self.image, edits, &numbering, !self.host.discard_all)));
        let numbers = numbering.into_numbers();
        if !dynamic_symbols.is_empty() {
            let address = self.image.sections[self.image.dynamic_symbols.section].address;
            self.patch(address, bytes_of_slice(&dynamic_symbols));
        }
        if let Some((index, symtab)) = symtab {
            self.set_symtab(index, symtab);
        }
        self.update_dynamic_section();
        self.slide_sections();
        self.write_unloaded_sections();
        self.write_headers(&numbers);

        let note = self.sections().find(|placed| *placed.name == *build_id::SECTION.as_bytes());
        let id_offset = note.map(|note| note.header.offset + build_id::HEADER_SIZE as u64);
        let build_id = id_offset.zip(digest).map(|(offset, len)| offset..offset + len as u64);
        Blueprint { patchwork: self.file, build_id }
    }

    /// The section of the symbol table, if the output has one. A stripped input gains it, to name the new code.
    fn symtab_index(&mut self, edits: &SymbolEdits) -> Option<usize> {
        if self.host.strip_all || self.image.symbols.section != 0 {
            return Some(self.image.symbols.section).filter(|_| !self.host.strip_all);
        }
        if edits.added.is_empty() {
            return None;
        }
        let index = self.image.sections.len();
        let symbols = Section {
            index,
            kind: elf::SHT_SYMTAB,
            link: index as u32 + 1,
            alignment: 8,
            entry_size: size_of::<elf::Sym64<LE>>() as u64,
            ..Section::default()
        };
        let strings = Section { index: index + 1, kind: elf::SHT_STRTAB, alignment: 1, ..Section::default() };
        self.unloaded.push(Placed::new(".symtab", symbols, Vec::new()));
        self.unloaded.push(Placed::new(".strtab", strings, Vec::new()));
        Some(index)
    }

    fn set_symtab(&mut self, index: usize, symtab: Symtab) {
        let Some(table) = self.unloaded_mut(index) else { return };
        table.header.info = symtab.local_count;
        table.bytes = bytes_of_slice(&symtab.symbols).to_vec().into();
        let link = table.header.link as usize;
        if let Some(strings) = self.unloaded_mut(link) {
            strings.bytes = symtab.strings.into();
        }
    }

    /// Points the loader at its evicted tables.
    pub fn update_dynamic_section(&mut self) {
        let image = self.image;
        for (slot, _, value) in image.dynamic_entries().filter(|(_, tag, _)| is_table_address(*tag)) {
            if let Some(section) = image.section_at(value).filter(|section| self.plan.moves(section.index)) {
                self.patch(slot, &self.follow_section(section.index, value).to_le_bytes());
            }
        }
    }

    /// Writes the note as it is hashed, without its surplus, and returns the length of the digest that it needs.
    fn blank_build_id(&mut self) -> Option<usize> {
        let (section, old_len) = build_id::find(self.image)?;
        let is_note = |placed: &Placed| placed.header.index == section.index;
        let wish = self.host.build_id.as_ref().filter(|wish| wish.placeholder_len() == old_len);
        let (id, digest_len) = match wish {
            None => (vec![0; old_len], Some(old_len)),
            Some(BuildId::Digest(len)) => (vec![0; *len], Some(*len)),
            Some(BuildId::Fixed(id)) => (id.clone(), None),
            Some(BuildId::None) => {
                self.file.clear(self.offset_of(section.address), section.bytes.len() as u64);
                self.kept.retain(|placed| !is_note(placed));
                self.appended.retain(|placed| !is_note(placed));
                return None;
            }
        };
        self.patch(section.address, &new_id::note(&id));
        let note = self.kept.iter_mut().chain(&mut self.appended).find(|placed| is_note(placed))?;
        note.header.size -= if wish.is_some() { BuildId::HEADER_ROOM as u64 } else { 0 };
        digest_len
    }

    /// Moves the sections that give way to program headers into the surplus of the build ID.
    fn slide_sections(&mut self) {
        let slid = &self.plan.table.slid;
        if let (Some(&first), Some(&note)) = (slid.first(), slid.last()) {
            let range = self.image.sections[first].address..self.image.sections[note].range().end;
            let bytes = self.read(range.start, (range.end - range.start) as usize - BuildId::HEADER_ROOM);
            self.file.write(self.offset_of(range.start) + BuildId::HEADER_ROOM as u64, &bytes);
        }
    }

    fn write_unloaded_sections(&mut self) {
        let mut names = vec![0];
        for placed in self.sections() {
            names.extend_from_slice(&placed.name);
            names.push(0);
        }
        if let Some(placed) = self.unloaded_mut(self.image.header.e_shstrndx.get(LE).0.into()) {
            placed.bytes = names.into();
        }
        for placed in &mut self.unloaded {
            if placed.header.kind != elf::SHT_NOBITS {
                placed.header.size = placed.bytes.len() as u64;
            }
            let offset = self.file.end().next_multiple_of(placed.header.alignment.clamp(1, 4096));
            placed.write_at(offset, &mut self.file);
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
