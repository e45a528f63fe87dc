//! What a link asks of hotlink: the `--hotlink-` options on its line and in `HOTLINK_FLAGS`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use regex::bytes::Regex;

use super::response_file;
use crate::capi::arguments::{PREFIX, takes_value};
use crate::driver::files;

pub const FLAGS_VARIABLE: &str = "HOTLINK_FLAGS";

#[derive(Default)]
pub struct Request {
    /// The options for the library, those of `HOTLINK_FLAGS` first.
    pub options: Vec<OsString>,
    /// How many of them come from `HOTLINK_FLAGS`.
    inherited: usize,
    pub linker: Option<PathBuf>,
    /// The patterns of `expect`.
    expected: Vec<OsString>,
    /// The arguments of the plain link: all but hotlink's.
    pub plain: Vec<OsString>,
    /// The arguments as they came, if none of them is hotlink's.
    pub verbatim: Option<Vec<OsString>>,
    pub response_files: Vec<PathBuf>,
}

impl Request {
    pub fn parse(arguments: Vec<OsString>, flags: Option<OsString>) -> Result<Self> {
        let mut request = Self::default();
        request.take(split_flags(&flags.unwrap_or_default())?).context(FLAGS_VARIABLE)?;
        if let Some(word) = request.plain.first() {
            bail!("{FLAGS_VARIABLE}: '{}' does not begin with {PREFIX}", word.display());
        }
        request.inherited = request.options.len();

        let (words, response_files) = response_file::expand_noting_files(&arguments)?;
        let count = words.len();
        request.take(words)?;
        Ok(Self { verbatim: (request.plain.len() == count).then_some(arguments), response_files, ..request })
    }

    pub fn asks_nothing(&self) -> bool {
        self.options.is_empty() && self.expected.is_empty()
    }

    /// Whether an option stands on the line itself. If none does, the link is one of many that share them.
    pub fn has_own_options(&self) -> bool {
        self.options.len() > self.inherited
    }

    pub fn has_own(&self, name: &str) -> bool {
        has(&self.options[self.inherited..], name)
    }

    pub fn inherits(&self, name: &str) -> bool {
        has(&self.options[..self.inherited], name)
    }

    pub fn expects(&self, output: &Path) -> bool {
        self.expected.iter().any(|pattern| names(pattern, output))
    }

    /// A pattern of `expect` that names none of `outputs`.
    pub fn unmet_expectation(&self, outputs: &[PathBuf]) -> Option<&OsString> {
        self.expected.iter().find(|pattern| !outputs.iter().any(|output| names(pattern, output)))
    }

    fn take(&mut self, words: Vec<OsString>) -> Result<()> {
        let mut words = words.into_iter();
        while let Some(mut word) = words.next() {
            if let Some(meant) = misspelt(&word) {
                bail!("'{}' is not an option; did you mean '{meant}'?", word.display());
            } else if !word.as_bytes().starts_with(PREFIX.as_bytes()) {
                self.plain.push(word);
                continue;
            }
            if let Some(name) = word.to_str().filter(|name| !name.contains('=') && takes_value(name)) {
                let value = words.next().filter(|next| can_be_value(name, next));
                let value = value.with_context(|| format!("{name} needs a value; write {name}=VALUE"))?;
                word.extend([OsStr::new("="), &value]);
            }
            if let Some(linker) = value_of(&word, "linker") {
                self.linker = Some(linker.into());
            } else if let Some(pattern) = value_of(&word, "expect") {
                ensure!(!pattern.is_empty(), "{PREFIX}expect needs the name of an output");
                self.expected.push(pattern.into());
            } else {
                self.options.push(word);
            }
        }
        Ok(())
    }
}

/// A pattern names an output by the last components of its path. A `*` stands for any part of a component.
fn names(pattern: &OsStr, output: &Path) -> bool {
    let pattern = regex::escape(pattern.to_string_lossy().trim_start_matches("./")).replace(r"\*", "[^/]*");
    let path = std::path::absolute(output).unwrap_or_default();
    Regex::new(&format!("(^|/){pattern}$")).is_ok_and(|pattern| pattern.is_match(path.as_os_str().as_bytes()))
}

/// Where a value was forgotten, the next word is one of the linker's own: an option or an input file.
fn can_be_value(option: &str, word: &OsStr) -> bool {
    const INPUTS: [&str; 9] = ["o", "obj", "lo", "a", "rlib", "bc", "ld", "lds", "x"];
    let path = Path::new(word);
    let names_program =
        option.ends_with("-linker") || option.ends_with("-binary") || option.ends_with("-expect");
    let is_input = INPUTS.iter().any(|extension| path.extension() == Some(extension.as_ref()))
        && path.is_file()
        || files::is_compiled(path) && !names_program;
    !word.as_bytes().starts_with(b"-") && !is_input
}

/// A linker would take `-hotlink-profile=x` for `-h`, and make the rest the library's name.
fn misspelt(word: &OsStr) -> Option<String> {
    let starts = ["-hotlink-", "-hotlink_", "--hotlink_"];
    starts.iter().find_map(|start| Some(format!("{PREFIX}{}", word.to_str()?.strip_prefix(start)?)))
}

fn has(options: &[OsString], name: &str) -> bool {
    options.iter().any(|option| value_of(option, name).is_some())
}

fn value_of<'a>(option: &'a OsStr, name: &str) -> Option<&'a OsStr> {
    option.as_bytes().strip_prefix(format!("{PREFIX}{name}=").as_bytes()).map(OsStr::from_bytes)
}

fn split_flags(flags: &OsStr) -> Result<Vec<OsString>> {
    let words = shlex::bytes::split(flags.as_bytes().trim_ascii())
        .with_context(|| format!("{FLAGS_VARIABLE} has a quote that is never closed"))?;
    Ok(words.into_iter().map(OsString::from_vec).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expect_names_whole_components() {
        let names = |pattern: &str, output: &str| {
            let request = Request::parse(vec![format!("--hotlink-expect={pattern}").into()], None).unwrap();
            request.expects(Path::new(output))
        };
        assert!(
            names("app", "./app") && names("./bin/app", "/x/bin/app") && names("libz.so*", "a/libz.so.1")
        );
        assert!(!names("app", "myapp") && !names("app", "app/test") && !names("a.b", "axb"));
    }
}
