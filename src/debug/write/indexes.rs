//! The tables that lead from an address to its unit: `.debug_aranges`, and `.gdb_index`, which has names too.

use std::ops::Range;

use foldhash::HashMap;
use gimli::Format;
use rayon::prelude::*;

use super::places::Places;
use super::splice::Splice;
use crate::debug::bytes::{Field, Push, set_length, store, string_at, tables};
use crate::debug::update::moves::Moves;
use crate::elf::integer;

fn words(pair: &[u8]) -> (u64, u64) {
    (integer(&pair[..8], false), integer(&pair[8..16], false))
}

/// The code that the unit at an offset takes on.
fn adopted<'m>(moves: &'m Moves, places: &Places, unit: u64) -> &'m [Range<u64>] {
    places.input.unit_at(unit).map_or(&[], |unit| &moves.adopted[unit])
}

/// A table's header has its length, a version, the offset of its unit, and the sizes of an address and a segment.
pub fn aranges(moves: &Moves, places: &Places) -> Vec<u8> {
    let section = &places.input.sections.aranges.bytes;
    let update = |(extent, format): (Range<usize>, Format)| {
        let field = Field::new(usize::from(format.initial_length_size()) + 2, format.word_size());
        let (mut table, sizes) = (section[extent.clone()].to_vec(), field.range().end);
        let unit = field.get(&table)?;
        field.set(&mut table, places.follow(unit));

        let first_pair = (sizes + 2).next_multiple_of(16);
        let pairs = table.get(first_pair..)?.chunks_exact(16).map(words);
        let mut ranges: Vec<_> = pairs.map(|(start, len)| start..start.saturating_add(len)).collect();
        ranges.extend_from_slice(adopted(moves, places, unit));
        if table[sizes..sizes + 2] == [8, 0] && ranges.iter().any(|range| moves.map.touches(range)) {
            table.truncate(first_pair);
            for range in moves.map.cover(&ranges, |_| true).into_iter().chain([Range::default()]) {
                table.push_fixed(range.start, 8);
                table.push_fixed(range.end - range.start, 8);
            }
            set_length(&mut table, format);
        }
        Some((extent, table))
    };
    Splice::new(tables(section).collect::<Vec<_>>().into_par_iter().filter_map(update).collect::<Vec<_>>())
        .apply(section)
}

/// The header is a version and the offsets of the areas: units, type units, addresses, symbols, and last a pool.
pub fn gdb_index(moves: &Moves, places: &Places) -> Option<Vec<u8>> {
    let (input, section) = (places.input, &places.input.sections.gdb_index.bytes);
    let word = |index: usize| Field::new(4 * index, 4u8).get(section).map(|word| word as usize);
    let header_words = if word(0)? >= 9 { 7 } else { 6 };
    let area = |index| Some(word(index).filter(|&start| start >= 4 * header_words)?..word(index + 1)?);
    let mut new = section.to_vec();

    let units: Vec<u64> = section.get(area(1)?)?.chunks_exact(16).map(|unit| words(unit).0).collect();
    for unit in new[area(1)?].chunks_exact_mut(16) {
        let (start, len) = words(unit);
        store(&mut unit[..8], places.follow(start));
        store(&mut unit[8..], places.follow(start.saturating_add(len)).wrapping_sub(places.follow(start)));
    }
    for unit in new.get_mut(area(2)?)?.chunks_exact_mut(24) {
        // Before DWARF 5, type units are in another section.
        let start = words(unit).0;
        if input.unit_at(start).is_some_and(|index| input.units[index].describes_type()) {
            store(&mut unit[..8], places.follow(start));
        }
    }
    add_symbols(places, &units, &mut new, area(4)?, word(header_words - 1)?)?;

    let mut by_unit: Vec<Vec<Range<u64>>> =
        units.iter().map(|&unit| adopted(moves, places, unit).to_vec()).collect();
    for entry in section.get(area(3)?)?.chunks_exact(20) {
        let (start, end) = words(entry);
        by_unit.get_mut(integer(&entry[16..], false) as usize)?.push(start..end);
    }
    let mut addresses = Vec::new();
    for (unit, ranges) in (0..).zip(by_unit) {
        for range in moves.map.cover(&ranges, |_| true) {
            addresses.push_fixed(range.start, 8);
            addresses.push_fixed(range.end, 8);
            addresses.push_fixed(unit, 4);
        }
    }
    let growth = addresses.len().wrapping_sub(area(3)?.len());
    for index in 4..header_words {
        store(&mut new[4 * index..][..4], word(index)?.wrapping_add(growth) as u64);
    }
    Some(Splice::new([(area(3)?, addresses)]).apply(&new))
}

/// Lists a unit under the functions that it now has copies of, so that gdb finds those for a breakpoint.
///
/// A symbol has two offsets into the pool: of its qualified name, and of a count with that many units.
fn add_symbols(
    places: &Places,
    units: &[u64],
    index: &mut Vec<u8>,
    symbols: Range<usize>,
    pool: usize,
) -> Option<()> {
    const STATIC_FUNCTION: u64 = 0b1011 << 28;
    let mut copies = HashMap::<&[u8], Vec<u64>>::default();
    for (number, unit) in
        (0..).zip(units).filter_map(|(number, &unit)| Some((number, places.input.unit_at(unit)?)))
    {
        for (named, _) in places.named(unit).filter(|(named, _)| named.tag != gimli::DW_TAG_namespace) {
            let units = copies.entry(&named.name.bytes).or_default();
            units.extend(Some(STATIC_FUNCTION | number).filter(|new| units.last() != Some(new)));
        }
    }
    let old = &places.input.sections.gdb_index.bytes;
    let slots = old.get(symbols.clone())?.chunks_exact(8).zip(symbols.step_by(8));
    for (symbol, offset) in slots.filter(|(symbol, _)| !copies.is_empty() && *symbol != [0; 8]) {
        let [name, list] = [&symbol[..4], &symbol[4..]].map(|offset| pool + integer(offset, false) as usize);
        let name = string_at(old, name as u64)?;
        let starts = [0].into_iter().chain(memchr::memmem::find_iter(name, "::").map(|colons| colons + 2));
        let Some(added) = starts.into_iter().find_map(|start| copies.get(&name[start..])) else { continue };

        let count = Field::new(list, 4u8).get(old)?;
        let new_list = index.len() - pool;
        Field::new(offset + 4, 4u8).set(index, new_list as u64);
        index.push_fixed(count + added.len() as u64, 4);
        index.extend_from_slice(old.get(list + 4..)?.get(..4 * count as usize)?);
        added.iter().for_each(|&unit| index.push_fixed(unit, 4));
    }
    Some(())
}
