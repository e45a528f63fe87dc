//! The programs around the library. Only this folder prints or starts other programs.

mod cli;
mod files;
mod rewrite;

use std::process::ExitCode;

/// The `hotlink` program.
pub fn main() -> ExitCode {
    cli::run(std::env::args_os().collect()).unwrap_or_else(|error| {
        eprintln!("hotlink: error: {error:#}");
        ExitCode::FAILURE
    })
}

fn warn(message: &str) {
    eprintln!("hotlink: warning: {message}");
}
