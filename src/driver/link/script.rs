//! What hotlink needs to know about a link's linker scripts.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::Regex;

/// GNU ld's own limit for `INCLUDE`.
const MAX_DEPTH: usize = 10;

/// Comments and strings are matched too, so that nothing is found inside them.
static COMMANDS: LazyLock<Regex> = LazyLock::new(|| {
    let commands = r#"\b(?<command>OUTPUT\s*\(|INCLUDE\b)\s*(?:"(?<quoted>[^"]*)"|(?<bare>[^\s);]+))"#;
    Regex::new(&format!(r#"(?s-u)/\*.*?\*/|#[^\n]*|"[^"]*"|(?<sections>\bSECTIONS\b)|{commands}"#))
        .expect("a valid pattern")
});

#[derive(Default)]
pub struct Scripts {
    /// What the first `OUTPUT` command names. It counts if the line has no `-o`.
    pub output: Option<PathBuf>,
    /// Such a script can store a function's address with no relocation.
    pub lay_out_sections: bool,
}

impl Scripts {
    /// Any of `files` may be a script. One that is not in the current folder is looked for in `folders`.
    pub fn read(files: &[PathBuf], folders: &[PathBuf]) -> Self {
        let mut scripts = Self::default();
        files.iter().for_each(|file| scripts.add(file, folders, &mut Vec::new()));
        scripts
    }

    fn add(&mut self, file: &Path, folders: &[PathBuf], includers: &mut Vec<PathBuf>) {
        if includers.len() > MAX_DEPTH || includers.iter().any(|includer| includer == file) {
            return;
        }
        let mut places = std::iter::once(file.into()).chain(folders.iter().map(|folder| folder.join(file)));
        let text = places.find(|path: &PathBuf| path.is_file()).and_then(|path| text_of(&path));
        includers.push(file.into());
        for found in text.iter().flat_map(|text| COMMANDS.captures_iter(text)) {
            self.lay_out_sections |= found.name("sections").is_some();
            let Some(name) = found.name("quoted").or(found.name("bare")) else { continue };
            let path = Path::new(OsStr::from_bytes(name.as_bytes()));
            if &found["command"] == b"INCLUDE" {
                self.add(path, folders, includers);
            } else {
                self.output.get_or_insert(path.into());
            }
        }
        includers.pop();
    }
}

/// The files and `-l` options in a script's `INPUT` and `GROUP` commands.
pub fn inputs(script: &[u8]) -> impl Iterator<Item = &[u8]> {
    static LISTS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s-u)/\*.*?\*/|\b(?:INPUT|GROUP)\s*\((?<list>(?:[^()]|\([^()]*\))*)\)")
            .expect("a valid pattern")
    });
    let lists = LISTS.captures_iter(script).filter_map(|found| Some(found.name("list")?.as_bytes()));
    let words =
        lists.flat_map(|list| list.split(|byte| byte.is_ascii_whitespace() || b"(),\"".contains(byte)));
    words.filter(|word| !word.is_empty() && word != b"AS_NEEDED")
}

/// Objects and archives have a zero byte near their start, and no more of them is read.
fn text_of(path: &Path) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    BufReader::with_capacity(256, File::open(path).ok()?).read_until(0, &mut text).ok()?;
    (!text.ends_with(&[0])).then_some(text)
}
