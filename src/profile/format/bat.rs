//! The encoding of BOLT's address translation (BAT) note, which says where each block of moved code came from.
//! Nearly every number is a LEB128 difference from the last.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, Reader, leb128};

use crate::profile::model::BlockShape;
use crate::program;

pub const SECTION: &str = ".note.bolt_bat";
const OWNER: &[u8; 8] = b"BOLT\0\0\0\0";
const OWNER_SIZE: u32 = 5;
const NOTE_TYPE: u32 = 1;
const HEADER_SIZE: usize = 20;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Note {
    /// By address.
    pub functions: Vec<Function>,
    /// By address, each with an index into `functions`.
    pub cold_parts: Vec<(usize, Part)>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Function {
    pub hot_part: Part,
    pub hash: u64,
    pub block_count: u32,
    /// Input offsets.
    pub secondary_entries: Vec<u32>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Part {
    pub address: u64,
    /// By output offset. Of several at one offset, the last is the live one.
    pub entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub output: u32,
    pub input: u32,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Block {
        index: u32,
        hash: u64,
    },
    /// A jump, call or return.
    Branch,
}

impl Kind {
    pub fn of(block: &BlockShape) -> Kind {
        Kind::Block { index: block.index, hash: block.packed() }
    }
}

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Encoder::default();
        out.number(self.functions.len() as u64);
        for function in &self.functions {
            out.address(function.hot_part.address);
            out.bytes.extend(function.hash.to_le_bytes());
            out.number(function.block_count.into());
            out.number(function.secondary_entries.len() as u64);
            out.entries(&function.hot_part);
            let mut previous = 0;
            for &offset in &function.secondary_entries {
                out.difference(offset.into(), &mut previous);
            }
        }
        out.number(self.cold_parts.len() as u64);
        let mut previous = 0;
        for (function, part) in &self.cold_parts {
            out.address(part.address);
            out.difference(*function as u64, &mut previous);
            let skew = 0;
            out.number(skew);
            out.entries(part);
        }
        let header = [OWNER_SIZE, out.bytes.len() as u32, NOTE_TYPE].map(u32::to_le_bytes);
        let mut note = [header.as_flattened(), OWNER, &out.bytes].concat();
        note.resize(note.len().next_multiple_of(4), 0);
        note
    }

    pub fn decode(section: &[u8]) -> Option<Note> {
        let payload = section.get(HEADER_SIZE - OWNER.len()..)?.strip_prefix(OWNER)?;
        let mut input = Decoder { bytes: EndianSlice::new(payload, LittleEndian), address: 0 };
        let mut note = Note::default();
        for _ in 0..input.number()? {
            let (address, hash) = (input.address()?, input.bytes.read_u64().ok()?);
            let (block_count, secondary_count) = (input.number()? as u32, input.number()?);
            let hot_part = input.part(address, 0)?;
            let mut previous = 0;
            let secondary_entries = (0..secondary_count)
                .map(|_| Some(input.difference(&mut previous)? as u32))
                .collect::<Option<_>>()?;
            note.functions.push(Function { hot_part, hash, block_count, secondary_entries });
        }
        let mut previous = 0;
        for _ in 0..input.number()? {
            let (address, function) = (input.address()?, input.difference(&mut previous)? as usize);
            let skew = input.number().filter(|_| function < note.functions.len())?;
            note.cold_parts.push((function, input.part(address, skew as u32)?));
        }
        Some(note)
    }
}

/// A function's code in the order in which input offsets count it: from its entry, then its other fragments.
/// BOLT has no way to name those, so they get the offsets past the function's end.
fn numbered_ranges(function: &program::Function) -> impl Iterator<Item = Range<u64>> {
    let entry = function.address();
    let main = function.fragments.iter().find(|range| range.contains(&entry)).map(|range| entry..range.end);
    let before_entry =
        move |range: &Range<u64>| range.start..if range.contains(&entry) { entry } else { range.end };
    main.into_iter().chain(function.fragments.iter().map(before_entry))
}

pub fn address_at(function: &program::Function, mut offset: u64) -> Option<u64> {
    numbered_ranges(function).find_map(|range| {
        let address = range.start + offset;
        offset = offset.saturating_sub(range.end - range.start);
        range.contains(&address).then_some(address)
    })
}

