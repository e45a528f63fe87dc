//! Malformed DWARF never fails a link.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result};
use clap::Parser;
use object::{Object, ObjectSection};

use crate::build::{Build, llvm};
use crate::support::{Host, Run};

pub fn extent(file: &[u8], name: &str) -> Result<Range<usize>> {
    let (start, len) = object::File::parse(file)?
        .section_by_name(name)
        .and_then(|s| s.file_range())
        .context("no section")?;
    Ok(start as usize..(start + len) as usize)
}

#[test]
fn a_malformed_unit_is_named() -> Result<()> {
    let build = Build::new("x86_64", Host::Lld, "clang scopes.c")?;
    let mut file = fs::read(&build.plain)?;
    let end = extent(&file, ".debug_info")?.end;
    file[end - 40..end].fill(0x7f);
    fs::write(&build.plain, file)?;

    let (shuffled, warnings) = build.rewrite(&["--shuffle=1"])?;
    assert!(warnings.lines().count() == 1 && warnings.contains("other.c (the unit at 0x"), "{warnings}");
    let place = llvm("symbolizer").arg("--obj").arg(shuffled).arg("classify").succeed()?;
    assert!(place.contains("scopes.c:"), "{place}");
    Ok(())
}

#[test]
fn random_damage() -> Result<()> {
    let options =
        hotlink::Options::try_parse_from(["--shuffle=1", "--threads=1", "--inline-small-functions"])?;
    for line in [
        "gcc scopes.c -gdwarf-4 -g3 -Wl,--gdb-index",
        "clang scopes.c -fno-asynchronous-unwind-tables -gdwarf-aranges -gpubnames",
    ] {
        let file = fs::read(Build::new("x86_64", Host::Lld, line)?.plain)?;
        let parsed = object::File::parse(&*file)?;
        let names = parsed.sections().filter_map(|section| section.name().ok());
        let mut warned = 0;
        for name in names.filter(|name| name.starts_with(".debug") || *name == ".gdb_index") {
            let extent = extent(&file, name)?;
            for seed in 0..std::env::var("SEEDS").map_or(Ok(40), |seeds| seeds.parse())? {
                let (random, mut damaged) =
                    (xxhash_rust::xxh3::xxh3_128_with_seed(name.as_bytes(), seed), file.clone());
                let rest = &mut damaged[extent.start + random as usize % extent.len()..extent.end];
                let byte = [0, 0xff, (random >> 64) as u8][seed as usize % 3];
                rest.iter_mut().take(1 << (seed % 4)).for_each(|old| *old = byte);
                warned += hotlink::rewrite(&damaged, &options)
                    .with_context(|| format!("{name}, {seed}"))?
                    .warnings
                    .len();
            }
        }
        assert!(warned > 0);
    }
    Ok(())
}
