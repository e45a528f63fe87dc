//! A symbol table for a stripped file, so that no later stage has to do without one.
//!
//! It is that of the separate debug file if there is one. Otherwise it holds what the file exports, and a made-up
//! name for each other function: `function.ADDRESS.HASH`. The address tells a person which function is meant. The
//! hash does not depend on where the function is, so a profile still finds it in the next build.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use object::{U16, U32, U64};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::DebugFile;
use super::extents::is_text;
use crate::arch::{Arch, Code, Flow, Insn};
use crate::base::sorted::{merge, overlapping};
use crate::elf::{Image, Section, Symbol, SymbolTable};
use crate::unwind::Frames;

const PREFIX: &str = "function.";

/// How many bytes of a function go into its hash.
const HASHED: u64 = 48;

#[derive(Default)]
pub struct RecoveredSymbols {
    raw: Vec<Sym64<LE>>,
    strings: Vec<u8>,
}

/// The part of a made-up name that outlasts a rebuild. `None` for any other name.
pub fn made_up_stem(name: &[u8]) -> Option<&[u8]> {
    let is_number = |digits: &[u8]| !digits.is_empty() && digits.iter().all(u8::is_ascii_hexdigit);
    let rest = name.strip_prefix(PREFIX.as_bytes())?;
    let (address, hash) = rest.split_at(memchr::memchr(b'.', rest)?);
    (is_number(address) && is_number(&hash[1..])).then_some(hash)
}

impl RecoveredSymbols {
    /// Empty for an image that has symbols of its own.
    pub fn new(image: &Image, arch: &dyn Arch, frames: &Frames, debug_file: Option<&DebugFile>) -> Self {
        if !image.symbols.is_empty() {
            return RecoveredSymbols::default();
        }
        let mut recovered = RecoveredSymbols { raw: vec![Sym64::default()], strings: vec![0] };
        match debug_file.and_then(|file| file.symbols().zip(file.sections())) {
            Some((table, sections)) => recovered.copy(image, &table, &sections),
            None => {
                let nameless = nameless_functions(image, arch, frames);
                let names: Vec<String> =
                    nameless.par_iter().map(|range| name_of(image, arch, range)).collect();
                for (range, name) in nameless.into_iter().zip(names) {
                    let (st_value, st_size) =
                        (U64::new(LE, range.start), U64::new(LE, range.end - range.start));
                    let raw = Sym64 {
                        st_info: elf::STB_LOCAL | elf::STT_FUNC,
                        st_value,
                        st_size,
                        ..Sym64::default()
                    };
                    recovered.push(name.as_bytes(), raw, image.section_at(range.start));
                }
                recovered.copy(image, &image.dynamic_symbols, &image.sections);
            }
        }
        recovered
    }

    /// `image`, with these symbols unless it has its own.
    pub fn lend_to<'a>(&'a self, mut image: Image<'a>) -> Image<'a> {
        if !self.raw.is_empty() {
            image = image.without_relocations();
            image.symbols = SymbolTable::detached(&self.raw, &self.strings);
        }
        image
    }

    /// The two files may number their sections differently, so a symbol's is found by its address.
    fn copy(&mut self, image: &Image, table: &SymbolTable, own_sections: &[Section]) {
        let holds = |symbol: &Symbol, section: &Section| {
            let is_thread_local = section.has(elf::SHF_TLS) && section.kind == elf::SHT_NOBITS;
            section.is_allocated()
                && !is_thread_local
                && (section.address..=section.range().end).contains(&symbol.address)
        };
        for symbol in table.iter().filter(|symbol| symbol.kind != elf::STT_SECTION) {
            let section = || {
                image
                    .section_at(symbol.address)
                    .or_else(|| image.sections.iter().find(|section| holds(&symbol, section)))
            };
            let is_loaded = symbol.has_address()
                && symbol.section.is_some_and(|index| own_sections[index].is_allocated());
            let section = is_loaded.then(section).flatten();
            if section.is_some() || symbol.kind == elf::STT_FILE {
                self.push(table.name(&symbol), table.raw[symbol.index as usize], section);
            }
        }
    }

