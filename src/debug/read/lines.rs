//! A line table: its rows, and the files that they name.

use std::ops::Range;
use std::path::PathBuf;

use gimli::constants::*;
use gimli::{ColumnType, DebugLine, DebugLineOffset, LineProgramHeader, LineRow, LittleEndian, Reader};

use super::form::Specification;
use super::unit::Unit;
use crate::debug::bytes::{Slice, reader, table_at};
use crate::debug::fault::Result;
use crate::layout::AddressMap;

/// What a row says of the code up to the next row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub file: u32,
    pub line: u32,
    pub column: u32,
    pub discriminator: u32,
    pub isa: u8,
}

#[derive(Clone, Copy)]
pub struct Row {
    pub address: u64,
    pub place: Place,
    pub is_statement: bool,
    /// The flags that hold for this address only, each as the bit of its opcode.
    pub marks: u16,
}

pub const MARKS: [DwLns; 3] = [DW_LNS_set_basic_block, DW_LNS_set_prologue_end, DW_LNS_set_epilogue_begin];

/// The rows of contiguous code.
pub struct Sequence {
    pub code: Range<u64>,
    pub rows: Vec<Row>,
}

/// In the order of their code.
#[derive(Default)]
pub struct Sequences(pub Vec<Sequence>);

#[derive(Clone, Default)]
pub struct SourceFile {
    /// Where the compiler ran. `directory` counts from it, and `name` from that.
    pub folder: PathBuf,
    pub directory: PathBuf,
    pub name: PathBuf,
    pub md5: [u8; 16],
}

/// The header's list of directories or of files.
#[derive(Default)]
pub struct HeaderList {
    /// Where the table has the number of items. Before DWARF 5 it has none.
    pub count: Range<usize>,
    /// Where the table has the end of the last item.
    pub end: usize,
    /// What each item consists of.
    pub format: Vec<(DwLnct, DwForm)>,
    /// By number. For a directory, only `name` is set.
    pub items: Vec<SourceFile>,
}

pub struct LineTable<'a> {
    pub extent: Range<usize>,
    pub bytes: &'a [u8],
    pub header: LineProgramHeader<Slice<'a>>,
}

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

impl Sequence {
    /// The row that holds at an address, and the later ones.
    fn rows_from(&self, address: u64) -> &[Row] {
        let after = self.rows.partition_point(|row| row.address <= address).max(1);
        // Of several rows at one address, the earlier ones still mark statements.
        &self.rows
            [self.rows.partition_point(|row| row.address < self.rows[after - 1].address).min(after - 1)..]
    }
}

impl Sequences {
    fn at(&self, address: u64) -> Option<&Sequence> {
        let before = &self.0[..self.0.partition_point(|sequence| sequence.code.start <= address)];
        before.last().filter(|sequence| sequence.code.contains(&address))
    }

    pub fn place_at(&self, address: u64) -> Option<Place> {
        let rows = &self.at(address)?.rows;
        rows[..rows.partition_point(|row| row.address <= address)].last().map(|row| row.place)
    }

    /// Those parts that describe some ranges of code.
    pub fn excerpt(&self, ranges: &[Range<u64>]) -> Sequences {
        let excerpt = |range: &Range<u64>| {
            let sequence = self.at(range.start)?;
            let rows = sequence.rows_from(range.start).iter().take_while(|row| row.address < range.end);
            Some(Sequence {
                code: range.start..range.end.min(sequence.code.end),
                rows: rows.copied().collect(),
            })
        };
        Sequences(ranges.iter().filter_map(excerpt).collect())
    }
}

impl SourceFile {
    pub fn path(&self) -> PathBuf {
        self.folder.join(&self.directory).join(&self.name)
    }
}

impl<'a> LineTable<'a> {
    pub fn of(unit: &Unit, section: &'a [u8]) -> Result<Option<Self>> {
        let Some(offset) = unit.root_number(&[DW_AT_stmt_list]) else { return Ok(None) };
        let (extent, _) = table_at(section, offset as usize)?;
        let bytes = &section[extent.clone()];
        Ok(Some(LineTable { extent, bytes, header: program(bytes)?.header().clone() }))
    }

