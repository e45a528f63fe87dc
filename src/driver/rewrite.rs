//! `hotlink rewrite`: the engine on a file that is already linked.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{files, warn};
use crate::{Error, Options, Output};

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
    write(output, &in_memory(input, &files::map(input)?, &with_files(options, input, output))?)
}

/// Tells the library where split DWARF is and where it goes.
pub fn with_files(options: &Options, input: &Path, output: &Path) -> Options {
    let (mut options, mut package) = (options.clone(), input.as_os_str().to_owned());
    package.push(".dwp");
    options.host.package = Some(PathBuf::from(package)).filter(|package| package.is_file());
    options.host.output = Some(output.into());
    options
}

pub fn write(path: &Path, rewritten: &Output) -> Result<()> {
    rewritten.warnings.iter().for_each(|warning| warn(warning));
    files::replace(path, &rewritten.image, files::EXECUTABLE)
}

/// Rewrites `image`, which was read from `input`.
pub fn in_memory(input: &Path, image: &[u8], options: &Options) -> Result<Output> {
    let _progress = spinner(format!("rewriting {}", input.display()));
    crate::rewrite(image, options).map_err(|error| match error {
        Error::Options(_) | Error::Profile { .. } | Error::Io { .. } => error.into(),
        // The library sees only bytes, so its complaints about an image lack the file's name.
        _ => anyhow::Error::new(error).context(input.display().to_string()),
    })
}

pub fn with_report(input: &Path, image: &[u8], options: &Options) -> Result<(Output, serde_json::Value)> {
    let report = tempfile::Builder::new().suffix(".json").tempfile()?.into_temp_path();
    let rewritten =
        in_memory(input, image, &Options { report: Some(report.to_path_buf()), ..options.clone() })?;
    Ok((rewritten, serde_json::from_slice(&std::fs::read(&report)?)?))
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
