//! What hotlink needs to know about a link line. All else passes through unread.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::response_file;
use crate::capi::arguments::{PREFIX, takes_value};
use crate::driver::files;

pub const FLAGS_VARIABLE: &str = "HOTLINK_FLAGS";

/// The linkers' names for the machines that hotlink serves, with their GNU triples.
const EMULATIONS: [(&str, &str); 4] = [
    ("elf_x86_64", "x86_64-linux-gnu"),
    ("aarch64linux", "aarch64-linux-gnu"),
    ("aarch64elf", "aarch64-linux-gnu"),
    ("elf64lriscv", "riscv64-linux-gnu"),
];

/// Options whose value may be the next word, which must then not be taken for an option.
const TAKE_VALUES: [&str; 24] = [
    "o",
    "output",
    "m",
    "O",
    "oformat",
    "dependency-file",
    "thread-count",
    "Map",
    "L",
    "l",
    "T",
    "R",
    "e",
    "h",
    "u",
    "y",
    "z",
    "soname",
    "rpath",
    "rpath-link",
    "dynamic-linker",
    "plugin",
    "plugin-opt",
    "mllvm",
];

#[derive(Default)]
pub struct LinkLine {
    /// The arguments of the plain link: all but hotlink's.
    pub plain: Vec<OsString>,
    /// The same without those that strip.
    pub unstripped: Vec<OsString>,
    /// The `--hotlink-` options, those of `HOTLINK_FLAGS` first, except `linker`.
    pub options: Vec<OsString>,
    /// Some option stands on the line itself.
    pub has_own_options: bool,
    /// `require` stands on the line itself, so a plain link will not do.
    pub insists: bool,
    /// The arguments as they came, if none of them is hotlink's.
    pub verbatim: Option<Vec<OsString>>,
    /// The line came in a response file, so it may be too long for `exec`.
    pub had_response_file: bool,
    pub linker: Option<PathBuf>,
    pub output: PathBuf,
    pub dependency_file: Option<PathBuf>,
    pub emulation: Option<String>,
    pub emits_relocations: bool,
    /// `-O2` or `--branch-to-branch`.
    pub may_shortcut_branches: bool,
    pub merges_debug_names: bool,
    /// The user has an order of sections in mind.
    pub orders_sections: bool,
    /// An option names a linker script. An input file can be one too.
    pub names_script: bool,
    /// The linker prints something once the image is written.
    pub prints_afterwards: bool,
    /// `--version` or `--help`: nothing will be linked.
    pub only_asks: bool,
    /// Why this link makes nothing that hotlink can rewrite.
    pub unserved: Option<String>,
    /// The linker's own options that the library acts on.
    delegated: Vec<OsString>,
}

impl LinkLine {
    pub fn parse(arguments: Vec<OsString>, flags: Option<OsString>) -> Result<Self> {
        let mut line =
            Self { output: "a.out".into(), delegated: vec!["--build-id=none".into()], ..Self::default() };
        let mut flags = split_flags(&flags.unwrap_or_default())?.into_iter();
        while let Some(word) = flags.next() {
            ensure!(is_ours(&word), "{FLAGS_VARIABLE}: '{}' does not begin with {PREFIX}", word.display());
            line.take_option(word, &mut flags)?;
        }
        let inherited = line.options.len();

        let expanded = response_file::expand(&arguments)?;
        line.had_response_file = expanded != arguments;
        let count = expanded.len();
        let mut words = expanded.into_iter();
        while let Some(word) = words.next() {
            if is_ours(&word) {
                line.take_option(word, &mut words)?;
            } else if let Some(meant) = misspelt(&word) {
                bail!("'{}' is not an option; did you mean '{meant}'?", word.display());
            } else {
                line.take_linker_argument(word, &mut words);
            }
        }
        line.has_own_options = line.options.len() > inherited;
        line.insists = line.options[inherited..].iter().any(|option| value_of(option, "require").is_some());
        if !line.has_own_options && !line.options.is_empty() {
            line.delegated.push(format!("{PREFIX}if-profiled").into());
        }
        line.verbatim = (line.plain.len() == count).then_some(arguments);
        if let (Some(emulation), None) = (&line.emulation, line.triple()) {
            line.unserved = Some(format!("hotlink does not serve the machine {emulation}"));
        } else if line.output == OsStr::new("-") || files::is_special(&line.output) {
            line.unserved = Some("it is not a regular file".into());
        }
        Ok(line)
    }

