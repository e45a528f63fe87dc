//! Compressed sections and split DWARF.

use std::fs;

use anyhow::Result;

use crate::build::{Build, llvm};
use crate::support::{Host, Run, command};
use crate::{compare, gdb};

const SPLIT: [&str; 4] = [
    "gcc scopes.c -Og -gsplit-dwarf -gdwarf-4",
    "gcc scopes.c -Og -gsplit-dwarf -gdwarf-5",
    "clang scopes.c -gsplit-dwarf -gdwarf-4",
    "clang scopes.c -gsplit-dwarf -gdwarf-5",
];

#[test]
fn compressed_sections_stay_so() -> Result<()> {
    for (host, method, sign) in
        [(Host::Lld, "zlib", "ZLIB"), (Host::Lld, "zstd", "ZSTD"), (Host::Gnu, "zlib-gnu", ".zdebug_line")]
    {
        let build =
            Build::new("x86_64", host, &format!("gcc scopes.c -Wl,--compress-debug-sections={method}"))?;
        let shuffled = build.shuffle(&[])?;
        assert!(command("readelf").arg("-tW").arg(&shuffled).succeed()?.contains(sign));
        for file in [&build.plain, &shuffled] {
            command("objcopy").arg("--decompress-debug-sections").arg(file).finish()?;
        }
        compare::check(&build.plain, &shuffled)?;
    }
    Ok(())
}

#[test]
fn dwo_files_are_copied_and_never_changed() -> Result<()> {
    for line in SPLIT {
        let build = Build::new("x86_64", Host::Lld, line)?;
        let input = fs::read(build.folder.join("main.dwo"))?;
        let shuffled = build.shuffle(&[])?;
        assert!(fs::read(build.folder.join("main.dwo"))? == input);
        compare::check(&build.plain, &shuffled)?;
        gdb::check(&build, &build.plain, &shuffled)?;
    }
    Ok(())
}

#[test]
fn split_units_on_the_other_machines() -> Result<()> {
    Build::new("aarch64", Host::Lld, SPLIT[1])?.check()?;
    Build::new("riscv64", Host::Lld, SPLIT[3])?.check()
}

#[test]
fn a_package_is_rewritten() -> Result<()> {
    for line in [SPLIT[0], SPLIT[2], SPLIT[3], "clang containers.cpp -gsplit-dwarf -fdebug-types-section"] {
        let build = Build::new("x86_64", Host::Lld, line)?;
        llvm("dwp").args(["-e", "plain", "-o", "plain.dwp"]).current_dir(&build.folder).finish()?;
        ["main.dwo", "other.dwo"].iter().try_for_each(|name| fs::remove_file(build.folder.join(name)))?;
        build.check()?;
    }
    Ok(())
}

#[test]
fn a_link_can_be_packaged_afterwards() -> Result<()> {
    let line = "clang scopes.c -gsplit-dwarf=single";
    let build = Build::new("aarch64", Host::Lld, line)?;
    let mut link = build.compile(line)?;
    assert_eq!(
        link.args(Host::Lld.hosted()).args(["-Wl,--hotlink-shuffle=2", "-o", "linked"]).finish()?.stderr,
        b""
    );
    for name in ["plain", "linked"] {
        llvm("dwp").args(["-e", name, "-o", &format!("{name}.dwp")]).current_dir(&build.folder).finish()?;
    }
    fs::remove_dir_all(build.folder.join("linked-dwo"))?;
    compare::check(&build.plain, &build.folder.join("linked"))
}

#[test]
fn a_missing_dwo_file_is_a_warning() -> Result<()> {
    let build = Build::new("x86_64", Host::Lld, SPLIT[3])?;
    fs::remove_file(build.folder.join("other.dwo"))?;
    let (_, warnings) = build.rewrite(&["--shuffle=1"])?;
    assert!(warnings.lines().count() == 1 && warnings.contains("other.dwo: No such file"), "{warnings}");
    Ok(())
}
