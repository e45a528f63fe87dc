//! How linkers spell their options.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use super::name::Flavor;

/// Options whose value is a file that the linker reads.
pub const NAME_INPUTS: &str = "T script dT default-script c mri-script R just-symbols version-script dynamic-list \
    export-dynamic-symbol-list retain-symbols-file symbol-ordering-file call-graph-ordering-file";

/// With those, the options whose value may be the next word, which is then neither an option nor an input.
const TAKE_VALUES: &str = "o output m O oformat dependency-file thread-count Map out-implib L library-path l library \
    e entry h soname u undefined require-defined y trace-symbol z F filter f auxiliary audit P depaudit init fini \
    wrap exclude-libs export-dynamic-symbol rpath rpath-link I dynamic-linker plugin plugin-opt mllvm reproduce \
    sysroot sort-section section-start section-ordering-file hash-style pack-dyn-relocs";

/// GNU ld takes any beginning of a long option that no other option has. The `|` ends the shortest one.
const ABBREVIATIONS: &str = "outp|ut out-|implib of|ormat strip-a|ll strip-de|bug discard-a|ll emi|t-relocs \
    relo|catable depe|ndency-file Ma|p bu|ild-id sc|ript default-sc|ript version-s|cript hel|p son|ame ent|ry \
    wr|ap library-|path rpath-|link dynamic-link|er plugin-|opt force-e|xe-suffix";

/// An option with its value, or an input file.
pub struct Argument<'a> {
    /// In full and without dashes. It is empty for an input file.
    pub name: &'a str,
    pub value: Option<&'a OsStr>,
    /// As they stand on the line.
    pub words: &'a [OsString],
}

pub fn is_among(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|listed| listed == name)
}

pub fn arguments(mut words: &[OsString], flavor: Flavor) -> impl Iterator<Item = Argument<'_>> {
    std::iter::from_fn(move || {
        let (mut name, attached) = name_and_value(words.first()?);
        if flavor == Flavor::Gnu {
            name = in_full(name).unwrap_or(name);
        }
        let takes_next = attached.is_none() && (is_among(TAKE_VALUES, name) || is_among(NAME_INPUTS, name));
        let own = words.split_off(..words.len().min(1 + usize::from(takes_next)))?;
        Some(Argument { name, value: attached.or(own.get(1).map(|next| &**next)), words: own })
    })
}

fn in_full(name: &str) -> Option<&'static str> {
    static NAMES: LazyLock<Vec<(usize, String)>> = LazyLock::new(|| {
        let parse = |entry: &str| (entry.find('|').unwrap_or(entry.len()), entry.replace('|', ""));
        ABBREVIATIONS.split_whitespace().map(parse).collect()
    });
    let found = NAMES.iter().find(|(shortest, full)| name.len() >= *shortest && full.starts_with(name));
    found.map(|(_, full)| &**full)
}

/// Splits `--name=value`, `-name=value` or `-oVALUE`. What is no option is the value of an empty name.
fn name_and_value(word: &OsStr) -> (&str, Option<&OsStr>) {
    let Some(rest) = word.as_bytes().strip_prefix(b"-") else { return ("", Some(word)) };
    let starts_with = |list: &str| list.split(' ').any(|start| rest.starts_with(start.as_bytes()));
    let is_joined = match rest {
        [b'o', _, ..] => !starts_with("oformat orphan-handling out-implib"),
        [b'm', ..] => starts_with("melf maarch64 marm"),
        [b'l', _, ..] => !starts_with("lto- library= library-path"),
        [b'O' | b'L' | b'T' | b'z', _, ..] => true,
        _ => false,
    };
    let (name, value) = if is_joined {
        (&rest[..1], Some(&rest[1..]))
    } else {
        let mut parts = rest.strip_prefix(b"-").unwrap_or(rest).splitn(2, |&byte| byte == b'=');
        (parts.next().unwrap_or_default(), parts.next())
    };
    (str::from_utf8(name).ok().filter(|name| !name.is_empty()).unwrap_or("?"), value.map(OsStr::from_bytes))
}
