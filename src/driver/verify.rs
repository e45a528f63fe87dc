//! `hotlink verify`: checks a rewrite from the two files alone.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{files, rewrite};

#[derive(clap::Args)]
pub struct Arguments {
    /// The file that was rewritten, linked with -Wl,-q
    before: PathBuf,

    /// The result; it may be stripped
    after: PathBuf,
}

pub fn run(Arguments { before, after }: &Arguments) -> Result<()> {
    let (old, new) = (files::map(before)?, files::map(after)?);
    let progress = rewrite::spinner(format!("verifying {}", after.display()));
    let summary = crate::verify::verify(&old, &new);
    drop(progress);
    println!(
        "{}",
        summary.with_context(|| format!("{} as a rewrite of {}", after.display(), before.display()))?
    );
    Ok(())
}
