//! Checks a rewrite from the two images alone. It shares no decoder or analysis with the rewriter.
//!
//! The unit of proof is a claim: the new image, run from one address, does what the old one does from another.
//! Whatever is still in place must be unchanged apart from its references to code, and each of those is a
//! claim. A claim is settled by walking both codes in step, which raises more claims at calls and pointers,
//! until none is open. A reference that still leads into a vacated body fails like any other.
//!
//! A program can also look at its code: it compares addresses, and reads what follows a call. Those checks come
//! last, when the walks have found every pointer and every call.

mod both;
mod callers;
mod claim;
mod constructors;
mod data;
mod explain;
mod identity;
mod isa;
mod liveness;
mod mismatch;
mod operands;
mod peek;
mod read;
mod returns;
mod rewrite;
mod runtime;
mod segments;
mod summary;
mod survey;
mod tables;
mod unwinding;
mod walk;
mod ways_in;

use std::fmt::Display;

pub use summary::Summary;

use crate::base::error::{Error, Result};
use both::Both;
use claim::Obligations;
use mismatch::Mismatch;
use read::{EhFrameBytes, ElfFile, Frames, StackTraceTable};
use rewrite::Rewrite;
use survey::Survey;

/// Fails with [`Error::Rejected`] unless `after` behaves as `before`, the image that it was made from.
pub fn verify(before: &[u8], after: &[u8]) -> Result<Summary> {
    let malformed =
        |which: &str, cause: &dyn Display| Error::Image(format!("the {which} is malformed: {cause}"));
    let rejected = |cause: &dyn Display| Error::Rejected(format!("verification failed: {cause}"));
    let mut old = ElfFile::parse(before).map_err(|cause| malformed("input", &cause))?;
    let new = ElfFile::parse(after).map_err(|cause| malformed("output", &cause))?;
    old.cut_off_room();
    if !new.keeps_old_code() {
        old.read_relocations().map_err(|cause| malformed("input", &cause))?;
    }
    let new_decoder = isa::for_machine(old.machine())
        .ok_or_else(|| Error::Image("the input must be for x86-64, AArch64 or RISC-V".into()))?;

    let images = Both { old: &old, new: &new };
    let eh_frame = images.map(EhFrameBytes::of);
    let (old_frames, new_frames) =
        rayon::join(|| Frames::parse(&old, &eh_frame.old), || Frames::parse(&new, &eh_frame.new));
    let frames = Both {
        old: &old_frames.map_err(|cause| malformed("input's .eh_frame", &cause))?,
        new: &new_frames.map_err(|cause| rejected(&format!(".eh_frame: {cause}")))?,
    };
    // A table that could not be read before tells a profiler nothing, and need not do so now.
    let (old_traces, new_traces) = match images.map(StackTraceTable::parse) {
        Both { old: Some(old), new } => (old, new.ok_or_else(|| rejected(&".sframe is malformed"))?),
        Both { old: None, .. } => Default::default(),
    };
    let rewrite = Rewrite::new(images, frames, Both { old: &old_traces, new: &new_traces }, new_decoder);
    check(&rewrite).map_err(|mismatch| Error::Rejected(explain::explain(mismatch, &rewrite)))
}

fn check(rewrite: &Rewrite) -> Result<Summary, Mismatch> {
    let mut found = Obligations::default();
    segments::check(rewrite)?;
    found.summary.undecided += constructors::check(rewrite)?;
    let survey = Survey::new(rewrite, &mut found)?;
    unwinding::check_code_in_place(rewrite, &survey)?;
    let jump_tables = tables::check_relative(rewrite, &survey, &mut found);
    let data = data::check(rewrite, jump_tables, &mut found)?;
    ways_in::claim_all(rewrite, &survey, &data, &mut found);

    let pointers = walk::settle(rewrite, &survey, &data, &mut found)?;
    identity::check(rewrite, &pointers, &found.passages)?;
    found.summary.undecided += returns::check_named(rewrite, &survey, &data, &pointers, &found.calls)?;
    found.summary.undecided += returns::check_bytes_after(rewrite, &found.calls)?;
    Ok(found.summary)
}
