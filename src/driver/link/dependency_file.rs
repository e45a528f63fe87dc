//! `--dependency-file`: the host names the wrong target, and knows nothing of profiles.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use regex::bytes::Regex;

use super::gather::SymbolOrder;
use super::line::LinkLine;
use crate::driver::files;

/// Makes the host's rule for `host_target` one for the real output, which also depends on `inputs`, and not on
/// the passing file of `order`.
pub fn amend(
    line: &LinkLine,
    host_target: &Path,
    inputs: &[PathBuf],
    order: Option<&SymbolOrder>,
) -> Result<()> {
    let Some(path) = line.dependency_file.as_ref().filter(|path| !files::is_special(path)) else {
        return Ok(());
    };
    let rules = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let rest = (rules.strip_prefix(host_target.as_os_str().as_bytes()))
        .and_then(|rest| rest.strip_prefix(b":"))
        .with_context(|| format!("{}: the linker wrote no rule for its output", path.display()))?;
    let inputs = inputs.iter().map(|input| escape(input)).collect::<Result<Vec<_>>>()?;

    let mut text = [&escape(&line.output)?[..], b":"].concat();
    text.extend(inputs.iter().flat_map(|input| [b" ", &input[..]].concat()));
    text.extend(rest);
    if let Some(name) = order.map(SymbolOrder::file_name) {
        let mentions = Regex::new(&format!(r"(?-u) \\\n .*{name}|\n.*{name}:\n"))?;
        text = mentions.replace_all(&text, b"").into_owned();
    }
    // An empty rule for each keeps Make going after a profile is deleted.
    text.extend(inputs.iter().flat_map(|input| [b"\n", &input[..], b":\n"].concat()));
    files::replace(path, &text, files::DATA)
}

fn escape(path: &Path) -> Result<Vec<u8>> {
    let name = path.as_os_str().as_bytes();
    ensure!(!name.contains(&b'\n'), "{path:?}: a dependency file cannot hold a line break; rename the file");
    let mut escaped = Vec::new();
    for (index, &byte) in name.iter().enumerate() {
        match byte {
            b'$' => escaped.push(b'$'),
            b' ' | b'\t' | b'#' | b':' => {
                let backslashes = name[..index].iter().rev().take_while(|&&byte| byte == b'\\').count();
                escaped.extend(std::iter::repeat_n(b'\\', backslashes + 1));
            }
            _ => {}
        }
        escaped.push(byte);
    }
    Ok(escaped)
}