    fn push(&mut self, name: &[u8], raw: Sym64<LE>, section: Option<&Section>) {
        let st_shndx =
            section.map_or(raw.st_shndx, |section| U16::new(LE, elf::SymbolSection(section.index as u16)));
        self.raw.push(Sym64 { st_name: U32::new(LE, self.strings.len() as u32), st_shndx, ..raw });
        self.strings.extend(name.iter().chain(&[0]));
    }
}

fn name_of(image: &Image, arch: &dyn Arch, range: &Range<u64>) -> String {
    let (insns, prints) =
        arch.fingerprints(image.bytes_in(range.start..range.end.min(range.start + HASHED)), 0);
    let mut hash = Xxh3::with_seed(range.end - range.start);
    // The last instruction may be cut short.
    prints
        .iter()
        .take(insns.len().saturating_sub(1))
        .for_each(|print| hash.update(print.mnemonic.as_bytes()));
    format!("{PREFIX}{:x}.{:08x}", range.start, hash.digest() as u32)
}

/// By address.
fn nameless_functions(image: &Image, arch: &dyn Arch, frames: &Frames) -> Vec<Range<u64>> {
    let exported = image.dynamic_symbols.iter().filter(Symbol::is_function);
    let mut known: Vec<_> =
        exported.map(|symbol| symbol.address..symbol.address.saturating_add(symbol.size.max(1))).collect();
    merge(&mut known);
    let mut nameless = Vec::new();
    for section in image.loaded_sections().filter(|section| section.is_code() && is_text(section)) {
        let fdes = frames
            .fdes_in(&section.range())
            .iter()
            .map(|fde| fde.range.start..fde.range.end.min(section.range().end));
        nameless.extend(
            fdes.filter(|range| {
                overlapping(&known, &(range.start..range.start + 1), |range| range).is_empty()
            }),
        );
    }
    if !arch.facts().has_unwind_tables_by_default {
        known.extend(nameless.iter().cloned());
        merge(&mut known);
        nameless.extend(functions_without_tables(image, arch, &known));
    }
    nameless.sort_by_key(|range| range.start);
    nameless.dedup_by_key(|range| range.start);
    nameless
}

/// Divides the code that is not `known` where calls and pointers lead, and nothing runs on from before. Should such a
/// place be only a label, the branches across it join the two halves again.
fn functions_without_tables(image: &Image, arch: &dyn Arch, known: &[Range<u64>]) -> Vec<Range<u64>> {
    let sections = || image.loaded_sections().filter(|section| section.is_code() && is_text(section));
    let dynamic = image.dynamic_relocations().unwrap_or_default();
    let mut starts: Vec<u64> =
        dynamic.iter().map(|(relocation, _)| relocation.target()).chain([image.entry_point()]).collect();
    let (mut code, mut after_an_end) = (Code::default(), Vec::new());
    for section in sections() {
        code.clear();
        arch.decode(image, section.range(), &mut code);
        starts.extend(code.insns.iter().filter(|insn| insn.flow == Flow::Call).map(|call| call.target));
        starts.extend(code.operands.iter().map(|operand| operand.target));
        let may_be_last = |insn: &&Insn| !insn.continues() || insn.may_not_return() || insn.is_padding();
        after_an_end.extend(code.insns.iter().filter(may_be_last).map(Insn::end));
    }
    starts.retain(|start| after_an_end.binary_search(start).is_ok());
    starts.extend(
        known
            .iter()
            .flat_map(|range| [range.start, range.end])
            .chain(sections().flat_map(|section| [section.address, section.range().end])),
    );
    starts.sort_unstable();
    starts.dedup();
    let is_new = |range: &Range<u64>| {
        image.section_at(range.start).is_some_and(is_text)
            && overlapping(known, range, |range| range).is_empty()
    };
    starts.windows(2).map(|pair| pair[0]..pair[1]).filter(is_new).collect()
}
