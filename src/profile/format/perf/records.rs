//! The records of `perf.data` that matter here. Which fields one has depends on the event that made it.

use foldhash::HashMap;

use super::container::{HEADER_ATTR, HEADER_BUILD_ID, RawRecord};
use super::cursor::Cursor;
use super::event::{Sampled, has_every_branch};
use crate::profile::fault::Fault;

const MMAP: u32 = 1;
const COMM: u32 = 3;
const FORK: u32 = 7;
const SAMPLE: u32 = 9;
const MMAP2: u32 = 10;

const MISC_MODE: u16 = 0b111;
const MISC_MODE_KERNEL: u16 = 1;
const MISC_COMM_IS_EXEC: u16 = 1 << 13;
const MISC_MMAP_IS_DATA: u16 = 1 << 13;
const MISC_MMAP_HAS_BUILD_ID: u16 = 1 << 14;
const MISC_BUILD_ID_HAS_SIZE: u16 = 1 << 15;

// The bits of `sample_type`.
const IP: u64 = 1 << 0;
const TID: u64 = 1 << 1;
const TIME: u64 = 1 << 2;
const ADDR: u64 = 1 << 3;
const READ: u64 = 1 << 4;
const CALLCHAIN: u64 = 1 << 5;
const ID: u64 = 1 << 6;
const CPU: u64 = 1 << 7;
const PERIOD: u64 = 1 << 8;
const STREAM_ID: u64 = 1 << 9;
const RAW: u64 = 1 << 10;
const BRANCH_STACK: u64 = 1 << 11;
const IDENTIFIER: u64 = 1 << 16;

// The bits of `read_format`.
const READ_TIMES: u64 = 0b11;
const READ_GROUP: u64 = 1 << 3;
const READ_ID_AND_LOST: u64 = 1 << 2 | 1 << 4;

const FLAG_SAMPLE_ID_ALL: u64 = 1 << 18;
const BRANCH_HAS_INDEX: u64 = 1 << 17;

/// What is not a sample.
pub enum Record {
    Change { time: u64, pid: u32, change: Change },
    BuildId { path: Vec<u8>, id: Vec<u8> },
    Other,
}

/// To a process's address space.
pub enum Change {
    Map(Mapping),
    Fork { parent: u32 },
    Exec,
}

pub struct Mapping {
    pub start: u64,
    pub length: u64,
    pub offset: u64,
    pub path: Vec<u8>,
    pub build_id: Option<Vec<u8>>,
}

pub struct Sample<'a> {
    pub time: u64,
    pub pid: u32,
    pub address: u64,
    stack: &'a [u8],
}

pub struct TakenBranch {
    pub from: u64,
    pub to: u64,
    pub mispredicted: bool,
}

impl Sample<'_> {
    /// Newest first.
    pub fn branches(&self) -> impl Iterator<Item = TakenBranch> {
        self.stack.as_chunks().0.as_chunks().0.iter().map(|entry| {
            let [from, to, flags] = entry.map(u64::from_le_bytes);
            TakenBranch { from, to, mispredicted: flags & 1 != 0 }
        })
    }
}

#[derive(Clone, Copy)]
struct Event {
    sampled: Sampled,
    sample_type: u64,
    read_format: u64,
    /// Whether records other than samples end in an ID and a time.
    has_trailers: bool,
    branch_type: u64,
}

impl Event {
    /// How many of these one-word fields a record has.
    fn words(&self, fields: u64) -> u64 {
        (self.sample_type & fields).count_ones().into()
    }

    fn has(&self, field: u64) -> bool {
        self.sample_type & field != 0
    }
}

#[derive(Default)]
pub struct Events {
    all: Vec<Event>,
    by_id: HashMap<u64, Event>,
    /// How many samples each has that can tell something about a program.
    samples: HashMap<Sampled, u64>,
}

impl Events {
    /// Different events have no common scale, so only one is read.
    pub fn most_useful(&self) -> Option<Sampled> {
        let best =
            self.samples.iter().max_by_key(|&(&sampled, &count)| (sampled.usefulness(), count, sampled));
        best.map(|(&sampled, _)| sampled)
    }

    /// Takes note of events and counts their samples. Returns what else a record says.
    pub fn survey(&mut self, record: &RawRecord) -> Result<Record, Fault> {
        let fields = &mut Cursor(record.body);
        let (pid, change) = match record.kind {
            SAMPLE => {
                let sampled = self.event_of(record)?.sampled;
                if sampled.has_branches || record.misc & MISC_MODE != MISC_MODE_KERNEL {
                    *self.samples.entry(sampled).or_default() += 1;
                }
                return Ok(Record::Other);
            }
            HEADER_ATTR => return self.add(record.body).map(|()| Record::Other),
            HEADER_BUILD_ID => {
                let (_pid, id) = (fields.u32()?, fields.bytes(24)?);
                let size = if record.misc & MISC_BUILD_ID_HAS_SIZE != 0 { id[20].min(20) } else { 20 };
                return Ok(Record::BuildId { path: fields.string(), id: id[..size.into()].into() });
            }
            MMAP | MMAP2 if record.misc & MISC_MMAP_IS_DATA == 0 => {
                let (pid, mapping) = (fields.u32()?, mapping(record)?);
                // The kernel, the vDSO and generated code have names such as `[vdso]` and `//anon`.
                if !mapping.path.starts_with(b"/") || mapping.path.starts_with(b"//") {
                    return Ok(Record::Other);
                }
                (pid, Change::Map(mapping))
            }
            COMM if record.misc & MISC_COMM_IS_EXEC != 0 => (fields.u32()?, Change::Exec),
            FORK => (fields.u32()?, Change::Fork { parent: fields.u32()? }),
            _ => return Ok(Record::Other),
        };
        Ok(Record::Change { time: self.trailer_time(record)?, pid, change })
    }

