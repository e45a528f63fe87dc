//! The command tree of `hotlink`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use super::{BuiltInLld, linker_dir, rewrite};

/// A post-link optimizer that lives inside the linker
#[derive(Parser)]
#[command(name = "hotlink")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a folder in which hotlink is ld, ld.lld, ld.mold and BOLT's tools
    LinkerDir,
    /// Optimize or instrument a file that was linked with -q
    Rewrite(Box<rewrite::Arguments>),
}

pub fn run(arguments: Vec<OsString>, built_in: Option<BuiltInLld>) -> Result<ExitCode> {
    let lld = built_in.map(|lld| format!(" (with lld {} built in)", lld.version)).unwrap_or_default();
    let command = Cli::command().version(format!("{}{lld}", env!("CARGO_PKG_VERSION")));
    let matches = command.get_matches_from(["hotlink".into()].into_iter().chain(arguments));
    match Cli::from_arg_matches(&matches)?.command {
        Command::LinkerDir => println!("{}", linker_dir::find()?.display()),
        Command::Rewrite(arguments) => rewrite::run(&arguments)?,
    }
    Ok(ExitCode::SUCCESS)
}
