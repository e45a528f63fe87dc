//! `hotlink verify`: checks a rewrite from the two files alone.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::messages::say;
use super::{files, rewrite};

#[derive(clap::Args)]
pub struct Arguments {
    /// The file that was rewritten
    before: PathBuf,

    /// What `hotlink rewrite` made of it; it may be stripped
    after: PathBuf,
}

pub fn run(Arguments { before, after }: &Arguments) -> Result<()> {
    let (old, new) = (files::map(before)?, files::map(after)?);
    let progress = rewrite::spinner(format!("verifying {}", after.display()));
    let summary = crate::verify::verify(&old, &new);
    drop(progress);
    // A link through hotlink makes room for headers, so its addresses are not those of another link.
    let context = || {
        let (after, before) = (after.display(), before.display());
        format!("{after} as a rewrite of {before} (a separate link needs --hotlink-verify instead)")
    };
    say(summary.with_context(context)?)?;
    Ok(())
}
