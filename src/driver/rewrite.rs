//! `hotlink rewrite`: the engine on a file that is already linked.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{files, warn};
use crate::{Error, Options};

#[derive(clap::Args)]
pub struct Arguments {
    /// An executable or shared object, linked with -Wl,-q
    file: PathBuf,

    /// Where to write the result
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,

    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    rewrite_file(&arguments.file, &arguments.output, &arguments.options)
}

pub fn rewrite_file(input: &Path, output: &Path, options: &Options) -> Result<()> {
    let progress = spinner(format!("rewriting {}", input.display()));
    let rewritten = crate::rewrite(&files::map(input)?, options).map_err(|error| blame(input, &error))?;
    files::replace(output, &rewritten.image, files::EXECUTABLE)?;
    drop(progress);
    rewritten.warnings.iter().for_each(|warning| warn(warning));
    Ok(())
}

/// The library sees only bytes, so its complaints about an image lack the file's name.
pub fn blame(input: &Path, error: &Error) -> anyhow::Error {
    match error {
        Error::Options(_) | Error::Profile { .. } | Error::Io { .. } => anyhow!("{error}"),
        _ => anyhow!("{}: {error}", input.display()),
    }
}

/// Shows `message` and the elapsed time on a terminal, until it is dropped.
pub fn spinner(message: String) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}").expect("a valid template");
    let bar = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
    bar.set_message(message);
    if std::io::stderr().is_terminal() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}
