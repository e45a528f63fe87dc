//! Other tables of code addresses follow the code, or keep the functions that they name in place.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use object::{Object, ObjectSection, ObjectSymbol};

use crate::build::{Build, llvm};
use crate::compare;
use crate::support::{ARCHES, Host, Run};

fn address_of(file: &Path, name: &str) -> Result<u64> {
    let bytes = fs::read(file)?;
    Ok(object::File::parse(&*bytes)?.symbol_by_name(name).with_context(|| format!("no {name}"))?.address())
}

fn has_moved(build: &Build, shuffled: &Path, name: &str) -> Result<bool> {
    Ok(address_of(&build.plain, name)? != address_of(shuffled, name)?)
}

/// The address of the probe, the instruction there, and its line.
fn probe(file: &Path) -> Result<(u64, String)> {
    let bytes = fs::read(file)?;
    let note = object::File::parse(&*bytes)?.section_by_name(".note.stapsdt").context("no note")?.data()?;
    let address = u64::from_le_bytes(note[20..28].try_into()?);
    let range = [format!("--start-address={address}"), format!("--stop-address={}", address + 1)];
    let listing = llvm("objdump")
        .args(["-dl", "--no-show-raw-insn", "--no-leading-addr"])
        .args(range)
        .arg(file)
        .succeed()?;
    Ok((address, listing.split_once("tables.c:").context("no line")?.1.into()))
}

#[test]
fn probes_and_stack_sizes_follow_and_the_rest_pins() -> Result<()> {
    for arch in ARCHES {
        let build = Build::new(arch, Host::Lld, "clang tables.c -fstack-size-section")?;
        let shuffled = build.shuffle(&[])?;
        for (name, moves) in [("main", true), ("probed", true), ("patchable", false), ("listed", false)] {
            assert_eq!(has_moved(&build, &shuffled, name)?, moves, "{arch}: {name}");
        }
        let (before, after) = (probe(&build.plain)?, probe(&shuffled)?);
        assert!(
            before.0 != after.0 && before.1 == after.1 && after.1.contains("nop"),
            "{before:?} {after:?}"
        );
        let sizes = |file| llvm("readelf").arg("--stack-sizes").arg(file).succeed();
        assert!(sizes(&build.plain)?.contains("probed"));
        assert_eq!(sizes(&shuffled)?, sizes(&build.plain)?);
    }
    Ok(())
}

#[test]
fn a_function_that_stays_keeps_its_cold_fragment() -> Result<()> {
    let build = Build::new("x86_64", Host::Lld, "gcc fragments.c -gdwarf-4")?;
    let shuffled = build.shuffle(&[])?;
    for (name, moves) in [("main", true), ("other", true), ("step", false), ("step.cold", false)] {
        assert_eq!(has_moved(&build, &shuffled, name)?, moves, "{name}");
    }
    compare::check(&build.plain, &shuffled)
}
