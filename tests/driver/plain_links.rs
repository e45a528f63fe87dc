//! Links in which hotlink has no part must be the host's own, byte for byte.

use anyhow::{Result, ensure};

use crate::project::{Project, SHUFFLE, assert_mentions, with_each_host};
use crate::support::{self, Host, Run, text};

/// Links plainly and through hotlink, compares the files, and returns hotlink's messages.
fn link_both_ways(
    project: &Project,
    host: Host,
    flags: &[&str],
    options: &[&str],
    variable: &str,
) -> Result<String> {
    project.link_plainly(host).args(flags).finish()?;
    let plain = project.read("app")?;
    std::fs::remove_file(project.path("app"))?;
    let ended = project.link(host).args(flags).args(options).env("HOTLINK_FLAGS", variable).finish()?;
    ensure!(project.read("app")? == plain, "{flags:?} {options:?} gives other bytes than the plain link");
    Ok(text(&ended.stderr))
}

#[test]
fn without_an_option() -> Result<()> {
    with_each_host("no-option", |project, host| {
        assert_eq!(link_both_ways(project, host, &["-s"], &[], "")?, "");
        Ok(())
    })
}

#[test]
fn a_relocatable_link_gets_one_note_except_under_the_variable() -> Result<()> {
    with_each_host("relocatable", |project, host| {
        let note = link_both_ways(project, host, &["-r"], &[SHUFFLE], "")?;
        assert_eq!(note, "hotlink: note: app is linked as usual: -r was given\n");
        assert_eq!(link_both_ways(project, host, &["-r"], &[], "--hotlink-shuffle=1")?, "");
        Ok(())
    })
}

#[test]
fn another_machine() -> Result<()> {
    with_each_host("i386", |project, host| {
        project.write("start.c", "void _start(void) { for (;;); }")?;
        project.cc().args(["-m32", "-c", "start.c", "-o", "app.o"]).finish()?;
        assert_mentions(
            &link_both_ways(project, host, &["-m32", "-nostdlib"], &[SHUFFLE], "")?,
            &["elf_i386"],
        );
        Ok(())
    })
}

#[test]
fn a_profile_folder_without_this_program() -> Result<()> {
    with_each_host("empty-folder", |project, host| {
        std::fs::create_dir(project.path("profiles"))?;
        let flags = ["-s", "-Wl,--dependency-file=app.d"];
        let note = link_both_ways(project, host, &flags, &["-Wl,--hotlink-profile=profiles"], "")?;
        assert_eq!(note.lines().count(), 1, "{note}");
        assert!(text(&project.read("app.d")?).starts_with("app: profiles "));
        let insisting =
            project.link(host).arg("-Wl,--hotlink-profile=profiles,--hotlink-require=90").fail()?;
        assert_mentions(&insisting, &["--hotlink-require"]);
        assert_eq!(link_both_ways(project, host, &flags, &[], "--hotlink-profile=profiles")?, "");
        Ok(())
    })
}

#[test]
fn the_profile_file_of_another_program_under_the_variable() -> Result<()> {
    let project = Project::new("other-profile")?;
    project.write("other.fdata", "0 [unknown] 0 1 main 0 0 1\n0 [unknown] 0 1 unheard_of 0 0 999\n")?;
    project
        .command("perf")
        .args("record -q -N -e cpu-clock:u -o perf.data sh -c".split(' '))
        .arg("seq 3000000 | wc")
        .finish()?;
    for profile in ["other.fdata", "perf.data"] {
        assert_eq!(
            link_both_ways(&project, Host::Lld, &[], &[], &format!("--hotlink-profile={profile}"))?,
            ""
        );
    }
    project.link(Host::Lld).env("HOTLINK_FLAGS", "--hotlink-profile=app.fdata").finish()?;
    project.expect_rewritten("app")
}

#[test]
fn an_option_with_one_dash_does_not_become_the_name_of_a_library() -> Result<()> {
    let project = Project::new("one-dash")?;
    let complaint = project.link(Host::Lld).args(["-shared", "-Wl,-hotlink-profile=app.fdata"]).fail()?;
    assert_mentions(&complaint, &["'--hotlink-profile=app.fdata'"]);
    Ok(())
}

#[test]
fn emitted_relocations_are_refused_except_under_the_variable() -> Result<()> {
    with_each_host("emit-relocs", |project, host| {
        assert_mentions(&project.link(host).args(["-Wl,-q", SHUFFLE]).fail()?, &["-q", "hotlink rewrite"]);
        assert_eq!(link_both_ways(project, host, &["-Wl,-q"], &[], "--hotlink-shuffle=1")?, "");
        Ok(())
    })
}

#[test]
fn version_questions_reach_the_host() -> Result<()> {
    let project = Project::new("version")?;
    for (name, answer) in [("ld", "GNU ld"), ("ld.bfd", "GNU ld"), ("ld.lld", "LLD"), ("ld.mold", "mold")] {
        for question in ["--version", "-v"] {
            let mut linker = project.called_as(name);
            // With its own folder first on PATH, hotlink must not take itself for the host.
            linker.env("PATH", format!("{}:/usr/bin", *support::LINKER_DIR));
            assert_mentions(
                &linker.arg(question).env("HOTLINK_FLAGS", "--hotlink-shuffle=1").succeed()?,
                &[answer],
            );
        }
    }
    assert_eq!(project.hotlink().arg("--version").succeed()?.contains("lld 22"), cfg!(feature = "lld"));
    Ok(())
}

#[test]
fn a_host_that_fails_only_with_our_options_does_not_break_a_build() -> Result<()> {
    let project = Project::new("touchy-host")?;
    project
        .write_script("touchy-lld", r#"case $* in *--build-id=0x*) exit 3 ;; esac; exec ld.lld-22 "$@""#)?;
    let linker = "-Wl,--hotlink-linker=./touchy-lld";
    assert_mentions(
        &link_both_ways(&project, Host::Lld, &[], &[linker], "--hotlink-shuffle=1")?,
        &["options that hotlink adds"],
    );
    project.link(Host::Lld).args([linker, SHUFFLE]).fail().map(drop)
}
