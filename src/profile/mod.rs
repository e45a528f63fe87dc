//! Profiles: one model, and readers and writers around it.

mod format;
pub mod model;

use std::path::{Path, PathBuf};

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
