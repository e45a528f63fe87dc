//! Reads a linked ELF image without copying it, and finds room in it for what a rewrite adds.

pub mod build_id;
mod header_table;
mod identity;
mod loads;
mod plan;
mod relocation;
mod room;
mod symbol;

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf;
use object::read::elf::{FileHeader, SectionHeader};

pub use loads::Loads;
pub use plan::{Access, CANNOT_FOLLOW, HUGE_PAGE, Plan};
pub use relocation::Relocation;
pub use room::{ROOM_MARK_SIZE, ROOM_SYMBOL, Room};
pub use symbol::{Symbol, SymbolTable};

use crate::{Error, Result};
use relocation::RelocationTable;

/// Holds the new code that is not in the place of old code.
pub const CODE_SECTION: &str = ".text.hotlink";
/// Holds what did not fit the room.
pub const OVERFLOW_SECTION: &str = ".text.hotlink.more";

/// Addresses above this are refused, so that no sum of an address and a size overflows.
const ADDRESS_LIMIT: u64 = 1 << 56;

pub struct Image<'a> {
    pub bytes: &'a [u8],
    pub header: &'a elf::FileHeader64<LE>,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section<'a>>,
    pub symbols: SymbolTable<'a>,
    pub dynamic_symbols: SymbolTable<'a>,
    pub room: Option<Room>,
    /// The `-q` relocations of each section.
    relocations: Vec<RelocationTable<'a>>,
    /// The sections that have both an address and bytes, by address.
    loaded: Vec<(u64, usize)>,
    /// The address and the bytes of the largest section of code, which most searches are for.
    main_code: (u64, &'a [u8]),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    pub kind: elf::ProgramType,
    pub flags: elf::ProgramFlags,
    pub offset: u64,
    pub address: u64,
    pub physical_address: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub alignment: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Section<'a> {
    pub index: usize,
    pub name: &'a [u8],
    pub kind: elf::SectionType,
    pub flags: elf::SectionFlags,
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub link: u32,
    pub info: u32,
    pub alignment: u64,
    pub entry_size: u64,
    pub bytes: &'a [u8],
}

/// A section that is not loaded. It takes the place of the input's section of that name, if there is one.
pub struct NewSection {
    pub name: Vec<u8>,
    pub kind: elf::SectionType,
    pub flags: elf::SectionFlags,
    pub alignment: u64,
    pub bytes: Vec<u8>,
}

impl Segment {
    pub fn is_load(&self) -> bool {
        self.kind == elf::PT_LOAD
    }

    pub fn has(&self, flag: elf::ProgramFlags) -> bool {
        self.flags.0 & flag.0 != 0
    }

    pub fn file_range(&self) -> Range<u64> {
        self.offset..self.offset + self.file_size
    }

    pub fn memory_range(&self) -> Range<u64> {
        self.address..self.address + self.memory_size
    }
}

impl Section<'_> {
    pub fn has(&self, flag: elf::SectionFlags) -> bool {
        self.flags.0 & flag.0 != 0
    }

    pub fn is_allocated(&self) -> bool {
        self.has(elf::SHF_ALLOC)
    }

    pub fn is_code(&self) -> bool {
        self.is_allocated() && self.has(elf::SHF_EXECINSTR) && !self.bytes.is_empty()
    }

    pub fn is_plt(&self) -> bool {
        self.is_code() && (self.name.starts_with(b".plt") || self.name == b".iplt")
    }

    pub fn is_debug(&self) -> bool {
        !self.is_allocated()
            && [&b".debug"[..], b".zdebug", b".gdb_index", b".stab"].iter().any(|p| self.name.starts_with(p))
    }

    /// Whether this holds relocations that `-q` kept, which the loader never sees.
    pub fn is_emitted_relocations(&self) -> bool {
        !self.is_allocated() && matches!(self.kind, elf::SHT_RELA | elf::SHT_REL | elf::SHT_CREL)
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.size
    }
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::Image(format!("malformed ELF file: {cause}"))
}

