//! Profiles made from a traced run, whose true counts are known, on every instruction set.

use anyhow::Result;
use object::{Object, ObjectSection, SectionKind};
use serde_json::Value;

use crate::app::{App, calls_to, moved, percent};
use crate::support::{ARCHES, EVERY_PASS, Run};
use crate::tracer::Trace;

#[test]
fn branch_stacks_give_the_true_calls_and_fewer_taken_branches() -> Result<()> {
    for arch in ARCHES {
        let app = App::new("stacks", arch)?;
        let plain = Trace::of(&app, "app")?;
        app.write("perf.data", plain.with_branch_stacks()?)?;
        app.hotlink("profile convert perf.data -o app.fdata").finish()?;
        let fdata = app.read("app.fdata")?;
        assert_eq!(["classify", "rare", "never"].map(|name| calls_to(&fdata, name)), [320, 20, 0], "{arch}");

        let report = app.optimize("app", "--profile perf.data")?;
        assert_eq!(percent(&report, "exact"), 100.0, "{arch}");
        assert!(moved(&report, "classify").is_some_and(|classify| classify["cold"].is_object()), "{arch}");
        assert!(Trace::of(&app, "fast")?.branches.len() + 500 < plain.branches.len(), "{arch}");
    }
    Ok(())
}

#[test]
fn plain_samples_help_when_dense_and_do_little_harm_when_sparse() -> Result<()> {
    for arch in ARCHES {
        let app = App::new("samples", arch)?;
        let plain = Trace::of(&app, "app")?;
        for (period, most_percent) in [(7, 90), (397, 105)] {
            app.write("perf.data", plain.with_samples(period)?)?;
            app.hotlink("profile convert perf.data -o app.fdata").finish()?;
            assert!(app.read("app.fdata")?.starts_with("no_lbr cycles\n"));
            app.optimize("app", "--profile app.fdata")?;
            let (before, after) = (plain.branches.len(), Trace::of(&app, "fast")?.branches.len());
            assert!(100 * after <= most_percent * before, "{arch}, period {period}: {before} became {after}");
        }
    }
    Ok(())
}

fn counted(report: &Value) -> [&Value; 3] {
    ["executed_branches", "taken_branches", "calls"].map(|key| &report["stats"]["before"][key])
}

fn code_of(app: &App, name: &str) -> Result<Vec<u8>> {
    let bytes = std::fs::read(app.folder.join(name))?;
    let file = object::File::parse(&*bytes)?;
    let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
    Ok(code.map(|section| section.data()).collect::<Result<Vec<_>, _>>()?.concat())
}

/// The lines of a converted profile that start in the program's own functions. Start-up code may have no symbols.
fn own_lines(app: &App, input: &str) -> Result<Vec<String>> {
    app.hotlink(&format!("profile convert {input} -o converted.fdata")).finish()?;
    let is_own = |line: &&str| {
        ![" _", "frame_dummy", "tm_clones", "call_weak_fn", "load_gp"].iter().any(|name| line.contains(name))
    };
    Ok(app.read("converted.fdata")?.lines().filter(is_own).map(String::from).collect())
}

#[test]
fn a_trace_of_the_optimized_program_translates_back_to_the_very_same_counts() -> Result<()> {
    let every_pass = EVERY_PASS.replace(',', " ");
    for arch in ARCHES {
        let app = App::empty("bat", arch)?;
        app.build("app", &["-no-pie", "-DTAIL_CALLS", "-Wl,-z,now"])?;
        app.write("plain.txt", Trace::of(&app, "app")?.aggregated())?;
        let expected = own_lines(&app, "plain.txt --binary app")?;
        assert!(expected.len() > 30, "{arch}: {expected:?}");
        // A shuffle sends hot paths through cold parts.
        for options in [
            "--profile plain.txt --profiled-binary app".into(),
            format!("--shuffle 1 {every_pass}"),
            format!("--shuffle 2 --use-old-text {every_pass}"),
        ] {
            app.hotlink(&format!("rewrite app -o deployed --bat {options}")).finish()?;
            app.hotlink(&format!("rewrite app -o without {options}")).finish()?;
            assert!(code_of(&app, "deployed")? == code_of(&app, "without")?, "{arch}, {options}");
            let trace = Trace::of(&app, "deployed")?;
            let symbols = app.command("llvm-nm-22", "-P deployed").succeed()?;
            let relay = symbols.lines().find_map(|line| line.strip_prefix("relay t ")?.split(' ').next());
            let relay = u64::from_str_radix(relay.expect("a symbol"), 16)?;
            let calls = trace.branches.iter().filter(|&&(_, to)| to == relay).count();
            assert!(calls < 640, "{arch}, {options}: relay was not inlined");
            app.write("deployed.txt", trace.aggregated())?;
            assert_eq!(own_lines(&app, "deployed.txt --binary deployed")?, expected, "{arch}, {options}");

            app.write("perf.data", trace.with_samples(1)?)?;
            let samples = own_lines(&app, "perf.data")?.join("\n");
            assert!(!samples.contains(".cold") && !samples.contains(".stub"), "{arch}, {options}: {samples}");
            assert!(samples.contains("1 rare/1 0 20\n"), "{arch}, {options}: {samples}");
        }
    }
    Ok(())
}

/// Earlier releases wrote no table of origins, and did not copy code if `bat` was on.
#[test]
fn bolts_note_alone_translates_a_program_whose_code_was_not_copied() -> Result<()> {
    let app = App::new("note-alone", "x86_64")?;
    app.write("plain.txt", Trace::of(&app, "app")?.aggregated())?;
    let first = app.optimize("app", "--profile plain.txt --profiled-binary app")?;
    app.hotlink("rewrite app -o deployed --bat --shuffle 1").finish()?;
    app.command("objcopy", "-R .debug.hotlink deployed").finish()?;
    app.write("deployed.txt", Trace::of(&app, "deployed")?.aggregated())?;
    let second = app.optimize("app", "--profile deployed.txt --profiled-binary deployed")?;
    assert_eq!(percent(&second, "exact"), 100.0);
    for (first, second) in counted(&first).into_iter().zip(counted(&second)) {
        // Start-up code runs once, and some of it has no symbol of its own.
        let difference = first.as_u64().zip(second.as_u64()).map(|(a, b)| a.abs_diff(b));
        assert!(difference.is_some_and(|it| it < 10), "{first} became {second}");
    }
    Ok(())
}

#[test]
fn an_optimized_program_without_the_note_is_refused() -> Result<()> {
    let app = App::new("no-bat", "x86_64")?;
    app.optimize("app", "--shuffle 1")?;
    app.write("perf.data", Trace::of(&app, "fast")?.with_samples(7)?)?;
    let complaint = app.hotlink("rewrite app -o again --profile perf.data").fail()?;
    assert!(complaint.contains("optimized without the `bat` option"), "{complaint}");
    Ok(())
}

#[test]
fn the_largest_counts_still_give_a_working_program() -> Result<()> {
    let app = App::new("largest", "x86_64")?;
    app.build("next", &["-no-pie", "-DNEXT_RELEASE"])?;
    let trace = Trace::of(&app, "app")?;
    for recording in [trace.with_branch_stacks()?, trace.with_samples(7)?] {
        app.write("perf.data", recording)?;
        app.hotlink("profile convert --weighted-input 1e30,perf.data -o largest.hlprof").finish()?;
        for release in ["app", "next"] {
            assert_eq!(app.optimize(release, "--profile largest.hlprof")?["profile"]["weight"], u64::MAX);
        }
    }
    Ok(())
}
