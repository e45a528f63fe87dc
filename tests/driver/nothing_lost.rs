//! No mistake, failure or signal costs the user a file.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::project::{Project, assert_mentions};
use crate::support::{self, Host, Run};

fn linked(name: &str) -> Result<Project> {
    let project = Project::new(name)?;
    project.link_plainly(Host::Gnu).arg("-Wl,-q").finish()?;
    Ok(project)
}

/// The names and contents of all files.
fn snapshot(project: &Project) -> Result<String> {
    project.command("sh").args(["-c", "find . -type d -print -o -exec cksum {} + | sort"]).succeed()
}

#[test]
fn no_output_overwrites_an_input() -> Result<()> {
    let project = linked("overwriting")?;
    symlink("app.fdata", project.path("symbolic"))?;
    fs::hard_link(project.path("app.fdata"), project.path("hard"))?;
    project.write("counts/1.hlcounts", "counts")?;
    project.write("versions", "{ global: *; };")?;
    fs::copy(project.path("app"), project.path("old"))?;
    let before = snapshot(&project)?;
    for line in [
        "rewrite app -o out --shuffle=1 --report=./app",
        "rewrite app -o out --shuffle=1 --report=out",
        "rewrite app -o app.fdata --profile=symbolic",
        "rewrite app -o out --profile=app.fdata --report=symbolic",
        "rewrite app -o out --profile=app.fdata --report=hard",
        "rewrite app -o counts/1.hlcounts --profile=counts",
        "rewrite app -o old --profile=app.fdata --profiled-binary=old",
        "bolt app -o app.fdata -data=app.fdata",
        "bolt app -o out -data=app.fdata -w app",
        "bolt app -aggregate-only -p app.fdata -o app",
    ] {
        assert_mentions(&project.hotlink().args(line.split(' ')).fail()?, &["choose another name"]);
    }
    for options in [
        "--hotlink-report=app.o",
        "--hotlink-report=symbolic",
        "--hotlink-report=versions,--version-script,versions",
        "--hotlink-report=old",
        "-o,hard",
        "-o,app.o",
        "-Map=app.fdata",
    ] {
        let complaint =
            project.link(Host::Lld).arg(format!("-Wl,--hotlink-profile=app.fdata,{options}")).fail()?;
        assert_mentions(&complaint, &["would overwrite"]);
    }
    assert_eq!(snapshot(&project)?, before);
    Ok(())
}

#[test]
fn a_rewrite_in_place_keeps_mode_owner_and_link() -> Result<()> {
    let project = linked("in-place")?;
    if rustix::process::geteuid().is_root() {
        chown(project.path("app"), Some(1234), Some(5678))?;
    }
    fs::set_permissions(project.path("app"), fs::Permissions::from_mode(0o2710))?;
    let attributes =
        |name| fs::metadata(project.path(name)).map(|file| (file.mode(), file.uid(), file.gid()));
    let (before, bytes) = (attributes("app")?, project.read("app")?);
    for name in ["link", "other"] {
        symlink("app", project.path(name))?;
    }

    project.hotlink().args(["rewrite", "app", "-o", "copy", "--shuffle=1"]).finish()?;
    assert_eq!(attributes("copy")?.0 & 0o7777, 0o700);
    project.hotlink().args(["rewrite", "app", "-o", "other", "--shuffle=1"]).finish()?;
    assert!(project.read("app")? == bytes, "the input changed through a link");
    project.hotlink().args(["rewrite", "link", "-o", "link", "--shuffle=1"]).finish()?;
    assert!(project.path("link").is_symlink());
    assert_eq!(attributes("app")?, before);
    project.expect_rewritten("app")
}

#[test]
fn appended_data_is_not_dropped() -> Result<()> {
    let project = linked("appended")?;
    project.write("app", [&project.read("app")?[..], b"PK payload"].concat())?;
    let before = snapshot(&project)?;
    let complaint = project.hotlink().args(["rewrite", "app", "-o", "app", "--shuffle=1"]).fail()?;
    assert_mentions(&complaint, &["app: 10 bytes", "appended"]);
    assert_eq!(snapshot(&project)?, before);
    Ok(())
}

#[test]
fn side_files_change_only_with_the_output() -> Result<()> {
    let project = Project::new("side-files-together")?;
    project.command("clang-22").args(["-O2", "-g", "-gsplit-dwarf", "-c", "app.c"]).finish()?;
    project.link_plainly(Host::Lld).arg("-Wl,-q").finish()?;
    fs::copy(project.path("app"), project.path("packed"))?;
    project.command("llvm-dwp-22").args(["-e", "packed", "-o", "packed.dwp"]).finish()?;
    let rewrite = |line: &str| {
        let mut hotlink = project.hotlink();
        hotlink.arg("rewrite").args(line.split(' '));
        hotlink
    };
    rewrite("app -o out --shuffle=1 --report=report.json").finish()?;
    rewrite("packed -o out --shuffle=1").finish()?;
    assert!(project.path("out-dwo").exists() && project.path("out.dwp").exists());
    // A folder in its place makes the write of the output fail.
    fs::remove_file(project.path("out"))?;
    fs::create_dir(project.path("out"))?;

    let before = snapshot(&project)?;
    for line in ["app -o out --shuffle=2 --report=report.json", "packed -o out --shuffle=2"] {
        assert_mentions(&rewrite(line).fail()?, &["cannot write out"]);
    }
    for line in ["app -o new", "packed -o packed"] {
        let failing = format!("{line} --profile=app.fdata --skip=main --require=100");
        assert_mentions(&rewrite(&failing).fail()?, &["is required"]);
    }
    assert_eq!(snapshot(&project)?, before);
    Ok(())
}

#[test]
fn a_signal_leaves_no_file_and_no_process() -> Result<()> {
    let project = Project::new("signals")?;
    // It names hotlink, itself and a child of its own, once it has begun to write.
    let host = r#"for last; do :; done; echo half >"$last"; sleep 60 & echo $PPID $$ $! >&3; wait"#;
    project.write_script("slow-ld", host)?;
    project.write("app", "old")?;
    fs::create_dir(project.path("tmp"))?;
    let before = snapshot(&project)?;
    for (signal, flag) in
        [(Signal::TERM, "-Map=app.map"), (Signal::INT, "--save-temps"), (Signal::HUP, "-pie")]
    {
        let mut link = project.command("env");
        link.args(["--default-signal", "sh", "-c", r#"exec "$@" 3>&1"#, "-"]);
        link.arg(format!("{}/ld", *support::LINKER_DIR)).env("TMPDIR", project.path("tmp"));
        link.args(["--hotlink-linker=./slow-ld", "--hotlink-shuffle=1", flag, "-o", "app"]);
        let mut link = link.stdout(Stdio::piped()).spawn()?;
        let mut line = String::new();
        BufReader::new(link.stdout.take().context("a pipe")?).read_line(&mut line)?;
        let processes = line.split_whitespace().map(str::parse).collect::<Result<Vec<i32>, _>>()?;

        kill_process(Pid::from_raw(processes[0]).context("a process")?, signal)?;
        assert_eq!(link.wait()?.signal(), Some(signal.as_raw()));
        for process in processes {
            let status = fs::read_to_string(Path::new("/proc").join(format!("{process}/stat"))).ok();
            assert!(status.as_ref().is_none_or(|status| status.contains(") Z ")), "{status:?}");
        }
        assert_eq!(snapshot(&project)?, before, "{flag}");
    }
    Ok(())
}
