//! hotlink: a post-link optimizer that lives inside the linker.

mod capi;
#[doc(hidden)]
pub mod driver;
mod error;
mod layout;
mod options;
mod profile;

use std::path::PathBuf;

pub use error::{Error, Result};
pub use options::{BlockOrder, BuildId, FunctionOrder, HostOptions, Options};

/// A rewritten image, and what the host must pass on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    pub image: Vec<u8>,
    pub warnings: Vec<String>,
    /// The files that were read, for `--dependency-file`.
    pub dependencies: Vec<PathBuf>,
}

/// Rewrites an ELF image that was linked with `-q`.
pub fn rewrite(_image: &[u8], _options: &Options) -> Result<Output> {
    Err(Error::Declined("the rewriter is not built yet".into()))
}
