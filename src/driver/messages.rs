//! What the programs say, and how they end.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use anyhow::Result;

/// A linker or Cargo has said what went wrong; only its exit status is left to pass on.
#[derive(Debug, thiserror::Error)]
#[error("exit status {0}")]
pub struct ChildFailed(pub u8);

impl From<ExitStatus> for ChildFailed {
    fn from(status: ExitStatus) -> Self {
        Self(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }
}

pub fn finish(result: Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| match error.downcast_ref() {
        Some(&ChildFailed(status)) => status.into(),
        None => {
            print_error(&describe(&error));
            ExitCode::FAILURE
        }
    })
}

/// An error and its causes, in one line.
pub fn describe(error: &anyhow::Error) -> String {
    // The library's messages already hold their causes.
    let depth = error.chain().position(|cause| cause.is::<crate::Error>()).map_or(usize::MAX, |at| at + 1);
    error.chain().take(depth).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// A line on standard output. A reader such as `head` may have stopped reading, which is no fault.
pub fn say(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_error(message: &str) {
    eprintln!("hotlink: error: {message}");
}

pub fn warn(message: &str) {
    eprintln!("hotlink: warning: {message}");
}

pub fn note(message: &str) {
    eprintln!("hotlink: note: {message}");
}
