//! Checks a rewrite from the two images alone. It shares no decoder or analysis with the rewriter.
//!
//! The unit of proof is a [`Claim`]: the new image, run from one address, does what the old one does from
//! another. Whatever is still in place must be unchanged apart from its references to code, and each of those
//! is a claim. A claim is settled by walking both codes in step, which raises more claims at calls and
//! pointers, until none is open. A reference that still leads into a vacated body fails like any other.

mod data;
mod fault;
mod frames;
mod image;
mod isa;
mod liveness;
mod lsda;
mod references;
mod sweep;
mod tables;
mod units;
mod walk;

use std::fmt;
use std::ops::Range;
use std::sync::Mutex;

use foldhash::HashMap;
use object::elf;
use rayon::prelude::*;

use crate::{Error, Result};
use fault::Fault;
use frames::Frames;
use image::Image;
use isa::{Decoder, Insn};
use sweep::Survey;
use units::Units;
use walk::Walk;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Both<T> {
    old: T,
    new: T,
}

/// That the code at two addresses does the same.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    at: Both<u64>,
    is_indirect: bool,
    /// The instruction or word that leads there.
    from: Both<u64>,
}

/// An address that an instruction or a word holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pointer {
    value: Both<u64>,
    site: Both<u64>,
}

/// What a check leaves for others to settle.
#[derive(Default)]
struct Findings {
    claims: Vec<Claim>,
    /// Those that point to code.
    pointers: Vec<Pointer>,
    summary: Summary,
}

/// How much was checked, and how much could not be.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    functions: usize,
    instructions: usize,
    references: usize,
    /// Moved instructions that capstone does not know, which were compared as bytes.
    undecoded: usize,
    /// Scratch registers, halves of addresses and unwind rules that could be neither confirmed nor refuted.
    undecided: usize,
}

struct Subject<'a> {
    images: Both<&'a Image<'a>>,
    frames: Both<&'a Frames<'a>>,
    units: Units<'a>,
    /// The sections that have a new address.
    relocated: Vec<Both<Range<u64>>>,
    /// Absent if the output has no code of hotlink's own that runs at start-up.
    runtime_data: Option<Range<u64>>,
    new_decoder: isa::NewDecoder,
}

/// Fails with [`Error::Rejected`] unless `after` behaves as `before`, the `-q` image that it was made from.
pub fn verify(before: &[u8], after: &[u8]) -> Result<Summary> {
    let malformed =
        |which: &str, cause: &dyn fmt::Display| Error::Image(format!("the {which} is malformed: {cause}"));
    let old = Image::parse(before).map_err(|cause| malformed("input", &cause))?;
    let new = Image::parse(after).map_err(|cause| malformed("output", &cause))?;
    let new_decoder = isa::for_machine(old.machine()).filter(|_| old.has_relocations());
    let new_decoder = new_decoder.ok_or_else(|| {
        Error::Image("the input must be for x86-64, AArch64 or RISC-V, and be linked with -Wl,-q".into())
    })?;
    let (old_frames, new_frames) = rayon::join(|| Frames::parse(&old), || Frames::parse(&new));
    let old_frames = old_frames.map_err(|cause| malformed("input's .eh_frame", &cause))?;
    let new_frames =
        new_frames.map_err(|cause| Error::Rejected(format!("verification failed: .eh_frame: {cause}")))?;
    let images = Both { old: &old, new: &new };
    let subject = Subject {
        images,
        frames: Both { old: &old_frames, new: &new_frames },
        units: Units::find(&old, &old_frames),
        relocated: data::relocated_sections(images),
        runtime_data: data::runtime_data(images),
        new_decoder,
    };
    subject.check().map_err(|fault| Error::Rejected(fault.explain(&subject)))
}

