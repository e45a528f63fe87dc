//! The code of the output does not depend on whether it keeps debug information or has `bat`.

use std::fs;
use std::path::Path;

use anyhow::Result;
use object::{Object, ObjectSection, SectionKind};

use crate::build::Build;
use crate::support::{ARCHES, Host, Run, command};

/// The address and the bytes of each executable section.
fn code(program: &Path) -> Result<Vec<(u64, Vec<u8>)>> {
    let bytes = fs::read(program)?;
    let file = object::File::parse(&*bytes)?;
    let sections = file.sections().filter(|section| section.kind() == SectionKind::Text);
    sections.map(|section| Ok((section.address(), section.data()?.into()))).collect()
}

#[test]
fn with_dwarf_without_it_and_with_bat() -> Result<()> {
    for arch in ARCHES {
        let build = Build::empty("", arch)?;
        // At -O2, gcc duplicates tails itself.
        build.compile_each(["gcc callers.c -O1", "gcc leaves.c"])?;
        let link = |name, flags: &[&str]| code(&build.optimize(Host::Lld, name, flags)?);
        let expected = link("described", &[])?;
        assert!(link("bare", &["-Wl,-S"])? == expected, "{arch}: -S");
        assert!(link("translated", &["-Wl,--hotlink-bat"])? == expected, "{arch}: bat");

        for pass in ["inline-small-functions", "tail-duplication"] {
            assert!(
                link("simpler", &[&format!("-Wl,--hotlink-{pass}=false")])? != expected,
                "{arch}: {pass} did nothing"
            );
        }
        let symbols = command("nm").arg(build.folder.join("described")).succeed()?;
        assert!(symbols.contains(" work.cold\n"), "{arch}: {symbols}");
    }
    Ok(())
}
