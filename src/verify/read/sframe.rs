//! Reads `.sframe`, the simple unwind table that profilers and the kernel use, in versions 1 to 3.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, Reader};
use object::elf;

use super::file::ElfFile;
use super::numbers::{digest, little_endian, sign_extend};

const PT_GNU_SFRAME: elf::ProgramType = elf::ProgramType(0x6474_e554);
const MAGIC: u16 = 0xdee2;

/// Flags of the header.
const IS_SORTED: u8 = 1;
const STARTS_ARE_FROM_THEIR_FIELD: u8 = 4;

/// Flags of a function.
const ROWS_REPEAT: u8 = 0x10;
const HAS_SECOND_KEY: u8 = 0x20;
const IS_SIGNAL_FRAME: u8 = 0x80;

/// A flag of a row.
const IS_SIGNED: u8 = 0x80;

type Input<'a> = EndianSlice<'a, LittleEndian>;

#[derive(Default)]
pub struct StackTraceTable {
    /// Stretches of code by address, each with its rule.
    pub rows: Vec<(Range<u64>, TraceRule)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TraceRule {
    digest: u64,
    /// From the stack pointer to the caller's, if the rule counts from that.
    pub distance: Option<i64>,
}

/// What the table says about one function.
struct Descriptor<'a> {
    range: Range<u64>,
    flags: u8,
    /// How its rows are to be read, from version 3 on.
    style: u8,
    row_count: u32,
    rows: Input<'a>,
}

impl StackTraceTable {
    /// Gives `None` if the table is malformed, and an empty one if no program header leads to one.
    pub fn parse(image: &ElfFile) -> Option<Self> {
        let Some(segment) = image.segment(PT_GNU_SFRAME) else { return Some(Self::default()) };
        let table = Input::new(image.bytes(&segment.range)?, LittleEndian);
        let mut rows = read_rows(table, segment.range.start)?;
        rows.retain(|(range, _)| !range.is_empty());
        rows.sort_by_key(|(range, _)| range.start);
        Some(StackTraceTable { rows })
    }

    pub fn rule(&self, address: u64) -> Option<TraceRule> {
        let (range, rule) =
            self.rows[..self.rows.partition_point(|(range, _)| range.start <= address)].last()?;
        range.contains(&address).then_some(*rule)
    }
}

fn after(mut input: Input, offset: u32) -> Option<Input> {
    input.skip(offset as usize).ok().map(|()| input)
}

fn read_rows(table: Input, address: u64) -> Option<Vec<(Range<u64>, TraceRule)>> {
    let mut header = table;
    let (magic, [version, flags, _abi, fixed_frame_pointer, fixed_return_address, extra]) =
        (header.read_u16().ok()?, header.read_u8_array::<[u8; 6]>().ok()?);
    if magic != MAGIC || !(1..=3).contains(&version) {
        return None;
    }
    let (count, _row_count, _row_bytes) =
        (header.read_u32().ok()?, header.read_u32().ok()?, header.read_u32().ok()?);
    let (to_index, to_rows) = (header.read_u32().ok()?, header.read_u32().ok()?);
    let body = after(header, extra.into())?;
    let (mut index, all_rows) = (after(body, to_index)?, after(body, to_rows)?);

    let (mut rows, mut previous) = (Vec::new(), 0);
    for _ in 0..count {
        let field =
            if flags & STARTS_ARE_FROM_THEIR_FIELD != 0 { index.offset_from(table) as u64 } else { 0 };
        let function = Descriptor::read(&mut index, version, address + field, all_rows)?;
        let is_out_of_order = flags & IS_SORTED != 0 && function.range.start < previous;
        previous = function.range.start;
        function.add_rows((fixed_frame_pointer, fixed_return_address), &mut rows)?;
        // Functions that shared their rows could make a small table stand for a huge one.
        if is_out_of_order || rows.len() > table.len() {
            return None;
        }
    }
    Some(rows)
}

impl<'a> Descriptor<'a> {
    fn read(index: &mut Input, version: u8, origin: u64, all_rows: Input<'a>) -> Option<Self> {
        let start = origin.wrapping_add_signed(if version < 3 {
            index.read_i32().ok()?.into()
        } else {
            index.read_i64().ok()?
        });
        let range = start..start.saturating_add(index.read_u32().ok()?.into());
        let mut rows = after(all_rows, index.read_u32().ok()?)?;
        let (row_count, flags, style) = match version {
            1 => (index.read_u32().ok()?, index.read_u8().ok()?, 0),
            2 => (index.read_u32().ok()?, index.read_u8_array::<[u8; 4]>().ok()?[0], 0),
            _ => {
                (rows.read_u16().ok()?.into(), rows.read_u8().ok()?, rows.read_u8_array::<[u8; 2]>().ok()?[0])
            }
        };
        Some(Descriptor { range, flags, style, row_count, rows })
    }

    fn add_rows(mut self, fixed_offsets: (u8, u8), all: &mut Vec<(Range<u64>, TraceRule)>) -> Option<()> {
        let mut rows = Vec::new();
        for _ in 0..self.row_count {
            let offset = little_endian(&self.rows.split(1 << (self.flags & 3)).ok()?);
            let info = self.rows.read_u8().ok()?;
            let (count, size) = (usize::from(info >> 1 & 15), 1 << (info >> 5 & 3));
            let words = self.rows.split(count * size).ok()?;
            let words: Vec<_> =
                words.chunks(size).map(|word| sign_extend(little_endian(word), 8 * size as u32)).collect();
            let flags = self.flags
                & if info & IS_SIGNED != 0 { IS_SIGNAL_FRAME | HAS_SECOND_KEY } else { IS_SIGNAL_FRAME };
            let distance =
                words.first().filter(|_| info & 1 != 0 && self.style == 0).map(|&word| word as i64);
            let rule = TraceRule {
                digest: digest((info & (IS_SIGNED | 1), words, flags, self.style, fixed_offsets)),
                distance,
            };
            rows.push((self.range.start.saturating_add(offset).min(self.range.end), rule));
        }
        if self.flags & ROWS_REPEAT != 0 {
            // Only a PLT has such rows. It never moves, so they count as one.
            rows = vec![(self.range.start, TraceRule { digest: digest(&rows), distance: None })];
        }
        let ends = rows.iter().skip(1).map(|&(start, _)| start).chain([self.range.end]);
        all.extend(rows.iter().zip(ends).map(|(&(start, rule), end)| (start..end, rule)));
        Some(())
    }
}