    fn add(&mut self, body: &[u8]) -> Result<(), Fault> {
        let fields = &mut Cursor(body);
        let (kind, size, config, _period) = (fields.u32()?, fields.u32()?, fields.u64()?, fields.u64()?);
        let (sample_type, read_format, flags) = (fields.u64()?, fields.u64()?, fields.u64()?);
        let (attribute, ids) = body.split_at_checked(size as usize).unwrap_or((body, &[]));
        let branch_type = attribute.get(72..80).map_or(Ok(0), |field| Cursor(field).u64())?;
        let sampled =
            Sampled::new(kind, config, sample_type & BRANCH_STACK != 0 && has_every_branch(branch_type));
        let has_trailers = flags & FLAG_SAMPLE_ID_ALL != 0;
        let event = Event { sampled, sample_type, read_format, has_trailers, branch_type };
        self.by_id.extend(ids.as_chunks().0.iter().map(|&id| (u64::from_le_bytes(id), event)));
        self.all.push(event);
        Ok(())
    }

    /// All events put the ID in the same place, so that it can be found before the event is known.
    fn event_of(&self, record: &RawRecord) -> Result<Event, Fault> {
        let first =
            *self.all.first().ok_or_else(|| Fault::new("the recording does not describe its events"))?;
        let words = record.body.as_chunks().0;
        let (before, after) = match first {
            _ if self.all.len() == 1 || !first.has(ID | IDENTIFIER) => return Ok(first),
            _ if first.has(IDENTIFIER) => (0, 0),
            _ => (first.words(IP | TID | TIME | ADDR), first.words(STREAM_ID | CPU)),
        };
        let id = if record.kind == SAMPLE {
            words.get(before as usize)
        } else {
            words.iter().nth_back(after as usize)
        };
        Ok(id.and_then(|&id| self.by_id.get(&u64::from_le_bytes(id))).copied().unwrap_or(first))
    }

    /// Without times, the order in the file has to do.
    fn is_timed(&self) -> bool {
        self.all.iter().all(|event| event.has_trailers && event.has(TIME))
    }

    fn trailer_time(&self, record: &RawRecord) -> Result<u64, Fault> {
        let event = self.event_of(record)?;
        if !self.is_timed() {
            return Ok(record.number);
        }
        let from_end = 8 * event.words(TIME | ID | STREAM_ID | CPU | IDENTIFIER) as usize;
        Cursor(&record.body[record.body.len().saturating_sub(from_end)..]).u64()
    }

    pub fn sample_of<'a>(
        &self,
        sampled: Sampled,
        record: &RawRecord<'a>,
    ) -> Result<Option<Sample<'a>>, Fault> {
        let event = (record.kind == SAMPLE).then(|| self.event_of(record)).transpose()?;
        let Some(event) = event.filter(|event| event.sampled == sampled) else { return Ok(None) };
        let fields = &mut Cursor(record.body);
        let mut optional = |field| if event.has(field) { fields.u64() } else { Ok(0) };
        let (_, address, pid, time) =
            (optional(IDENTIFIER)?, optional(IP)?, optional(TID)? as u32, optional(TIME)?);
        let stack = if sampled.has_branches { branch_stack(&event, fields)? } else { &[] };
        Ok(Some(Sample { time: if self.is_timed() { time } else { record.number }, pid, address, stack }))
    }
}

/// Skips the fields between a sample's time and its branch stack.
fn branch_stack<'a>(event: &Event, fields: &mut Cursor<'a>) -> Result<&'a [u8], Fault> {
    fields.words(event.words(ADDR | ID | STREAM_ID | CPU | PERIOD))?;
    if event.has(READ) {
        let counters = if event.read_format & READ_GROUP != 0 { fields.u64()? } else { 1 };
        let words = |bits: u64| u64::from((event.read_format & bits).count_ones());
        fields.words(words(READ_TIMES))?;
        fields.words(counters.saturating_mul(1 + words(READ_ID_AND_LOST)))?;
    }
    if event.has(CALLCHAIN) {
        fields.u64().and_then(|frames| fields.words(frames))?;
    }
    if event.has(RAW) {
        fields.u32().and_then(|size| fields.bytes(size.into()))?;
    }
    let entries = fields.u64()?;
    fields.words((event.branch_type & BRANCH_HAS_INDEX != 0).into())?;
    fields.words(entries.saturating_mul(3))
}

fn mapping(record: &RawRecord) -> Result<Mapping, Fault> {
    let fields = &mut Cursor(record.body);
    let (_pid_and_tid, start, length, offset) = (fields.u64()?, fields.u64()?, fields.u64()?, fields.u64()?);
    let mut build_id = None;
    if record.kind == MMAP2 {
        let (identity, _protection_and_flags) = (fields.bytes(24)?, fields.u64()?);
        if record.misc & MISC_MMAP_HAS_BUILD_ID != 0 && identity[0] > 0 {
            build_id = Some(identity[4..][..identity[0].min(20).into()].into());
        }
    }
    Ok(Mapping { start, length, offset, path: fields.string(), build_id })
}
