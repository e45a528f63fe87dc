//! Each seed picks a program and a way to build it. Rewritten, it must pass the verifier and print the same.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::generator::{self, GAPS, REACHES, Random};
use crate::support::{self, COMPILERS, Host, Run};

/// A compiled program in a folder of its own.
pub struct Program {
    pub folder: PathBuf,
    pub arch: &'static str,
    compiler: &'static str,
    flags: Vec<String>,
}

impl Program {
    pub fn compile(
        name: &str,
        arch: &'static str,
        compiler: &'static str,
        flags: &str,
        source: &str,
    ) -> Result<Self> {
        let folder = support::fresh_folder(&format!("verify/{name}-{arch}"))?;
        fs::write(folder.join("main.cpp"), source)?;
        let program =
            Program { folder, arch, compiler, flags: flags.split_whitespace().map(String::from).collect() };
        program.driver().args(["-w", "-c", "main.cpp"]).finish()?;
        Ok(program)
    }

    pub fn driver(&self) -> Command {
        let mut driver = support::compiler(self.compiler, self.arch, true);
        driver.current_dir(&self.folder).args(&self.flags);
        driver
    }

    pub fn link(&self, name: &str, linker: Vec<String>, more: &[&str]) -> Result<PathBuf> {
        self.driver().args(linker).args(["main.o", "-o", name]).args(more).finish()?;
        Ok(self.folder.join(name))
    }

    pub fn run(&self, file: &Path) -> Result<String> {
        support::target_program(self.arch, file).current_dir(&self.folder).succeed()
    }
}

fn flags(random: &mut Random, arch: &str) -> String {
    let own: &[&str] = match arch {
        "x86_64" => &["", "-fcf-protection", "-fno-plt", "-mno-red-zone"],
        "aarch64" => &["", "-mbranch-protection=standard", "-mbranch-protection=pac-ret+leaf"],
        _ => &["", "-msave-restore", "-mcmodel=medany", "-march=rv64g"],
    };
    let choices: [&[&str]; 4] = [
        &["-O0", "-O1", "-O2", "-O2", "-O3", "-Os"],
        &[
            "-fPIE -pie",
            "-fPIC -pie",
            "-fno-pie -no-pie",
            "-fPIE -pie",
            "-fno-pie -no-pie",
            "-fno-pie -static",
        ],
        &["", "", "-ffunction-sections", "-fno-omit-frame-pointer", "-fnon-call-exceptions"],
        own,
    ];
    choices.map(|flags| random.pick(flags)).join(" ")
}

/// Returns whether the program could be judged. A few crash when linked plainly, through a fault of the toolchain.
fn check(arch: &'static str, seed: u64) -> Result<bool> {
    let mut random = Random(seed);
    let (compiler, flags) = (random.pick(&COMPILERS), flags(&mut random, arch));
    // mold's relocations are of no use on RISC-V.
    let host = random.pick(&[Host::Lld, Host::Gnu, if arch == "riscv64" { Host::Lld } else { Host::Mold }]);
    let reach = if random.below(16) == 0 { REACHES[5] } else { random.pick(&REACHES[2..5]) };
    let source = generator::program(seed, reach, random.pick(&GAPS));
    let program = Program::compile(&format!("seed-{seed}"), arch, compiler, &flags, &source)?;
    let Ok(expected) = program.link("plain", host.plain(), &[]).and_then(|plain| program.run(&plain)) else {
        println!("{arch} seed {seed} fails without hotlink: {compiler} {flags}, {host:?}");
        fs::remove_dir_all(&program.folder)?;
        return Ok(false);
    };

    let stubs = random.pick(&["", support::NO_STUBS]);
    let shuffles = ["shuffle=1".into(), format!("shuffle=2{}{stubs}", support::EVERY_PASS)];
    for option in shuffles.into_iter().chain(["instrument=profile".into(), format!("profile=profile{stubs}")])
    {
        let option = format!("-Wl,--hotlink-verify,--hotlink-report=report.json,--hotlink-{option}");
        let printed = program.run(&program.link("rewritten", host.hosted(), &[&option])?)?;
        ensure!(
            printed == expected,
            "with {option}, {} prints {printed:?}, not {expected:?}",
            program.folder.display()
        );
        let moved = support::read_report(&program.folder.join("report.json"))?["functions"]["moved"].as_u64();
        ensure!(
            moved > Some(generator::FUNCTIONS as u64 / 2),
            "with {option}, only {moved:?} functions moved"
        );
    }
    fs::remove_dir_all(&program.folder)?;
    Ok(true)
}

fn seeds() -> Result<Range<u64>> {
    let range = env::var("PROGRAMS").unwrap_or("0..4".into());
    let (first, end) = range.split_once("..").context("PROGRAMS is a range of seeds, such as 0..1000")?;
    Ok(first.parse()?..end.parse()?)
}

fn check_all(arch: &'static str) -> Result<()> {
    let (mut passes, mut failures) = (0, Vec::new());
    for seed in seeds()? {
        match check(arch, seed) {
            Ok(is_judged) => passes += usize::from(is_judged),
            Err(error) => {
                println!("{arch} seed {seed}: {error:#}");
                failures.push(seed);
            }
        }
    }
    println!("{passes} programs pass on {arch}");
    ensure!(failures.is_empty(), "these seeds fail, and their files are kept: {failures:?}");
    ensure!(5 * passes >= 4 * seeds()?.count(), "too many programs fail without hotlink");
    Ok(())
}

#[test]
fn x86_64() -> Result<()> {
    check_all("x86_64")
}

#[test]
fn aarch64() -> Result<()> {
    check_all("aarch64")
}

#[test]
fn riscv64() -> Result<()> {
    check_all("riscv64")
}
