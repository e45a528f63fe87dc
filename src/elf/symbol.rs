//! Symbol tables, read on demand.

use object::LittleEndian as LE;
use object::elf;
use rayon::prelude::*;

use super::{Section, malformed};
use crate::Result;

#[derive(Clone, Copy, Default)]
pub struct SymbolTable<'a> {
    pub raw: &'a [elf::Sym64<LE>],
    pub strings: &'a [u8],
    /// The table's own section; 0 if the file has none.
    pub section: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Symbol {
    pub index: u32,
    name: u32,
    pub kind: elf::SymbolType,
    pub binding: elf::SymbolBind,
    /// The section that defines it, if one does.
    pub section: Option<usize>,
    pub address: u64,
    pub size: u64,
}

impl Symbol {
    pub fn is_function(&self) -> bool {
        self.section.is_some() && matches!(self.kind, elf::STT_FUNC | elf::STT_GNU_IFUNC)
    }

    pub fn is_local(&self) -> bool {
        self.binding == elf::STB_LOCAL
    }

    /// Whether its value is an address, rather than a constant or an offset in thread-local storage.
    pub fn has_address(&self) -> bool {
        self.section.is_some() && self.kind != elf::STT_TLS
    }
}

impl<'a> SymbolTable<'a> {
    pub fn parse(sections: &[Section<'a>], kind: elf::SectionType) -> Result<Self> {
        let Some(section) = sections.iter().find(|section| section.kind == kind) else {
            return Ok(Self::default());
        };
        let raw: &[elf::Sym64<LE>] = object::pod::slice_from_all_bytes(section.bytes)
            .map_err(|()| malformed("a symbol table ends in the middle of a symbol"))?;
        let strings =
            sections.get(section.link as usize).ok_or_else(|| malformed("symbols have no names"))?;
        let table = SymbolTable { raw, strings: strings.bytes, section: section.index };
        if table.iter().any(|symbol| symbol.section.is_some_and(|index| index >= sections.len())) {
            return Err(malformed("a symbol's section does not exist"));
        }
        Ok(table)
    }

    /// A table that is in no section of the file.
    pub fn detached(raw: &'a [elf::Sym64<LE>], strings: &'a [u8]) -> Self {
        SymbolTable { raw, strings, section: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.raw.is_empty()
    }

    /// The symbol at `index`, or the null symbol if there is none.
    pub fn get(&self, index: u32) -> Symbol {
        let Some(raw) = self.raw.get(index as usize) else { return Symbol::default() };
        let section = raw.st_shndx.get(LE).0;
        Symbol {
            index,
            name: raw.st_name.get(LE),
            kind: raw.st_info.st_type(),
            binding: raw.st_info.st_bind(),
            section: (1..elf::SHN_LORESERVE).contains(&section).then_some(section.into()),
            address: raw.st_value.get(LE),
            size: raw.st_size.get(LE),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Symbol> {
        (0..self.raw.len() as u32).map(|index| self.get(index))
    }

    pub fn par_iter(&self) -> impl IndexedParallelIterator<Item = Symbol> {
        (0..self.raw.len() as u32).into_par_iter().map(|index| self.get(index))
    }

    /// Without looking for the end of the name.
    pub fn name_starts_with(&self, symbol: &Symbol, prefix: &[u8]) -> bool {
        self.strings.get(symbol.name as usize..).is_some_and(|rest| rest.starts_with(prefix))
    }

    pub fn name(&self, symbol: &Symbol) -> &'a [u8] {
        let rest = self.strings.get(symbol.name as usize..).unwrap_or_default();
        &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
    }

    /// Without the `@VERSION` that some linkers append.
    pub fn unversioned_name(&self, symbol: &Symbol) -> &'a [u8] {
        self.name(symbol).split(|&byte| byte == b'@').next().unwrap_or_default()
    }

    /// Whether it is an assembler's temporary label, which `-q` keeps for relocations to name.
    pub fn is_temporary_label(&self, symbol: &Symbol) -> bool {
        symbol.kind == elf::STT_NOTYPE && symbol.is_local() && {
            let name = self.name(symbol);
            name.is_empty() || name.starts_with(b".L")
        }
    }
}
