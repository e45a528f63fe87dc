//! The files that hotlink and its host pass to each other during one link.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::driver::interrupt::Temporary;

/// A folder that is made only if it is needed. Many links need none.
#[derive(Default)]
pub struct Scratch(OnceCell<Temporary>);

impl Scratch {
    pub fn folder(&self) -> Option<&Path> {
        self.0.get().map(|folder| &**folder)
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        if let Some(folder) = self.folder() {
            return Ok(folder.join(name));
        }
        let folder = Temporary::folder()?;
        Ok(self.0.get_or_init(|| folder).join(name))
    }

    /// Makes an input for the host. The dependency file will not mention it.
    pub fn write(&self, name: &str, contents: &[u8]) -> Result<PathBuf> {
        let path = self.path(name)?;
        std::fs::write(&path, contents).context("cannot write a temporary file; check TMPDIR")?;
        Ok(path)
    }
}
