//! Has lld put the hot functions side by side, so that their new code can take their place.

use std::ffi::OsString;

use anyhow::Result;

use super::line::LinkLine;
use super::name::Flavor;
use super::scratch::Scratch;
use crate::Options;

/// The arguments that ask the host for that, if it is worth doing. `options` then tell the library so.
pub fn arguments(
    flavor: Flavor,
    line: &LinkLine,
    options: &mut Options,
    scratch: &Scratch,
) -> Result<Vec<OsString>> {
    // Elsewhere the linker fits code to its place, so the profile would no longer match.
    if flavor != Flavor::Lld || line.triple() != Some("x86_64-linux-gnu") || line.orders_sections {
        return Ok(Vec::new());
    }
    let names = crate::on_own_threads(options, || Ok(crate::profile::symbol_order(options)))?;
    if names.is_empty() {
        return Ok(Vec::new());
    }
    options.is_gathered = true;
    let file = scratch.write("order", &names)?;
    Ok(vec!["--symbol-ordering-file".into(), file.into(), "--no-warn-symbol-ordering".into()])
}
