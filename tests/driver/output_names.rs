//! A host never writes the real output itself, yet whatever it names after that is named as in the plain link.

use std::path::Path;

use anyhow::Result;

use crate::project::{Project, SHUFFLE, assert_mentions, is_rewritten, with_each_host};
use crate::support::{Host, Run, text};

#[test]
fn symbol_versions() -> Result<()> {
    with_each_host("versions", |project, host| {
        project.write("versions", "V1 { global: steps; local: *; };")?;
        project.write("out/libapp.so", "old")?;
        let versions = || -> Result<Vec<String>> {
            let listing = project.command("objdump").args(["-p", "out/libapp.so"]).succeed()?;
            Ok(listing.lines().filter(|line| line.contains("libapp")).map(Into::into).collect())
        };
        let own = match host {
            Host::Mold => &["-Wl,--default-symver", "-Wl,--version-script=versions,--stats"][..],
            Host::Gnu => &["-Wl,--default-symver"],
            Host::Lld | Host::BuiltInLld => &[],
        };
        for flag in own.iter().chain(&["-Wl,--version-script=versions"]) {
            let flags = ["-shared", flag, "-o", "./out/libapp.so"];
            project.link_plainly(host).args(flags).finish()?;
            let (plain, bytes) = (versions()?, project.read("out/libapp.so")?);
            assert!(plain.len() > 1, "{flag}");

            project.link(host).args(flags).arg("-Wl,--hotlink-profile=missing").fail()?;
            assert!(project.read("out/libapp.so")? == bytes, "{flag}: a failure lost the old file");
            project.link(host).args(flags).arg(SHUFFLE).finish()?;
            assert!(is_rewritten(&project.path("out/libapp.so"))?);
            assert_eq!(versions()?, plain, "{flag}");
            assert_eq!(project.path("out").read_dir()?.count(), 1);
        }
        Ok(())
    })
}

#[test]
fn side_files() -> Result<()> {
    let (plain, hosted) = (Project::new("side-files-plain")?, Project::new("side-files")?);
    let names = |project: &Project| -> Result<Vec<String>> {
        let listing = project.command("find").args([".", "-type", "f"]).succeed()?;
        let mut names: Vec<_> = listing.lines().map(String::from).collect();
        names.sort();
        Ok(names)
    };
    for project in [&plain, &hosted] {
        project.write("maps/keep", "")?;
        project.command("clang-22").args(["-O2", "-flto", "-c", "app.c", "-o", "bitcode.o"]).finish()?;
    }
    for (host, flags) in [
        (Host::Gnu, "app.o -Wl,-Map=%.list"),
        (Host::Gnu, "app.o -Wl,-Map=%"),
        (Host::Gnu, "app.o -Wl,-Map,maps"),
        (Host::Lld, "app.o -Wl,--time-trace"),
        (Host::Lld, "bitcode.o -Wl,--save-temps"),
        (Host::Mold, "app.o -Wl,--repro"),
    ] {
        let flags: Vec<_> = flags.split(' ').chain(["-o", "app"]).collect();
        let before = names(&plain)?;
        plain.cc().args(host.plain()).args(&flags).finish()?;
        hosted.cc().args(host.hosted()).args(&flags).arg(SHUFFLE).finish()?;
        assert_ne!(names(&plain)?, before, "{flags:?} makes no file");
        assert_eq!(names(&hosted)?, names(&plain)?, "{flags:?}");
        hosted.expect_rewritten("app")?;
    }
    Ok(())
}

#[test]
fn a_script_names_the_output() -> Result<()> {
    let project = Project::new("output-command")?;
    project.write("outer.ld", "/* OUTPUT(wrong) */\r\nINCLUDE inner.ld\r\nOUTPUT(late)")?;
    for host in [Host::Gnu, Host::Lld] {
        let name = format!("by {}", host.name());
        project.write("scripts/inner.ld", format!("OUTPUT ( \"{name}\" )"))?;
        project.cc().args(host.hosted()).args(["app.o", "-Lscripts", "outer.ld", SHUFFLE]).finish()?;
        project.expect_rewritten(&name)?;
    }
    assert!(!project.path("a.out").exists());
    Ok(())
}

#[test]
fn the_hosts_warnings_name_the_real_output() -> Result<()> {
    let project = Project::new("host-warning")?;
    let ended = project.link(Host::Gnu).args(["-static", "-Wl,-N,--warn-rwx-segments", SHUFFLE]).output()?;
    assert_mentions(&text(&ended.stderr), &["warning: app has a LOAD segment"]);
    Ok(())
}

#[test]
fn an_import_library_has_the_new_addresses() -> Result<()> {
    let project = Project::new("import-library")?;
    let steps = |file: &str| -> Result<Option<String>> {
        let listing = project.command("nm").arg("-S").arg(Path::new(file)).succeed()?;
        Ok(listing.lines().find(|line| line.ends_with(" steps")).map(|line| line[..33].into()))
    };
    project.link(Host::Gnu).args([SHUFFLE, "-no-pie", "-Wl,--out-implib=imports.o"]).finish()?;
    project.expect_rewritten("app")?;
    assert!(steps("app")?.is_some());
    assert_eq!(steps("imports.o")?, steps("app")?);
    Ok(())
}
