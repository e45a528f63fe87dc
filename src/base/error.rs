//! Why a rewrite fails. The message is for the person who ran the link.

use std::path::PathBuf;

/// A fault that fails the link.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options are wrong or contradict each other.
    #[error("{0}")]
    Options(String),
    /// The image is malformed, or lacks something that the rewrite needs.
    #[error("{0}")]
    Image(String),
    /// A profile is malformed. `line` is given for text formats.
    #[error("{}{}: {cause}", path.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
    Profile { path: PathBuf, line: Option<usize>, cause: String },
    /// A file cannot be read or written.
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
    /// The output fails `require` or `verify`.
    #[error("{0}")]
    Rejected(String),
    /// The image is sound but hotlink cannot serve it. A linker goes on with its plain output.
    #[error("{0}")]
    Declined(String),
    /// A fault in hotlink itself.
    #[error("internal error: {0}; please report it")]
    Internal(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Error {
        move |source| Error::Io { path: path.into(), source }
    }
}
