//! `--dependency-file`: the host names the wrong target, and knows nothing of profiles.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use regex::bytes::Regex;

/// Makes the host's rule for `host_target` one for `target`, which also depends on `inputs`.
pub fn amend(rules: &[u8], host_target: &Path, target: &Path, inputs: &[PathBuf]) -> Result<Vec<u8>> {
    let spellings = [host_target.as_os_str().as_bytes().into(), escape(host_target)?];
    let rest = (spellings.iter().find_map(|name| rules.strip_prefix(&name[..])?.strip_prefix(b":")))
        .context("--dependency-file: the linker wrote no rule for its output")?;
    let inputs = inputs.iter().map(|input| escape(input)).collect::<Result<Vec<_>>>()?;

    let mut text = [&escape(target)?[..], b":"].concat();
    text.extend(inputs.iter().flat_map(|input| [b" ", &input[..]].concat()));
    text.extend(rest);
    // An empty rule for each keeps Make going after a profile is deleted.
    text.extend(inputs.iter().flat_map(|input| [b"\n", &input[..], b":\n"].concat()));
    Ok(text)
}

/// Drops the inputs that lie in a temporary `folder`, or Make would link again every time.
pub fn without_files_in(rules: &[u8], folder: &Path) -> Result<Vec<u8>> {
    // Hosts tidy and escape a path in their own ways, but leave its last, random part alone.
    let name = regex::escape(&folder.file_name().unwrap_or_default().to_string_lossy());
    let (own_rule, own_line) = (format!(r"\n.*{name}/\S*:\n"), format!(r" \\\n .*{name}/\S*"));
    let word = format!(r" /(?:[^/\n]*[^/\n ]/)*{name}/\S*");
    Ok(Regex::new(&format!("(?-u){own_rule}|{own_line}|{word}"))?.replace_all(rules, b"").into_owned())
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
