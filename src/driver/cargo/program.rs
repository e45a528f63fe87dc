//! A file that Cargo has linked, and putting a rewritten one in its place.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::images::Image;
use crate::Options;
use crate::driver::library::{Job, Scope};
use crate::driver::{files, rewrite};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub enum Kind {
    /// A binary or a cdylib.
    Product,
    Example,
    /// Or a benchmark. Cargo has no second copy of these, so they are never replaced.
    Test,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Program {
    pub file: PathBuf,
    pub package: String,
    pub kind: Kind,
}

impl Program {
    /// Where its rewritten form goes. Any other file than a test is a link to Cargo's own, which stays as it is.
    pub fn destination(&self) -> PathBuf {
        let mut path = self.file.clone();
        if self.kind == Kind::Test {
            path.as_mut_os_string().push("-instrumented");
        }
        path
    }

    pub fn rewrite(&self, image: Image, options: Options, scope: Scope) -> Result<()> {
        let destination = self.destination();
        let options = rewrite::with_files(&Options { host: image.host, ..options }, &self.file, &destination);
        let job = Job::new(options, scope);
        job.check(&[&destination], &[&image.path])?;
        let input = files::map(&image.path)?;
        let rewritten = rewrite::run_job(&self.file, &input, &job)?;
        rewrite::save(&self.file, &destination, &rewritten)
    }
}

/// A line in the style of Cargo's own.
pub fn status(verb: &str, subject: impl std::fmt::Display) {
    eprintln!("{verb:>12} {subject}");
}
