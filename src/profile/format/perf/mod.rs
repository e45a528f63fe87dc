//! Linux's `perf.data`, with plain samples or branch stacks.
//!
//! A sample holds run-time addresses, which mean something only together with what its process had mapped at
//! that moment, and records from different processors are not in time order. Sorting them would take memory
//! in proportion to the recording. So the file is streamed twice: once for the few records that change an
//! address space, and once for the samples, which are summed by file and offset as they pass.
//!
//! The crate `linux-perf-data` does not serve here. It drops branch stacks, and it allocates whatever size a file
//! claims, so that a damaged recording would abort the linker.

mod container;
mod cursor;
mod event;
mod records;
mod spaces;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use foldhash::HashMap;

use crate::profile::fault::Fault;
use crate::profile::model::trace::{ELSEWHERE, Trace};
use container::Container;
pub use event::measure;
use records::{Change, Events, Mapping, Record, Sample};
use spaces::{Region, Spaces};

pub const MAGIC: &[u8] = b"PERFILE2";

/// A file that ran, and its counts by file offset.
#[derive(Debug, Default)]
pub struct Recorded {
    pub path: PathBuf,
    /// At most 20 bytes, perhaps padded with zeros.
    pub build_id: Option<Vec<u8>>,
    /// The offset and length of each part that was mapped as code.
    pub mappings: BTreeSet<(u64, u64)>,
    pub trace: Trace,
}

pub fn read(file: impl Read + Seek) -> Result<Vec<Recorded>, Fault> {
    let mut container = Container::open(file)?;
    let mut events = Events::default();
    let mut changes = Vec::new();
    let mut build_ids = HashMap::default();
    container.for_each_record(|record| {
        match events.survey(&record)? {
            Record::Change { time, pid, change } => changes.push((time, pid, change)),
            Record::BuildId { path, id } => drop(build_ids.insert(path, id)),
            Record::Other => {}
        }
        Ok(())
    })?;

    changes.sort_by_key(|&(time, ..)| time);
    let (spaces, mut files) = replay(changes, &build_ids);
    let event = events.most_useful().ok_or_else(no_samples)?;
    container.for_each_record(|record| {
        if let Some(sample) = events.sample_of(event, &record)? {
            add_sample(&mut files, &spaces, &sample);
        }
        Ok(())
    })?;

    files.retain(|file| file.trace.weight() > 0);
    if files.is_empty() {
        return Err(no_samples());
    }
    files.sort_by_cached_key(|file| std::cmp::Reverse(file.trace.weight()));
    files.iter_mut().for_each(|file| file.trace.events = [event.name()].into());
    Ok(files)
}

fn no_samples() -> Fault {
    Fault::new("the recording has no samples in any program")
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
                    files.push(Recorded { path, build_id: build_id.clone(), ..Recorded::default() });
                    files.len() - 1
                });
                files[file].mappings.insert((offset, length));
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