    pub fn library_arguments(&self) -> Vec<OsString> {
        [&self.delegated[..], &self.options].concat()
    }

    pub fn profiles(&self) -> Vec<PathBuf> {
        self.options.iter().filter_map(|option| value_of(option, "profile")).collect()
    }

    pub fn triple(&self) -> Option<&'static str> {
        EMULATIONS.iter().find(|(name, _)| self.emulation.as_deref() == Some(name)).map(|(_, triple)| *triple)
    }

    fn take_option(&mut self, mut option: OsString, rest: &mut impl Iterator<Item = OsString>) -> Result<()> {
        if !option.as_bytes().contains(&b'=') && option.to_str().is_some_and(takes_value) {
            let value = rest.next().with_context(|| format!("{} needs a value", option.display()))?;
            option.extend([OsStr::new("="), &value]);
        }
        match value_of(&option, "linker") {
            Some(linker) => self.linker = Some(linker),
            None => self.options.push(option),
        }
        Ok(())
    }

    fn take_linker_argument(&mut self, word: OsString, rest: &mut impl Iterator<Item = OsString>) {
        let (name, attached) = name_and_value(&word);
        let next = if attached.is_none() && TAKE_VALUES.contains(&name) { rest.next() } else { None };
        let value = attached.or(next.as_deref());
        let text = value.and_then(OsStr::to_str).unwrap_or_default();
        let strip = match name {
            "s" | "strip-all" => Some("--strip-all"),
            "S" | "strip-debug" => Some("--strip-debug"),
            "x" | "discard-all" => Some("--discard-all"),
            _ => None,
        };
        match name {
            "o" | "output" => self.output = value.unwrap_or_default().into(),
            "m" => self.emulation = Some(text.into()),
            "dependency-file" => self.dependency_file = value.map(PathBuf::from),
            "q" | "emit-relocs" => self.emits_relocations = true,
            "O" => self.may_shortcut_branches |= text.parse().is_ok_and(|level: u32| level >= 2),
            "branch-to-branch" => self.may_shortcut_branches = true,
            "debug-names" | "no-debug-names" => self.merges_debug_names = name == "debug-names",
            "symbol-ordering-file"
            | "call-graph-ordering-file"
            | "shuffle-sections"
            | "bp-startup-sort"
            | "bp-compression-sort" => self.orders_sections = true,
            "script" | "default-script" | "dT" => self.names_script = true,
            _ if name.starts_with('T') => self.names_script = true,
            "M" | "print-map" | "stats" | "perf" => self.prints_afterwards = true,
            "version" | "help" => self.only_asks = true,
            "build-id" if value.is_none() => self.delegated.push("--build-id=sha1".into()),
            "build-id" => self.delegated.push(format!("--build-id={text}").into()),
            "no-build-id" => self.delegated.push("--build-id=none".into()),
            "threads" | "thread-count" if text.parse::<usize>().is_ok() => {
                self.delegated.push(format!("{PREFIX}threads={text}").into());
            }
            _ if makes_no_program(name, text) => {
                self.unserved = Some(format!("{} was given", word.display()))
            }
            _ => self.delegated.extend(strip.map(OsString::from)),
        }
        let words = std::iter::once(word).chain(next);
        if strip.is_none() {
            self.unstripped.extend(words.clone());
        }
        self.plain.extend(words);
    }
}