impl Subject<'_> {
    fn check(&self) -> Result<Summary, Fault> {
        data::check_segments(self)?;
        let mut found = Findings::default();
        let survey = Survey::new(self, &mut found)?;
        let tables = tables::check_relative(self, &survey, &mut found);
        let changed_objects = data::check(self, &survey, tables, &mut found)?;

        let (mut walks, mut pointers) = (HashMap::<usize, Walk>::default(), Vec::new());
        while !found.claims.is_empty() || !found.pointers.is_empty() {
            pointers.extend(found.pointers.iter().filter(|pointer| self.is_function(pointer.value.old)));
            for (group, claim) in survey.open_claims(self, &mut found) {
                walks.entry(group).or_insert_with(|| Walk::new(&survey, group)).add(claim);
            }
            let busy: Vec<_> = walks.values_mut().filter(|walk| walk.is_busy()).collect();
            let outcomes =
                self.each(busy, |decoder, walk| walk.run(self, &survey, &changed_objects, decoder));
            Fault::first(outcomes)?.into_iter().for_each(|more| found.absorb(more));
        }

        let undecided = Fault::first(walks.values().map(|walk| walk.finish(self)).collect())?;
        let explained: Vec<_> = walks.values().flat_map(Walk::label_tables).collect();
        if let Some(object) = changed_objects.iter().find(|object| !explained.contains(&object.start)) {
            return Err(Fault::at(Both::same(object.start), data::CHANGED));
        }
        self.check_identity(pointers)?;
        let undecided = found.summary.undecided + undecided.iter().sum::<usize>();
        Ok(Summary { functions: walks.len(), undecided, ..found.summary })
    }

    /// Pointers to one function were equal, and must still be.
    fn check_identity(&self, mut pointers: Vec<Pointer>) -> Result<(), Fault> {
        pointers.par_sort_unstable();
        pointers.dedup_by_key(|pointer| pointer.value);
        // The loader is sent through an instrumented program's start-up code.
        let is_for_loader = |pointer: &Pointer| {
            let kind = self.images.old.section_at(pointer.site.old).map(|section| section.kind);
            pointer.site == pointer.value
                || matches!(kind, Some(elf::SHT_INIT_ARRAY | elf::SHT_RELA | elf::SHT_DYNAMIC))
        };
        for same in pointers.chunk_by(|one, other| one.value.old == other.value.old) {
            let has_hook = self.runtime_data.is_some() && same.iter().any(is_for_loader);
            if same.len() > 1 + usize::from(has_hook) {
                return Err(Fault::at(same[0].value, "the function has two addresses").from(same[0].site));
            }
        }
        Ok(())
    }

    fn decode_new(&self, decoder: &mut dyn Decoder, address: u64) -> Insn {
        let insn = decoder.decode(self.images.new, address);
        let (image, Some(counters)) = (self.images.new, &self.runtime_data) else { return insn };
        let probe = isa::probe::at(decoder, image, counters, &insn);
        probe.or_else(|| isa::probe::thunk_at(decoder, image, counters, &insn)).unwrap_or(insn)
    }

    fn is_function(&self, address: u64) -> bool {
        !self.units.is_cold_fragment(address)
    }

    /// Maps in parallel. Each thread keeps one decoder, which gets faster with use and cannot change threads.
    fn each<T: Send, U: Send>(&self, items: Vec<T>, job: impl Fn(&mut dyn Decoder, T) -> U + Sync) -> Vec<U> {
        let workers = rayon::current_num_threads().min(items.len().div_ceil(16));
        let queue = Mutex::new(items.into_iter().enumerate());
        let work = |_| {
            let mut decoder = (self.new_decoder)();
            let items = std::iter::from_fn(|| queue.lock().ok()?.next());
            items.map(|(index, item)| (index, job(&mut *decoder, item))).collect::<Vec<_>>()
        };
        let mut results: Vec<_> = (0..workers).into_par_iter().flat_map_iter(work).collect();
        results.sort_by_key(|&(index, _)| index);
        results.into_iter().map(|(_, result)| result).collect()
    }
}

impl<T: Copy> Both<T> {
    fn same(value: T) -> Self {
        Both { old: value, new: value }
    }
}

impl<T> Both<T> {
    fn map<U>(self, mut change: impl FnMut(T) -> U) -> Both<U> {
        Both { old: change(self.old), new: change(self.new) }
    }

    fn differ(&self) -> bool
    where
        T: PartialEq,
    {
        self.old != self.new
    }
}

impl Findings {
    fn absorb(&mut self, other: Findings) {
        self.claims.extend(other.claims);
        self.pointers.extend(other.pointers);
        let (total, more) = (&mut self.summary, other.summary);
        total.instructions += more.instructions;
        total.references += more.references;
        total.undecoded += more.undecoded;
        total.undecided += more.undecided;
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Summary { functions, instructions, references, undecoded, undecided } = self;
        write!(
            formatter,
            "{functions} functions, {instructions} instructions and {references} changed references agree; \
             {undecoded} instructions were not decoded and {undecided} checks were undecided"
        )
    }
}
