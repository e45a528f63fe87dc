//! `.sframe`, the simple unwind table that the kernel and profilers use, in versions 1 to 3.
//!
//! A header is followed by an index of functions and by their rows. A row is an offset, a byte of flags and a few
//! words, of which the first is the distance to the frame. Rows are only ever copied, so the other words are
//! opaque, except for a frame that hotlink has built.

use std::ops::Range;

use gimli::{LittleEndian, Reader};
use object::elf;
use smallvec::SmallVec;

use super::NewFrame;
use super::pointer::Slice;
use crate::arch::Facts;
use crate::elf::{Image, integer};

pub const SFRAME_SECTION: &str = ".sframe";
const PT_GNU_SFRAME: elf::ProgramType = elf::ProgramType(0x6474_e554);
const MAGIC: [u8; 2] = [0xe2, 0xde];
/// The magic number, the version, flags, the ABI and two fixed offsets.
const PREAMBLE: usize = 7;
const HEADER: usize = 28;

const IS_SORTED: u8 = 1;
const STARTS_ARE_FROM_THEIR_FIELD: u8 = 4;
/// Of a function's flags, those that give the size of its rows' offsets.
const OFFSET_SIZE: u8 = 0xf;
/// Of a row's flags, those that give the number and the size of its words.
const WORD_FORMAT: u8 = 0x7e;
const IS_FROM_STACK_POINTER: u8 = 1;
const IS_SIGNED: u8 = 0x80;

pub struct SimpleFrames {
    preamble: [u8; PREAMBLE],
    /// By address.
    pub functions: Vec<SimpleFunction>,
}

#[derive(Clone)]
pub struct SimpleFunction {
    pub range: Range<u64>,
    pub traits: Traits,
    /// Each with its offset from the start.
    pub rows: Vec<(u32, SimpleRule)>,
}

/// How a function's rows are to be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Traits {
    flags: u8,
    /// From version 3 on. With 0, the first word is the distance to the frame.
    style: u8,
    /// The size of a PLT entry, over which its rows repeat.
    period: u8,
}

#[derive(Clone, PartialEq, Eq)]
pub struct SimpleRule {
    flags: u8,
    words: SmallVec<[i32; 4]>,
}

impl SimpleRule {
    /// After the distance come the places of the return address, unless that is fixed, and of the frame pointer.
    pub fn of_frame(facts: &Facts, frame: &NewFrame) -> SimpleRule {
        let saved = facts.link_register().iter().chain([facts.frame_pointer()]);
        let places = saved.map_while(|register| frame.offset_of(facts.dwarf_number(register)));
        let flags = IS_FROM_STACK_POINTER | if frame.is_signed { IS_SIGNED } else { 0 };
        SimpleRule { flags, words: [frame.size].into_iter().chain(places).collect() }
    }

    /// The rule while inserted code holds `depth` more bytes on the stack.
    pub fn deeper(&self, traits: Traits, depth: u16) -> SimpleRule {
        let mut rule = self.clone();
        if let Some(distance) =
            rule.words.first_mut().filter(|_| traits.style == 0 && self.flags & IS_FROM_STACK_POINTER != 0)
        {
            *distance = distance.saturating_add(depth.into());
        }
        rule
    }
}

impl Traits {
    /// Whether rows have the words that [`SimpleRule::of_frame`] writes.
    pub fn are_plain(self) -> bool {
        self.style == 0
    }
}

impl SimpleFrames {
    /// `None` if there is no table that a tool could use. A linker that does not know the format only strings the inputs'
    /// tables together, and gives them no segment.
    pub fn parse(image: &Image) -> Option<SimpleFrames> {
        image.segments.iter().find(|segment| segment.kind == PT_GNU_SFRAME)?;
        let section = image.section_named(SFRAME_SECTION)?;
        let header = section
            .bytes
            .get(..HEADER)
            .filter(|header| header.starts_with(&MAGIC) && matches!(header[2], 1..=3))?;
        let word = |number: usize| integer(&header[8 + 4 * number..][..4], false) as usize;
        let mut table = SimpleFrames { preamble: *header.first_chunk()?, functions: Vec::new() };
        let body = section.bytes.get(HEADER + usize::from(header[PREAMBLE])..)?;
        let (mut index, rows) = (Slice::new(body.get(word(3)..)?, LittleEndian), body.get(word(4)..)?);
        // Functions that shared their rows could make a small table stand for a huge one.
        let mut budget = rows.len();
        for _ in 0..word(0) {
            let base = section.address + table.base_of(section.bytes.len() - index.len());
            let function = table.read_function(&mut index, base, rows)?;
            budget = budget.checked_sub(function.rows.len())?;
            table.functions.push(function);
        }
        table.functions.sort_by_key(|function| function.range.start);
        Some(table)
    }

    fn version(&self) -> u8 {
        self.preamble[2]
    }

