//! One installation of the programs under test, which the tests of builds and of the C ABI share.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result};

use crate::project::{Project, assert_mentions};
use crate::support::{self, HOTLINK, PROJECT, Run};

pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| install().expect("scripts/install"));

fn install() -> Result<PathBuf> {
    let built = support::fresh_folder("driver/built")?;
    symlink(HOTLINK, built.join("hotlink"))?;
    symlink(env!("CARGO_BIN_EXE_cargo-hotlink"), built.join("cargo-hotlink"))?;
    // For tests, Cargo leaves the archive among the dependencies, with a hash in its name.
    let archive = (fs::read_dir(Path::new(HOTLINK).with_file_name("deps"))?.flatten())
        .filter(|file| {
            file.file_name()
                .to_str()
                .is_some_and(|name| name.starts_with("libhotlink") && name.ends_with(".a"))
        })
        .max_by_key(|file| file.metadata().and_then(|metadata| metadata.modified()).ok());
    symlink(archive.context("libhotlink.a was not built")?.path(), built.join("libhotlink.a"))?;

    let prefix = support::fresh_folder("driver/prefix")?;
    support::command(format!("{PROJECT}/scripts/install")).arg(&prefix).arg("--from").arg(built).finish()?;
    Ok(prefix)
}

/// A command as it is run by someone who has installed hotlink.
pub fn user_command(project: &Project, program: &str) -> Command {
    let mut command = project.command(program);
    command.env("PATH", format!("{}/bin:{}", PREFIX.display(), std::env::var("PATH").unwrap_or_default()));
    command.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig"));
    command
}

#[test]
fn linker_dir_needs_to_write_nothing() -> Result<()> {
    let project = Project::new("installed-linker-dir")?;
    let mut hotlink = user_command(&project, "hotlink");
    let printed = hotlink.arg("linker-dir").env("XDG_CACHE_HOME", project.path("cache")).succeed()?;
    assert_eq!(Path::new(printed.trim_end()), PREFIX.canonicalize()?.join("libexec/hotlink"));
    assert!(!project.path("cache").exists());
    Ok(())
}

#[test]
fn the_man_page_and_completions_know_the_options() -> Result<()> {
    let project = Project::new("manual")?;
    let page = project.command("man").arg("-l").arg(PREFIX.join("share/man/man1/hotlink.1")).succeed()?;
    assert_mentions(&page, &["bisect", "--shuffle", "HOTLINK_FLAGS"]);
    let complete = r#". "$0"; COMP_WORDS=(hotlink rewrite --shu) COMP_CWORD=2; _hotlink hotlink --shu rewrite; echo $COMPREPLY"#;
    let mut bash = project.command("bash");
    bash.args(["-c", complete]).arg(PREFIX.join("share/bash-completion/completions/hotlink"));
    assert_eq!(bash.succeed()?, "--shuffle\n");
    Ok(())
}
