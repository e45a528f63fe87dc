//! `cargo hotlink`: the three steps for a Cargo project.
//!
//! rustc deletes its objects after a link, so a second link would mean compiling the crate again,
//! with all of its LTO. Instead Cargo builds each program once, with the user's own linker and with
//! relocations kept, and every step rewrites that image into the place where Cargo puts the program.

mod rustc_wrapper;
mod workspace;

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;

use self::workspace::{Selection, Target, Workspace};
use super::messages::note;
use super::{files, rewrite};
use crate::capi::arguments;
use crate::{Error, Options};

/// Make a Cargo project's programs faster: instrument, run, optimize
#[derive(Parser)]
#[command(name = "cargo-hotlink", bin_name = "cargo hotlink", version)]
#[command(after_help = "Every step also takes hotlink's link options, such as --hotlink-report=FILE.")]
enum Step {
    /// Build programs that count their branches into target/hotlink
    Instrument(Selection),
    /// Instrument a program and run it, through Cargo's runner if there is one
    Run {
        #[command(flatten)]
        selection: Selection,
        /// Arguments for the program
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Build programs that are laid out for the runs so far
    Optimize(Selection),
}

pub fn run(mut words: Vec<OsString>) -> Result<ExitCode> {
    if words.first().is_some_and(|word| word == "hotlink") {
        words.remove(0);
    } else if let Some(rustc) = rustc_wrapper::command(&words) {
        return exec(rustc);
    }
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    let is_ours = |word: &mut OsString| word.as_encoded_bytes().starts_with(arguments::PREFIX.as_bytes());
    let ours: Vec<_> = words.extract_if(..end, is_ours).collect();
    let options = arguments::parse(ours.iter().map(OsString::as_os_str))?;

    match Step::parse_from(["cargo-hotlink".into()].into_iter().chain(words)) {
        Step::Instrument(selection) => {
            let workspace = Workspace::load(selection)?;
            instrument(&workspace, &workspace.targets()?, options)?;
        }
        Step::Run { selection, arguments } => {
            let workspace = Workspace::load(selection)?;
            let program = instrument(&workspace, &[workspace.program_to_run()?], options)?.remove(0);
            let mut command = workspace.runner(&program)?;
            command.args(arguments);
            return exec(command);
        }
        Step::Optimize(selection) => optimize(&Workspace::load(selection)?, options)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn instrument(workspace: &Workspace, targets: &[Target], mut options: Options) -> Result<Vec<PathBuf>> {
    options.instrument.get_or_insert_with(|| workspace.profile_folder());
    let instrument = |target| {
        let file = workspace.build_for_rewrite(target)?;
        if let Some(reason) = rewrite_in_place(&file, &options)? {
            bail!("{}: {reason}", file.display());
        }
        status("Instrumented", &file);
        Ok(file)
    };
    targets.iter().map(instrument).collect()
}

fn optimize(workspace: &Workspace, mut options: Options) -> Result<()> {
    const ADVICE: &str = "train with `cargo hotlink run -- ARGS` first";
    if options.profile.is_empty() && options.shuffle.is_none() {
        let folder = workspace.profile_folder();
        ensure!(folder.exists(), "there is no profile in {}; {ADVICE}", folder.display());
        options.profile.push(folder);
    }
    let mut optimized = 0;
    for target in workspace.targets()? {
        let file = workspace.build_for_rewrite(&target)?;
        if let Some(reason) = rewrite_in_place(&file, &options)? {
            note(&format!("{} is built as usual: {reason}", file.display()));
            workspace.build_plainly(&target)?;
        } else {
            status("Optimized", &file);
            optimized += 1;
        }
    }
    ensure!(optimized > 0, "nothing was optimized; {ADVICE}");
    Ok(())
}

/// Returns the reason if the library declines. `file` is a hard link to Cargo's own copy, which stays as it is.
fn rewrite_in_place(file: &Path, options: &Options) -> Result<Option<String>> {
    let mut options = options.clone();
    options.host = rustc_wrapper::host_options(&files::map(file)?)?;
    let Err(error) = rewrite::rewrite_file(file, file, &options) else { return Ok(None) };
    match error.downcast_ref() {
        Some(Error::Declined(reason)) => Ok(Some(reason.clone())),
        _ => Err(error),
    }
}

fn status(verb: &str, file: &Path) {
    eprintln!("{verb:>12} {}", file.display());
}

fn exec(mut command: Command) -> Result<ExitCode> {
    Err(command.exec()).with_context(|| format!("cannot run {}", OsStr::display(command.get_program())))
}
