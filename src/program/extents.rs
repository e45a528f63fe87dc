//! Divides the code sections into fragments, padding and gaps, from symbols and unwind tables.

use std::ops::Range;

use object::elf;
use rayon::prelude::*;

use super::FunctionId;
use crate::arch::Arch;
use crate::base::sorted::{Starts, merge, overlapping, starting_in};
use crate::elf::{Image, Section, Symbol};
use crate::unwind::Frames;

/// A symbol's or an FDE's extent, joined with those that overlap it.
#[derive(Clone, Debug)]
pub struct Fragment {
    pub range: Range<u64>,
    /// The end of the no-ops or traps after it.
    pub padded_end: u64,
    pub function: FunctionId,
}

pub(super) struct Extents {
    pub fragments: Vec<Fragment>,
    /// Those of the fragments.
    starts: Starts,
    /// What is neither a fragment nor padding: PLT entries, data, and code with no symbol.
    pub gaps: Vec<Range<u64>>,
    /// Function symbols by address. Of aliases, the best name comes first.
    pub symbols: Vec<Symbol>,
    /// Other symbols in code that say something about it: objects, and labels that other files can use.
    pub foreign_symbols: Vec<Symbol>,
    /// OCaml's labels, whatever their binding. Some of them mark the bounds of its modules.
    pub ocaml_labels: Vec<Symbol>,
    islands: Vec<Range<u64>>,
    /// The address and size of each symbol in data.
    objects: Vec<(u64, u64)>,
    /// Those of them that are C++ virtual tables, in order.
    virtual_tables: Vec<Range<u64>>,
}

pub(super) fn is_text(section: &Section) -> bool {
    section.name == b".text" || section.name.starts_with(b".text.")
}

/// Symbols, by what they say about the image.
#[derive(Default)]
struct Sorted {
    symbols: Vec<Symbol>,
    foreign_symbols: Vec<Symbol>,
    ocaml_labels: Vec<Symbol>,
    /// Each is true for code.
    marks: Vec<(u64, bool)>,
    objects: Vec<(u64, u64)>,
    virtual_tables: Vec<Range<u64>>,
}

impl Sorted {
    fn of(image: &Image, arch: &dyn Arch) -> Sorted {
        let symbols =
            image.symbols.par_iter().filter(|symbol| symbol.has_address() && symbol.kind != elf::STT_SECTION);
        let parts: Vec<Sorted> =
            symbols.fold(Sorted::default, |part, symbol| part.with(image, arch, symbol)).collect();
        fn join<T: Clone>(parts: &[Sorted], list: impl Fn(&Sorted) -> &[T]) -> Vec<T> {
            parts.iter().map(list).collect::<Vec<_>>().concat()
        }
        Sorted {
            symbols: join(&parts, |part| &part.symbols),
            foreign_symbols: join(&parts, |part| &part.foreign_symbols),
            ocaml_labels: join(&parts, |part| &part.ocaml_labels),
            marks: join(&parts, |part| &part.marks),
            objects: join(&parts, |part| &part.objects),
            virtual_tables: join(&parts, |part| &part.virtual_tables),
        }
    }

    fn with(mut self, image: &Image, arch: &dyn Arch, symbol: Symbol) -> Sorted {
        let section = &image.sections[symbol.section.unwrap_or(0)];
        let starts_with = |prefix: &[u8]| image.symbols.name_starts_with(&symbol, prefix);
        let mark = || arch.facts().mapping_symbols?.into_iter().position(starts_with);
        if section.is_code() && symbol.kind == elf::STT_NOTYPE && starts_with(b"caml") {
            self.ocaml_labels.push(symbol);
        }
        if !section.is_code() {
            if section.is_allocated() && !image.symbols.is_temporary_label(&symbol) {
                self.objects.push((symbol.address, symbol.size));
                if starts_with(b"_ZTV") {
                    self.virtual_tables.push(symbol.address..symbol.address.saturating_add(symbol.size));
                }
            }
        } else if symbol.is_function() && section.range().contains(&symbol.address) {
            self.symbols.push(symbol);
        } else if symbol.kind == elf::STT_OBJECT || !symbol.is_local() {
            self.foreign_symbols.push(symbol);
        } else if let Some(mark) = mark() {
            self.marks.push((symbol.address, mark == 0));
        }
        self
    }
}

impl Extents {
    pub fn find(image: &Image, arch: &dyn Arch, frames: &Frames) -> Extents {
        let Sorted { mut symbols, foreign_symbols, ocaml_labels, mut marks, mut objects, mut virtual_tables } =
            Sorted::of(image, arch);
        symbols.par_sort_unstable_by_key(|s| {
            (s.address, s.size == 0, s.is_local(), s.binding == elf::STB_WEAK, s.index)
        });
        marks.par_sort_unstable();
        objects.par_sort_unstable();
        merge(&mut virtual_tables);

        let (fragments, starts, gaps) = Default::default();
        let mut extents = Extents {
            fragments,
            starts,
            gaps,
            symbols,
            foreign_symbols,
            islands: islands(image, &marks),
            objects,
            virtual_tables,
            ocaml_labels,
        };
        for section in image.loaded_sections().filter(|section| section.is_code()) {
            extents.divide(section, arch, frames);
        }
        extents.starts = Starts::new(extents.fragments.iter().map(|fragment| fragment.range.start).collect());
        extents
    }

