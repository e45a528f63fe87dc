//! A folder with scripts and programs for one test.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::support::{self, HOTLINK, PROJECT, Run};

pub struct Folder(PathBuf);

impl Folder {
    pub fn new(name: &str) -> Result<Self> {
        let folder = Folder(support::fresh_folder(&format!("commands/{name}"))?);
        fs::create_dir(folder.path("tmp"))?;
        Ok(folder)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        Ok(fs::read(self.path(name))?)
    }

    pub fn write(&self, name: &str, contents: &str) -> Result<()> {
        fs::create_dir_all(self.path(name).with_file_name(""))?;
        Ok(fs::write(self.path(name), contents)?)
    }

    pub fn script(&self, name: &str, body: &str) -> Result<()> {
        self.write(name, &format!("#!/bin/sh\n{body}\n"))?;
        Ok(fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755))?)
    }

    /// Runs a shell line here. It finds `hotlink`, and the test programs' sources under `$SOURCES`.
    pub fn shell(&self, line: &str) -> Command {
        let mut shell = support::command("sh");
        let path =
            format!("{}:{}", HOTLINK.trim_end_matches("/hotlink"), std::env::var("PATH").unwrap_or_default());
        shell.args(["-ec", line]).current_dir(&self.0).env("PATH", path).env("TMPDIR", self.path("tmp"));
        shell.env("SOURCES", format!("{PROJECT}/tests/commands/programs"));
        shell
    }

    pub fn json(&self, line: &str) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.shell(line).succeed()?)?)
    }

    #[track_caller]
    pub fn assert_no_litter(&self) {
        assert_eq!(fs::read_dir(self.path("tmp")).map(Iterator::count).ok(), Some(0));
    }
}

#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in:\n{message}");
}
