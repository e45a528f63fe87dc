//! Linux's `perf.data`, with plain samples or branch stacks.
//!
//! A sample holds run-time addresses, which mean something only together with what its process had mapped at
//! that moment, and records from different processors are not in time order. Sorting them would take memory
//! in proportion to the recording. So the file is streamed twice: once for the few records that change an
//! address space, and once for the samples, which are summed by file and offset as they pass.

mod container;
mod records;
mod spaces;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use foldhash::HashMap;

use super::Fault;
use crate::profile::trace::{ELSEWHERE, Trace};
use container::Container;
use records::{Change, Events, Mapping, Record, Sample};
use spaces::{Region, Spaces};

pub const MAGIC: &[u8] = b"PERFILE2";

/// A file that ran, and its counts by file offset.
#[derive(Debug, Default)]
pub struct Recorded {
    pub path: PathBuf,
    /// At most 20 bytes, perhaps padded with zeros.
    pub build_id: Option<Vec<u8>>,
    /// The offset and length of a part that was mapped as code.
    pub mapped: (u64, u64),
    pub trace: Trace,
}

pub fn read(file: impl Read + Seek) -> Result<Vec<Recorded>, Fault> {
    let mut container = Container::open(file)?;
    let mut events = Events::default();
    let mut changes = Vec::new();
    let mut build_ids = HashMap::default();
    container.for_each_record(|record| {
        match events.parse(&record, false)? {
            Record::Change { time, pid, change } => changes.push((time, pid, change)),
            Record::BuildId { path, id } => drop(build_ids.insert(path, id)),
            Record::Sample(_) | Record::Other => {}
        }
        Ok(())
    })?;

    changes.sort_by_key(|&(time, ..)| time);
    let (spaces, mut files) = replay(changes, &build_ids);
    container.for_each_record(|record| {
        if let Record::Sample(sample) = events.parse(&record, true)? {
            add_sample(&mut files, &spaces, &sample);
        }
        Ok(())
    })?;

    files.retain(|file| file.trace.weight() > 0);
    if files.is_empty() {
        return Err(Fault::new("the recording has no samples in any program"));
    }
    files.sort_by_cached_key(|file| std::cmp::Reverse(file.trace.weight()));
    files.iter_mut().for_each(|file| file.trace.events = events.names().map(String::from).collect());
    Ok(files)
}

fn replay(
    changes: Vec<(u64, u32, Change)>,
    build_ids: &HashMap<Vec<u8>, Vec<u8>>,
) -> (Spaces, Vec<Recorded>) {
    let mut spaces = Spaces::default();
    let mut files = Vec::new();
    let mut numbers = HashMap::default();
    for (time, pid, change) in changes {
        match change {
            Change::Exec => spaces.exec(time, pid),
            Change::Fork { parent } => spaces.fork(time, pid, parent),
            Change::Map(Mapping { start, length, offset, path, build_id }) => {
                let build_id = build_id.or_else(|| build_ids.get(&path).cloned());
                let file = *numbers.entry((path, build_id)).or_insert_with_key(|(path, build_id)| {
                    let path = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into();
                    let mapped = (offset, length);
                    files.push(Recorded {
                        path,
                        build_id: build_id.clone(),
                        mapped,
                        trace: Trace::default(),
                    });
                    files.len() - 1
                });
                spaces.map(time, pid, Region { start, length, offset, file });
            }
        }
    }
    (spaces, files)
}

fn add_sample(files: &mut [Recorded], spaces: &Spaces, sample: &Sample) {
    let Some(space) = spaces.of(sample.pid, sample.time) else { return };
    let resolve = |address| space.resolve(address, sample.time);
    if let Some((file, offset)) = resolve(sample.address) {
        files[file].trace.add_sample(offset, 1);
    }
    // The newest branch comes first, so a run goes from a branch's target to the previous entry's source.
    let mut run_end = None;
    for branch in sample.branches() {
        let (from, to) = (resolve(branch.from), resolve(branch.to));
        let within = |file, place: Option<(usize, u64)>| {
            place.filter(|&(other, _)| other == file).map_or(ELSEWHERE, |(_, offset)| offset)
        };
        if let Some((file, offset)) = to {
            files[file].trace.add_branch(within(file, from), offset, 1, branch.mispredicted.into());
            files[file].trace.add_run(offset, within(file, run_end), 1);
        }
        if let Some((file, offset)) = from.filter(|&(file, _)| within(file, to) == ELSEWHERE) {
            files[file].trace.add_branch(offset, ELSEWHERE, 1, branch.mispredicted.into());
        }
        run_end = from;
    }
}

/// Takes little-endian fields off the front of a record.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn bytes(&mut self, length: u64) -> Result<&'a [u8], Fault> {
        self.0.split_off(..length as usize).ok_or_else(|| Fault::new("a record is too short for its fields"))
    }

    fn words(&mut self, count: u64) -> Result<&'a [u8], Fault> {
        self.bytes(count.saturating_mul(8))
    }

    fn number(&mut self, length: u64) -> Result<u64, Fault> {
        Ok(self.bytes(length)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn u32(&mut self) -> Result<u32, Fault> {
        self.number(4).map(|value| value as u32)
    }

    fn u64(&mut self) -> Result<u64, Fault> {
        self.number(8)
    }

    fn string(&self) -> Vec<u8> {
        self.0.iter().copied().take_while(|&byte| byte != 0).collect()
    }
}
