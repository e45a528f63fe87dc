//! The framing of `perf.data`. A file keeps its event descriptions and build IDs in sections, a pipe sends
//! them as records, and either may wrap records in a zstd stream. All come out here as one run of records.
//!
//! No size in the file is trusted with an allocation, since a damaged recording must not end the linker.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use zstd::stream::raw::{Decoder, Operation};

use super::cursor::Cursor;
use crate::profile::fault::Fault;

pub const HEADER_ATTR: u32 = 64;
const TRACING_DATA: u32 = 66;
pub const HEADER_BUILD_ID: u32 = 67;
const AUXTRACE: u32 = 71;
const COMPRESSED: u32 = 81;
const COMPRESSED_PADDED: u32 = 83;

const PIPE_HEADER_SIZE: u64 = 16;
const FILE_HEADER_SIZE: u64 = 104;
const RECORD_HEADER_SIZE: usize = 8;
const BUILD_ID_FEATURE: u32 = 2;
const BUFFER_SIZE: usize = 1 << 18;

pub struct RawRecord<'a> {
    pub kind: u32,
    pub misc: u16,
    pub body: &'a [u8],
    /// Counts the records from the start.
    pub number: u64,
}

#[derive(Clone, Copy, Default)]
struct Section {
    offset: u64,
    size: u64,
}

impl Section {
    fn take(fields: &mut Cursor) -> Result<Section, Fault> {
        Ok(Section { offset: fields.u64()?, size: fields.u64()? })
    }
}

pub struct Container<R> {
    reader: BufReader<R>,
    length: u64,
    data: Section,
    /// What a file keeps in sections, as the records that a pipe would have sent: kind, misc and body.
    prologue: Vec<(u32, u16, Vec<u8>)>,
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Fault {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => truncated(),
            io::ErrorKind::NotSeekable => Fault::new("a recording is read twice, so save it to a file first"),
            _ => Fault::new(error),
        }
    }
}

fn truncated() -> Fault {
    Fault::new("the recording is truncated")
}

impl<R: Read + Seek> Container<R> {
    pub fn open(mut file: R) -> Result<Self, Fault> {
        let length = file.seek(SeekFrom::End(0))?;
        let reader = BufReader::with_capacity(BUFFER_SIZE, file);
        let mut this = Container { reader, length, data: Section::default(), prologue: Vec::new() };
        if Cursor(&this.section(Section { offset: 8, size: 8 })?).u64()? == PIPE_HEADER_SIZE {
            this.data = Section { offset: PIPE_HEADER_SIZE, size: length - PIPE_HEADER_SIZE };
            return Ok(this);
        }
        let header = this.section(Section { offset: 16, size: FILE_HEADER_SIZE - 16 })?;
        let fields = &mut Cursor(&header);
        let (entry_size, attributes) = (fields.u64()?, Section::take(fields)?);
        this.data = Section::take(fields)?;
        let (_event_types, features) = (Section::take(fields)?, fields.u64()?);
        if this.data.size == 0 {
            return Err(Fault::new("the recording is empty, or perf was killed before it could finish"));
        }
        this.check(this.data)?;
        this.read_attributes(attributes, entry_size)?;
        if features >> BUILD_ID_FEATURE & 1 != 0 {
            let earlier = u64::from((features & ((1 << BUILD_ID_FEATURE) - 1)).count_ones());
            let entry =
                this.section(Section { offset: this.data.offset + this.data.size + 16 * earlier, size: 16 })?;
            this.read_build_ids(Section::take(&mut Cursor(&entry))?)?;
        }
        Ok(this)
    }

    fn check(&self, section: Section) -> Result<(), Fault> {
        section
            .offset
            .checked_add(section.size)
            .filter(|&end| end <= self.length)
            .map(drop)
            .ok_or_else(truncated)
    }

