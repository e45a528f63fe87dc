//! Files that cannot be linked again: they have no relocations, and perhaps no symbols.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use object::{Object, ObjectSection};
use serde_json::Value;

use crate::Workshop;
use crate::support::{ARCHES, HOTLINK, Run, command};

const EXPORT: &str = "-Wl,--export-dynamic-symbol=exported";

impl Workshop {
    fn rewriting(&self, input: &str, output: &str, options: &[&str]) -> Command {
        let mut hotlink = command(HOTLINK);
        hotlink
            .current_dir(&self.folder)
            .args(["rewrite", input, "-o", output, "--report=report.json"])
            .args(options);
        hotlink
    }

    fn copy_with(&self, line: &str) -> Result<String> {
        let mut words = line.split(' ');
        command(words.next().unwrap_or_default()).current_dir(&self.folder).args(words).succeed()
    }

    fn moved(&self) -> Result<Vec<String>> {
        let names = self.report()?["moved"].as_array().context("a list")?.clone();
        Ok(names.iter().filter_map(|function| Some(function["name"].as_str()?.to_owned())).collect())
    }

    fn section(&self, file: &str, name: &str) -> Result<Vec<u8>> {
        let bytes = fs::read(self.path(file))?;
        Ok(object::File::parse(&*bytes)?
            .section_by_name(name)
            .with_context(|| format!("no {name}"))?
            .data()?
            .into())
    }
}

fn percent(report: &Value, key: &str) -> f64 {
    report["profile"][key].as_f64().unwrap_or(0.0)
}

#[test]
fn a_stripped_program_is_trained_and_optimized() -> Result<()> {
    let builds = ARCHES.map(|arch| (arch, "gcc", &["-pie"][..]));
    for (arch, cc, mode) in builds.into_iter().chain([("x86_64", "clang", &["-fno-pie", "-no-pie"][..])]) {
        let shop = Workshop::new("stripped", arch, cc)?;
        shop.link("installed.cpp", "plain", &[mode, &["-s", EXPORT]].concat())?;
        let expected = shop.program("plain").succeed()?;
        shop.rewriting("plain", "counting", &["--instrument=profile"]).succeed()?;
        assert_eq!(shop.program("counting").succeed()?, expected);
        shop.rewriting("plain", "fast", &["--profile=profile", "--verify", "--require=98"]).succeed()?;
        assert_eq!(shop.program("fast").succeed()?, expected);

        let moved = shop.moved()?;
        assert!(moved.iter().any(|name| name == "exported") && moved.len() >= 3, "{arch}: {moved:?}");
        assert!(
            !shop.section("fast", ".rodata.hotlink")?.is_empty(),
            "{arch}: the switch has no table of its own"
        );
        for name in [".rodata", ".data", ".gcc_except_table"] {
            assert_eq!(shop.section("plain", name)?, shop.section("fast", name)?, "{arch}: {name}");
        }
        shop.copy_with(&format!("{arch}-linux-gnu-strip fast"))?;
        assert_eq!(shop.program("fast").succeed()?, expected);
    }
    Ok(())
}

#[test]
fn a_profile_finds_nameless_functions_that_have_shifted() -> Result<()> {
    let shop = Workshop::new("shifted", "x86_64", "gcc")?;
    shop.link("installed.cpp", "old", &["-s", EXPORT])?;
    shop.rewriting("old", "counting", &["--instrument=profile"]).succeed()?;
    let expected = shop.program("counting").succeed()?;
    shop.link("installed.cpp", "new", &["-s", EXPORT, "-Wl,-z,separate-code,--hash-style=both"])?;
    shop.rewriting("old", "fast", &["--profile=profile"]).succeed()?;
    let old_names = shop.moved()?;
    shop.rewriting("new", "fast", &["--profile=profile", "--verify"]).succeed()?;
    assert_ne!(shop.moved()?, old_names);
    assert!(percent(&shop.report()?, "optimized_percent") > 98.0, "{}", shop.report()?["profile"]);
    assert_eq!(shop.program("fast").succeed()?, expected);
    Ok(())
}

#[test]
fn gdb_names_a_copy_by_the_symbols_of_the_debug_file() -> Result<()> {
    let shop = Workshop::new("debug-link", "x86_64", "gcc")?;
    for id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        shop.link("installed.cpp", "plain", &["-g", id])?;
        shop.copy_with("objcopy --only-keep-debug plain plain.debug")?;
        shop.copy_with("objcopy --strip-all --add-gnu-debuglink=plain.debug plain")?;
        shop.rewriting("plain", "shuffled", &["--shuffle=1", "--verify"]).succeed()?;
        let session =
            ["-nx", "-batch", "-ex", "break exported", "-ex", "run", "-ex", "bt", "-ex", "info symbol $pc"];
        let seen = command("gdb-multiarch").args(session).arg(shop.path("shuffled")).succeed()?;
        assert!(
            ["in exported", "in choose", "in main", ".text.hotlink"].iter().all(|part| seen.contains(part)),
            "{seen}"
        );

        // The debug file of another build says nothing about this one.
        shop.link("passes.c", "plain.debug", &[id])?;
        shop.rewriting("plain", "shuffled", &["--shuffle=1"]).succeed()?;
        assert!(shop.moved()?.iter().all(|name| name.starts_with("function.")));
    }
    Ok(())
}

#[test]
fn a_program_that_sums_up_its_code_is_refused() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("self-check", arch, "gcc")?;
        for way in ["-DWAY=1", "-DWAY=2"] {
            shop.link("self-check.c", "plain", &["-s", way])?;
            let refusal = shop.rewriting("plain", "shuffled", &["--shuffle=1"]).fail()?;
            assert!(refusal.contains("plain") && refusal.contains("checksum"), "{arch} {way}: {refusal}");
            assert!(!shop.path("shuffled").exists());
        }
    }
    Ok(())
}

#[test]
fn a_file_with_nothing_to_go_by_is_refused() -> Result<()> {
    let shop = Workshop::new("unusual", "x86_64", "gcc")?;
    shop.link("passes.c", "plain", &[])?;
    for (making, cause) in [
        ("--strip-sections", "no section headers"),
        ("--only-keep-debug", "only debug information"),
        ("--set-section-flags=.text=alloc,load,contents,code", "writable"),
    ] {
        shop.copy_with(&format!("llvm-objcopy-22 {making} plain unusual"))?;
        let refusal = shop.rewriting("unusual", "shuffled", &["--shuffle=1"]).fail()?;
        assert!(refusal.contains(cause), "{refusal}");
    }
    Ok(())
}