/// Whether the option makes the output something other than one whole executable or shared object.
fn makes_no_program(name: &str, value: &str) -> bool {
    match name {
        "r" | "i" | "Ur" | "relocatable" | "separate-debug-file" => true,
        "lto-emit-asm" | "lto-emit-llvm" | "thinlto-index-only" => true,
        "plugin-opt" => value.starts_with("emit-") || value.starts_with("thinlto-index-only"),
        "oformat" => !value.starts_with("elf"),
        _ => false,
    }
}

/// Splits `--name=value`, `-name=value` or `-oVALUE`. What is no option has an empty name.
fn name_and_value(word: &OsStr) -> (&str, Option<&OsStr>) {
    let Some(rest) = word.as_bytes().strip_prefix(b"-") else { return ("", None) };
    let is_joined = match rest {
        [b'o', _, ..] => !rest.starts_with(b"oformat") && !rest.starts_with(b"orphan-handling"),
        [b'm', ..] => [&b"melf"[..], b"maarch64", b"marm"].iter().any(|start| rest.starts_with(start)),
        [b'O', _, ..] => true,
        _ => false,
    };
    let (name, value) = if is_joined {
        (&rest[..1], Some(&rest[1..]))
    } else {
        let mut parts = rest.strip_prefix(b"-").unwrap_or(rest).splitn(2, |&byte| byte == b'=');
        (parts.next().unwrap_or_default(), parts.next())
    };
    (str::from_utf8(name).unwrap_or_default(), value.map(OsStr::from_bytes))
}

fn is_ours(word: &OsStr) -> bool {
    word.as_bytes().starts_with(PREFIX.as_bytes())
}

/// A linker would take `-hotlink-profile=x` for `-h`, and make the rest the library's name.
fn misspelt(word: &OsStr) -> Option<String> {
    let starts = ["-hotlink-", "-hotlink_", "--hotlink_"];
    starts.iter().find_map(|start| Some(format!("{PREFIX}{}", word.to_str()?.strip_prefix(start)?)))
}

fn value_of(option: &OsStr, name: &str) -> Option<PathBuf> {
    let value = option.as_bytes().strip_prefix(format!("{PREFIX}{name}=").as_bytes())?;
    Some(OsStr::from_bytes(value).into())
}

fn split_flags(flags: &OsStr) -> Result<Vec<OsString>> {
    let words = shlex::bytes::split(flags.as_bytes().trim_ascii())
        .with_context(|| format!("{FLAGS_VARIABLE} has a quote that is never closed"))?;
    Ok(words.into_iter().map(OsString::from_vec).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> LinkLine {
        LinkLine::parse(line.split(' ').map(OsString::from).collect(), None).unwrap()
    }

    #[test]
    fn finds_the_output_however_it_is_spelled() {
        for line in ["-o a=b", "-oa=b", "--output=a=b", "--output a=b", "-o c -o a=b -orphan-handling=warn"] {
            assert_eq!(parse(line).output, OsStr::new("a=b"), "{line}");
        }
    }

    #[test]
    fn a_value_is_not_an_option() {
        let line = parse("-soname -s -mllvm -r -S --hotlink-skip -q");
        assert_eq!(line.unstripped, ["-soname", "-s", "-mllvm", "-r"]);
        assert_eq!(line.library_arguments(), ["--build-id=none", "--strip-debug", "--hotlink-skip=-q"]);
        assert!(line.unserved.is_none() && !line.emits_relocations);
    }

    #[test]
    fn knows_the_links_that_it_cannot_serve() {
        for line in ["-r", "-melf_i386", "-m aarch64linuxb", "--oformat binary", "-o /dev/null", "-o -"] {
            assert!(parse(line).unserved.is_some(), "{line}");
        }
        assert!(parse("-melf64lriscv --oformat=elf64-littleriscv").unserved.is_none());
    }
}
