//! Has lld put the hot functions side by side, so that their new code can take their place.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::host::{Flavor, Host};
use super::line::LinkLine;
use crate::driver::library;

/// A symbol ordering file that the host can read for as long as this lives.
pub struct SymbolOrder(NamedTempFile);

impl SymbolOrder {
    pub fn new(host: &Host, line: &LinkLine, options: &library::Options) -> Result<Option<Self>> {
        // Elsewhere the linker fits code to its place, so the profile would no longer match.
        if host.flavor != Flavor::Lld || line.triple() != Some("x86_64-linux-gnu") || line.orders_sections {
            return Ok(None);
        }
        let names = options.symbol_order()?;
        if names.is_empty() {
            return Ok(None);
        }
        let file = NamedTempFile::with_prefix("hotlink-order-")
            .and_then(|mut file| file.write_all(&names).map(|()| SymbolOrder(file)));
        file.map(Some).context("cannot write a temporary file; check TMPDIR")
    }

    /// It has only letters, digits and dashes.
    pub fn file_name(&self) -> String {
        self.0.path().file_name().unwrap_or_default().display().to_string()
    }

    pub fn arguments(&self) -> [OsString; 3] {
        ["--symbol-ordering-file".into(), self.0.path().into(), "--no-warn-symbol-ordering".into()]
    }
}

/// A script that lays out sections can store a function's address with no relocation, so every stub must stay.
pub fn has_script(line: &LinkLine) -> bool {
    let is_script = |path: &Path| {
        // Objects and archives have a zero byte near their start.
        let text =
            File::open(path).ok().and_then(|file| BufReader::with_capacity(256, file).split(0).next()?.ok());
        text.is_some_and(|text| memchr::memmem::find(&text, b"SECTIONS").is_some())
    };
    line.names_script || line.plain.iter().map(Path::new).any(|path| path.is_file() && is_script(path))
}