    /// Without those of discarded code.
    pub fn sequences(&self) -> Result<Sequences> {
        let (mut input, mut rows, mut sequences) = (program(self.bytes)?.rows(), Vec::new(), Vec::new());
        while let Some((_, row)) = input.next_row()? {
            if !row.end_sequence() {
                rows.push(Row::new(row));
                continue;
            }
            if let Some(first) = rows.first().filter(|first| AddressMap::is_live(first.address)) {
                sequences.push(Sequence { code: first.address..row.address(), rows: rows.to_vec() });
            }
            rows.clear();
        }
        sequences.sort_by_key(|sequence| sequence.code.start);
        Ok(Sequences(sequences))
    }

    /// The offset of the header's own length, which the fixed fields follow.
    pub fn header_length_offset(&self) -> usize {
        usize::from(self.header.format().initial_length_size())
            + if self.header.version() < 5 { 2 } else { 4 }
    }

    /// The lists of directories and of files.
    pub fn lists(&self, unit: &Unit) -> Result<[HeaderList; 2]> {
        let (encoding, header) = (self.header.encoding(), &self.header);
        let fixed = usize::from(encoding.format.word_size()) + if encoding.version < 4 { 5 } else { 6 };
        let start = self.header_length_offset() + fixed + header.standard_opcode_lengths().len();
        let mut rest = reader(self.bytes, start)?;
        let path = (DW_LNCT_path, DW_FORM_string);
        let numbers =
            [DW_LNCT_directory_index, DW_LNCT_timestamp, DW_LNCT_size].map(|what| (what, DW_FORM_udata));

        let mut directories = self.list(unit, &mut rest, vec![path], &[])?;
        if encoding.version < 5 {
            directories.items[0].name = unit.root_path(&[DW_AT_comp_dir]);
        }
        let files = self.list(unit, &mut rest, [&[path][..], &numbers].concat(), &directories.items)?;
        Ok([directories, files])
    }

    /// `format` is that of the versions before 5, which also number their items from 1.
    fn list(
        &self,
        unit: &Unit,
        rest: &mut Slice,
        format: Vec<(DwLnct, DwForm)>,
        directories: &[SourceFile],
    ) -> Result<HeaderList> {
        let (encoding, end) = (self.header.encoding(), self.bytes.len());
        let mut list = HeaderList { format, ..HeaderList::default() };
        let mut count = None;
        if encoding.version >= 5 {
            let len = rest.read_u8()?;
            let pair = |_| Ok((DwLnct(rest.read_uleb128_u16()?), DwForm(rest.read_uleb128_u16()?)));
            list.format = (0..len).map(pair).collect::<Result<_>>()?;
            list.count.start = end - rest.len();
            count = Some(rest.read_uleb128()?.min(end as u64));
            list.count.end = end - rest.len();
        } else {
            list.items.push(SourceFile::default());
        }

        let directory =
            |index: u64| directories.get(index as usize).map(|item| item.name.clone()).unwrap_or_default();
        while count.map_or(rest.first() != Some(&0), |count| (list.items.len() as u64) < count) {
            let mut item = SourceFile { folder: directory(0), ..SourceFile::default() };
            for &(content, form) in &list.format {
                let value = Specification::new(DW_AT_name, form, encoding).read(rest, end, encoding)?;
                match content {
                    DW_LNCT_path => item.name = unit.path(&value),
                    DW_LNCT_directory_index if value.number > 0 => item.directory = directory(value.number),
                    DW_LNCT_MD5 => item.md5 = value.bytes.try_into().unwrap_or_default(),
                    _ => {}
                }
            }
            list.items.push(item);
        }
        list.end = end - rest.len();
        rest.skip(count.is_none().into())?;
        Ok(list)
    }
}

fn program(table: &[u8]) -> Result<gimli::IncompleteLineProgram<Slice<'_>>> {
    Ok(DebugLine::new(table, LittleEndian).program(DebugLineOffset(0), 8, None, None)?)
}
