//! The programs around the library. Only this folder prints or starts other programs.

mod bisect;
mod bolt;
mod cargo;
mod cli;
mod compare;
mod files;
mod info;
mod interrupt;
mod library;
mod link;
mod linker_dir;
mod manual;
mod messages;
mod profile;
mod rewrite;
mod trial;
mod tune;
mod verify;

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::ExitCode;

pub use self::link::BuiltInLld;
use self::messages::finish;

/// The `hotlink` program, which acts by the name that it is called as.
/// `release_memory` has its allocator give freed memory back to the system.
pub fn main(built_in: Option<BuiltInLld>, release_memory: fn()) -> ExitCode {
    let mut arguments = std::env::args_os();
    let program = arguments.next().unwrap_or_default();
    let arguments: Vec<OsString> = arguments.collect();
    finish(match Path::new(&program).file_name().and_then(OsStr::to_str) {
        Some(name) if link::is_linker(name) => link::run(name, arguments, built_in, release_memory),
        Some("llvm-bolt") => bolt::llvm_bolt(&arguments).map(|()| ExitCode::SUCCESS),
        Some("perf2bolt") => bolt::perf2bolt(&arguments).map(|()| ExitCode::SUCCESS),
        Some("merge-fdata") => bolt::merge_fdata(&arguments).map(|()| ExitCode::SUCCESS),
        _ => cli::run(arguments, built_in, release_memory),
    })
}

/// The `cargo-hotlink` program.
pub fn cargo_main() -> ExitCode {
    finish(cargo::run(std::env::args_os().skip(1).collect()))
}
