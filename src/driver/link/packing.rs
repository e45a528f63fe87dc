//! Has the host pack relative relocations, where that asks nothing new of the system that runs the program.
//!
//! The loader reads 24 bytes for each pointer in a position-independent file: 7 MB for clang, against 60 KB when they are
//! packed. But only glibc 2.36 and later can read them so. A program that calls a function of that age already starts
//! nowhere else. Whether it does is certain only after the link, so it is guessed before, and then checked.

use std::ffi::OsString;

use foldhash::HashSet;
use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, Sym};
use rayon::prelude::*;

use super::forecast::Forecast;
use super::host::Host;
use super::inputs::{Contents, ElfInput};
use super::line::LinkLine;
use super::name::Flavor;

const FIRST_GLIBC: u32 = 36;

pub fn arguments(host: &Host, line: &LinkLine, inputs: &Contents, forecast: &Forecast) -> Vec<OsString> {
    let is_wanted = line.is_position_independent
        && !line.chooses_packing
        && seems_to_need_new_glibc(inputs, forecast)
        && can_pack(host, line);
    if is_wanted { vec!["-z".into(), "pack-relative-relocs".into()] } else { Vec::new() }
}

fn can_pack(host: &Host, line: &LinkLine) -> bool {
    match host.flavor {
        Flavor::Lld => host.version() >= Some([15, 0]),
        Flavor::Gnu => line.triple() == Some("x86_64-linux-gnu") && host.version() >= Some([2, 38]),
        // Some versions take the option, and make a file that glibc refuses.
        Flavor::Mold => false,
    }
}

/// An object with code that ran is surely linked, though the function with the call may yet be dropped as garbage.
fn seems_to_need_new_glibc(inputs: &Contents, forecast: &Forecast) -> bool {
    let new: HashSet<&[u8]> =
        inputs.libraries.par_iter().filter_map(new_glibc_symbols).flatten_iter().collect();
    let imports_one = |object: &ElfInput| {
        object.symbols.iter().any(|symbol| symbol.is_undefined(LE) && new.contains(object.name(symbol)))
    };
    let objects = inputs.objects.par_iter().zip(&forecast.ran);
    !new.is_empty() && objects.any(|(object, ran)| !ran.is_empty() && imports_one(object))
}

fn new_glibc_symbols<'a>(library: &ElfInput<'a>) -> Option<Vec<&'a [u8]>> {
    let versions = library.sections.versions(LE, library.bytes).ok()??;
    let is_new = |index| {
        let version = versions.version(versions.version_index(LE, index).index()).ok().flatten();
        version.is_some_and(|version| version.file().is_none() && is_new_glibc(version.name()))
    };
    Some(
        library
            .symbols
            .enumerate()
            .filter(|&(index, _)| is_new(index))
            .map(|it| library.name(it.1))
            .collect(),
    )
}

/// Whether the image would be refused by an older glibc even if nothing were packed.
pub fn needs_new_glibc(image: &[u8]) -> bool {
    let search = || {
        let sections = FileHeader64::<LE>::parse(image).ok()?.sections(LE, image).ok()?;
        let (files, strings) = sections.gnu_verneed(LE, image).ok()??;
        let strings = sections.strings(LE, image, strings).ok()?;
        let needs = files.map_while(Result::ok).flat_map(|(_, needs)| needs.map_while(Result::ok));
        let mut firm = needs.filter(|need| need.vna_flags.get(LE).0 == 0);
        Some(firm.any(|need| need.name(LE, strings).is_ok_and(is_new_glibc)))
    };
    search().unwrap_or(false)
}

fn is_new_glibc(version: &[u8]) -> bool {
    let minor = version.strip_prefix(b"GLIBC_2.").and_then(|minor| str::from_utf8(minor).ok()?.parse().ok());
    minor.is_some_and(|minor: u32| minor >= FIRST_GLIBC)
}
