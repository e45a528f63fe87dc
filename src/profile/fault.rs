//! What is wrong with a profile.

use std::path::Path;

use crate::Error;

pub fn fault(path: &Path, cause: impl ToString) -> Error {
    Fault::new(cause).in_file(path)
}

/// One that was found where the file's name is not known.
#[derive(Debug, PartialEq, Eq)]
pub struct Fault {
    pub line: Option<usize>,
    pub cause: String,
}

impl Fault {
    pub fn new(cause: impl ToString) -> Fault {
        Fault { line: None, cause: cause.to_string() }
    }

    pub fn in_file(self, path: &Path) -> Error {
        Error::Profile { path: path.into(), line: self.line, cause: self.cause }
    }
}
