//! At every instruction of a fast path, gdb finds the caller, and each value is right or unknown.

use anyhow::{Result, ensure};
use regex::Regex;

use crate::build::Build;
use crate::gdb;
use crate::support::{ARCHES, COMPILERS, Host};

const VALUES: [(&str, &str); 4] =
    [("first", "111"), ("second", "222"), ("product", "24642"), ("canary", "4242")];

fn check(arch: &'static str, line: &str, option: &str) -> Result<()> {
    let build = Build::empty(&format!("{line}{option}"), arch)?;
    build.compile_each([line, "gcc frames.c -DOTHER_FILE"])?;
    let program = build.optimize(Host::Lld, "app", &[&format!("-Wl,--hotlink-{option}")])?;
    // Three turns stay on the fast path, and the fourth takes the side exit.
    let script = format!(
        "set print entry-values no\nbreak often\ncontinue\ndelete\n{}",
        "echo stop\\n\nbacktrace full\nnexti\n".repeat(120)
    );
    let printed = gdb::run(&build, &program, &script)?;
    let (value, mut known) = (Regex::new(r"(\w+) ?= ?(-?\d+)")?, 0);
    for stop in printed.split("stop\n").skip(1) {
        let frames: Vec<_> = stop.lines().filter(|line| line.starts_with('#')).collect();
        ensure!(
            frames.last().is_some_and(|frame| frame.contains("main (")),
            "{arch} {line} {option}: {stop}"
        );
        for found in value.captures_iter(stop).filter(|_| stop.contains("often (")) {
            let Some((_, expected)) = VALUES.iter().find(|(name, _)| *name == &found[1]) else { continue };
            ensure!(&found[2] == *expected, "{arch} {line} {option}: {stop}");
            known += 1;
        }
    }
    ensure!(known > 30, "{arch} {line} {option}: only {known} values in {printed}");
    Ok(())
}

#[test]
fn in_its_own_function() -> Result<()> {
    for (arch, compiler) in ARCHES.into_iter().zip(COMPILERS.into_iter().cycle()) {
        check(arch, &format!("{compiler} frames.c -fasynchronous-unwind-tables"), "inline-fast-paths=false")?;
    }
    Ok(())
}

#[test]
fn in_a_caller() -> Result<()> {
    for (arch, compiler) in ARCHES.into_iter().zip(COMPILERS.into_iter().cycle().skip(1)) {
        check(arch, &format!("{compiler} frames.c -fasynchronous-unwind-tables"), "inline-fast-paths")?;
    }
    Ok(())
}

#[test]
fn with_debug_frame_alone() -> Result<()> {
    for arch in ARCHES {
        check(
            arch,
            "gcc frames.c -fno-asynchronous-unwind-tables -fno-unwind-tables",
            "inline-fast-paths=false",
        )?;
    }
    Ok(())
}
