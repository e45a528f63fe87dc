//! Cuts the old code into tiles: each function, and each gap between two.

use std::ops::Range;

use rayon::prelude::*;

use super::file::{ElfFile, Symbol};
use super::frames::Frames;

pub struct Tile {
    pub range: Range<u64>,
    /// Whether no symbol or FDE says that it is code. Most gaps are padding.
    pub is_gap: bool,
}

pub struct Tiles<'a> {
    /// By address. They cover the code sections.
    pub all: Vec<Tile>,
    /// By address.
    pub functions: Vec<Symbol<'a>>,
    /// The symbols outside code, by address.
    pub objects: Vec<Range<u64>>,
    /// What mapping symbols mark as data within code, by address.
    pub islands: Vec<Range<u64>>,
}

impl<'a> Tiles<'a> {
    /// If the file `may_be_stripped`, each FDE without a symbol stands for a function too.
    pub fn find(image: &ElfFile<'a>, frames: &Frames, may_be_stripped: bool) -> Self {
        let mut symbols: Vec<Symbol> = image.symbols().collect();
        symbols.par_sort_by_key(|symbol| symbol.range.start);
        let (code, data): (Vec<_>, Vec<_>) =
            symbols.into_iter().partition(|symbol| image.is_code(symbol.range.start));
        let islands = islands(image, &code);
        let mut functions: Vec<_> = code.into_iter().filter(|symbol| symbol.is_function).collect();
        if may_be_stripped {
            let nameless = |range| Symbol { name: b"", range, is_function: true, is_local: true };
            functions.extend(frames.ranges().map(nameless));
            functions.par_sort_by_key(|symbol| symbol.range.start);
            functions.dedup_by(|next, last| next.name.is_empty() && next.range.start == last.range.start);
        }

        let mut extents: Vec<_> =
            functions.iter().map(|symbol| symbol.range.clone()).chain(frames.ranges()).collect();
        extents.par_sort_unstable_by_key(|range| (range.start, !range.end));
        let mut all: Vec<Tile> = Vec::new();
        for section in image.sections.iter().filter(|section| section.is_code) {
            let position = |address| extents.partition_point(|range| range.start < address);
            cut(
                &section.range,
                &extents[position(section.range.start)..position(section.range.end)],
                &mut all,
            );
        }
        Tiles { all, functions, objects: data.into_iter().map(|symbol| symbol.range).collect(), islands }
    }

    pub fn index_at(&self, address: u64) -> Option<usize> {
        let index = self.all.partition_point(|tile| tile.range.end <= address);
        self.all.get(index)?.range.contains(&address).then_some(index)
    }

    pub fn at(&self, address: u64) -> Option<&Tile> {
        Some(&self.all[self.index_at(address)?])
    }

    pub fn starts_at(&self, address: u64) -> bool {
        self.at(address).is_some_and(|tile| tile.range.start == address)
    }

    /// Whether the code that runs up to `address` is the last of its tile, or the last before some data.
    pub fn ends_at(&self, address: u64) -> bool {
        self.is_island(address)
            || self.at(address.wrapping_sub(1)).is_none_or(|tile| tile.range.end == address)
    }

    pub fn is_island(&self, address: u64) -> bool {
        let index = self.islands.partition_point(|island| island.end <= address);
        self.islands.get(index).is_some_and(|island| island.contains(&address))
    }

    /// The parts of a range that are not islands.
    pub fn code_in(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let rest = &self.islands[self.islands.partition_point(|island| island.end <= range.start)..];
        let (mut start, end) = (range.start, range.end);
        let islands = rest.iter().take_while(move |island| island.start < end).cloned();
        (islands.chain(std::iter::once(end..end)))
            .map(move |island| std::mem::replace(&mut start, island.end)..island.start)
            .filter(|part| !part.is_empty())
    }

    /// The last function that starts at or before `address`.
    pub fn function_before(&self, address: u64) -> Option<&Symbol<'a>> {
        self.functions[..self.functions.partition_point(|symbol| symbol.range.start <= address)].last()
    }

    pub fn function_at(&self, address: u64) -> Option<&Symbol<'a>> {
        self.function_before(address).filter(|symbol| symbol.range.start == address)
    }

    /// Whether a function starts at `address`, and not the cold part that a compiler split off another.
    pub fn is_function(&self, address: u64) -> bool {
        self.function_at(address).is_some_and(|symbol| memchr::memmem::find(symbol.name, b".cold").is_none())
    }
}

/// Overlapping extents form one tile. One without a size runs up to the next.
fn cut(section: &Range<u64>, extents: &[Range<u64>], tiles: &mut Vec<Tile>) {
    let mut end = section.start;
    for (index, extent) in extents.iter().enumerate() {
        let next = extents.get(index + 1).map_or(section.end, |next| next.start);
        match tiles.last_mut() {
            Some(last) if extent.start < end => last.range.end = end.max(extent.end.min(section.end)),
            _ => {
                let range = extent.start..if extent.is_empty() { next } else { extent.end.min(section.end) };
                let both = [Tile { range: end..extent.start, is_gap: true }, Tile { range, is_gap: false }];
                tiles.extend(both.into_iter().filter(|tile| !tile.range.is_empty()));
            }
        }
        end = tiles.last().map_or(end, |last| last.range.end.max(end));
    }
    tiles.extend((end < section.end).then_some(Tile { range: end..section.end, is_gap: true }));
}

fn islands(image: &ElfFile, symbols: &[Symbol]) -> Vec<Range<u64>> {
    let is_mark = |symbol: &&Symbol| symbol.name.starts_with(b"$d") || symbol.name.starts_with(b"$x");
    let mut marks: Vec<_> =
        symbols.iter().filter(is_mark).map(|symbol| (symbol.range.start, symbol.name[1] == b'x')).collect();
    marks.sort_unstable();
    let island = |(index, &(start, is_code)): (usize, &(u64, bool))| {
        let section_end = image.section_at(start).filter(|_| !is_code)?.range.end;
        Some(start..marks.get(index + 1).map_or(section_end, |next| next.0.min(section_end)))
    };
    marks.iter().enumerate().filter_map(island).filter(|island| !island.is_empty()).collect()
}
