//! The binary that a profile was taken on: finding it, and making sure that it is the right one.

use std::fs::File;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use object::elf;
use rayon::prelude::*;

use super::bat::Translation;
use super::format::Recorded;
use super::model::{Function, Profile};
use super::names::Names;
use super::sketch::Sketch;
use super::trace::{ELSEWHERE, Trace};
use crate::arch::{self, Arch};
use crate::elf::{Image, Segment};
use crate::{Error, Result};

/// `perf` keeps this much of a build ID.
const RECORDED_ID_SIZE: usize = 20;
const PAGE_SIZES: [u64; 3] = [1 << 12, 1 << 14, 1 << 16];

/// A binary's bytes, which a [`Binary`] borrows.
pub struct BinaryFile {
    pub path: PathBuf,
    bytes: Mmap,
}

pub struct Binary<'a> {
    pub path: &'a Path,
    pub image: Image<'a>,
    pub arch: Box<dyn Arch>,
    pub names: Names<'a>,
    /// Empty unless the binary was rewritten.
    pub translation: Translation,
}

impl BinaryFile {
    pub fn open(path: &Path) -> Result<BinaryFile> {
        // A recording may name a device, and opening one of those can block or have effects.
        if !path.metadata().map_err(Error::io(path))?.is_file() {
            return Err(fault(path, "not a regular file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        // SAFETY: as for the linker's own inputs, we rely on the file staying unchanged during the link.
        let bytes = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
        Ok(BinaryFile { path: path.into(), bytes })
    }

    pub fn parse(&self) -> Result<Binary<'_>> {
        let path = &self.path;
        let image = Image::parse(&self.bytes).map_err(|error| fault(path, error))?;
        let arch = arch::for_image(&image).map_err(|error| fault(path, error))?;
        let names = Names::of(&image);
        if names.routines.is_empty() {
            return Err(fault(
                path,
                "it is stripped or holds only debug information, and the copy with both code and symbols is needed",
            ));
        }
        let translation = Translation::of(&image).map_err(|cause| fault(path, cause))?;
        Ok(Binary { path, image, arch, names, translation })
    }
}

pub fn fault(path: &Path, cause: impl ToString) -> Error {
    Error::Profile { path: path.into(), line: None, cause: cause.to_string() }
}

impl Binary<'_> {
    pub fn sketch(&self, routine: usize, hidden_starts: impl IntoIterator<Item = u64>) -> Sketch {
        let range = self.names.routines[routine].range.clone();
        Sketch::new(&*self.arch, self.image.bytes_in(range.clone()), range.start, hidden_starts)
    }

    /// Gives block hashes to the functions that lack them, which lets the profile outlive this binary.
    pub fn add_shapes(&self, mut profile: Profile) -> Profile {
        let shape_of = |(number, function): (usize, &Function)| {
            let address = self.names.find(&function.name).filter(|_| function.shape.is_none())?;
            let routine = self
                .names
                .routine_at(address)
                .filter(|&at| self.names.routines[at].range.start == address)?;
            let jumps = profile.branches_from(number as u32).iter().filter(|branch| branch.is_local());
            Some(match self.translation.part_in(&self.names.routines[routine].range) {
                Some(part) => part.shape().clone(),
                None => self.sketch(routine, jumps.map(|jump| address + u64::from(jump.to.offset))).shape,
            })
        };
        let shapes: Vec<_> = profile.functions.par_iter().enumerate().map(shape_of).collect();
        for (function, shape) in profile.functions.iter_mut().zip(shapes) {
            function.shape = function.shape.take().or(shape);
        }
        Profile::sum(vec![profile])
    }

    /// What a recording holds about this binary, by link-time address. Files are told by build ID; one that
    /// was recorded without is told by its name, or else by the size of its code.
    pub fn trace_in(&self, recording: &[Recorded]) -> Option<Trace> {
        let has_this_id = |file: &&Recorded| file.build_id.as_ref().is_some_and(|id| self.has_build_id(id));
        let anonymous = || recording.iter().filter(|file| file.build_id.is_none());
        let mut files: Vec<&Recorded> = recording.iter().filter(has_this_id).collect();
        files.extend(anonymous().filter(|file| file.path.file_name() == self.path.file_name()));
        if files.is_empty() {
            files.push(anonymous().find(|file| self.has_code_mapping(file.mapped))?);
        }
        let mut trace = Trace::default();
        for file in files {
            trace.absorb(&file.trace, |offset| self.address_of(offset));
        }
        Some(trace)
    }

    pub fn has_build_id(&self, recorded: &[u8]) -> bool {
        let padded =
            |id: &[u8]| -> [u8; RECORDED_ID_SIZE] { std::array::from_fn(|at| *id.get(at).unwrap_or(&0)) };
        self.image.build_id().is_some_and(|id| padded(id) == padded(recorded))
    }

    fn has_code_mapping(&self, (offset, length): (u64, u64)) -> bool {
        self.code_segments().map(Segment::file_range).any(|range| {
            let pages = |size: u64| (range.start / size * size, range.end.next_multiple_of(size));
            PAGE_SIZES.map(pages).contains(&(offset, offset.saturating_add(length)))
        })
    }

    /// Segments may share a page of the file, so only those that hold code count.
    fn address_of(&self, offset: u64) -> u64 {
        let segment = self.code_segments().find(|segment| segment.file_range().contains(&offset));
        segment.map_or(ELSEWHERE, |segment| segment.address + (offset - segment.offset))
    }

    fn code_segments(&self) -> impl Iterator<Item = &Segment> {
        self.image.loads().filter(|segment| segment.has(elf::PF_X))
    }
}
