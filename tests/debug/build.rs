//! A program that is linked once with `-q`, and its shuffled copies.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::support::{HOTLINK, Host, PROJECT, Run, command, compiler, fresh_folder, target_program, text};

pub struct Build {
    pub arch: &'static str,
    pub folder: PathBuf,
    pub plain: PathBuf,
}

pub fn source(name: &str) -> PathBuf {
    Path::new(PROJECT).join("tests/debug/programs").join(name)
}

pub fn llvm(tool: &str) -> Command {
    command(format!("llvm-{tool}-22"))
}

impl Build {
    pub fn empty(name: &str, arch: &'static str) -> Result<Build> {
        let test = std::thread::current().name().unwrap_or_default().replace("::", "-");
        let folder = fresh_folder(&format!("debug/{test}/{arch}-{}", name.replace([' ', '/', ','], "")))?;
        Ok(Build { arch, plain: folder.join("plain"), folder })
    }

    /// `line` is a compiler, a source and flags. `other.c` is linked in too.
    pub fn new(arch: &'static str, host: Host, line: &str) -> Result<Build> {
        let build = Build::empty(&format!("{}-{line}", host.name()), arch)?;
        build.compile(line)?.args(host.plain()).args(["-Wl,-q", "-o", "plain"]).finish()?;
        Ok(build)
    }

    /// Each line is a compiler, a source and flags. The first one's compiler links, with its linker flags.
    pub fn of_sources(arch: &'static str, lines: [&str; 2]) -> Result<Build> {
        let build = Build::empty(&lines.concat(), arch)?;
        build.compile_each(lines)?.args(Host::Lld.plain()).args(["-Wl,-q", "-o", "plain"]).finish()?;
        Ok(build)
    }

    /// Returns the command that links the objects.
    pub fn compile_each(&self, lines: [&str; 2]) -> Result<Command> {
        let [first, second] = lines.map(|line| Vec::from_iter(line.split(' ')));
        let driver = |words: &[&str]| {
            let mut driver = compiler(words[0], self.arch, false);
            driver.current_dir(&self.folder).args(["-O2", "-g"]).args(&words[2..]);
            driver
        };
        for (words, object) in [(&first, "first.o"), (&second, "second.o")] {
            driver(words).arg("-c").arg(source(words[1])).args(["-o", object]).finish()?;
        }
        let mut link = driver(&first);
        link.args(["first.o", "second.o"]);
        Ok(link)
    }

    /// Links the objects of [`Self::compile_each`] as `output`, with a profile that the first call records.
    pub fn optimize(&self, host: Host, output: &str, flags: &[&str]) -> Result<PathBuf> {
        let link = |output: &str| {
            let mut link = compiler("gcc", self.arch, false);
            link.current_dir(&self.folder).args(["first.o", "second.o", "-o", output]).args(host.hosted());
            link
        };
        let profile = self.folder.join("profile");
        if !profile.exists() {
            link("counting").arg(format!("-Wl,--hotlink-instrument={}", profile.display())).finish()?;
            target_program(self.arch, &self.folder.join("counting")).finish()?;
        }
        let ended = link(output).arg("-Wl,--hotlink-profile=profile").args(flags).finish()?;
        ensure!(ended.stderr.is_empty(), "{}", text(&ended.stderr));
        Ok(self.folder.join(output))
    }

    /// Returns the command that links the objects.
    pub fn compile(&self, line: &str) -> Result<Command> {
        let words: Vec<&str> = line.split(' ').collect();
        let driver = |is_cxx| {
            let mut driver = compiler(words[0], self.arch, is_cxx);
            driver.current_dir(&self.folder).args(["-O2", "-g"]).args(&words[2..]);
            driver
        };
        let is_cxx = words[1].ends_with(".cpp");
        driver(is_cxx).arg("-c").arg(source(words[1])).args(["-o", "main.o"]).finish()?;
        driver(false).arg("-c").arg(source("other.c")).finish()?;
        let mut link = driver(is_cxx);
        link.args(["main.o", "other.o"]);
        Ok(link)
    }

    /// Returns the output and the warnings.
    pub fn rewrite(&self, options: &[&str]) -> Result<(PathBuf, String)> {
        let output = self.folder.join("shuffled");
        let ended =
            command(HOTLINK).arg("rewrite").arg(&self.plain).arg("-o").arg(&output).args(options).finish()?;
        Ok((output, text(&ended.stderr)))
    }

    pub fn shuffle(&self, options: &[&str]) -> Result<PathBuf> {
        let (output, warnings) = self.rewrite(&[&["--shuffle=1"], options].concat())?;
        ensure!(warnings.is_empty(), "{}: {warnings}", output.display());
        let run = |program| target_program(self.arch, program).succeed();
        ensure!(run(&output)? == run(&self.plain)?, "{} prints something else", output.display());
        Ok(output)
    }

    pub fn check(&self) -> Result<()> {
        crate::compare::check(&self.plain, &self.shuffle(&[])?)
    }
}
