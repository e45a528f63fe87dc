//! Rewrites a line table: its rows follow their instructions, and its header stays as it is.

use std::ops::Range;

use foldhash::HashMap;
use gimli::constants::*;
use gimli::{ColumnType, DebugLine, DebugLineOffset, LineProgramHeader, LineRow, LittleEndian};

use super::Result;
use super::bytes::{Push, Slice, set_length, table_at, unsigned_len};
use crate::layout::{AddressMap, Piece, Role};

/// What a row says of the code up to the next row.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    file: u32,
    line: u32,
    column: u32,
    discriminator: u32,
    isa: u8,
}

#[derive(Clone, Copy)]
struct Row {
    address: u64,
    place: Place,
    is_statement: bool,
    /// The flags that hold for this address only, each as the bit of its opcode.
    marks: u16,
}

const MARKS: [DwLns; 3] = [DW_LNS_set_basic_block, DW_LNS_set_prologue_end, DW_LNS_set_epilogue_begin];

impl Row {
    fn new(row: &LineRow) -> Row {
        let place = Place {
            file: row.file_index() as u32,
            line: row.line().map_or(0, |line| line.get() as u32),
            column: if let ColumnType::Column(column) = row.column() { column.get() as u32 } else { 0 },
            discriminator: row.discriminator() as u32,
            isa: row.isa() as u8,
        };
        let flags = [row.basic_block(), row.prologue_end(), row.epilogue_begin()];
        let marks = MARKS.iter().zip(flags).map(|(opcode, is_set)| u16::from(is_set) << opcode.0).sum();
        Row { address: row.address(), place, is_statement: row.is_stmt(), marks }
    }
}

/// Returns the extent of the table at `offset`, and its successor.
pub fn update(map: &AddressMap, section: &[u8], offset: usize) -> Result<(Range<usize>, Vec<u8>)> {
    let (extent, format) = table_at(section, offset)?;
    let program = DebugLine::new(section, LittleEndian).program(DebugLineOffset(offset), 8, None, None)?;
    let header = program.header().clone();

    // Folded functions have a sequence each at one address. Layers keep their pieces from interleaving.
    let mut layers = HashMap::<u64, u32>::default();
    let (mut rows, mut first, mut pieces) = (Vec::new(), 0, Vec::new());
    let mut input = program.rows();
    while let Some((_, row)) = input.next_row()? {
        if !row.end_sequence() {
            rows.push(Row::new(row));
            continue;
        }
        if let Some(start) =
            rows.get(first).map(|row| row.address).filter(|&start| AddressMap::is_live(start))
        {
            let layer = *layers.entry(start).and_modify(|layer| *layer += 1).or_default();
            map.for_each_piece(&(start..row.address()), |piece| {
                pieces.push((layer, piece, first..rows.len()))
            });
            first = rows.len();
        }
        rows.truncate(first);
    }
    pieces.sort_by_key(|(layer, piece, _)| (*layer, piece.new.start));

    let mut bytes = Vec::with_capacity(extent.len());
    bytes.extend_from_slice(&section[offset..extent.end - header.raw_program_buf().len()]);
    let mut writer = Writer { header: &header, bytes, last: None };
    for sequence in pieces.chunk_by(|(_, piece, _), (_, next, _)| piece.new.end == next.new.start) {
        sequence.iter().for_each(|(_, piece, range)| writer.add_piece(piece, &rows[range.clone()]));
        writer.end_sequence(sequence[sequence.len() - 1].1.new.end);
    }
    set_length(&mut writer.bytes, format);
    Ok((extent, writer.bytes))
}

struct Writer<'h> {
    header: &'h LineProgramHeader<Slice<'h>>,
    bytes: Vec<u8>,
    /// The last row, within a sequence.
    last: Option<Row>,
}