    /// Where in the section the start of a function counts from, if it is stored at `field`.
    fn base_of(&self, field: usize) -> u64 {
        if self.preamble[3] & STARTS_ARE_FROM_THEIR_FIELD != 0 { field as u64 } else { 0 }
    }

    fn read_function(&self, index: &mut Slice, base: u64, all_rows: &[u8]) -> Option<SimpleFunction> {
        let start =
            base.wrapping_add(integer(&index.split(if self.version() < 3 { 4 } else { 8 }).ok()?, true));
        let range = start..start.checked_add(index.read_u32().ok()?.into())?;
        let mut input = Slice::new(all_rows.get(index.read_u32().ok()? as usize..)?, LittleEndian);
        let (count, [flags, style, period]) = match self.version() {
            1 => (index.read_u32().ok()?, [index.read_u8().ok()?, 0, 0]),
            2 => (
                index.read_u32().ok()?,
                index.read_u8_array::<[u8; 4]>().map(|[flags, period, ..]| [flags, 0, period]).ok()?,
            ),
            _ => (input.read_u16().ok()?.into(), input.read_u8_array().ok()?),
        };
        let mut rows = Vec::new();
        for _ in 0..count {
            let offset = integer(&input.split(size_from(flags & OFFSET_SIZE)?).ok()?, false) as u32;
            let flags = input.read_u8().ok()?;
            let size = size_from(flags >> 5 & 3)?;
            let words = input.split(size * usize::from(flags >> 1 & 0xf)).ok()?.slice().chunks(size);
            let words = words.map(|word| integer(word, true) as i32).collect();
            rows.push((offset, SimpleRule { flags: flags & !WORD_FORMAT, words }));
        }
        Some(SimpleFunction { range, traits: Traits { flags: flags & !OFFSET_SIZE, style, period }, rows })
    }

    /// The function that holds `address`, and the index of its row there.
    pub fn rule_at(&self, address: u64) -> Option<(&SimpleFunction, usize)> {
        let before =
            &self.functions[..self.functions.partition_point(|function| function.range.start <= address)];
        let function = before.last().filter(|function| function.range.contains(&address))?;
        let offset = address - function.range.start;
        Some((function, function.rows.partition_point(|row| u64::from(row.0) <= offset).checked_sub(1)?))
    }

    /// A table of this one's version for a section at `address`.
    pub fn encode(&self, address: u64, mut functions: Vec<SimpleFunction>) -> Vec<u8> {
        functions.sort_by_key(|function| function.range.start);
        let (mut index, mut rows) = (Vec::new(), Vec::new());
        for SimpleFunction { range, traits, rows: own } in &functions {
            let size = (range.end - range.start) as u32;
            let offset_size = code_for(|bytes| u64::from(size) < 1 << (8 * bytes));
            let (flags, count) = (traits.flags | offset_size, own.len() as u32);
            let start = range.start.wrapping_sub(address + self.base_of(HEADER + index.len()));
            index.extend(&start.to_le_bytes()[..if self.version() < 3 { 4 } else { 8 }]);
            index.extend([size, rows.len() as u32].map(u32::to_le_bytes).as_flattened());
            match self.version() {
                1 => index.extend(count.to_le_bytes().into_iter().chain([flags])),
                2 => index.extend(count.to_le_bytes().into_iter().chain([flags, traits.period, 0, 0])),
                _ => rows.extend((count as u16).to_le_bytes().into_iter().chain([
                    flags,
                    traits.style,
                    traits.period,
                ])),
            }
            for (offset, SimpleRule { flags, words }) in own {
                let fits = |bytes: u32| {
                    words
                        .iter()
                        .all(|&word| integer(&word.to_le_bytes()[..bytes as usize], true) as i32 == word)
                };
                let word_size = code_for(fits);
                rows.extend(&offset.to_le_bytes()[..1 << offset_size]);
                rows.push(flags | (words.len() as u8) << 1 | word_size << 5);
                words.iter().for_each(|word| rows.extend(&word.to_le_bytes()[..1 << word_size]));
            }
        }
        let mut header = self.preamble.to_vec();
        header[3] |= IS_SORTED;
        header.push(0);
        let row_count = functions.iter().map(|function| function.rows.len()).sum();
        header.extend(
            [functions.len(), row_count, rows.len(), 0, index.len()]
                .into_iter()
                .flat_map(|word| (word as u32).to_le_bytes()),
        );
        [header, index, rows].concat()
    }
}

/// Sizes of 1, 2 and 4 bytes have the codes 0, 1 and 2.
fn size_from(code: u8) -> Option<usize> {
    (code <= 2).then(|| 1 << code)
}

fn code_for(is_enough: impl Fn(u32) -> bool) -> u8 {
    (0..2).find(|code| is_enough(1 << code)).unwrap_or(2)
}