pub fn offset_of(function: &program::Function, address: u64) -> Option<u32> {
    let mut passed = 0;
    numbered_ranges(function).find_map(|range| {
        let start = passed;
        passed += range.end - range.start;
        range.contains(&address).then(|| (start + address - range.start) as u32)
    })
}

#[derive(Default)]
struct Encoder {
    bytes: Vec<u8>,
    /// One running address spans all parts and entries.
    address: u64,
}

impl Encoder {
    fn number(&mut self, value: u64) {
        self.bytes.extend(leb128::write::Leb128::unsigned(value).bytes());
    }

    fn difference(&mut self, value: u64, previous: &mut u64) {
        self.number(value.wrapping_sub(std::mem::replace(previous, value)));
    }

    fn address(&mut self, address: u64) {
        self.number(address.wrapping_sub(self.address));
        self.address = address;
    }

    fn entries(&mut self, part: &Part) {
        self.number(part.entries.len() as u64);
        let entries_without_input_offset = 0;
        self.number(entries_without_input_offset);
        let (mut previous_input, mut previous_index) = (0, 0);
        for entry in &part.entries {
            self.address(part.address + u64::from(entry.output));
            let input = i64::from(entry.input) << 1 | i64::from(entry.kind == Kind::Branch);
            self.bytes.extend(leb128::write::Leb128::signed(input - previous_input).bytes());
            previous_input = input;
            if let Kind::Block { index, hash } = entry.kind {
                self.bytes.extend(hash.to_le_bytes());
                self.difference(index.into(), &mut previous_index);
            }
        }
    }
}

struct Decoder<'a> {
    bytes: EndianSlice<'a, LittleEndian>,
    address: u64,
}

impl Decoder<'_> {
    fn number(&mut self) -> Option<u64> {
        self.bytes.read_uleb128().ok()
    }

    fn difference(&mut self, previous: &mut u64) -> Option<u64> {
        *previous = previous.wrapping_add(self.number()?);
        Some(*previous)
    }

    fn address(&mut self) -> Option<u64> {
        self.address = self.address.wrapping_add(self.number()?);
        Some(self.address)
    }

    /// The first entries may leave out their input offset, which is then the output offset plus `skew`.
    fn part(&mut self, address: u64, skew: u32) -> Option<Part> {
        let (count, implied) = (self.number()?, self.number()?);
        let branch_bits = self.bytes.split(implied.div_ceil(8) as usize).ok()?;
        let (mut tagged_input, mut index) = (0i64, 0);
        let mut entries = Vec::new();
        for position in 0..count {
            let output = u32::try_from(self.address()?.checked_sub(address)?).ok()?;
            tagged_input = if position < implied {
                let is_branch = branch_bits[position as usize / 8] >> (position % 8) & 1;
                i64::from(output.wrapping_add(skew)) << 1 | i64::from(is_branch)
            } else {
                tagged_input.wrapping_add(self.bytes.read_sleb128().ok()?)
            };
            let kind = match tagged_input & 1 {
                0 => Kind::Block {
                    hash: self.bytes.read_u64().ok()?,
                    index: self.difference(&mut index)? as u32,
                },
                _ => Kind::Branch,
            };
            entries.push(Entry { output, input: (tagged_input as u32) >> 1, kind });
        }
        entries.is_sorted_by_key(|entry| entry.output).then_some(Part { address, entries })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_survives_a_round_trip_and_a_truncated_one_is_refused() {
        let block = |output, input, index| Entry { output, input, kind: Kind::Block { index, hash: !0 } };
        let entries =
            vec![block(0, 0x40, 3), Entry { output: 4, input: 0x44, kind: Kind::Branch }, block(6, 0, 0)];
        let hot_part = Part { address: 0x9000, entries };
        let note = Note {
            functions: vec![Function {
                hot_part,
                hash: 7,
                block_count: 4,
                secondary_entries: vec![0x10, 0x40],
            }],
            cold_parts: vec![(0, Part { address: 0x1005, entries: vec![block(0, 0x10, 1)] })],
        };
        let bytes = note.encode();
        assert_eq!(Note::decode(&bytes), Some(note));
        assert!((0..bytes.len() - 3).all(|length| Note::decode(&bytes[..length]).is_none()));
    }
}
