//! `--out-implib`: GNU ld lists the output's global symbols in an object file, each with its address.

use anyhow::{Context, Result};
use foldhash::HashMap;
use object::LittleEndian as LE;
use object::elf::{FileHeader64, SHT_SYMTAB};
use object::pod::bytes_of;
use object::read::elf::{FileHeader, SectionHeader};

use crate::elf::Image;
use crate::emit::SymbolEdits;

/// Gives the functions that have moved their new addresses and sizes.
pub fn amend(draft: Vec<u8>, before: &Image, edits: &SymbolEdits) -> Result<Vec<u8>> {
    let moves: HashMap<_, _> = (edits.changed.iter())
        .filter_map(|(&index, new)| {
            let symbol = before.symbols.get(index);
            Some(((before.symbols.name(&symbol), symbol.address), new.as_ref()?))
        })
        .collect();
    let sections = FileHeader64::<LE>::parse(&*draft)?.sections(LE, &*draft)?;
    let symbols = sections.symbols(LE, &*draft, SHT_SYMTAB).context("--out-implib")?;
    let start = sections.section(symbols.section())?.sh_offset(LE) as usize;

    let mut amended = draft.clone();
    for (index, symbol) in symbols.iter().enumerate() {
        if let Some(new) = moves.get(&(symbols.symbol_name(LE, symbol)?, symbol.st_value.get(LE))) {
            let mut symbol = *symbol;
            symbol.st_value.set(LE, new.start);
            symbol.st_size.set(LE, new.end - new.start);
            let size = size_of_val(&symbol);
            amended[start + index * size..][..size].copy_from_slice(bytes_of(&symbol));
        }
    }
    Ok(amended)
}
