//! `@FILE` arguments, quoted as the GNU tools quote them: unlike in a shell, a backslash also
//! escapes between single quotes, and `#` means nothing.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use anyhow::{Result, ensure};

const MAX_DEPTH: usize = 32;

pub fn expand(arguments: &[OsString]) -> Result<Vec<OsString>> {
    Ok(expand_noting_files(arguments)?.0)
}

/// Also returns the response files that were read.
pub fn expand_noting_files(arguments: &[OsString]) -> Result<(Vec<OsString>, Vec<PathBuf>)> {
    let (mut expanded, mut files) = (Vec::new(), Vec::new());
    expand_into(arguments, 0, &mut expanded, &mut files)?;
    Ok((expanded, files))
}

fn expand_into(
    arguments: &[OsString],
    depth: usize,
    expanded: &mut Vec<OsString>,
    files: &mut Vec<PathBuf>,
) -> Result<()> {
    for argument in arguments {
        // What cannot be read stays an argument, for the host to judge.
        let path = argument.as_bytes().strip_prefix(b"@").map(OsStr::from_bytes);
        match path.map(|path| (path, std::fs::read(path))) {
            Some((path, Ok(text))) => {
                let name = argument.display();
                ensure!(
                    depth < MAX_DEPTH,
                    "{name}: response files nest over {MAX_DEPTH} deep; is there a loop?"
                );
                files.push(path.into());
                expand_into(&split(&text), depth + 1, expanded, files)?;
            }
            _ => expanded.push(argument.clone()),
        }
    }
    Ok(())
}

fn split(text: &[u8]) -> Vec<OsString> {
    let mut bytes = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).iter().copied();
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Vec<u8>>, None);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => word.get_or_insert_default().extend(bytes.next()),
            _ if quote == Some(byte) => quote = None,
            b'"' | b'\'' if quote.is_none() => {
                word.get_or_insert_default();
                quote = Some(byte);
            }
            _ if quote.is_none() && byte.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    words.into_iter().chain(word).map(OsString::from_vec).collect()
}

pub fn join(arguments: &[OsString]) -> Vec<u8> {
    let mut text = Vec::new();
    for argument in arguments {
        text.push(b'"');
        for &byte in argument.as_bytes() {
            if matches!(byte, b'"' | b'\\') {
                text.push(b'\\');
            }
            text.push(byte);
        }
        text.extend(b"\"\n");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_a_file_saved_on_windows() {
        let words = split("\u{feff}-o\r\n\r\na\\ b 'c\\'d'\"e f\" #g ''".as_bytes());
        assert_eq!(words, ["-o", "a b", "c'de f", "#g", ""]);
    }

    #[test]
    fn joining_is_undone_by_splitting() {
        let words = ["", "a b", "q\"'\\", "line\nbreak"].map(OsString::from);
        assert_eq!(split(&join(&words)), words);
    }
}
