//! The output goes through the tools that distributions package with, and stays right for debuggers and profilers.

use std::fs;

use anyhow::{Result, ensure};

use crate::build::Build;
use crate::inlining::{deepest_stack, expect_values, line_of, stacks};
use crate::support::{Host, Run, command, text};

/// Each step must succeed without a word.
fn run_steps(build: &Build, script: &str) -> Result<()> {
    let ended = command("bash").current_dir(&build.folder).args(["-ec", script]).finish()?;
    ensure!(ended.stderr.is_empty(), "{script}: {}", text(&ended.stderr));
    Ok(())
}

fn check_package(host: Host, script: &str) -> Result<()> {
    let build = Build::empty("", "x86_64")?;
    build.compile_each(["gcc callers.c", "gcc leaves.c"])?.args(["-o", "plain"]).finish()?;
    let app = build.optimize(host, "app", &["-Wl,--build-id"])?;
    assert!(stacks(&app, command("addr2line"))?.contains(&deepest_stack()));
    fs::copy(&app, build.folder.join("sibling"))?;
    run_steps(&build, script)?;
    assert!(!command("readelf").arg("-SW").arg(&app).succeed()?.contains(".debug_info"));

    expect_values(&build, &app)?;

    // With a second argument, an inlined branch depends on memory that was never set.
    let mut valgrind = command("valgrind");
    let ended = valgrind.arg("-q").arg(&app).args(["3", "unset"]).env("DEBUGINFOD_URLS", "").finish()?;
    let frames = [
        format!("scale ({})", line_of("leaves.c", "scaled > 20")),
        format!("work ({})", line_of("callers.c", "+= scale(")),
    ];
    assert!(frames.iter().all(|frame| text(&ended.stderr).contains(frame)), "{}", text(&ended.stderr));

    let perf = "perf record -q -N -e cpu-clock:u -o perf.data ./app 30000000 >/dev/null
        perf report -i perf.data --stdio --sort sym,srcfile >report 2>/dev/null";
    run_steps(&build, perf)?;
    let report = fs::read_to_string(build.folder.join("report"))?;
    assert!(report.lines().any(|line| line.contains(" work ") && line.contains("leaves.c")), "{report}");
    Ok(())
}

#[test]
fn as_debian_does() -> Result<()> {
    check_package(
        Host::Gnu,
        "dwz -m common.debug app sibling
        objcopy --only-keep-debug --compress-debug-sections app app.debug
        strip --remove-section=.comment --remove-section=.note app
        objcopy --add-gnu-debuglink=app.debug app",
    )
}

#[test]
fn as_fedora_does() -> Result<()> {
    check_package(
        Host::Lld,
        r#"debugedit -b "$PWD" -d /usr/src/debug/app -l sources -i app
        gdb-add-index app
        eu-strip --remove-comment -f app.debug app
        dwz app.debug
        objcopy --remove-section=.gnu_debuglink --add-gnu-debuglink=app.debug app
        patchelf --set-rpath '$ORIGIN/../lib64' app"#,
    )
}

#[test]
fn a_rewrite_drops_links_to_what_it_has_outdated() -> Result<()> {
    let build = Build::new("x86_64", Host::Gnu, "gcc scopes.c")?;
    run_steps(
        &build,
        "cp plain sibling
        dwz -m common.debug plain sibling
        objcopy --only-keep-debug plain plain.debug
        xz -k plain.debug
        objcopy --strip-debug --keep-section=.gnu_debugaltlink --add-gnu-debuglink=plain.debug plain
        objcopy --add-section .gnu_debugdata=plain.debug.xz plain",
    )?;
    let links = |file| {
        Ok::<_, anyhow::Error>(
            command("readelf").arg("-SW").arg(file).succeed()?.matches(".gnu_debug").count(),
        )
    };
    let (output, warnings) = build.rewrite(&["--shuffle=1"])?;
    assert_eq!((links(&build.plain)?, links(&output)?), (3, 0));
    assert!(
        warnings.contains(".gnu_debuglink is dropped") && warnings.contains(".gnu_debugdata is dropped"),
        "{warnings}"
    );
    Ok(())
}
