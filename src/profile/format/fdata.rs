//! BOLT's `.fdata`: a line per branch, or after a `no_lbr` header a line per sampled address.
//!
//! Every line spells out its function names, so clang's profile is 94 MB for 430,000 branches. The text is
//! parsed in one piece per thread.

use foldhash::HashMap;
use rayon::prelude::*;

use super::text::{Fields, expected, for_each_line, line_end};
use super::{Fault, holds_samples};
use crate::profile::model::{Branch, Function, Location, Profile, Sample};

const LEAST_BYTES_PER_THREAD: usize = 1 << 20;

pub fn read(text: &[u8]) -> Result<Profile, Fault> {
    let Header { body, sampled, traits } = read_header(text);
    let piece_size = (text.len() / rayon::current_num_threads()).max(LEAST_BYTES_PER_THREAD);
    let mut pieces = Vec::new();
    let mut start = body;
    while start < text.len() {
        let end = line_end(text, text.len().min(start + piece_size));
        pieces.push(start..end);
        start = end;
    }
    let parts: Vec<Result<Profile, Fault>> = pieces
        .into_par_iter()
        .map(|piece| {
            let mut parser = Parser { sampled, ..Parser::default() };
            for_each_line(text, piece, |fields| parser.line(fields)).map(|()| parser.profile)
        })
        .collect();
    Ok(Profile::sum(parts.into_iter().chain([Ok(traits)]).collect::<Result<_, _>>()?))
}

#[derive(Default)]
struct Header {
    /// Where the records start.
    body: usize,
    sampled: bool,
    /// A profile without counts that holds the rest.
    traits: Profile,
}

/// BOLT's tools disagree on the order of the two header lines, so either is taken.
fn read_header(text: &[u8]) -> Header {
    let mut header = Header::default();
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        match words.next() {
            Some(b"no_lbr") => {
                header.sampled = true;
                header.traits.events.extend(words.map(|event| String::from_utf8_lossy(event).into()));
            }
            Some(b"boltedcollection") => header.traits.coarse_sources = true,
            Some(_) => break,
            None => {}
        }
        header.body += line.len();
    }
    header
}

#[derive(Default)]
struct Parser<'a> {
    sampled: bool,
    profile: Profile,
    /// Function numbers by escaped name.
    numbers: HashMap<&'a [u8], u32>,
}

impl<'a> Parser<'a> {
    fn line(&mut self, fields: &mut Fields<'a>) -> Result<(), String> {
        let kind = fields.word("a location")?;
        if let b"3" | b"4" | b"5" = kind {
            // A memory access, which has no bearing on the layout of code.
            fields.skip_rest();
            return Ok(());
        }
        let from = self.location(kind, fields)?;
        if self.sampled {
            self.profile.samples.push(Sample { at: from, count: fields.count("a sample count")? });
        } else {
            let to = self.location(fields.word("the branch's target")?, fields)?;
            let mispredicted = fields.count("a misprediction count")?;
            self.profile.branches.push(Branch {
                from,
                to,
                mispredicted,
                count: fields.count("a branch count")?,
            });
        }
        Ok(())
    }

    fn location(&mut self, kind: &[u8], fields: &mut Fields<'a>) -> Result<Location, String> {
        if !matches!(kind, b"0" | b"1" | b"2") {
            return Err(expected("a location's kind (0, 1 or 2)", kind));
        }
        let name = fields.word("a function name")?;
        if kind == b"0" {
            return fields.hex::<u64>("a hexadecimal address").map(|_| Location::OUTSIDE);
        }
        let functions = &mut self.profile.functions;
        let function = *self.numbers.entry(name).or_insert_with(|| {
            functions.push(Function { name: unescaped(name), shape: None });
            functions.len() as u32 - 1
        });
        Ok(Location { function, offset: fields.hex("a hexadecimal offset below 4 GiB")? })
    }
}

fn unescaped(name: &[u8]) -> Box<[u8]> {
    let mut protected = false;
    let is_kept = |&byte: &u8| {
        protected = byte == b'\\' && !protected;
        !protected
    };
    name.iter().copied().filter(is_kept).collect()
}

pub fn write(profile: &Profile) -> Result<Vec<u8>, Fault> {
    let mut text = Vec::new();
    if holds_samples(profile)? {
        let events = profile.events.iter().flat_map(|event| [" ", event]);
        text.extend(format!("no_lbr{}\n", String::from_iter(events)).bytes());
    } else if profile.coarse_sources {
        text.extend(b"boltedcollection\n");
    }
    let names: Vec<Vec<u8>> = profile.functions.iter().map(|function| escaped(&function.name)).collect();
    let put = |text: &mut Vec<u8>, location: Location| match names.get(location.function as usize) {
        Some(name) => text.extend([b"1 ", &name[..], format!(" {:x} ", location.offset).as_bytes()].concat()),
        None => text.extend(b"0 [unknown] 0 "),
    };
    for branch in &profile.branches {
        put(&mut text, branch.from);
        put(&mut text, branch.to);
        text.extend(format!("{} {}\n", signed(branch.mispredicted), signed(branch.count)).bytes());
    }
    for sample in &profile.samples {
        put(&mut text, sample.at);
        text.extend(format!("{}\n", signed(sample.count)).bytes());
    }
    Ok(text)
}

/// BOLT reads counts as signed numbers.
fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

fn escaped(name: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(name.len());
    for &byte in name {
        if let b' ' | b'\t' | b'\\' = byte {
            escaped.push(b'\\');
        }
        // Nothing can protect a line break.
        escaped.push(if byte == b'\n' { b'?' } else { byte });
    }
    escaped
}
