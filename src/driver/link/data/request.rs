//! How each host is told an order of data. mold has no way.

use std::ffi::OsString;

use anyhow::Result;
use foldhash::HashSet;

use super::catalog::{Key, Kind};
use crate::driver::link::host::Host;
use crate::driver::link::name::Flavor;
use crate::driver::link::scratch::Scratch;

/// The C library puts this first in `.data`, and garbage collectors look for pointers from there on.
const DATA_START: &[u8] = b"__data_start";

/// lld tries each name in a script on every section of the link. With this many tries, that stays a small part of its work.
const MOST_TRIES_FOR_LLD: usize = 1 << 25;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// A list of symbols, and a script for the constants that have none.
    Lld,
    /// A script that adds a section to the linker's own for each kind of data.
    Gnu,
}

/// The files for the host, each with the options that precede its path.
pub struct Request(Vec<(&'static [&'static str], Vec<u8>)>);

impl Dialect {
    pub fn of(host: &Host) -> Option<Dialect> {
        match host.flavor {
            Flavor::Lld => (host.version()? >= [13, 0]).then_some(Dialect::Lld),
            Flavor::Gnu => host.version().map(|_| Dialect::Gnu),
            Flavor::Mold => None,
        }
    }

    pub fn takes_symbols(self) -> bool {
        self == Dialect::Lld
    }

    /// Tells which keys the host can be given, if it is asked in their order. The inputs have `all_sections`.
    pub fn filter(self, all_sections: usize) -> impl FnMut(Kind, Key) -> bool {
        let mut tries = 0;
        let is_plain =
            |name: &[u8]| name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_.$".contains(byte));
        move |kind, key| match key {
            Key::Symbol(name) => is_plain(name) && name != DATA_START,
            Key::Section(name) => {
                tries += all_sections;
                is_plain(name)
                    && (self == Dialect::Gnu || (kind == Kind::Constant && tries <= MOST_TRIES_FOR_LLD))
            }
        }
    }

    /// `keys` are in order, and those of a kind follow each other.
    pub fn request<'k>(self, keys: impl Iterator<Item = (Kind, Key<'k>)>) -> Request {
        let (mut seen, mut symbols, mut sections) = (HashSet::default(), Vec::new(), Vec::new());
        for (kind, key) in keys.filter(|&(_, key)| seen.insert(key)) {
            match key {
                Key::Symbol(name) => symbols.push(name),
                Key::Section(name) => sections.push((kind, name)),
            }
        }
        let list = (!symbols.is_empty()).then(|| [DATA_START, &symbols.join(&b'\n'), b""].join(&b'\n'));
        let script = (!sections.is_empty()).then(|| match self {
            Dialect::Lld => lld_script(&sections),
            Dialect::Gnu => gnu_script(&sections),
        });
        let list = list.map(|text| (&["--no-warn-symbol-ordering", "--symbol-ordering-file"][..], text));
        Request(list.into_iter().chain(script.map(|text| (&["-T"][..], text))).collect())
    }
}

/// lld adds all other constants to the same section, and puts those of the list first.
fn lld_script(sections: &[(Kind, &[u8])]) -> Vec<u8> {
    let names = sections.iter().flat_map(|&(_, name)| [b"\"", name, b"\"\n"]);
    [b"OVERWRITE_SECTIONS { .rodata : { *(\n", &*Vec::from_iter(names).concat(), b") } }\n"].concat()
}

/// After the usual section, a new one still lies between the symbols that mark where such data starts and ends.
fn gnu_script(sections: &[(Kind, &[u8])]) -> Vec<u8> {
    let mut text: Vec<&[u8]> = Vec::new();
    for run in sections.chunk_by(|a, b| a.0 == b.0) {
        let usual = run[0].0.section().as_bytes();
        text.extend([b"SECTIONS { ", usual, b".hot : {\n"]);
        text.extend(run.iter().flat_map(|&(_, name)| [b"*(", name, b")\n"]));
        text.extend([b"} } INSERT AFTER ", usual, b";\n"]);
    }
    text.concat()
}

impl Request {
    pub fn arguments(&self, scratch: &Scratch) -> Result<Vec<OsString>> {
        let mut arguments = Vec::new();
        for (number, (options, text)) in self.0.iter().enumerate() {
            arguments.extend(options.iter().map(OsString::from));
            arguments.push(scratch.write(&format!("data-order.{number}"), text)?.into());
        }
        Ok(arguments)
    }
}
