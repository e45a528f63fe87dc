//! The command tree of `hotlink`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use super::link::BuiltInLld;
use super::messages::say;
use super::{bisect, bolt, compare, info, linker_dir, manual, profile, rewrite, tune, verify};
use crate::capi::arguments::PREFIX;

const ON_A_LINK_LINE: &str = r#"On a link line, and in HOTLINK_FLAGS, each option --NAME of `hotlink rewrite` is --hotlink-NAME:

  cc -B"$(hotlink linker-dir)" *.o -o app -Wl,--hotlink-instrument=prof
  ./app typical-input
  cc -B"$(hotlink linker-dir)" *.o -o app -Wl,--hotlink-profile=prof

--hotlink-linker=PATH names the linker to run. HOTLINK_PROFILE_DIR redirects an instrumented program's counts."#;

/// A post-link optimizer that lives inside the linker
#[derive(Parser)]
#[command(name = "hotlink", after_help = ON_A_LINK_LINE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a program or library faster: train, optimize, verify and measure
    Tune(Box<tune::Arguments>),
    /// Measure whether B is faster than A, and check that it does the same
    Compare(compare::Arguments),
    /// Say whether files are plain, instrumented or optimized, and how they were made
    Info(info::Arguments),
    /// Print a folder in which hotlink is ld, ld.bfd, ld.lld, ld.mold and BOLT's tools
    LinkerDir,
    /// Optimize or instrument a file that is already linked
    Rewrite(Box<rewrite::Arguments>),
    /// Merge, convert and look at profiles
    #[command(subcommand)]
    Profile(profile::Command),
    /// Check a rewrite independently of the code that made it
    Verify(verify::Arguments),
    /// Find the function whose rewrite makes a test fail
    Bisect(Box<bisect::Arguments>),
    /// Take an llvm-bolt command line
    #[command(disable_help_flag = true)]
    Bolt {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true, value_name = "ARG")]
        words: Vec<OsString>,
    },
    #[command(hide = true)]
    Manual(manual::Arguments),
}

pub fn run(arguments: Vec<OsString>, built_in: Option<BuiltInLld>, release_memory: fn()) -> Result<ExitCode> {
    let lld = built_in.map(|lld| format!(" (with lld {} built in)", lld.version)).unwrap_or_default();
    let command = Cli::command().version(format!("{}{lld}", env!("CARGO_PKG_VERSION")));
    let matches =
        command.clone().get_matches_from(["hotlink".into()].into_iter().chain(unprefixed(arguments)));
    match Cli::from_arg_matches(&matches)?.command {
        Command::Tune(arguments) => tune::run(&arguments, release_memory)?,
        Command::Compare(arguments) => compare::run(&arguments)?,
        Command::Info(arguments) => info::run(&arguments)?,
        Command::LinkerDir => say(linker_dir::find()?.display())?,
        Command::Bisect(arguments) => bisect::run(&arguments)?,
        Command::Bolt { words } => bolt::llvm_bolt(&words)?,
        Command::Manual(arguments) => manual::run(&arguments, command)?,
        Command::Rewrite(arguments) => rewrite::run(&arguments)?,
        Command::Verify(arguments) => verify::run(&arguments)?,
        Command::Profile(command) => profile::run(&command)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Lets an option be copied from a link line. What follows `--` belongs to another program.
fn unprefixed(mut words: Vec<OsString>) -> Vec<OsString> {
    for word in words.iter_mut().take_while(|word| *word != "--") {
        if let Some(rest) = word.to_str().and_then(|word| word.strip_prefix(PREFIX)) {
            *word = format!("--{rest}").into();
        }
    }
    words
}
