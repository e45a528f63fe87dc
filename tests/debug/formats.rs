//! Every instruction keeps its description, whoever wrote the DWARF and in whatever form.

use std::collections::HashSet;

use anyhow::Result;

use crate::build::{Build, source};
use crate::compare::describe;
use crate::support::{ARCHES, COMPILERS, Host, PROJECT, Run, command, command_with_limit};

fn on_each_arch(line: &str) -> Result<()> {
    for arch in ARCHES {
        for compiler in COMPILERS {
            Build::new(arch, Host::Lld, &format!("{compiler} {line}"))?.check()?;
        }
    }
    Ok(())
}

fn on_x86(host: Host, lines: &[&str]) -> Result<()> {
    lines.iter().try_for_each(|line| Build::new("x86_64", host, line)?.check())
}

#[test]
fn c_with_dwarf_4() -> Result<()> {
    on_each_arch("scopes.c -gdwarf-4")
}

#[test]
fn c_with_dwarf_5() -> Result<()> {
    on_each_arch("scopes.c -gdwarf-5")
}

#[test]
fn gnu_addr2line_finds_the_line_of_each_function() -> Result<()> {
    for compiler in COMPILERS {
        let build = Build::new("x86_64", Host::Lld, &format!("{compiler} scopes.c -gdwarf-5"))?;
        let line_of_main = |file| -> Result<(String, String)> {
            let symbols = command("nm").arg(file).succeed()?;
            let address = symbols.lines().find_map(|line| line.strip_suffix(" T main")).unwrap_or_default();
            Ok((address.into(), command("addr2line").args(["-f", address, "-e"]).arg(file).succeed()?))
        };
        let shuffled = build.shuffle(&[])?;
        let (old, new) = (line_of_main(&build.plain)?, line_of_main(&shuffled)?);
        assert!(old.0 != new.0 && old.1 == new.1 && new.1.contains("scopes.c:"), "{old:?} {new:?}");
    }
    Ok(())
}

#[test]
fn cxx_with_dwarf_5() -> Result<()> {
    on_each_arch("containers.cpp -gdwarf-5")
}

#[test]
fn cxx_with_dwarf_4_and_type_units() -> Result<()> {
    let line = |compiler| format!("{compiler} containers.cpp -gdwarf-4 -fdebug-types-section");
    on_x86(Host::Lld, &[&line("gcc"), &line("clang")])
}

#[test]
fn rust() -> Result<()> {
    for version in [4, 5] {
        let build = Build::empty(&version.to_string(), "x86_64")?;
        let mut rustc = command("rustc");
        rustc.args([
            "-O",
            "-g",
            &format!("-Cdwarf-version={version}"),
            "-Cprefer-dynamic",
            "-Crpath",
            "-Clink-arg=-Wl,-q",
        ]);
        rustc.arg(source("words.rs")).arg("-o").arg(&build.plain).finish()?;
        build.check()?;
    }
    Ok(())
}

#[test]
fn other_versions_and_options() -> Result<()> {
    let lines = [
        "gcc scopes.c -gdwarf-2",
        "gcc scopes.c -gdwarf-3 -O0",
        "gcc scopes.c -gdwarf64",
        "clang scopes.c -gline-tables-only",
        "clang scopes.c -flto",
        "clang scopes.c -flto=thin -gdwarf-4",
        "clang scopes.c -gpubnames -gdwarf-aranges",
    ];
    on_x86(Host::Lld, &lines)
}

#[test]
fn each_linker_and_its_discarded_code() -> Result<()> {
    for host in [Host::Lld, Host::Mold, Host::Gnu] {
        let line = |start| format!("{start} -ffunction-sections -Wl,--gc-sections");
        on_x86(host, &[&line("gcc scopes.c"), &line("clang scopes.c -gdwarf-4")])?;
    }
    Ok(())
}

#[test]
fn units_and_functions_that_stay() -> Result<()> {
    for line in ["gcc scopes.c", "clang scopes.c", "gcc scopes.c -gdwarf-4", "clang scopes.c -gdwarf-4"] {
        let build = Build::new("x86_64", Host::Lld, line)?;
        for skip in ["--skip=^(other|unused|note)$", "--skip=^(main|walk|classify.*|note|complain)$"] {
            crate::compare::check(&build.plain, &build.shuffle(&[skip])?)?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "builds ripgrep three times, after `scripts/packages bench`"]
fn ripgrep() -> Result<()> {
    for arch in ARCHES {
        let build = Build::empty("", arch)?;
        let mut link = command_with_limit(format!("{PROJECT}/workloads/workload"), 3600);
        link.args(["link", "ripgrep", arch]).arg(&build.plain).arg("-Wl,-q").finish()?;
        let (shuffled, warnings) = build.rewrite(&["--shuffle=1"])?;
        assert_eq!(warnings, "");
        crate::compare::check(&build.plain, &shuffled)?;
    }
    Ok(())
}

#[test]
fn references_between_units_follow_their_entries() -> Result<()> {
    Build::new("x86_64", Host::Gnu, "gcc scopes.c -flto -flto-partition=max")?.check()
}

#[test]
fn input_that_dwz_has_compressed() -> Result<()> {
    let build = Build::new("x86_64", Host::Gnu, "gcc containers.cpp")?;
    command("dwz").arg(&build.plain).finish()?;
    build.check()
}

#[test]
fn expressions_that_name_entries() -> Result<()> {
    for (version, operations) in [(5, "DW_OP_"), (4, "DW_OP_GNU_")] {
        // The second unit keeps its bytes in one of the outputs, and only moves.
        let build = Build::of_sources(
            "x86_64",
            [&format!("gcc other.c -gdwarf-{version}"), &format!("gcc operations.c -gdwarf-{version}")],
        )?;
        let dump = command("readelf").arg("--debug-dump=info,loc").arg(&build.plain).succeed()?;
        for name in ["implicit_pointer", "regval_type", "convert"] {
            assert!(dump.contains(&format!("{operations}{name}")), "{name}");
        }
        build.check()?;
        crate::compare::check(&build.plain, &build.shuffle(&["--skip=^(main|average)$"])?)?;
    }
    Ok(())
}

#[test]
fn copies_of_code_that_stays() -> Result<()> {
    let build = Build::empty("", "x86_64")?;
    build.compile("gcc scopes.c -Og")?.args(["-o", "plain"]).finish()?;
    let shuffled = build.shuffle(&[])?;
    crate::compare::check_entries(&build.plain, &shuffled)?;
    let known: HashSet<_> = describe(&build.plain)?.into_iter().map(|(description, _)| description).collect();
    let old_end = describe(&build.plain)?.last().map(|(_, address)| *address);
    let mut copies = describe(&shuffled)?;
    copies.retain(|(description, address)| Some(*address) > old_end && description.contains("scopes.c"));
    assert!(
        copies.len() > 50 && copies.iter().all(|(description, _)| known.contains(description)),
        "{copies:#x?}"
    );
    crate::gdb::check(&build, &build.plain, &shuffled).map(drop)
}
