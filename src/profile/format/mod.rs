//! The file formats of profiles.

pub mod fdata;
mod text;

use std::path::Path;

use crate::Error;

/// What is wrong with a profile's content.
#[derive(Debug, PartialEq, Eq)]
pub struct Fault {
    line: Option<usize>,
    cause: String,
}

impl Fault {
    pub fn new(cause: impl ToString) -> Fault {
        Fault { line: None, cause: cause.to_string() }
    }

    pub fn in_file(self, path: &Path) -> Error {
        Error::Profile { path: path.into(), line: self.line, cause: self.cause }
    }
}
