//! An ELF file as the verifier reads it. Memory comes from the segments, as it does for the loader.

use std::ops::Range;

use object::read::elf::{CrelIterator, FileHeader, NoteIterator, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, elf};
use rayon::prelude::*;

type Header = elf::FileHeader64<LE>;

pub struct Image<'a> {
    header: &'a Header,
    pub segments: Vec<Segment<'a>>,
    pub sections: Vec<Section<'a>>,
    loads: Vec<Segment<'a>>,
    headers: &'a [elf::SectionHeader64<LE>],
    symbols: object::read::elf::SymbolTable<'a, Header>,
    /// The stretches of the input's code whose entries it says that it has given up, by address.
    reclaimed: Vec<Range<u64>>,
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

fn extent(start: u64, size: u64) -> Range<u64> {
    // No machine has such addresses, and capping them keeps every later sum from overflowing.
    const LIMIT: u64 = 1 << 60;
    start.min(LIMIT)..start.saturating_add(size).min(LIMIT)
}

impl<'a> Image<'a> {
    pub fn parse(file: &'a [u8]) -> object::Result<Self> {
        let header = Header::parse(file)?;
        let table = header.sections(LE, file)?;
        let segment = |raw: &elf::ProgramHeader64<LE>| Segment {
            kind: raw.p_type(LE),
            flags: raw.p_flags(LE).0,
            range: extent(raw.p_vaddr(LE), raw.p_memsz(LE)),
            bytes: raw.data(LE, file).unwrap_or_default(),
        };
        let segments: Vec<_> = header.program_headers(LE, file)?.iter().map(segment).collect();
        let mut image = Image {
            header,
            loads: segments.iter().filter(|segment| segment.kind == elf::PT_LOAD).cloned().collect(),
            segments,
            sections: Vec::new(),
            headers: table.iter().as_slice(),
            symbols: table.symbols(LE, file, elf::SHT_SYMTAB)?,
            reclaimed: Vec::new(),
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
        image.read_relocations(file, &table)?;
        Ok(image)
    }

    fn read_relocations(
        &mut self,
        file: &'a [u8],
        table: &object::read::elf::SectionTable<'a, Header>,
    ) -> object::Result<()> {
        let (headers, symbols) = (self.headers, self.symbols.symbols());
        let resolve = |site, kind, symbol: u32, addend| {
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
                && table.section_name(LE, subject)? != b".eh_frame"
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

    pub fn has_relocations(&self) -> bool {
        !self.relocations.is_empty()
    }

    /// Whether the loader turns on AArch64's branch target identification.
    pub fn guards_jumps(&self) -> bool {
        let features = || {
            let note = self.section_named(b".note.gnu.property")?.bytes;
            let mut properties =
                NoteIterator::<Header>::new(LE, 8, note).ok()?.next().ok()??.gnu_properties(LE)?;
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

    pub fn has_reclaimed(&self, address: u64) -> bool {
        let index = self.reclaimed.partition_point(|stretch| stretch.end <= address);
        self.reclaimed.get(index).is_some_and(|stretch| stretch.contains(&address))
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.section_at(address).is_some_and(|section| section.is_code)
    }

    /// The symbols that have an address, other than an assembler's temporary labels.
    pub fn symbols(&self) -> impl ParallelIterator<Item = Symbol<'a>> {
        self.symbols.symbols().par_iter().filter_map(|raw| {
            let is_function = matches!(raw.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC);
            has(self.headers.get(usize::from(raw.st_shndx(LE).0))?, elf::SHF_ALLOC).then_some(())?;
            let has_address = is_function || matches!(raw.st_type(), elf::STT_OBJECT | elf::STT_NOTYPE);
            let name = raw.name(LE, self.symbols.strings()).unwrap_or_default();
            (has_address && (raw.st_size(LE) > 0 || !name.starts_with(b".L"))).then(|| Symbol {
                name,
                range: extent(raw.st_value(LE), raw.st_size(LE)),
                is_function,
                is_local: raw.is_local(),
            })
        })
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

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

pub fn sign_extend(value: u64, bits: u32) -> u64 {
    ((value << (64 - bits)) as i64 >> (64 - bits)) as u64
}
