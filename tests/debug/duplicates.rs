//! A second copy of an instruction has the line, the scopes and the locations of the first.

use std::collections::HashSet;

use anyhow::Result;

use crate::build::Build;
use crate::compare::{check, describe};
use crate::support::{ARCHES, Host};

#[test]
fn duplicated_tails_are_described_as_their_originals() -> Result<()> {
    for arch in ARCHES {
        let build = Build::new(arch, Host::Lld, "clang scopes.c")?;
        let mut has_duplicates = false;
        for seed in ["--shuffle=1", "--shuffle=2", "--shuffle=3"] {
            let usual = describe(&build.shuffle(&[seed])?)?;
            let output = build.shuffle(&[seed, "--tail-duplication", "--verify"])?;
            check(&build.plain, &output)?;

            let known: HashSet<&String> = usual.iter().map(|(description, _)| description).collect();
            let all = describe(&output)?;
            let novel: Vec<_> = all.iter().filter(|(description, _)| !known.contains(description)).collect();
            assert!(novel.is_empty(), "{arch}: {novel:x?}");
            has_duplicates |= all.len() > usual.len();
        }
        assert!(has_duplicates, "{arch}");
    }
    Ok(())
}
