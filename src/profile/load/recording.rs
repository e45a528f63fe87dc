//! Picks the right binary out of a recording, which has seen every program and library that ran.

use std::path::Path;

use foldhash::HashSet;

use super::binary::{Binary, BinaryFile};
use super::copies::{self, ElfFile, hex, is_same_id};
use super::mappings::CodeSegments;
use crate::arch;
use crate::base::map_file;
use crate::elf::Image;
use crate::profile::format::Recorded;
use crate::profile::model::identity::{keeps_most, mains};
use crate::profile::model::names::{LEAST_AGREEMENT, Names, Stems, stem};
use crate::profile::model::sketch::Sketch;
use crate::profile::model::trace::Trace;

pub const ADVICE: &str = "name the binary that was profiled, or its debug file, with profiled-binary (--binary to `hotlink profile`)";

/// The program that a profile is wanted for.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub image: &'a Image<'a>,
    pub names: &'a Names<'a>,
    pub input: Option<&'a Path>,
    pub output: Option<&'a Path>,
    /// Whether the link is declined if the recording is about another program.
    pub is_optional: bool,
}

/// How like the wanted program a recorded file is. Earlier fields count more.
#[derive(PartialEq, PartialOrd)]
struct Rank {
    has_name: bool,
    has_like_main: bool,
    agreement: f64,
}

pub enum Unusable {
    /// It is sound, but the wanted program did not run.
    OtherProgram(String),
    /// Nobody can tell what its samples mean.
    Unreadable(String),
}

/// Finds a file that ran by its build ID: where the recording saw it, or else beside the files in `near`.
pub fn open(recorded: &Recorded, near: &[&Path]) -> Result<BinaryFile, String> {
    let near = [&[&*recorded.path], near].concat();
    let in_place = ElfFile::open(&recorded.path).map_err(|error| error.to_string());
    let file = match &recorded.build_id {
        None => in_place,
        Some(id) => in_place
            .and_then(|file| match file.has_build_id(id) {
                true => Ok(file),
                false => Err(format!("{} was sampled with build ID {}", file.identity(), hex(id))),
            })
            .or_else(|cause| copies::with_build_id(id, &near).next().ok_or(cause)),
    };
    let file = file.map_err(|cause| format!("{cause}; {ADVICE}"))?;
    BinaryFile::complete(file, &near).map_err(|error| error.to_string())
}

/// What a recording holds about a binary, by link-time address. Files are told by build ID; one that was recorded
/// without is told by its name, or else by where its code lies.
pub fn trace_of(
    binary: &Binary,
    recording: &[Recorded],
    is_rewritten: bool,
) -> Result<Option<Trace>, String> {
    let segments = CodeSegments::of(&binary.image);
    let anonymous = || recording.iter().filter(|file| file.build_id.is_none());
    let mut files: Vec<&Recorded> = recording.iter().filter(|file| is_copy_of(file, &binary.image)).collect();
    files.extend(anonymous().filter(|file| file.path.file_name() == binary.path.file_name()));
    if files.is_empty() {
        files.extend(anonymous().find(|file| segments.were_mapped_in(file)));
    }
    let mut trace = None;
    for file in files {
        let through_own_file = || {
            let ran =
                ElfFile::open(&file.path).ok().filter(|ran| ran.build_id() == binary.image.build_id())?;
            CodeSegments::of(&Image::parse(&map_file(&ran.path).ok()?).ok()?).place(file, true)
        };
        // A linker leaves no gap between segments that `strip` could close, but a rewrite does.
        let placed = through_own_file().or_else(|| segments.place(file, !is_rewritten)).ok_or_else(|| {
            let (ran, copy) = (file.path.display(), binary.path.display());
            format!("{copy} is not laid out as {ran} was when it ran; put the very file that ran back at that path")
        })?;
        trace.get_or_insert_with(Trace::default).absorb(&placed, |address| address);
    }
    Ok(trace)
}

pub fn is_copy_of(recorded: &Recorded, image: &Image) -> bool {
    recorded.build_id.as_deref().zip(image.build_id()).is_some_and(|(one, other)| is_same_id(one, other))
}

pub fn is_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with(".so") || name.contains(".so.")
}