impl<'a> Image<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        if !bytes.starts_with(&elf::ELFMAG) {
            return Err(Error::Image("not an ELF file".into()));
        }
        if bytes.get(4..6).is_some_and(|ident| ident != [elf::ELFCLASS64.0, elf::ELFDATA2LSB.0]) {
            return Err(Error::Declined("only little-endian 64-bit ELF files are supported".into()));
        }
        let header = elf::FileHeader64::<LE>::parse(bytes).map_err(malformed)?;
        if !matches!(header.e_type(LE), elf::ET_EXEC | elf::ET_DYN) {
            return Err(Error::Declined("the file is neither an executable nor a shared object".into()));
        }
        let segments = parse_segments(header, bytes)?;
        let mut sections = parse_sections(header, bytes)?;
        let symbols = SymbolTable::parse(&sections, elf::SHT_SYMTAB)?;
        let room = Room::take(&symbols, &segments, &mut sections);
        let mut loaded: Vec<_> = sections
            .iter()
            .filter(|section| section.is_allocated() && !section.bytes.is_empty())
            .map(|section| (section.address, section.index))
            .collect();
        loaded.sort_unstable();
        let code = sections.iter().filter(|section| section.is_code()).max_by_key(|section| section.size);
        let image = Image {
            bytes,
            main_code: code.map_or((0, &[]), |section| (section.address, section.bytes)),
            header,
            symbols,
            room: None,
            dynamic_symbols: SymbolTable::parse(&sections, elf::SHT_DYNSYM)?,
            relocations: RelocationTable::parse_emitted(&sections)?,
            segments,
            sections,
            loaded,
        };
        image.check_loaded_sections()?;
        Ok(Image { room: room.map(|room| room.with_users_in(&image)), ..image })
    }

    /// Later stages rely on each address having one section, and each section one place in a segment.
    fn check_loaded_sections(&self) -> Result<()> {
        let mut previous_end = 0;
        for section in self.loaded_sections() {
            let holds = |segment: &Segment| {
                segment.offset <= section.offset
                    && section.offset + section.size <= segment.file_range().end
                    && segment.address + (section.offset - segment.offset) == section.address
            };
            if section.address < previous_end || !self.loads().any(holds) {
                let name = String::from_utf8_lossy(section.name);
                return Err(Error::Declined(format!("section {name} overlaps another or is not loaded")));
            }
            previous_end = section.range().end;
        }
        Ok(())
    }

    pub fn entry_point(&self) -> u64 {
        self.header.e_entry(LE)
    }

    pub fn machine(&self) -> elf::Machine {
        self.header.e_machine(LE)
    }

    pub fn is_position_independent(&self) -> bool {
        self.header.e_type(LE) == elf::ET_DYN
    }

    pub fn lowest_address(&self) -> u64 {
        self.loads().map(|segment| segment.address).min().unwrap_or(0)
    }

    pub fn memory_end(&self) -> u64 {
        self.loads().map(|segment| segment.memory_range().end).max().unwrap_or(0)
    }

    pub fn loads(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.is_load())
    }

    pub fn loaded_sections(&self) -> impl Iterator<Item = &Section<'a>> {
        self.loaded.iter().map(|&(_, index)| &self.sections[index])
    }

    pub fn section_named(&self, name: &str) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.name == name.as_bytes())
    }

    pub fn section_at(&self, address: u64) -> Option<&Section<'a>> {
        let after = self.loaded.partition_point(|&(start, _)| start <= address);
        let section = &self.sections[self.loaded.get(after.checked_sub(1)?)?.1];
        section.range().contains(&address).then_some(section)
    }

    /// The bytes from `address` to the end of its section; none if nothing is there.
    #[inline]
    pub fn bytes_from(&self, address: u64) -> &'a [u8] {
        let (start, code) = self.main_code;
        match code.get(address.wrapping_sub(start) as usize..) {
            Some(rest @ [_, ..]) => rest,
            _ => self.search_bytes_from(address),
        }
    }

    fn search_bytes_from(&self, address: u64) -> &'a [u8] {
        self.section_at(address).map_or(&[], |section| &section.bytes[(address - section.address) as usize..])
    }

    /// The bytes of a range that is known to lie in one section.
    #[inline]
    pub fn bytes_in(&self, range: Range<u64>) -> &'a [u8] {
        &self.bytes_from(range.start)[..(range.end - range.start) as usize]
    }

    /// The little-endian integer of `width` bytes at `address`.
    pub fn integer_at(&self, address: u64, width: u8, signed: bool) -> Option<u64> {
        Some(integer(self.bytes_from(address).get(..width.into())?, signed))
    }

    /// The entries of `.dynamic`: the address of each one's value, its tag and the value.
    pub fn dynamic_entries(&self) -> impl Iterator<Item = (u64, elf::DynamicTag, u64)> {
        let sections = self.sections.iter().filter(|section| section.kind == elf::SHT_DYNAMIC);
        sections.flat_map(|section| {
            (section.address + 8..).step_by(16).zip(section.bytes.chunks_exact(16)).map(|(slot, entry)| {
                (slot, elf::DynamicTag(integer(&entry[..8], true) as i64), integer(&entry[8..], false))
            })
        })
    }

    /// The bits of a 32-bit GNU property, such as the features that all of the code supports.
    pub fn gnu_property(&self, kind: elf::GnuPropertyType) -> u32 {
        let find = || {
            let section = self.section_named(".note.gnu.property")?;
            let notes = object::read::elf::NoteIterator::<elf::FileHeader64<LE>>::new(LE, 8, section.bytes);
            let mut properties = notes.ok()?.next().ok()??.gnu_properties(LE)?;
            properties.find_map(|property| property.ok().filter(|p| p.pr_type() == kind))?.data_u32(LE).ok()
        };
        find().unwrap_or(0)
    }
}

