//! The installed archive, as a linker's author would use it.

use anyhow::Result;

use crate::installed::{PREFIX, user_command};
use crate::project::Project;
use crate::support::{Host, Run};

#[test]
fn a_c_program_rewrites_an_image_under_valgrind() -> Result<()> {
    let project = Project::new("embed")?;
    project.link_plainly(Host::Lld).arg("-Wl,-q").finish()?;
    project.write("embed.c", include_str!("embed.c"))?;
    let build = "cc -std=c11 -Wall -Wextra -Werror embed.c -o embed $(pkg-config --cflags --libs hotlink) && cp app new";
    user_command(&project, "sh").args(["-c", build]).finish()?;
    let mut valgrind = project.command("valgrind");
    valgrind.args([
        "-q",
        "--error-exitcode=1",
        "--leak-check=full",
        "--errors-for-leak-kinds=definite,indirect",
    ]);
    assert_eq!(valgrind.args(["./embed", "app", "new"]).succeed()?.trim_end(), env!("CARGO_PKG_VERSION"));
    project.expect_rewritten("new")
}

#[test]
fn the_archive_exports_the_header_and_nothing_else() -> Result<()> {
    let mut nm = Project::new("exports")?.command("nm");
    let listing = nm
        .args(["--extern-only", "--defined-only", "--just-symbols"])
        .arg(PREFIX.join("lib/libhotlink.a"))
        .succeed()?;
    let header = include_str!("../../include/hotlink.h");
    let declaration = regex::Regex::new(r"(hotlink_\w+)\(")?;
    let mut declared: Vec<_> =
        declaration.captures_iter(header).map(|found| found.extract::<1>().1[0]).collect();
    declared.sort_unstable();
    assert_eq!(listing.lines().collect::<Vec<_>>(), declared);
    Ok(())
}
