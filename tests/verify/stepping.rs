//! Steps through shuffled and split code, and has the C runtime's own unwinder start from each instruction.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSymbol};

use crate::generated::Program;
use crate::generator::{self, GAPS, REACHES};
use crate::listing::Listing;
use crate::support::{EVERY_PASS, Host, PROJECT, Run};

/// What the program prints, and how many instructions it stopped at.
fn step(program: &Program, file: &Path) -> Result<(String, usize)> {
    let bytes = fs::read(file)?;
    let addresses: Vec<_> = Listing::new(program.arch, &bytes)?.lines.keys().map(u64::to_string).collect();
    fs::write(program.folder.join("addresses"), addresses.join("\n"))?;
    let printed = program.run(file)?;
    let (result, counts) = printed.split_once('\n').context("the stepper printed nothing")?;
    let (steps, failures) = counts.trim_end().split_once(' ').context("the stepper printed nothing")?;
    ensure!(failures == "0", "{} cannot be unwound from {failures} instructions", file.display());
    Ok((result.into(), steps.parse()?))
}

fn check(arch: &'static str, flags: &str) -> Result<()> {
    let flags = format!("-O2 -fno-pie -no-pie -fasynchronous-unwind-tables {flags}");
    // The gap makes stubs and the jumps between hot and cold code take their long forms.
    let program =
        Program::compile("stepping", arch, "gcc", &flags, &generator::program(2, REACHES[0], GAPS[4]))?;
    program.driver().arg("-c").arg(format!("{PROJECT}/tests/verify/stepper.cpp")).finish()?;
    let (expected, plain_steps) = step(&program, &program.link("plain", Host::Lld.plain(), &["stepper.o"])?)?;
    ensure!(plain_steps > 1000, "the program runs only {plain_steps} different instructions");
    for option in ["shuffle=1", &format!("shuffle=2{EVERY_PASS}"), "instrument=profile"] {
        let options = format!("-Wl,--hotlink-{option},--hotlink-skip=^main$");
        let file = program.link("shuffled", Host::Lld.hosted(), &["stepper.o", &options])?;
        let bytes = fs::read(&file)?;
        let is_cold = |symbol: &object::Symbol| {
            symbol.name().is_ok_and(|name| name.starts_with('f') && name.ends_with(".cold"))
        };
        let split = object::File::parse(&*bytes)?.symbols().filter(is_cold).count();
        ensure!(split > 3 || !option.starts_with("shuffle"), "too few functions were split");
        let (printed, steps) = step(&program, &file)?;
        ensure!(printed == expected && steps > plain_steps, "{steps} steps print {printed}, not {expected}");
    }
    Ok(())
}

#[test]
fn x86_64() -> Result<()> {
    check("x86_64", "-fcf-protection")
}

#[test]
fn aarch64() -> Result<()> {
    check("aarch64", "-mbranch-protection=standard")
}

#[test]
fn riscv64() -> Result<()> {
    check("riscv64", "")
}
