//! The profile of one release, used for the next.

use anyhow::Result;

use crate::app::{App, moved, percent};
use crate::support::{self, ARCHES, Run};
use crate::tracer::Trace;

#[test]
fn an_old_profile_keeps_nearly_all_the_gain_in_every_format() -> Result<()> {
    for arch in ARCHES {
        let app = App::new("stale", arch)?;
        app.build("next", &["-no-pie", "-DNEXT_RELEASE"])?;
        app.write("old.data", Trace::of(&app, "app")?.with_branch_stacks()?)?;
        let plain = Trace::of(&app, "next")?;
        app.write("new.data", plain.with_branch_stacks()?)?;
        app.optimize("next", "--profile new.data")?;
        let gain = || {
            Ok::<_, anyhow::Error>(
                plain.branches.len().saturating_sub(Trace::of(&app, "fast")?.branches.len()),
            )
        };
        let fresh_gain = gain()?;

        for profile in ["old.hlprof", "old.yaml", "old.fdata"] {
            app.hotlink(&format!("profile convert old.data -o {profile}")).finish()?;
            let report = app.optimize("next", &format!("--profile {profile}"))?;
            assert!(
                moved(&report, "scramble").is_some(),
                "{arch}, {profile}: the renamed function was not found"
            );
            assert!(
                percent(&report, "inferred") > 10.0 && percent(&report, "lost") < 5.0,
                "{arch}, {profile}: {}",
                report["profile"]
            );
            let kept = gain()?;
            assert!(100 * kept >= 85 * fresh_gain, "{arch}, {profile}: {kept} of {fresh_gain}");
        }
    }
    Ok(())
}

#[test]
fn losing_more_than_half_of_a_profile_is_a_warning() -> Result<()> {
    let app = App::new("lost", "x86_64")?;
    for (gone, warns) in [(99, false), (300, true)] {
        app.write(
            "app.fdata",
            format!("0 [unknown] 0 1 classify 0 0 100\n0 [unknown] 0 1 gone 0 0 {gone}\n"),
        )?;
        let printed = support::text(&app.hotlink("rewrite app -o fast --profile app.fdata").finish()?.stderr);
        assert_eq!(
            printed.contains("warning: fast: 75% of the profile's weight matches no code"),
            warns,
            "{printed}"
        );
        assert_eq!(printed.is_empty(), !warns);
    }
    Ok(())
}

#[test]
fn require_counts_only_the_weight_that_still_fits() -> Result<()> {
    let app = App::new("require", "x86_64")?;
    let misfits: String = (0xfff00..0xfff30).map(|offset| format!("1 classify {offset:x} 100\n")).collect();
    app.write("app.fdata", format!("no_lbr\n1 main 0 100\n{misfits}"))?;
    let rewrite = |options: &str| app.hotlink(&format!("rewrite app -o fast {options}"));
    rewrite("--profile app.fdata --hotlink-require=1").finish()?;
    assert!(rewrite("--profile app.fdata --require 90").fail()?.contains("90% is required"));
    assert!(rewrite("--require 90").fail()?.contains("there is no profile"));
    Ok(())
}

#[test]
fn locals_of_one_name_are_told_apart_by_their_files_and_numbers() -> Result<()> {
    let app = App::empty("namesakes", "x86_64")?;
    let source = |name: &str| {
        format!("static int work(int n) {{ return n + 1; }} int {name}(int n) {{ return work(n); }}")
    };
    app.write("a.c", source("main"))?;
    app.write("b.c", source("NAME"))?;
    for name in ["second", "third"] {
        app.command("gcc", &format!("-c -DNAME={name} b.c -o {name}.o")).finish()?;
    }
    app.command("gcc", "a.c second.o third.o -o app -Wl,-q -no-pie").finish()?;
    let symbols = app.command("nm", "-n app").succeed()?;
    let addresses = Vec::from_iter(symbols.lines().filter_map(|line| line.strip_suffix(" t work")));
    let samples = (1..).zip(&addresses).map(|(count, address)| format!("S {address} {count}\n"));
    app.write("samples.txt", String::from_iter(samples))?;
    app.hotlink("profile convert samples.txt --binary app -o app.fdata").finish()?;
    assert_eq!(app.read("app.fdata")?, "no_lbr\n1 work/a.c/1 0 1\n1 work/b.c/1 0 2\n1 work/b.c/2 0 3\n");

    for name in ["work/3", "work/b.c/2"] {
        app.write("one.fdata", format!("no_lbr\n1 {name} 0 9\n"))?;
        app.hotlink("rewrite app -o fast --profile one.fdata").finish()?;
        let after = app.command("nm", "fast").succeed()?;
        let has_stayed = addresses.iter().map(|address| after.contains(&format!("{address} t work\n")));
        assert_eq!(Vec::from_iter(has_stayed), [true, true, false], "{name}");
    }
    Ok(())
}
