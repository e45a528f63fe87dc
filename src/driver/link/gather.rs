//! Has lld put the hot functions side by side, so that their new code can take their place.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;

use anyhow::Result;
use rustix::fs::MemfdFlags;

use super::host::{Flavor, Host, memory_file, path_of};
use super::line::LinkLine;
use crate::driver::library;

/// A symbol ordering file that the host can read for as long as this lives.
pub struct SymbolOrder(File);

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
        let mut file = memory_file(MemfdFlags::empty())?;
        file.write_all(&names)?;
        Ok(Some(SymbolOrder(file)))
    }

    pub fn path(&self) -> String {
        path_of(&self.0)
    }

    pub fn arguments(&self) -> [OsString; 2] {
        [format!("--symbol-ordering-file={}", self.path()).into(), "--no-warn-symbol-ordering".into()]
    }
}
