//! Encodes a line table. Its header stays as it is, but for the files that inlined code brings along.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gimli::LineProgramHeader;
use gimli::constants::*;

use crate::debug::bytes::{Field, Push, Slice, set_length, unsigned_len};
use crate::debug::fault::{Fault, Result};
use crate::debug::read::form::Specification;
use crate::debug::read::lines::{HeaderList, LineTable, MARKS, Place, Row, Sequence, SourceFile};

pub struct NewLines {
    /// The input's table.
    pub replaces: Range<usize>,
    pub bytes: Vec<u8>,
    /// The paths that go to a string section: where the table wants the offset, and in which form.
    pub paths: Vec<(Field, DwForm, PathBuf)>,
}

/// `lists` are the header's directories and files. They are needed only if there are files to add.
pub fn write(
    table: &LineTable,
    lists: Option<&[HeaderList; 2]>,
    added: &[SourceFile],
    sequences: &[Sequence],
) -> Result<NewLines> {
    let (header, old) =
        (&table.header, &table.bytes[..table.bytes.len() - table.header.raw_program_buf().len()]);
    let mut writer =
        Writer { header, bytes: Vec::with_capacity(table.bytes.len()), paths: Vec::new(), last: None };
    match lists.filter(|_| !added.is_empty()) {
        Some(lists) => {
            writer.extend_header(old, lists, added)?;
            let field = Field::new(table.header_length_offset(), header.format().word_size());
            let len = writer.bytes.len() - field.range().end;
            field.set(&mut writer.bytes, len as u64);
        }
        None => writer.bytes.extend_from_slice(old),
    }
    for sequence in sequences {
        sequence.rows.iter().for_each(|&row| writer.add_row(row));
        writer.end_sequence(sequence.code.end);
    }
    set_length(&mut writer.bytes, header.format());
    Ok(NewLines { replaces: table.extent.clone(), bytes: writer.bytes, paths: writer.paths })
}

struct Writer<'h> {
    header: &'h LineProgramHeader<Slice<'h>>,
    bytes: Vec<u8>,
    paths: Vec<(Field, DwForm, PathBuf)>,
    /// The last row, within a sequence.
    last: Option<Row>,
}

/// A directory or a file for the header.
struct Item<'i> {
    path: &'i Path,
    directory: u64,
    md5: [u8; 16],
}

impl Writer<'_> {
    fn extend_header(
        &mut self,
        old: &[u8],
        [directories, files]: &[HeaderList; 2],
        added: &[SourceFile],
    ) -> Result<()> {
        let mut all: Vec<PathBuf> = directories.items.iter().map(|item| item.name.clone()).collect();
        let mut new_files = Vec::new();
        for file in added {
            let directory = match all.first() {
                Some(folder) if *folder == file.folder && file.directory.as_os_str().is_empty() => {
                    folder.clone()
                }
                Some(folder) if *folder == file.folder => file.directory.clone(),
                _ => file.folder.join(&file.directory).components().collect(),
            };
            let is_unnamed = directory.as_os_str().is_empty();
            let index = all.iter().position(|other| is_unnamed || *other == directory).unwrap_or_else(|| {
                all.push(directory);
                all.len() - 1
            });
            new_files.push(Item { path: &file.name, directory: index as u64, md5: file.md5 });
        }
        let new_directories =
            all[directories.items.len()..].iter().map(|path| Item { path, directory: 0, md5: [0; 16] });

        let mut copied = 0;
        let part = |range| old.get(range).ok_or(Fault::Malformed("its line table's header is too short"));
        for (list, items) in [(directories, new_directories.collect()), (files, new_files)] {
            if !list.count.is_empty() {
                self.bytes.extend_from_slice(part(copied..list.count.start)?);
                self.bytes.push_unsigned((list.items.len() + items.len()) as u64);
                copied = list.count.end;
            }
            self.bytes.extend_from_slice(part(std::mem::replace(&mut copied, list.end)..list.end)?);
            for item in &items {
                list.format.iter().try_for_each(|&(content, form)| self.add_field(item, content, form))?;
            }
        }
        self.bytes.extend_from_slice(part(copied..old.len())?);
        Ok(())
    }

    /// What is not known is zero, or empty.
    fn add_field(&mut self, item: &Item, content: DwLnct, form: DwForm) -> Result<()> {
        let path = if content == DW_LNCT_path { item.path } else { Path::new("") };
        let number = if content == DW_LNCT_directory_index { item.directory } else { 0 };
        match (form, Specification::new(DW_AT_name, form, self.header.encoding()).len) {
            (DW_FORM_string, _) => self.bytes.push_string(path.as_os_str().as_bytes()),
            (DW_FORM_line_strp | DW_FORM_strp, Some(len)) => {
                self.paths.push((Field::new(self.bytes.len(), len), form, path.into()));
                self.bytes.push_fixed(0, len.into());
            }
            (DW_FORM_data16, _) => self.bytes.extend(item.md5),
            (DW_FORM_udata | DW_FORM_block, _) => self.bytes.push_unsigned(number),
            (DW_FORM_data1 | DW_FORM_data2 | DW_FORM_data4 | DW_FORM_data8, Some(len))
                if number.unbounded_shr(8 * u32::from(len)) == 0 =>
            {
                self.bytes.push_fixed(number, len.into());
            }
            _ => return Err(Fault::Unsupported("the form of its list of files")),
        }
        Ok(())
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
