//! Files that belong with the output, such as its split DWARF.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Stages return these unwritten, so that a rewrite that fails later has changed nothing.
#[derive(Debug)]
pub struct SideFile {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

impl SideFile {
    /// Replaces the file whole, or leaves it as it was.
    pub fn commit(&self) -> Result<()> {
        self.write().map_err(Error::io(&self.path))
    }

    fn write(&self) -> io::Result<()> {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        fs::create_dir_all(folder)?;
        let mut file =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
        file.write_all(&self.bytes)?;
        Ok(file.into_temp_path().persist(&self.path)?)
    }
}