    fn divide(&mut self, section: &Section, arch: &dyn Arch, frames: &Frames) {
        let bounds = section.range();
        let symbols = self.symbols_in(&bounds).iter();
        let fdes = frames.fdes_in(&bounds).iter().filter(|_| is_text(section)).map(|fde| fde.range.clone());
        let mut ranges: Vec<_> =
            symbols.map(|s| s.address..s.address.saturating_add(s.size)).chain(fdes).collect();
        ranges.par_sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start < kept.end || next.start == kept.start;
            if overlaps {
                kept.end = kept.end.max(next.end);
            }
            overlaps
        });

        let is_padding = |range: &Range<u64>| {
            is_padding(
                arch,
                &section.bytes[(range.start - bounds.start) as usize..(range.end - bounds.start) as usize],
            )
        };
        let pieces: Vec<_> = (0..ranges.len())
            .into_par_iter()
            .map(|index| {
                let Range { start, end } = ranges[index];
                let next = ranges.get(index + 1).map_or(bounds.end, |next| next.start);
                // A symbol with no size runs to the next one.
                let rest = if start == end { next } else { end.min(next) }..next;
                let padded_end = if is_padding(&rest) { next } else { rest.start };
                (Fragment { range: start..rest.start, padded_end, function: FunctionId(0) }, padded_end..next)
            })
            .collect();
        let first_gap = bounds.start..ranges.first().map_or(bounds.end, |range| range.start);
        self.gaps.extend(Some(first_gap).filter(|gap| !is_padding(gap)));
        self.gaps.extend(pieces.iter().map(|(_, gap)| gap.clone()).filter(|gap| !gap.is_empty()));
        self.fragments.extend(pieces.into_iter().map(|(fragment, _)| fragment));
    }

    pub fn symbols_in(&self, range: &Range<u64>) -> &[Symbol] {
        starting_in(&self.symbols, range, |symbol| symbol.address)
    }

    pub fn count_below(&self, address: u64) -> usize {
        address.checked_sub(1).and_then(|below| self.starts.last_up_to(below)).map_or(0, |last| last + 1)
    }

    pub fn index_at(&self, address: u64) -> Option<usize> {
        let index = self.starts.last_up_to(address)?;
        (address < self.fragments[index].padded_end).then_some(index)
    }

    pub fn islands_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        overlapping(&self.islands, &range, |island| island)
            .iter()
            .map(move |island| island.start.max(range.start)..island.end.min(range.end))
    }

    pub fn code_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut start = range.start;
        let ends = self.islands_in(range.clone()).chain(std::iter::once(range.end..range.end));
        ends.map(move |island| std::mem::replace(&mut start, island.end)..island.start)
            .filter(|part| !part.is_empty())
    }

    pub fn is_in_virtual_table(&self, address: u64) -> bool {
        !overlapping(&self.virtual_tables, &(address..address + 1), |table| table).is_empty()
    }

    pub fn object_at(&self, image: &Image, address: u64) -> (Option<u64>, u64) {
        let after = self.objects.partition_point(|&(start, _)| start <= address);
        let size = self.objects[..after]
            .last()
            .filter(|&&(start, size)| start == address && size > 0)
            .map(|object| object.1);
        let section_end = address + image.bytes_from(address).len() as u64;
        (size, self.objects.get(after).map_or(section_end, |next| next.0.min(section_end)))
    }
}

/// The ranges from each data mark to the next code mark. `marks` are sorted, and true for code.
fn islands(image: &Image, marks: &[(u64, bool)]) -> Vec<Range<u64>> {
    let ends = marks.iter().skip(1).map(|mark| mark.0).chain([u64::MAX]);
    let data = marks.iter().zip(ends).filter(|((_, is_code), _)| !is_code);
    data.map(|(&(start, _), end)| start..end.min(start + image.bytes_from(start).len() as u64))
        .filter(|island| !island.is_empty())
        .collect()
}

fn is_padding(arch: &dyn Arch, mut bytes: &[u8]) -> bool {
    let trap = arch.facts().trap;
    if bytes.iter().all(|&byte| byte == 0) || bytes.chunks(trap.len()).all(|chunk| chunk == trap) {
        return true;
    }
    while !bytes.is_empty() {
        let (insn, _) = arch.describe(bytes, 0);
        match bytes.get(usize::from(insn.len)..) {
            Some(rest) if insn.is_padding() && insn.len > 0 => bytes = rest,
            _ => return false,
        }
    }
    true
}
