//! The tables that lead from an address to its unit. `.debug_names` has no addresses, and stays as it is.

use std::ops::Range;

use rayon::prelude::*;

use super::bytes::{Push, set_length, store, tables};
use super::space::Splice;
use crate::elf::integer;
use crate::layout::AddressMap;

fn words(pair: &[u8]) -> (u64, u64) {
    (integer(&pair[..8], false), integer(&pair[8..16], false))
}

pub fn update_aranges(map: &AddressMap, section: &[u8]) -> Option<Vec<u8>> {
    let update = |(extent, format): (Range<usize>, gimli::Format)| {
        let header_len = usize::from(format.initial_length_size() + format.word_size()) + 4;
        let (header, pairs) = section[extent.clone()].split_at_checked(header_len.next_multiple_of(16))?;
        let ranges = pairs.chunks_exact(16).map(words).map(|(start, len)| start..start.saturating_add(len));
        let has_plain_addresses = header[header_len - 2..header_len] == [8, 0];
        (has_plain_addresses && ranges.clone().any(|range| map.touches(&range))).then_some(())?;
        let mut table = header.to_vec();
        let cover = map.cover(ranges.filter(|range| AddressMap::is_live(range.start)), true);
        for range in cover.into_iter().chain([Range::default()]) {
            table.push_fixed(range.start, 8);
            table.push_fixed(range.end - range.start, 8);
        }
        set_length(&mut table, format);
        Some((extent, table))
    };
    Splice::new(tables(section).collect::<Vec<_>>().into_par_iter().filter_map(update).collect())
        .apply(section)
}

/// The header is a version and the offsets of the areas. The third area has two addresses and a unit per entry.
pub fn update_gdb_index(map: &AddressMap, section: &[u8]) -> Option<Vec<u8>> {
    let word = |index: usize| Some(integer(section.get(4 * index..4 * index + 4)?, false));
    let header_words = if word(0)? >= 9 { 7 } else { 6 };
    let area = word(3).filter(|&start| start >= 4 * header_words as u64)? as usize..word(4)? as usize;
    let entries: Vec<&[u8]> = section.get(area.clone())?.chunks_exact(20).collect();
    let mut new = Vec::with_capacity(area.len());
    for unit in entries.chunk_by(|entry, next| entry[16..] == next[16..]) {
        let ranges = unit.iter().map(|entry| words(entry)).map(|(start, end)| start..end);
        for range in map.cover(ranges.filter(|range| AddressMap::is_live(range.start)), true) {
            new.push_fixed(range.start, 8);
            new.push_fixed(range.end, 8);
            new.extend_from_slice(&unit[0][16..]);
        }
    }
    let growth = (new.len() as u64).wrapping_sub(area.len() as u64);
    let mut output = Splice::new(vec![(area, new)]).apply(section)?;
    for index in 4..header_words {
        store(&mut output[4 * index..][..4], word(index)?.wrapping_add(growth));
    }
    Some(output)
}
