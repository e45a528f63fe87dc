//! A small C program in a folder of its own, for the tests to link in many ways.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use object::{Object, ObjectSection};

use crate::support::{self, HOTLINK, Host, PROJECT, Run};

pub const ARCH: &str = std::env::consts::ARCH;
pub const SHUFFLE: &str = "-Wl,--hotlink-shuffle=1";
/// What `app` prints.
pub const ANSWER: &str = "871 takes 178 steps\n";

pub struct Project {
    pub folder: PathBuf,
    pub arch: &'static str,
}

impl Project {
    pub fn new(name: &str) -> Result<Self> {
        Self::for_arch(name, ARCH)
    }

    /// Holds `app.o`, and `app.fdata`, a profile of it.
    pub fn for_arch(name: &str, arch: &'static str) -> Result<Self> {
        let project = Self { folder: support::fresh_folder(&format!("driver/{name}"))?, arch };
        project.write("app.c", fs::read(Path::new(PROJECT).join("examples/app.c"))?)?;
        project.write("app.fdata", "0 [unknown] 0 1 main 0 0 1\n0 [unknown] 0 1 steps 0 0 999\n")?;
        project.cc().args(["-O2", "-fPIC", "-c", "app.c"]).finish()?;
        Ok(project)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        Ok(fs::read(self.path(name))?)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        fs::create_dir_all(self.path(name).parent().unwrap_or(&self.folder))?;
        Ok(fs::write(self.path(name), contents)?)
    }

    pub fn write_script(&self, name: &str, body: &str) -> Result<()> {
        self.write(name, format!("#!/bin/sh\n{body}\n"))?;
        Ok(fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755))?)
    }

    pub fn command(&self, program: &str) -> Command {
        self.here(support::command(program))
    }

    pub fn hotlink(&self) -> Command {
        self.command(HOTLINK)
    }

    /// hotlink under one of the names in its linker folder.
    pub fn called_as(&self, name: &str) -> Command {
        self.command(&format!("{}/{name}", *support::LINKER_DIR))
    }

    pub fn cc(&self) -> Command {
        self.here(support::compiler("gcc", self.arch, false))
    }

    /// Links `app.o` into `app` without hotlink.
    pub fn link_plainly(&self, host: Host) -> Command {
        self.link_with(host.plain())
    }

    /// Links `app.o` into `app` through hotlink.
    pub fn link(&self, host: Host) -> Command {
        self.link_with(host.hosted())
    }

    pub fn expect_answer(&self, name: &str) -> Result<()> {
        let printed = self.here(support::target_program(self.arch, &self.path(name))).succeed()?;
        ensure!(printed == ANSWER, "{name} prints {printed:?}");
        Ok(())
    }

    /// The program works, and hotlink has moved code in it.
    pub fn expect_rewritten(&self, name: &str) -> Result<()> {
        ensure!(is_rewritten(&self.path(name))?, "{name} was not rewritten");
        self.expect_answer(name)
    }

    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files =
            fs::read_dir(&self.folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        files.sort();
        Ok(files)
    }

    fn link_with(&self, flags: Vec<String>) -> Command {
        let mut cc = self.cc();
        cc.args(flags).args(["app.o", "-o", "app"]);
        cc
    }

    fn here(&self, mut command: Command) -> Command {
        command.current_dir(&self.folder);
        command
    }
}

pub fn section_names(path: &Path) -> Result<Vec<String>> {
    let bytes = fs::read(path)?;
    object::File::parse(&*bytes)?.sections().map(|section| Ok(section.name()?.into())).collect()
}

pub fn is_rewritten(path: &Path) -> Result<bool> {
    Ok(section_names(path)?.iter().any(|name| name == ".text.hotlink"))
}

/// Runs a test once for each host, in a project of its own.
pub fn with_each_host(name: &str, test: impl Fn(&Project, Host) -> Result<()>) -> Result<()> {
    Host::ALL.iter().try_for_each(|&host| {
        let project = Project::new(&format!("{name}-{}", host.name()))?;
        test(&project, host).map_err(|error| error.context(format!("with {host:?}")))
    })
}

#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in:\n{message}");
}
