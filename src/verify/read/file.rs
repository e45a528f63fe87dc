//! An ELF file as the verifier reads it. Memory comes from the segments, as it does for the loader.

use std::ops::Range;

use object::read::elf::{
    CrelIterator, FileHeader, NoteIterator, ProgramHeader, SectionHeader, SectionTable, Sym, SymbolTable,
};
use object::{LittleEndian as LE, elf};
use rayon::prelude::*;

use super::numbers::{little_endian, sign_extend};

type ElfHeader = elf::FileHeader64<LE>;

pub struct ElfFile<'a> {
    header: &'a ElfHeader,
    pub segments: Vec<Segment<'a>>,
    pub sections: Vec<Section<'a>>,
    loads: Vec<Segment<'a>>,
    symbols: SymbolTable<'a, ElfHeader>,
    dynamic_symbols: SymbolTable<'a, ElfHeader>,
    file: &'a [u8],
    table: SectionTable<'a, ElfHeader>,
    /// The stretches of the input's code whose entries an output says that it has given up, by address.
    reclaimed: Vec<Range<u64>>,
    /// The empty stretch that the linker left for new code. It is no part of the program.
    pub room: Option<Range<u64>>,
    /// The `-q` relocations of loaded sections, by site.
    relocations: Vec<Relocation>,
}

#[derive(Clone)]
pub struct Segment<'a> {
    pub kind: elf::ProgramType,
    pub flags: u32,
    pub range: Range<u64>,
    pub bytes: &'a [u8],
}

/// A section that is loaded.
pub struct Section<'a> {
    pub name: &'a [u8],
    pub kind: elf::SectionType,
    pub is_code: bool,
    pub range: Range<u64>,
    pub bytes: &'a [u8],
}

impl Section<'_> {
    /// Whether it is data, and not one of the linker's tables.
    pub fn is_program_data(&self) -> bool {
        self.kind == elf::SHT_PROGBITS && !self.is_code && !self.is_written_anew()
    }

    /// Whether a rewrite replaces it. The unwind tables are checked by what they mean.
    pub fn is_written_anew(&self) -> bool {
        UNWIND_TABLES.contains(&self.name) || self.name == b".note.gnu.build-id"
    }
}

pub struct Symbol<'a> {
    pub name: &'a [u8],
    pub range: Range<u64>,
    pub is_function: bool,
    pub is_local: bool,
}

#[derive(Clone, Copy)]
pub struct Relocation {
    pub site: u64,
    pub target: u64,
    pub kind: elf::RelocationType,
    pub names_code: bool,
    pub names_function: bool,
}

const UNWIND_TABLES: [&[u8]; 3] = [b".eh_frame", b".eh_frame_hdr", b".sframe"];

fn extent(start: u64, size: u64) -> Range<u64> {
    // No machine has such addresses, and capping them keeps every later sum from overflowing.
    const LIMIT: u64 = 1 << 60;
    start.min(LIMIT)..start.saturating_add(size).min(LIMIT)
}

impl<'a> ElfFile<'a> {
    pub fn parse(file: &'a [u8]) -> object::Result<Self> {
        let header = ElfHeader::parse(file)?;
        let table = header.sections(LE, file)?;
        let segment = |raw: &elf::ProgramHeader64<LE>| Segment {
            kind: raw.p_type(LE),
            flags: raw.p_flags(LE).0,
            range: extent(raw.p_vaddr(LE), raw.p_memsz(LE)),
            bytes: raw.data(LE, file).unwrap_or_default(),
        };
        let segments: Vec<_> = header.program_headers(LE, file)?.iter().map(segment).collect();
        let mut image = ElfFile {
            header,
            loads: segments.iter().filter(|segment| segment.kind == elf::PT_LOAD).cloned().collect(),
            segments,
            sections: Vec::new(),
            file,
            table,
            dynamic_symbols: table.symbols(LE, file, elf::SHT_DYNSYM)?,
            symbols: table.symbols(LE, file, elf::SHT_SYMTAB)?,
            reclaimed: Vec::new(),
            room: None,
            relocations: Vec::new(),
        };
        if let Some((_, list)) = table.section_by_name(LE, b".hotlink.reclaimed") {
            let stretch = |bounds: &[u8]| little_endian(&bounds[..8])..little_endian(&bounds[8..]);
            image.reclaimed = list.data(LE, file)?.chunks_exact(16).map(stretch).collect();
        }
        for raw in table.iter().filter(|raw| has(raw, elf::SHF_ALLOC)) {
            let bytes = raw.data(LE, file)?;
            if !bytes.is_empty() {
                image.sections.push(Section {
                    name: table.section_name(LE, raw)?,
                    kind: raw.sh_type(LE),
                    is_code: has(raw, elf::SHF_EXECINSTR),
                    range: extent(raw.sh_addr(LE), bytes.len() as u64),
                    bytes,
                });
            }
        }
        image.sections.sort_by_key(|section| section.range.start);
        Ok(image)
    }

