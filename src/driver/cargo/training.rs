//! Training through `cargo run`, `cargo test` and `cargo bench`.
//!
//! Cargo puts its plain files back just before it runs anything. So this program stands in as the target's
//! runner, and instruments them then. The program still gets the folder and the variables that Cargo gives it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::counts::Counts;
use super::images::{Image, Images};
use super::program::{Kind, Program, status};
use crate::capi::arguments;
use crate::driver::files;
use crate::driver::library::{self, Scope};
use crate::driver::messages::note;

/// The first argument of this program as the runner.
const MARK: &str = "--as-runner";
/// Holds a [`Handover`] as JSON.
const HANDOVER: &str = "CARGO_HOTLINK_TRAINING";

/// How to instrument.
#[derive(Deserialize, Serialize)]
pub struct Training {
    /// The user's `--hotlink-` options, and the folder that their paths start from.
    pub options: Vec<OsString>,
    pub folder: PathBuf,
    pub counts: Counts,
    pub scope: Scope,
    pub is_quiet: bool,
}

#[derive(Deserialize, Serialize)]
struct Handover {
    training: Training,
    images: Images,
    /// All but the tests.
    programs: Vec<Program>,
    /// The variable that makes us the runner, and the words of the user's own runner.
    variable: String,
    runner: Vec<OsString>,
}

impl Training {
    pub fn instrument(&self, program: &Program, image: Image) -> Result<()> {
        let mut options = arguments::parse(self.options.iter().map(OsString::as_os_str))?;
        let counts = options.instrument.take().map(|counts| Counts(self.folder.join(counts)));
        counts.as_ref().unwrap_or(&self.counts).direct(&mut options, &self.options, program, &image);
        options.report = options.report.map(|report| self.folder.join(report));
        program.rewrite(image, options, self.scope)?;
        if !self.is_quiet {
            status("Instrumented", program.destination().display());
        }
        Ok(())
    }

    /// Has `cargo` start everything through us, and us through `runner`.
    pub fn install(
        self,
        cargo: &mut Command,
        triple: &str,
        runner: Vec<OsString>,
        images: Images,
        mut programs: Vec<Program>,
    ) -> Result<()> {
        // Cargo splits the variable at spaces. It has found this program on PATH once, so it can again.
        let ours = env::current_exe()?.display().to_string();
        let ours = if ours.contains(char::is_whitespace) { "cargo-hotlink" } else { &ours };
        let variable = format!("CARGO_TARGET_{}_RUNNER", triple.to_uppercase().replace(['-', '.'], "_"));
        cargo.env(&variable, format!("{ours} {MARK}"));
        programs.retain(|program| program.kind != Kind::Test);
        cargo.env(
            HANDOVER,
            serde_json::to_string(&Handover { training: self, images, programs, variable, runner })?,
        );
        Ok(())
    }
}

/// If Cargo has started this program as the runner, the command to become.
pub fn as_runner(words: &[OsString]) -> Option<Result<Command>> {
    let [mark, file, arguments @ ..] = words else { return None };
    (mark == MARK).then(|| prepare(file.as_ref(), arguments))
}

fn prepare(file: &Path, arguments: &[OsString]) -> Result<Command> {
    let handover = env::var(HANDOVER).context("only Cargo may start the runner")?;
    let Handover { training, images, programs, variable, runner } = serde_json::from_str(&handover)?;
    let subject = programs.iter().find(|program| files::is_same(&program.file, file)).cloned();
    let package = env::var("CARGO_PKG_NAME").unwrap_or_default();
    let subject = subject.unwrap_or(Program { file: file.into(), package, kind: Kind::Test });

    // A test may start the binaries or load the libraries. Those that are done have no image any more.
    for product in programs.iter().filter(|other| other.kind == Kind::Product && other.file != subject.file) {
        let Some(image) = images.of(&product.file)? else { continue };
        if let Err(error) = training.instrument(product, image) {
            let Some(reason) = library::declined(&error) else { return Err(error) };
            note(&format!("{} does not count: {reason}", product.file.display()));
        }
    }
    // rustdoc links a doctest itself, so that has no image either.
    let file = match images.of(file)? {
        Some(image) => training.instrument(&subject, image).map(|()| subject.destination())?,
        None => file.into(),
    };

    let words = [&runner[..], &[file.into()], arguments].concat();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env_remove(HANDOVER).env_remove(variable);
    Images::uninstall(&mut command);
    Ok(command)
}