    fn section(&mut self, section: Section) -> Result<Vec<u8>, Fault> {
        self.check(section)?;
        let mut bytes = vec![0; section.size as usize];
        self.reader.seek(SeekFrom::Start(section.offset))?;
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn read_attributes(&mut self, section: Section, entry_size: u64) -> Result<(), Fault> {
        let entries = self.section(section)?;
        let entries = &mut Cursor(&entries);
        let mut id_bytes = 0;
        while !entries.0.is_empty() {
            let attribute = entries.bytes(entry_size.saturating_sub(16))?;
            let ids = self.section(Section::take(entries)?)?;
            id_bytes += ids.len() as u64;
            self.check(Section { offset: 0, size: id_bytes })?;
            self.prologue.push((HEADER_ATTR, 0, [attribute, &ids].concat()));
        }
        Ok(())
    }

    fn read_build_ids(&mut self, section: Section) -> Result<(), Fault> {
        let bytes = self.section(section)?;
        let mut rest = &bytes[..];
        while let Some(RawRecord { misc, body, .. }) = split_record(&mut rest)? {
            self.prologue.push((HEADER_BUILD_ID, misc, body.into()));
        }
        Ok(())
    }

    pub fn for_each_record(
        &mut self,
        mut visit: impl FnMut(RawRecord) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut number = 0;
        let mut visit = |kind, misc, body: &[u8]| {
            number += 1;
            visit(RawRecord { kind, misc, body, number })
        };
        for (kind, misc, body) in &self.prologue {
            visit(*kind, *misc, body)?;
        }
        self.reader.seek(SeekFrom::Start(self.data.offset))?;
        let mut data = (&mut self.reader).take(self.data.size);
        let mut inflater =
            Inflater { decoder: Decoder::new()?, pending: Vec::new(), chunk: vec![0; BUFFER_SIZE] };
        let mut body = Vec::new();
        while !data.fill_buf()?.is_empty() {
            let mut header = [0; RECORD_HEADER_SIZE];
            data.read_exact(&mut header)?;
            let (kind, misc, body_size) = parse_header(header)?;
            body.resize(body_size, 0);
            data.read_exact(&mut body)?;
            let fields = &mut Cursor(&body);
            match kind {
                COMPRESSED => inflater.feed(&body, &mut visit)?,
                COMPRESSED_PADDED => {
                    inflater.feed(fields.u64().and_then(|size| fields.bytes(size))?, &mut visit)?
                }
                // These two are followed by a payload that their size leaves out.
                TRACING_DATA | AUXTRACE => {
                    let size = fields.number(if kind == AUXTRACE { 8 } else { 4 })?;
                    io::copy(&mut (&mut data).take(size), &mut io::sink())?;
                }
                _ => visit(kind, misc, &body)?,
            }
        }
        Ok(())
    }
}

/// Returns the kind, the misc bits and the size of the body.
fn parse_header(header: [u8; RECORD_HEADER_SIZE]) -> Result<(u32, u16, usize), Fault> {
    let word = u64::from_le_bytes(header);
    let body_size = ((word >> 48) as usize).checked_sub(RECORD_HEADER_SIZE);
    Ok((
        word as u32,
        (word >> 32) as u16,
        body_size.ok_or_else(|| Fault::new("a record is smaller than its header"))?,
    ))
}

/// Takes a record off the front of `bytes`, if a whole one is there.
fn split_record<'a>(bytes: &mut &'a [u8]) -> Result<Option<RawRecord<'a>>, Fault> {
    let Some((&header, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let (kind, misc, body_size) = parse_header(header)?;
    let Some((body, rest)) = rest.split_at_checked(body_size) else { return Ok(None) };
    *bytes = rest;
    Ok(Some(RawRecord { kind, misc, body, number: 0 }))
}

/// All compressed records are pieces of one stream, and a record inside it may straddle two of them.
struct Inflater {
    decoder: Decoder<'static>,
    pending: Vec<u8>,
    chunk: Vec<u8>,
}

impl Inflater {
    fn feed(
        &mut self,
        mut piece: &[u8],
        visit: &mut impl FnMut(u32, u16, &[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        loop {
            let status = self.decoder.run_on_buffers(piece, &mut self.chunk)?;
            piece = &piece[status.bytes_read..];
            self.pending.extend_from_slice(&self.chunk[..status.bytes_written]);
            let mut rest = &self.pending[..];
            while let Some(RawRecord { kind, misc, body, .. }) = split_record(&mut rest)? {
                visit(kind, misc, body)?;
            }
            self.pending.drain(..self.pending.len() - rest.len());
            if piece.is_empty() && status.bytes_written < self.chunk.len() {
                return Ok(());
            }
        }
    }
}
