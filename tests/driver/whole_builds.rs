//! One `HOTLINK_FLAGS` covers many links, and the user can tell what happened to each.

use std::os::unix::fs::symlink;

use anyhow::Result;

use crate::project::{Project, SHUFFLE, assert_mentions, is_rewritten};
use crate::support::{self, HOTLINK, Host, Run, text};

const OTHER_PROFILE: &str = "0 [unknown] 0 1 unheard_of 0 0 999\n";

#[test]
fn versioned_and_prefixed_linkers_are_served() -> Result<()> {
    let project = Project::new("linker-names")?;
    let clang = |linker: &str| {
        let mut clang = project.command("clang-22");
        clang.arg(format!("-B{}", *support::LINKER_DIR)).args(["app.o", "-o", "app", linker, SHUFFLE]);
        clang
    };
    clang("-fuse-ld=lld-22").finish()?;
    assert_mentions(&project.command("readelf").args(["-p.comment", "app"]).succeed()?, &["LLD 22"]);
    project.expect_rewritten("app")?;
    assert_mentions(
        &clang("-fuse-ld=lld-32").fail()?,
        &["cannot link app", "cannot find the linker ld.lld-32"],
    );

    let project = Project::for_arch("prefixed-linker", "aarch64")?;
    symlink(HOTLINK, project.path("aarch64-none-linux-ld.lld"))?;
    let own_link = project.command("./aarch64-none-linux-ld.lld");
    for mut linker in [project.called_as("aarch64-linux-gnu-ld"), own_link] {
        linker.args(["-shared", "app.o", "-o", "libapp.so", "--hotlink-shuffle=1"]).finish()?;
        assert!(is_rewritten(&project.path("libapp.so"))?);
    }
    Ok(())
}

#[test]
fn expect_fails_only_the_link_of_the_output_that_it_names() -> Result<()> {
    let project = Project::new("expect")?;
    project.write("other.fdata", OTHER_PROFILE)?;
    let link = |flags: &str, output: &str| {
        let mut link = project.link(Host::Lld);
        link.args(["-o", output]).env("HOTLINK_FLAGS", format!("--hotlink-expect=serve* {flags}"));
        link
    };
    assert_eq!(text(&link("--hotlink-profile=other.fdata", "client").finish()?.stderr), "");
    for flags in ["--hotlink-profile=other.fdata", "--hotlink-verify", ""] {
        assert_mentions(&link(flags, "server").fail()?, &["cannot link server", "--hotlink-expect"]);
    }
    assert_mentions(&link("--hotlink-profile=app.fdata", "server").arg("-Wl,-q").fail()?, &["-q was given"]);
    assert!(!project.path("server").exists());
    link("--hotlink-profile=app.fdata", "server").finish()?;
    project.expect_rewritten("server")
}

#[test]
fn messages_name_their_output() -> Result<()> {
    let project = Project::new("named-messages")?;
    project.write("other.fdata", OTHER_PROFILE)?;
    let link = |flags: &str, output: &str| -> Result<String> {
        Ok(text(&project.link(Host::Lld).args(["-o", output]).env("HOTLINK_FLAGS", flags).output()?.stderr))
    };
    let required = "--hotlink-profile=other.fdata --hotlink-require=90";
    assert_mentions(&link(required, "client")?, &["note: client is linked as usual"]);
    assert_eq!(link(required, "conftest")?, "");
    assert_mentions(&link("--hotlink-shuffle=x", "client")?, &["cannot link client"]);

    project.write("stale.fdata", [OTHER_PROFILE, "0 [unknown] 0 1 main 0 0 500\n"].concat())?;
    let warned =
        project.link(Host::Lld).args(["-o", "client", "-Wl,--hotlink-profile=stale.fdata"]).finish()?;
    assert_mentions(&text(&warned.stderr), &["warning: client: "]);
    Ok(())
}

#[test]
fn each_output_gets_its_own_report() -> Result<()> {
    let project = Project::new("own-reports")?;
    for folder in ["a", "b", "reports"] {
        std::fs::create_dir(project.path(folder))?;
    }
    for (report, expected) in [
        ("all.json", ["all.a-app.json", "all.b-app.json"]),
        ("of-%.json", ["of-a-app.json", "of-b-app.json"]),
        ("new/", ["new/a-app.json", "new/b-app.json"]),
        ("reports", ["reports/a-app.json", "reports/b-app.json"]),
    ] {
        for (output, skip) in [("a/app", "^steps$"), ("b/app", "^(steps|main)$")] {
            let flags = format!("--hotlink-shuffle=1 --hotlink-report={report} '--hotlink-skip={skip}'");
            project.link(Host::Lld).args(["-o", output]).env("HOTLINK_FLAGS", flags).finish()?;
        }
        let moved =
            |name| anyhow::Ok(support::read_report(&project.path(name))?["functions"]["moved"].as_u64());
        assert_eq!(moved(expected[0])?, moved(expected[1])?.map(|count| count + 1), "{report}");
    }
    assert_eq!(project.read("all.json")?, project.read("all.b-app.json")?);
    Ok(())
}