impl Wanted<'_> {
    /// The recorded file that is most like this program.
    pub fn choose(&self, recording: &[Recorded], near: &[&Path]) -> Result<BinaryFile, Unusable> {
        let has_run_itself = recording.iter().any(|file| is_copy_of(file, self.image));
        let ours = (self.names.stems(), Stems::of_sizes(self.names));
        let mut best: Option<(Rank, BinaryFile)> = None;
        let (mut failures, mut stripped) = (Vec::new(), Vec::new());
        for recorded in recording.iter().filter(|file| !has_run_itself || is_copy_of(file, self.image)) {
            let opened = open(recorded, near).and_then(|file| {
                let rank = self.rank(recorded, &file.parse().map_err(|error| error.to_string())?, &ours);
                Ok((rank, file))
            });
            match opened {
                Ok((Some(rank), file)) if best.as_ref().is_none_or(|(best, _)| rank > *best) => {
                    best = Some((rank, file))
                }
                Ok((None, file)) if !file.has_symbols() => stripped.push(recorded),
                Ok(_) => {}
                Err(cause) => failures.push((recorded, cause)),
            }
        }

        // A file that could not be read may well be the program, if it has its name or was the busiest.
        let busiest = recording.iter().find(|file| !is_library(&file.path)).unwrap_or(&recording[0]);
        let is_suspect = |file: &Recorded| std::ptr::eq(file, busiest) || self.has_name_of(file);
        let failure = failures.iter().find(|(file, _)| has_run_itself || is_suspect(file));
        let takes_any = !self.is_optional && failure.is_none();
        if let Some((_, file)) = best.filter(|(rank, _)| takes_any || rank.has_name || rank.has_like_main) {
            return Ok(file);
        }
        if let Some((_, cause)) = failure {
            return Err(Unusable::Unreadable(cause.clone()));
        }

        let mut cause = format!("found no samples of this program; most are in {}", busiest.path.display());
        if let Some(file) = stripped.iter().find(|file| is_suspect(file)) {
            cause += &format!("; {} is stripped, and its debug file was not found", file.path.display());
        }
        if self.is_optional && !recording.iter().any(|file| self.has_name_of(file)) {
            return Err(Unusable::OtherProgram(cause));
        }
        let otherwise = || format!("if it did run, {ADVICE}");
        let advice = failures.into_iter().next().map_or_else(otherwise, |(_, cause)| cause);
        Err(Unusable::Unreadable(format!("{cause}; {advice}")))
    }

    fn has_name_of(&self, recorded: &Recorded) -> bool {
        self.output.is_some_and(|output| output.file_name() == recorded.path.file_name())
    }

    /// `None` for a file that has too little in common with this one. `ours` are its stems by name and by size.
    fn rank(&self, recorded: &Recorded, binary: &Binary, ours: &(Stems, Stems)) -> Option<Rank> {
        let agreement = match is_copy_of(recorded, self.image) {
            true => 1.0,
            false => {
                binary.names.stems().agreement(&ours.0).max(Stems::of_sizes(&binary.names).agreement(&ours.1))
            }
        };
        (agreement > LEAST_AGREEMENT).then(|| Rank {
            has_name: self.has_name_of(recorded),
            has_like_main: !self.has_other_main_than(binary),
            agreement,
        })
    }

    fn has_other_main_than(&self, binary: &Binary) -> bool {
        let Ok(arch) = arch::for_image(self.image) else { return false };
        let mains_in = |names: &Names| -> Vec<usize> {
            let found = mains(names.routines.iter().map(|routine| routine.name).zip(0..));
            found.into_iter().map(|(_, routine)| routine).collect()
        };
        let is_like = |old: usize, new: usize| {
            let stem_in = |names: &Names, routine: usize| stem(names.routines[routine].name).into_owned();
            let range = &self.names.routines[new].range;
            let main = Sketch::new(&*arch, self.image.bytes_in(range.clone()), range.start, []);
            let calls = main.insns.iter().filter(|insn| insn.is_direct());
            let callees: HashSet<_> = calls
                .filter_map(|call| Some(stem_in(self.names, self.names.routine_at(call.target)?)))
                .collect();
            let old_main = binary.sketch(old, []);
            let old_calls =
                old_main.insns.iter().filter(|insn| insn.is_direct() && !old_main.is_local_jump(insn));
            let old_callees: HashSet<_> =
                old_calls.filter_map(|call| Some(stem_in(&binary.names, binary.callee_of(call)?))).collect();
            stem_in(&binary.names, old) == stem_in(self.names, new)
                && keeps_most(&Vec::from_iter(old_callees), |callee| callees.contains(callee))
        };
        let (old, new) = (mains_in(&binary.names), mains_in(self.names));
        !old.is_empty() && !new.is_empty() && !old.iter().any(|&old| new.iter().any(|&new| is_like(old, new)))
    }
}
