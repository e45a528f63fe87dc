//! Writes the symbol tables of the output.

use std::ops::Range;

use foldhash::HashMap;
use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use object::{U16, U32, U64};

use super::numbering::Numbering;
use crate::elf::{Image, Symbol, SymbolTable};

/// A local symbol that the output gains.
#[derive(Debug)]
pub struct NewSymbol {
    pub name: Vec<u8>,
    pub kind: elf::SymbolType,
    pub range: Range<u64>,
    /// The input symbol that it follows if that is local, so that both belong to one source file.
    pub parent: u32,
}

#[derive(Debug, Default)]
pub struct SymbolEdits {
    /// By index in `.symtab`: the new extent, or `None` to drop the symbol.
    pub changed: HashMap<u32, Option<Range<u64>>>,
    /// By index in `.dynsym`.
    pub changed_dynamic: HashMap<u32, Range<u64>>,
    pub added: Vec<NewSymbol>,
}

fn place(raw: &mut Sym64<LE>, (section, address): (u16, u64)) {
    raw.st_shndx.set(LE, elf::SymbolSection(section));
    raw.st_value.set(LE, address);
}

/// The output's form of an input symbol.
fn update(
    table: &SymbolTable,
    symbol: &Symbol,
    extent: Option<&Range<u64>>,
    map: &Numbering,
) -> Option<Sym64<LE>> {
    let mut raw = table.raw[symbol.index as usize];
    if let Some(extent) = extent {
        place(&mut raw, (map.code_section(extent.start), extent.start));
        raw.st_size.set(LE, extent.end - extent.start);
    } else if let Some(section) = symbol.section {
        place(&mut raw, map.follow(section, symbol)?);
    }
    Some(raw)
}

pub(super) fn dynamic_symbols(table: &SymbolTable, edits: &SymbolEdits, map: &Numbering) -> Vec<Sym64<LE>> {
    let updated = |symbol: Symbol| {
        let extent = edits.changed_dynamic.get(&symbol.index);
        update(table, &symbol, extent, map).unwrap_or(table.raw[symbol.index as usize])
    };
    table.iter().map(updated).collect()
}

pub(super) struct Symtab {
    pub symbols: Vec<Sym64<LE>>,
    pub strings: Vec<u8>,
    pub local_count: u32,
}

impl Symtab {
    pub(super) fn new(image: &Image, edits: &SymbolEdits, map: &Numbering, keep_locals: bool) -> Self {
        let table = &image.symbols;
        let mut symtab = Symtab { symbols: vec![Sym64::default()], strings: vec![0], local_count: 0 };
        let added_size: usize = edits.added.iter().map(|symbol| symbol.name.len() + 1).sum();
        symtab.strings.reserve(table.strings.len() + added_size);
        symtab.symbols.reserve(table.raw.len() + edits.added.len());
        let keep = |symtab: &mut Symtab, symbol: Symbol| {
            let raw = match edits.changed.get(&symbol.index) {
                _ if image.room.as_ref().is_some_and(|room| room.symbol == symbol.index) => None,
                Some(None) => None,
                edit => update(table, &symbol, edit.and_then(Option::as_ref), map),
            };
            if let Some(raw) = raw {
                symtab.push(table.name(&symbol), raw);
            }
        };
        if keep_locals {
            let mut added: Vec<_> = edits.added.iter().collect();
            added.sort_by_key(|symbol| symbol.parent);
            let mut added = added.into_iter().peekable();
            for symbol in table.iter().skip(1).filter(Symbol::is_local) {
                // These two kinds are there for the relocations, which the output lacks.
                if symbol.kind != elf::STT_SECTION && !table.is_temporary_label(&symbol) {
                    keep(&mut symtab, symbol);
                }
                while let Some(new) = added.next_if(|new| new.parent <= symbol.index) {
                    symtab.add(new, map);
                }
            }
            added.for_each(|new| symtab.add(new, map));
        }
        symtab.local_count = symtab.symbols.len() as u32;
        table.iter().filter(|symbol| !symbol.is_local()).for_each(|symbol| keep(&mut symtab, symbol));
        symtab
    }

    fn push(&mut self, name: &[u8], raw: Sym64<LE>) {
        self.symbols.push(Sym64 { st_name: U32::new(LE, self.strings.len() as u32), ..raw });
        self.strings.extend_from_slice(name);
        self.strings.push(0);
    }

    fn add(&mut self, new: &NewSymbol, map: &Numbering) {
        let raw = Sym64 {
            st_info: elf::STB_LOCAL | new.kind,
            st_shndx: U16::new(LE, elf::SymbolSection(map.code_section(new.range.start))),
            st_value: U64::new(LE, new.range.start),
            st_size: U64::new(LE, new.range.end - new.range.start),
            ..Sym64::default()
        };
        self.push(&new.name, raw);
    }
}
