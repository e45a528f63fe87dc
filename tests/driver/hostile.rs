//! When the machine misbehaves, a link gives a clear error or a correct file.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::project::{Project, SHUFFLE, assert_mentions, with_each_host};
use crate::support::{self, Host, Run, text};

/// A link in which hotlink, but not its host, can write only the first 4 KiB of a file.
fn link_without_room(project: &Project, prelude: &str) -> Result<Command> {
    project.write("app", "old")?;
    project.write_script("roomy-lld", r#"ulimit -S -f unlimited; exec ld.lld-22 "$@""#)?;
    let mut shell = project.command("sh");
    shell.args(["-c", &format!(r#"ulimit -c 0; ulimit -S -f 8; {prelude} exec "$0" "$@""#)]);
    shell.arg(format!("{}/ld.lld", *support::LINKER_DIR));
    shell.args(["-shared", "app.o", "-zseparate-loadable-segments", "-o", "app"]);
    shell.args(["--hotlink-shuffle=1", "--hotlink-linker=./roomy-lld"]);
    Ok(shell)
}

#[test]
fn a_full_disk() -> Result<()> {
    let project = Project::new("full-disk")?;
    let mut link = link_without_room(&project, "trap '' XFSZ;")?;
    let before = project.files()?;
    assert_mentions(&link.fail()?, &["cannot write app", "too large"]);
    assert_eq!((project.read("app")?, project.files()?), (b"old".into(), before));

    project.link_plainly(Host::Lld).arg("-Wl,-q").finish()?;
    let message = project.hotlink().args(["rewrite", "app", "--shuffle=1", "-o", "/dev/full"]).fail()?;
    assert_mentions(&message, &["/dev/full", "No space left"]);
    Ok(())
}

#[test]
fn a_kill_in_mid_write() -> Result<()> {
    const SIGXFSZ: i32 = 25;
    let project = Project::new("killed")?;
    let mut link = link_without_room(&project, "")?;
    let before = project.files()?;
    assert_eq!(link.status()?.signal(), Some(SIGXFSZ));
    assert_eq!((project.read("app")?, project.files()?), (b"old".into(), before));
    Ok(())
}

#[test]
fn a_read_only_folder() -> Result<()> {
    with_each_host("read-only", |project, host| {
        project.command("mkdir").args(["-m555", "out"]).finish()?;
        // Root must give up its right to write anywhere.
        let is_root = rustix::process::geteuid().is_root();
        let mut link = project.command(if is_root { "setpriv" } else { "env" });
        link.args(is_root.then_some("--bounding-set=-dac_override"));
        link.arg("cc").args(host.hosted()).args(["app.o", "-o", "out/app", SHUFFLE]);
        assert_mentions(&link.fail()?, &["out/app", "Permission denied"]);
        Ok(())
    })
}

#[test]
fn an_output_that_is_running() -> Result<()> {
    with_each_host("running", |project, host| {
        project.write(
            "wait.c",
            "#include <stdio.h>\nint main(void) { return getchar() != EOF || puts(\"old\") < 0; }",
        )?;
        project.cc().args(["wait.c", "-o", "app"]).finish()?;
        // Started directly, so that it is running when `spawn` returns. It ends when its input closes.
        let old = Command::new(project.path("app")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let linked = project.link(host).arg(SHUFFLE).finish();
        assert_eq!(old.wait_with_output()?.stdout, b"old\n");
        linked?;
        project.expect_rewritten("app")
    })
}

#[test]
fn a_host_that_fails_or_crashes() -> Result<()> {
    let project = Project::new("crashing-host")?;
    for (ending, status, words) in [("exit 7", 7, "halfway"), ("ulimit -c 0; kill -SEGV $$", 139, "SIGSEGV")]
    {
        project.write_script("bad-lld", &format!("printf '\\177ELF'; echo halfway >&2; {ending}"))?;
        let ended = project
            .called_as("ld.lld")
            .args(["--hotlink-linker=./bad-lld", "--hotlink-shuffle=1"])
            .output()?;
        assert_eq!(ended.status.code(), Some(status));
        assert_mentions(&text(&ended.stderr), &["halfway", words]);
        assert_eq!(text(&ended.stderr).contains("hotlink adds -q"), status > 128);
        assert!(!project.path("a.out").exists());
    }
    Ok(())
}

#[test]
fn the_hosts_errors_come_once_and_alone() -> Result<()> {
    with_each_host("undefined", |project, host| {
        project.write("broken.c", "void absent(void); void call(void) { absent(); }")?;
        let message = project.link(host).args(["broken.c", SHUFFLE]).fail()?;
        assert_eq!(message.matches("absent").count(), 1, "{message}");
        assert!(!message.contains("hotlink: ") && !project.path("app").exists(), "{message}");
        Ok(())
    })
}
