//! `hotlink compare`: is one version of a file faster than another, and does it do the same?

mod comparison;
mod ratio;
mod timing;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

pub use self::comparison::Comparison;
pub use self::timing::Timing;
use super::files;
use super::messages::{say, warn};
use super::trial::{Stage, Trial};

#[derive(clap::Args)]
pub struct Arguments {
    /// The original program or library
    a: PathBuf,

    /// Another version of it. While it is tried, the command sees it at A's path
    b: PathBuf,

    /// What to time. {} stands for the file under test
    #[arg(last = true, required = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    timing: Timing,
}

pub fn run(Arguments { a, b, command, timing }: &Arguments) -> Result<()> {
    let (original, other) = (files::map(a)?, files::map(b)?);
    let stage = Stage::in_place(a)?;
    let mut expected = timing.expect(Trial::new(&stage, command), a, &original)?;
    expected.failure().iter().for_each(|failure| warn(failure));
    let [a, b] = [a, b].map(|path| path.display().to_string());
    let comparison = timing.compare(&mut expected, &b, &other)?;
    match timing.json {
        true => say(serde_json::to_string_pretty(&comparison)?),
        false => say(comparison.describe(&a, &b)),
    }
}
