//! `hotlink rewrite`: the engine on a file that is already linked.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::files::{self, Batch, Contents, extent};
use super::interrupt::Temporary;
use super::library::{self, Job, Scope};
use crate::emit::OutputFile;
use crate::{Error, Options, Output};

/// Fewer zeros than this after an image are padding, and not data.
const PADDING: usize = 4096;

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

pub fn run(Arguments { file: input, output, options }: &Arguments) -> Result<()> {
    let options = with_files(options, input, output);
    check(input, &[], &options)?;
    save(input, output, &run_job(input, &files::map(input)?, &Job::new(options, Scope::OneOutput))?)
}

/// Tells the library where the input and its split DWARF are, and where the output goes.
pub fn with_files(options: &Options, input: &Path, output: &Path) -> Options {
    let mut options = options.clone();
    options.input = Some(input.into());
    options.host.package = Some(package_of(input)).filter(|package| package.is_file());
    options.host.output = Some(output.into());
    options
}

/// Fails if the output, the report or one of `more_outputs` would destroy a file that the rewrite reads.
/// Only the output may take the place of `input`.
pub fn check(input: &Path, more_outputs: &[&Path], options: &Options) -> Result<()> {
    let (job, output) = (Job::new(options.clone(), Scope::OneOutput), options.host.output.as_deref());
    let others = [&options.profiled_binary, &options.host.package].into_iter().flatten();
    let others: Vec<_> = others.map(|path| &**path).filter(|path| !files::is_same(path, input)).collect();
    job.check(more_outputs, &[input])?;
    job.check(&[more_outputs, output.as_slice()].concat(), &others)
}

/// Writes what was made of `input`, with its side files: all of them, or none.
pub fn save(input: &Path, output: &Path, rewritten: &Output<impl Contents>) -> Result<()> {
    if !files::is_same(input, output) {
        let side_files: Vec<_> = rewritten.side_files.iter().map(|file| &file.path).collect();
        files::refuse_overwriting(&side_files, &[input, &package_of(input)])?;
    }
    let mut batch = Batch::default();
    batch.add_version_of(input, output, &rewritten.image)?;
    library::commit(output, rewritten, batch)
}

/// Rewrites `image`, which was read from `input`. Nothing is written yet.
pub fn in_memory(input: &Path, image: &[u8], options: &Options) -> Result<Output> {
    run_job(input, image, &Job::new(options.clone(), Scope::OneOutput)).map(Output::in_memory)
}

pub fn run_job<'a>(input: &Path, image: &'a [u8], job: &Job) -> Result<Output<OutputFile<'a>>> {
    // Such data is often found by its offset or covered by a signature, so a copy at the new end would not do.
    let appended = &image[extent::of_image(image).unwrap_or(image.len())..];
    ensure!(
        appended.len() < PADDING && appended.iter().all(|&byte| byte == 0),
        "{}: {} bytes of data are appended to the file, and a rewrite would lose them; \
         rewrite the file first, and append the data afterwards",
        input.display(),
        appended.len()
    );
    let _progress = spinner(format!("rewriting {}", input.display()));
    job.rewrite(image).map_err(|error| match error.downcast_ref() {
        None | Some(Error::Options(_) | Error::Profile { .. } | Error::Io { .. }) => error,
        // The library sees only bytes, so its complaints about an image lack the file's name.
        Some(_) => error.context(input.display().to_string()),
    })
}

pub fn with_report(input: &Path, image: &[u8], options: &Options) -> Result<(Output, serde_json::Value)> {
    let folder = Temporary::folder()?;
    let options = Options { report: Some(folder.join("report.json")), ..options.clone() };
    let mut rewritten = in_memory(input, image, &options)?;
    let report = rewritten.side_files.pop().context("the rewrite made no report")?;
    Ok((rewritten, serde_json::from_slice(&report.bytes)?))
}

fn package_of(program: &Path) -> PathBuf {
    [program.as_os_str(), ".dwp".as_ref()].into_iter().collect::<OsString>().into()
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
