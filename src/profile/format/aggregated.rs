//! BOLT's pre-aggregated text: branches, straight runs and samples by link-time address.

use super::text::{Fields, expected, for_each_line, hex};
use crate::profile::fault::Fault;
use crate::profile::model::trace::{ELSEWHERE, Trace};

pub fn read(text: &[u8]) -> Result<Trace, Fault> {
    let mut trace = Trace::default();
    for_each_line(text, 0..text.len(), |fields| read_record(fields, &mut trace))?;
    Ok(trace)
}

fn read_record(fields: &mut Fields, trace: &mut Trace) -> Result<(), String> {
    match fields.word("a record")? {
        b"E" => {
            trace.events.insert(String::from_utf8_lossy(fields.word("an event")?).into());
        }
        b"S" => trace.add_sample(address(fields)?, fields.count("a count")?),
        b"B" => {
            let (from, to, count) = (address(fields)?, address(fields)?, fields.count("a count")?);
            trace.add_branch(from, to, count, fields.count("a misprediction count")?);
        }
        kind @ (b"F" | b"f" | b"r") => {
            let (first, last, count) = (address(fields)?, address(fields)?, fields.count("a count")?);
            trace.add_run(first, last, count);
            if kind == b"r" {
                trace.add_branch(ELSEWHERE, first, count, 0);
            }
        }
        b"T" | b"R" => {
            let (from, to, last) = (address(fields)?, address(fields)?, address(fields)?);
            let count = fields.count("a count")?;
            let mispredicted = if fields.is_empty() { 0 } else { fields.count("a misprediction count")? };
            trace.add_branch(from, to, count, mispredicted);
            trace.add_run(to, last, count);
        }
        other => return Err(expected("a record (B, F, f, r, T, R, S or E)", other)),
    }
    Ok(())
}

/// An address, which may follow a build ID and a colon. `X:` and the small negative numbers mean elsewhere.
fn address(fields: &mut Fields) -> Result<u64, String> {
    let word = fields.word("an address")?;
    if word.starts_with(b"X:") || matches!(word, b"-1" | b"-2" | b"-3") {
        return Ok(ELSEWHERE);
    }
    word.rsplit(|&byte| byte == b':')
        .next()
        .and_then(hex)
        .ok_or_else(|| expected("a hexadecimal address", word))
}