impl Writer<'_> {
    /// `rows` is the input's sequence that has the piece.
    fn add_piece(&mut self, piece: &Piece, rows: &[Row]) {
        let (before, rest) = rows.split_at(rows.partition_point(|row| row.address < piece.old.start));
        let own = &rest[..rest.iter().take_while(|row| row.address < piece.old.end).count()];
        let starts_with_row = own.first().is_some_and(|row| row.address == piece.old.start);
        // Code that only continues a row is no statement, so that no breakpoint is hit twice.
        let continued = match piece.role {
            Role::Original | Role::Duplicate if starts_with_row => None,
            Role::Original | Role::Duplicate => before.last(),
            Role::Inserted => own.last().or(before.last()),
            Role::Stub => own.first().or(before.last()),
        };
        if let Some(row) = continued.filter(|row| self.last.is_none_or(|last| last.place != row.place)) {
            self.add_row(Row { address: piece.new.start, is_statement: false, marks: 0, ..*row });
        }
        for row in own.iter().filter(|_| matches!(piece.role, Role::Original | Role::Duplicate)) {
            self.add_row(Row { address: piece.at(row.address), ..*row });
        }
    }

    fn add_row(&mut self, row: Row) {
        let last = self.last.replace(row).unwrap_or_else(|| {
            self.set_address(row.address);
            let place = Place { file: 1, line: 1, column: 0, discriminator: 0, isa: 0 };
            Row { place, is_statement: self.header.default_is_stmt(), ..row }
        });
        let (old, new) = (last.place, row.place);
        for (opcode, old, new) in [
            (DW_LNS_set_file, old.file, new.file),
            (DW_LNS_set_column, old.column, new.column),
            (DW_LNS_set_isa, old.isa.into(), new.isa.into()),
        ] {
            if old != new {
                self.bytes.push(opcode.0);
                self.bytes.push_unsigned(new.into());
            }
        }
        if new.discriminator != 0 {
            self.extended(DW_LNE_set_discriminator, unsigned_len(new.discriminator.into()));
            self.bytes.push_unsigned(new.discriminator.into());
        }
        if last.is_statement != row.is_statement {
            self.bytes.push(DW_LNS_negate_stmt.0);
        }
        self.bytes.extend(MARKS.iter().map(|opcode| opcode.0).filter(|opcode| row.marks >> opcode & 1 != 0));
        let steps = self.steps(last.address, row.address);
        self.advance(steps, i64::from(new.line) - i64::from(old.line));
    }

    /// The distance in the header's units. If there is none, the address is set instead.
    fn steps(&mut self, from: u64, to: u64) -> u64 {
        let unit = u64::from(self.header.minimum_instruction_length());
        match to.checked_sub(from) {
            Some(distance) if unit == 1 => distance,
            Some(distance) if distance % unit == 0 => distance / unit,
            _ => {
                self.set_address(to);
                0
            }
        }
    }

    /// Ends a row, with one special opcode where that is enough.
    fn advance(&mut self, mut steps: u64, mut lines: i64) {
        let (base, range) = (i64::from(self.header.line_base()), u64::from(self.header.line_range()));
        let first_special = u64::from(self.header.opcode_base());
        let special = |steps: u64, lines: i64| {
            let line_part = u64::try_from(lines - base).ok().filter(|&part| part < range)?;
            u8::try_from(steps.saturating_mul(range).saturating_add(first_special + line_part)).ok()
        };
        if special(0, lines).is_none() {
            self.bytes.push(DW_LNS_advance_line.0);
            self.bytes.push_signed(std::mem::take(&mut lines));
        }
        if special(steps, lines).is_none() {
            let constant = (255 - first_special) / range;
            if steps >= constant && special(steps - constant, lines).is_some() {
                self.bytes.push(DW_LNS_const_add_pc.0);
                steps -= constant;
            } else {
                self.bytes.push(DW_LNS_advance_pc.0);
                self.bytes.push_unsigned(std::mem::take(&mut steps));
            }
        }
        self.bytes.push(special(steps, lines).unwrap_or(DW_LNS_copy.0));
    }

    fn end_sequence(&mut self, end: u64) {
        let Some(last) = self.last.take() else { return };
        let steps = self.steps(last.address, end);
        self.bytes.push(DW_LNS_advance_pc.0);
        self.bytes.push_unsigned(steps);
        self.extended(DW_LNE_end_sequence, 0);
    }

    fn set_address(&mut self, address: u64) {
        self.extended(DW_LNE_set_address, 8);
        self.bytes.push_fixed(address, 8);
    }

    fn extended(&mut self, opcode: DwLne, operand_len: usize) {
        self.bytes.extend([0, 1 + operand_len as u8, opcode.0]);
    }
}
