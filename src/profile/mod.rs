//! Profiles: one model, and readers and writers around it.

mod annotate;
mod bind;
mod format;
pub mod model;

use std::path::{Path, PathBuf};

pub use annotate::annotate;
pub use bind::{Binding, bind};

use crate::{Error, Result};
use model::Profile;

/// Reads profiles and sums them.
pub fn load(paths: &[PathBuf]) -> Result<Profile> {
    Ok(Profile::sum(paths.iter().map(|path| read(path)).collect::<Result<_>>()?))
}

fn read(path: &Path) -> Result<Profile> {
    let bytes = std::fs::read(path).map_err(Error::io(path))?;
    format::fdata::read(&bytes).map_err(|fault| fault.in_file(path))
}