    pub fn cut_off_room(&mut self) {
        let is_room = |symbol: &&elf::Sym64<LE>| {
            symbol.st_type() == elf::STT_NOTYPE
                && symbol.st_size(LE) > 0
                && symbol.name(LE, self.symbols.strings()) == Ok(b"__hotlink_room")
        };
        let Some(symbol) = self.symbols.symbols().par_iter().find_first(is_room) else { return };
        let room = extent(symbol.st_value(LE), symbol.st_size(LE));
        for section in self
            .sections
            .iter_mut()
            .filter(|section| section.range.contains(&room.start) && section.range.end == room.end)
        {
            section.range.end = room.start;
            section.bytes = &section.bytes[..(room.start - section.range.start) as usize];
        }
        self.sections.retain(|section| !section.range.is_empty());
        self.room = Some(room);
    }

    pub fn read_relocations(&mut self) -> object::Result<()> {
        let (file, table) = (self.file, self.table);
        let (headers, symbols) = (table.iter().as_slice(), self.symbols.symbols());
        let eh_frame = self.section_named(b".eh_frame").map_or(0, |section| section.range.start);
        let resolve = |site, kind, symbol: u32, addend| {
            // lld leaves out the symbol of a reference to the start of `.eh_frame`.
            let addend = if (symbol, addend) == (0, 0) { eh_frame as i64 } else { addend };
            let symbol = symbols.get(symbol as usize).filter(|_| !NO_ADDRESS.contains(&kind))?;
            let section = headers.get(usize::from(symbol.st_shndx(LE).0))?;
            // Under --fix-cortex-a53-843419, lld gives some section symbols a wrong value.
            let base =
                if symbol.st_type() == elf::STT_SECTION { section.sh_addr(LE) } else { symbol.st_value(LE) };
            let names_code = has(section, elf::SHF_EXECINSTR);
            let names_function = matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC);
            Some(Relocation {
                site,
                target: base.wrapping_add_signed(addend),
                kind,
                names_code,
                names_function,
            })
        };
        let mut subjects = Vec::new();
        for raw in table.iter().filter(|raw| !has(raw, elf::SHF_ALLOC)) {
            let subject = headers.get(raw.sh_info(LE) as usize).filter(|raw| has(raw, elf::SHF_ALLOC));
            if let (Some(subject), elf::SHT_RELA | elf::SHT_CREL) = (subject, raw.sh_type(LE))
                && !UNWIND_TABLES.contains(&table.section_name(LE, subject)?)
            {
                subjects.push((subject.sh_addr(LE), raw));
            }
        }
        subjects.sort_by_key(|&(address, _)| address);
        for (_, raw) in subjects {
            if raw.sh_type(LE) == elf::SHT_CREL {
                for crel in CrelIterator::new(raw.data(LE, file)?)? {
                    let crel = crel?;
                    self.relocations.extend(resolve(crel.r_offset, crel.r_type, crel.r_sym, crel.r_addend));
                }
            } else {
                let all: &[elf::Rela64<LE>] = raw.data_as_array(LE, file)?;
                self.relocations.par_extend(all.par_iter().filter_map(|rela| {
                    let (kind, symbol) = (rela.r_type(LE, false), rela.r_sym(LE, false));
                    resolve(rela.r_offset.get(LE), kind, symbol, rela.r_addend.get(LE))
                }));
            }
        }
        self.relocations.par_sort_by_key(|relocation| relocation.site);
        Ok(())
    }

    pub fn machine(&self) -> elf::Machine {
        self.header.e_machine(LE)
    }

    pub fn entry_point(&self) -> u64 {
        self.header.e_entry(LE)
    }

    pub fn is_position_independent(&self) -> bool {
        self.header.e_type(LE) == elf::ET_DYN
    }

    /// Whether an output says that it only added copies, and took none of the old code away.
    pub fn keeps_old_code(&self) -> bool {
        self.table.section_by_name(LE, b".hotlink.copied").is_some()
    }

    /// Whether the loader turns on AArch64's branch target identification.
    pub fn guards_jumps(&self) -> bool {
        let features = || {
            let note = self.section_named(b".note.gnu.property")?.bytes;
            let mut properties =
                NoteIterator::<ElfHeader>::new(LE, 8, note).ok()?.next().ok()??.gnu_properties(LE)?;
            let is_wanted = |kind| kind == elf::GNU_PROPERTY_AARCH64_FEATURE_1_AND;
            properties
                .find_map(|property| property.ok().filter(|it| is_wanted(it.pr_type())))?
                .data_u32(LE)
                .ok()
        };
        features().is_some_and(|bits| bits & 1 != 0)
    }

    pub fn load_at(&self, address: u64) -> Option<&Segment<'a>> {
        self.loads.iter().find(|load| load.range.contains(&address))
    }

    /// The bytes from `address` to the end of its segment.
    pub fn memory(&self, address: u64) -> &'a [u8] {
        let rest = |load: &Segment<'a>| load.bytes.get((address - load.range.start) as usize..);
        self.load_at(address).and_then(rest).unwrap_or_default()
    }

    pub fn bytes(&self, range: &Range<u64>) -> Option<&'a [u8]> {
        self.memory(range.start).get(..range.end.checked_sub(range.start)? as usize)
    }

    pub fn unsigned(&self, address: u64, size: u8) -> Option<u64> {
        Some(little_endian(self.memory(address).get(..size.into())?))
    }

    pub fn signed(&self, address: u64, size: u8) -> Option<u64> {
        Some(sign_extend(self.unsigned(address, size)?, 8 * u32::from(size)))
    }

    pub fn section_at(&self, address: u64) -> Option<&Section<'a>> {
        let index = self.sections.partition_point(|section| section.range.end <= address);
        self.sections.get(index).filter(|section| section.range.contains(&address))
    }

    pub fn section_named(&self, name: &[u8]) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.name == name)
    }

    pub fn reclaims(&self) -> bool {
        !self.reclaimed.is_empty()
    }

    pub fn has_reclaimed(&self, address: u64) -> bool {
        let index = self.reclaimed.partition_point(|stretch| stretch.end <= address);
        self.reclaimed.get(index).is_some_and(|stretch| stretch.contains(&address))
    }

    pub fn segment(&self, kind: elf::ProgramType) -> Option<&Segment<'a>> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.section_at(address).is_some_and(|section| section.is_code)
    }

    /// The symbols that have an address, other than an assembler's temporary labels.
    pub fn symbols(&self) -> impl ParallelIterator<Item = Symbol<'a>> {
        let symbols = if self.symbols.is_empty() { &self.dynamic_symbols } else { &self.symbols };
        symbols.symbols().par_iter().filter_map(|raw| {
            let is_function = matches!(raw.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC);
            has(self.table.iter().as_slice().get(usize::from(raw.st_shndx(LE).0))?, elf::SHF_ALLOC)
                .then_some(())?;
            let has_address = is_function || matches!(raw.st_type(), elf::STT_OBJECT | elf::STT_NOTYPE);
            let name = raw.name(LE, symbols.strings()).unwrap_or_default();
            (has_address && (raw.st_size(LE) > 0 || !name.starts_with(b".L"))).then(|| Symbol {
                name,
                range: extent(raw.st_value(LE), raw.st_size(LE)),
                is_function,
                is_local: raw.is_local(),
            })
        })
    }

    /// The values of the symbols that belong to no section, such as those of a script's `ABSOLUTE`.
    pub fn absolute_symbols(&self) -> impl Iterator<Item = u64> {
        let all = self.symbols.iter().chain(self.dynamic_symbols.iter());
        all.filter(|raw| raw.st_shndx(LE) == elf::SHN_ABS).map(|raw| raw.st_value(LE))
    }

    pub fn relocations_in(&self, range: Range<u64>) -> &[Relocation] {
        within(&self.relocations, range)
    }
}

/// `R_*_NONE` on every machine, and `R_RISCV_RELAX`, a number that the other two do not use.
const NO_ADDRESS: [elf::RelocationType; 2] = [elf::R_X86_64_NONE, elf::R_RISCV_RELAX];

pub fn within(relocations: &[Relocation], range: Range<u64>) -> &[Relocation] {
    let rest = &relocations[relocations.partition_point(|relocation| relocation.site < range.start)..];
    &rest[..rest.iter().take_while(|relocation| relocation.site < range.end).count()]
}

fn has(section: &elf::SectionHeader64<LE>, flag: elf::SectionFlags) -> bool {
    section.sh_flags(LE).0 & flag.0 != 0
}
