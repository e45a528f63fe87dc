//! The file formats of profiles, told apart by their content.

mod aggregated;
pub mod bat;
mod fdata;
mod hlprof;
pub mod origins;
mod perf;
#[cfg(test)]
mod tests;
mod text;
mod yaml;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use perf::{Recorded, measure};

use super::counts;
use super::fault::Fault;
use super::model::Profile;
use super::model::trace::Trace;
use crate::{Error, Result};

/// What a profile's file holds.
#[derive(Debug)]
pub enum Content {
    /// Counts by function name.
    Counts(Profile),
    /// Counts by link-time address, in a binary that the file does not name.
    Addresses(Trace),
    /// Counts by file offset, for each file that ran, the busiest first.
    Recording(Vec<Recorded>),
}

pub fn is_recording(path: &Path) -> bool {
    let mut magic = [0; perf::MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic[..] == perf::MAGIC[..]
}

pub fn read(path: &Path) -> Result<Content> {
    let mut file = File::open(path).map_err(Error::io(path))?;
    let mut bytes = Vec::new();
    (&file).take(perf::MAGIC.len() as u64).read_to_end(&mut bytes).map_err(Error::io(path))?;
    if bytes.starts_with(counts::MAGIC) {
        return counts::read(path).map(Content::Counts);
    }
    // A recording may be larger than memory.
    let content = if bytes == perf::MAGIC {
        perf::read(file).map(Content::Recording)
    } else {
        file.read_to_end(&mut bytes).map_err(Error::io(path))?;
        parse(&bytes)
    };
    content.map_err(|fault| fault.in_file(path))
}

fn parse(bytes: &[u8]) -> Result<Content, Fault> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let content = match text.trim_ascii_start().split(u8::is_ascii_whitespace).next().unwrap_or_default() {
        _ if bytes.starts_with(hlprof::MAGIC) => Content::Counts(hlprof::read(bytes)?),
        [] => Content::Counts(Profile::default()),
        [b'0'..=b'9'] | b"no_lbr" | b"boltedcollection" => Content::Counts(fdata::read(text)?),
        [b'A'..=b'Z' | b'f' | b'r'] => Content::Addresses(aggregated::read(text)?),
        b"---" | b"header:" | [b'#' | b'%', ..] => Content::Counts(yaml::read(text)?),
        _ => {
            return Err(Fault::new(
                "not a profile: expected .hlcounts, .hlprof, .fdata, YAML, pre-aggregated text or little-endian perf.data",
            ));
        }
    };
    match &content {
        Content::Counts(profile) if profile.is_empty() => Err(Fault::new(EMPTY)),
        Content::Addresses(trace) if trace.weight() == 0 => Err(Fault::new(EMPTY)),
        _ => Ok(content),
    }
}

const EMPTY: &str = "the profile is empty";

/// A format that hotlink writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Hlprof,
    Fdata,
    Yaml,
}

impl Format {
    pub fn by_extension(path: &Path) -> Option<Format> {
        match path.extension()?.to_str()? {
            "hlprof" => Some(Format::Hlprof),
            "fdata" => Some(Format::Fdata),
            "yaml" | "yml" => Some(Format::Yaml),
            _ => None,
        }
    }

    /// The profile must be canonical.
    pub fn write(self, profile: &Profile) -> Result<Vec<u8>> {
        match self {
            Format::Hlprof => hlprof::write(profile),
            Format::Fdata => fdata::write(profile),
            Format::Yaml => yaml::write(profile),
        }
        .map_err(|fault| Error::Options(fault.cause))
    }
}

/// BOLT's formats hold either branches or samples.
fn holds_samples(profile: &Profile) -> Result<bool, Fault> {
    if !profile.samples.is_empty() && !profile.branches.is_empty() {
        return Err(Fault::new(
            "the inputs mix branch counts with plain samples, which only .hlprof can hold",
        ));
    }
    Ok(!profile.samples.is_empty())
}
