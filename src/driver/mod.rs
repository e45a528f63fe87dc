//! The programs around the library. Only this folder prints or starts other programs.

mod bisect;
mod bolt;
mod cargo;
mod cli;
mod files;
mod library;
mod link;
mod linker_dir;
mod manual;
mod profile;
mod rewrite;
mod verify;

use std::ffi::{OsStr, OsString};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};

use anyhow::Result;

pub use self::link::BuiltInLld;
use self::link::Flavor;

/// The `hotlink` program, which acts by the name that it is called as.
/// `release_memory` has its allocator give freed memory back to the system.
pub fn main(built_in: Option<BuiltInLld>, release_memory: fn()) -> ExitCode {
    let mut arguments = std::env::args_os();
    let program = arguments.next().unwrap_or_default();
    let arguments: Vec<OsString> = arguments.collect();
    finish(match Path::new(&program).file_name().and_then(OsStr::to_str) {
        Some("ld") => link::run(Flavor::Gnu("ld"), arguments, built_in, release_memory),
        Some("ld.bfd") => link::run(Flavor::Gnu("ld.bfd"), arguments, built_in, release_memory),
        Some("ld.lld") => link::run(Flavor::Lld, arguments, built_in, release_memory),
        Some("ld.mold") => link::run(Flavor::Mold, arguments, built_in, release_memory),
        Some("llvm-bolt") => bolt::llvm_bolt(&arguments).map(|()| ExitCode::SUCCESS),
        Some("perf2bolt") => bolt::perf2bolt(&arguments).map(|()| ExitCode::SUCCESS),
        Some("merge-fdata") => bolt::merge_fdata(&arguments).map(|()| ExitCode::SUCCESS),
        _ => cli::run(arguments, built_in),
    })
}

/// The `cargo-hotlink` program.
pub fn cargo_main() -> ExitCode {
    finish(cargo::run(std::env::args_os().skip(1).collect()))
}

/// A linker or Cargo has said what went wrong; only its exit status is left to pass on.
#[derive(Debug, thiserror::Error)]
#[error("exit status {0}")]
struct ChildFailed(u8);

impl From<ExitStatus> for ChildFailed {
    fn from(status: ExitStatus) -> Self {
        Self(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }
}

fn finish(result: Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| match error.downcast_ref() {
        Some(&ChildFailed(status)) => status.into(),
        None => {
            // The library's messages already hold their causes.
            let depth =
                error.chain().position(|cause| cause.is::<crate::Error>()).map_or(usize::MAX, |at| at + 1);
            print_error(&error.chain().take(depth).map(ToString::to_string).collect::<Vec<_>>().join(": "));
            ExitCode::FAILURE
        }
    })
}

fn print_error(message: &str) {
    eprintln!("hotlink: error: {message}");
}

fn warn(message: &str) {
    eprintln!("hotlink: warning: {message}");
}

fn note(message: &str) {
    eprintln!("hotlink: note: {message}");
}
