//! Which counts are for which program.
//!
//! Rust programs hold much the same library code, so their counts are hard to tell apart. Here that is not needed:
//! a program counts into `NAME.BUILD.OPTIONS.hlcounts`. Tests count into a folder for their package, because their
//! counts are meant for other programs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::images::Image;
use super::program::{Kind, Program};
use crate::Options;
use crate::profile::counts::{EXTENSION, files_for};

#[derive(Deserialize, Serialize)]
pub struct Counts(pub PathBuf);

impl Counts {
    /// Has `program` count into this folder. `words` are the user's options, which can change its counters.
    pub fn direct(&self, options: &mut Options, words: &[OsString], program: &Program, image: &Image) {
        let variant = xxh3_64(words.join(" ".as_ref()).as_encoded_bytes());
        let is_test = program.kind == Kind::Test;
        options.instrument = Some(if is_test { self.of_tests(&program.package) } else { self.0.clone() });
        options.instrument_file_name =
            Some(format!("{}.{}.{variant:x}.{EXTENSION}", name(program), image.build).into());
    }

    /// The counts of this very build of `program`, or else of its earlier ones, and those of the tests of `packages`.
    pub fn find<'a>(
        &self,
        program: &Program,
        image: &Image,
        packages: impl Iterator<Item = &'a str>,
    ) -> Vec<PathBuf> {
        let mut own = files_in(&self.0);
        let part = |path: &Path, from_end: usize| {
            path.file_name()?.to_str()?.rsplitn(4, '.').nth(from_end).map(String::from)
        };
        own.retain(|path| part(path, 3) == Some(name(program)));
        let is_current = |path: &PathBuf| part(path, 2).as_ref() == Some(&image.build);
        if own.iter().any(is_current) {
            own.retain(is_current);
        }
        own.into_iter().chain(packages.flat_map(|package| files_in(&self.of_tests(package)))).collect()
    }

    fn of_tests(&self, package: &str) -> PathBuf {
        self.0.join("tests").join(package)
    }
}

/// An example may have the name of a binary.
fn name(program: &Program) -> String {
    let prefix = if program.kind == Kind::Example { "example." } else { "" };
    format!("{prefix}{}", program.file.file_name().unwrap_or_default().display())
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    files_for(folder, None).unwrap_or_default()
}
