//! The command tree of `hotlink`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use super::rewrite;

/// A post-link optimizer that lives inside the linker
#[derive(Parser)]
#[command(name = "hotlink", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Optimize or instrument a file that was linked with -q
    Rewrite(rewrite::Arguments),
}

pub fn run(arguments: Vec<OsString>) -> Result<ExitCode> {
    match Cli::parse_from(arguments).command {
        Command::Rewrite(arguments) => rewrite::run(&arguments)?,
    }
    Ok(ExitCode::SUCCESS)
}
