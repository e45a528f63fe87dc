//! `--pgo`: rustc's profile-guided optimization, beneath hotlink's.
//!
//! hotlink's counts should come from the code that PGO makes, so a full training has two rounds. The first
//! runs code that counts for rustc. `optimize` merges those counts, which ends that round. From then on every
//! step compiles with the merged profile, and a run counts only for hotlink.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use cargo_config2::Flags;

use super::workspace::Workspace;
use crate::driver::interrupt::{self, Temporary};
use crate::driver::messages::ChildFailed;
use crate::driver::{files, rewrite};

pub struct Pgo {
    /// rustc's counts, as the programs write them and as rustc reads them.
    raw: PathBuf,
    merged: PathBuf,
    /// hotlink's counts of each round.
    pub first_round: PathBuf,
    pub second_round: PathBuf,
}

impl Pgo {
    pub fn new(workspace: &Workspace) -> Result<Self> {
        workspace.arguments.refuse_setting("rustflags")?;
        let [raw, merged, first_round, second_round] =
            ["raw", "merged.profdata", "first-round", "second-round"]
                .map(|name| workspace.profile_folder().join("pgo").join(name));
        Ok(Self { raw, merged, first_round, second_round })
    }

    pub fn is_first_round(&self) -> bool {
        !self.merged.exists()
    }

    /// The user's flags for rustc, with those of the present round.
    pub fn rustflags(&self, workspace: &Workspace) -> Result<String> {
        let mut flags = workspace.config.rustflags(&workspace.triple)?.unwrap_or(Flags::default());
        if self.is_first_round() {
            // Better to learn now that the tool is missing than after the training.
            find_profdata(workspace)?;
            flags.push(format!("-Cprofile-generate={}", self.raw.display()));
        } else {
            flags.push(format!("-Cprofile-use={}", self.merged.display()));
        }
        Ok(flags.encode()?)
    }

    /// Ends the first round. It merges again only if a program of that round has run since.
    pub fn merge(&self, workspace: &Workspace) -> Result<()> {
        let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
        let raw = fs::read_dir(&self.raw).into_iter().flatten().flatten().map(|entry| entry.path());
        // A program that is killed leaves an empty file.
        let raw: Vec<_> = raw.filter(|path| fs::metadata(path).is_ok_and(|file| file.len() > 0)).collect();
        let newest: Option<SystemTime> = raw.iter().filter_map(|path| modified(path)).max();
        if newest <= modified(&self.merged) {
            ensure!(
                !self.is_first_round(),
                "there is no profile in {}; train with `cargo hotlink run --pgo -- ARGS` first, \
                 and let the program exit by itself",
                self.raw.display()
            );
            return Ok(());
        }
        let _progress = rewrite::spinner("merging rustc's profiles".into());
        let scratch = Temporary::folder()?;
        let mut merge = Command::new(find_profdata(workspace)?);
        let status =
            interrupt::run(merge.arg("merge").arg("-o").arg(scratch.join("merged")).args(raw))?.status;
        ensure!(status.success(), ChildFailed::from(status));
        files::replace(&self.merged, &files::map(&scratch.join("merged"))?, files::DATA)
    }
}

/// The format of raw profiles changes between LLVM's releases, so the tool must be of rustc's own.
fn find_profdata(workspace: &Workspace) -> Result<OsString> {
    if let Some(tool) = env::var_os("LLVM_PROFDATA") {
        return Ok(tool);
    }
    let ask_rustc = |question: &str| answer(Command::from(workspace.config.rustc()).arg(question));
    let version = llvm_version(&ask_rustc("-vV")).context("rustc does not say which LLVM it has")?;
    let libraries = ask_rustc("--print=target-libdir");
    let rustups = Path::new(libraries.trim_end()).with_file_name("bin").join("llvm-profdata");
    let is_right = |tool: &OsStr| llvm_version(&answer(Command::new(tool).arg("--version"))) == Some(version);
    let candidates: [OsString; 3] =
        [rustups.into(), format!("llvm-profdata-{version}").into(), "llvm-profdata".into()];
    match candidates.into_iter().find(|tool| is_right(tool)) {
        Some(tool) => Ok(tool),
        None => bail!(
            "--pgo needs llvm-profdata of LLVM {version}, which rustc has; run `rustup component add llvm-tools`, \
             install llvm-{version}, or name the program in LLVM_PROFDATA"
        ),
    }
}

/// What a program prints, or nothing if it cannot be run.
fn answer(command: &mut Command) -> String {
    command.output().map(|ended| String::from_utf8_lossy(&ended.stdout).into()).unwrap_or_default()
}

fn llvm_version(text: &str) -> Option<u32> {
    text.split_once("LLVM version")?.1.trim_start_matches([':', ' ']).split('.').next()?.parse().ok()
}