/// Reads one to eight little-endian bytes.
#[inline]
pub fn integer(bytes: &[u8], signed: bool) -> u64 {
    let value = match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)),
    };
    let unused = 64 - 8 * bytes.len();
    if signed { ((value << unused) as i64 >> unused) as u64 } else { value }
}

fn parse_segments(header: &elf::FileHeader64<LE>, bytes: &[u8]) -> Result<Vec<Segment>> {
    let parse = |raw: &elf::ProgramHeader64<LE>| {
        let segment = Segment {
            kind: raw.p_type.get(LE),
            flags: raw.p_flags.get(LE),
            offset: raw.p_offset.get(LE),
            address: raw.p_vaddr.get(LE),
            physical_address: raw.p_paddr.get(LE),
            file_size: raw.p_filesz.get(LE),
            memory_size: raw.p_memsz.get(LE),
            alignment: raw.p_align.get(LE),
        };
        if segment.offset.saturating_add(segment.file_size) > bytes.len() as u64 {
            return Err(malformed("a segment lies outside the file"));
        }
        if segment.is_load() && segment.file_size > segment.memory_size {
            return Err(malformed("a segment has more bytes than addresses"));
        }
        if segment.address.saturating_add(segment.memory_size.max(segment.file_size)) > ADDRESS_LIMIT {
            return Err(Error::Declined("a segment lies above the addresses of a user program".into()));
        }
        Ok(segment)
    };
    header.program_headers(LE, bytes).map_err(malformed)?.iter().map(parse).collect()
}

pub fn parse_sections<'a>(header: &elf::FileHeader64<LE>, bytes: &'a [u8]) -> Result<Vec<Section<'a>>> {
    let table = header.sections(LE, bytes).map_err(malformed)?;
    // The output needs a few more, and has no table of extended section indices.
    if table.len() >= usize::from(elf::SHN_LORESERVE) - 16 {
        return Err(Error::Declined(format!("the file has {} sections, which is too many", table.len())));
    }
    let parse = |(index, raw): (usize, &'a elf::SectionHeader64<LE>)| {
        let section = Section {
            index,
            name: table.section_name(LE, raw).map_err(malformed)?,
            kind: raw.sh_type(LE),
            flags: raw.sh_flags(LE),
            address: raw.sh_addr(LE),
            offset: raw.sh_offset(LE),
            size: raw.sh_size(LE),
            link: raw.sh_link(LE),
            info: raw.sh_info(LE),
            alignment: raw.sh_addralign(LE).max(1),
            entry_size: raw.sh_entsize(LE),
            bytes: raw.data(LE, bytes).map_err(malformed)?,
        };
        let end = section.address.max(section.offset).saturating_add(section.size);
        if end > ADDRESS_LIMIT || !section.alignment.is_power_of_two() || section.alignment > 1 << 30 {
            return Err(malformed(format_args!("section {index} has an impossible size or alignment")));
        }
        if matches!(section.kind, elf::SHT_DYNAMIC | elf::SHT_DYNSYM) && !section.is_allocated() {
            return Err(malformed(format_args!("section {index} is for the loader, but is not loaded")));
        }
        Ok(section)
    };
    table.iter().enumerate().map(parse).collect()
}
