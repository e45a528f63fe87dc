//! `hotlink profile`: merging, converting and looking at profiles.

mod listing;
mod show;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::files;
use super::messages::note;
use crate::profile::{Format, Loader, is_library, is_recording};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Merge profiles of any format into one file
    Convert(Convert),
    /// List the hottest functions of a profile, or one function with its counts
    Show(show::Arguments),
}

#[derive(clap::Args)]
pub struct Convert {
    /// Profile folders, .hlprof, .fdata, YAML, pre-aggregated text or perf.data
    #[arg(value_name = "INPUT", required_unless_present = "weighted_input")]
    inputs: Vec<PathBuf>,

    /// An input whose counts are multiplied by WEIGHT; repeatable
    #[arg(long, value_name = "WEIGHT,INPUT", value_parser = weighted_input)]
    weighted_input: Vec<(f64, PathBuf)>,

    /// The program that was profiled; it gives names to addresses, and block hashes to any profile
    #[arg(long, value_name = "FILE", alias = "profiled-binary")]
    binary: Option<PathBuf>,

    /// Where to write; it must end in .hlprof, .fdata or .yaml
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::Convert(arguments) => convert(arguments),
        Command::Show(arguments) => show::run(arguments),
    }
}

fn convert(Convert { inputs, weighted_input, binary, output }: &Convert) -> Result<()> {
    let format = Format::by_extension(output)
        .with_context(|| format!("{} must end in .hlprof, .fdata or .yaml", output.display()))?;
    let plain = inputs.iter().map(|path| (1.0, path.as_path()));
    let weighted = weighted_input.iter().map(|(weight, path)| (*weight, path.as_path()));
    let read: Vec<&Path> = plain.clone().chain(weighted.clone()).map(|(_, path)| path).collect();
    // A sum may replace one of its terms, but a recording or a binary holds more than the sum does.
    let precious = read.into_iter().filter(|path| is_recording(path)).chain(binary.as_deref());
    files::refuse_overwriting(&[output], &Vec::from_iter(precious))?;
    let loader = Loader { binary: binary.as_deref(), ..Loader::default() };
    let (profile, found) = loader.load(plain.chain(weighted))?;
    if let Some(library) = found.filter(|file| binary.is_none() && is_library(file.path())) {
        note(&format!("took the busiest file, {}; name another with --binary", library.path().display()));
    }
    files::replace(output, &format.write(&profile)?, 0o666)
}

fn weighted_input(text: &str) -> Result<(f64, PathBuf), &'static str> {
    let parsed =
        text.split_once(',').and_then(|(weight, path)| Some((weight.parse::<f64>().ok()?, path.into())));
    parsed
        .filter(|(weight, _)| weight.is_finite() && *weight > 0.0)
        .ok_or("expected a positive number, a comma and a path")
}
