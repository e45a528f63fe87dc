//! Each tool takes what the other writes.

use anyhow::Result;

use crate::app::{App, calls_to, percent};
use crate::support::{ARCHES, EVERY_PASS, Run};
use crate::tracer::Trace;

fn traced(name: &str, arch: &'static str) -> Result<App> {
    let app = App::new(name, arch)?;
    app.write("trace.txt", Trace::of(&app, "app")?.aggregated())?;
    Ok(app)
}

/// The taken branches that llvm-bolt finds in a profile.
fn taken_branches(printed: &str) -> Option<u64> {
    printed.lines().find_map(|line| line.trim().strip_suffix(" : taken branches")?.parse().ok())
}

#[test]
fn llvm_bolt_takes_our_fdata_and_yaml() -> Result<()> {
    for arch in ARCHES {
        let app = traced("to-bolt", arch)?;
        app.hotlink("profile convert trace.txt --binary app -o ours.fdata").finish()?;
        app.hotlink("profile convert ours.fdata --binary app -o ours.yaml").finish()?;
        let from_fdata = app.bolt("llvm-bolt", "app -o /dev/null -dyno-stats -data ours.fdata")?;
        // The one name that it cannot place is `[unknown]`.
        assert!(
            !from_fdata.contains("stale") && from_fdata.contains("for 1 objects was ignored"),
            "{arch}: {from_fdata}"
        );
        let from_yaml =
            app.bolt("llvm-bolt", "app -o /dev/null -dyno-stats -data ours.yaml -infer-stale-profile")?;
        let (exact, inferred) =
            (taken_branches(&from_fdata).unwrap_or(0), taken_branches(&from_yaml).unwrap_or(0));
        assert!(exact > 500 && exact.abs_diff(inferred) < exact / 4, "{arch}: {from_fdata}{from_yaml}");
    }
    Ok(())
}

#[test]
fn we_take_its_fdata_and_yaml() -> Result<()> {
    let app = traced("from-bolt", "x86_64")?;
    app.bolt("perf2bolt", "app -pa -p trace.txt -o theirs.fdata -w theirs.yaml")?;
    let ours = app.optimize("app", "--profile trace.txt --profiled-binary app")?;
    for profile in ["theirs.fdata", "theirs.yaml"] {
        let report = app.optimize("app", &format!("--profile {profile}"))?;
        assert_eq!(percent(&report, "lost"), 0.0, "{profile}");
        let taken =
            |report: &serde_json::Value| report["stats"]["before"]["taken_branches"].as_u64().unwrap_or(0);
        assert!(taken(&report).abs_diff(taken(&ours)) < 10, "{profile}: {report:#}{ours:#}");
    }
    Ok(())
}

#[test]
fn perf2bolt_takes_our_note_and_finds_a_hash_for_every_block() -> Result<()> {
    let app = traced("note", "x86_64")?;
    app.optimize("app", "--bat --profile trace.txt --profiled-binary app")?;
    app.write("fast.txt", Trace::of(&app, "fast")?.aggregated())?;
    app.bolt("perf2bolt", "fast -pa -p fast.txt -o theirs.fdata -w theirs.yaml")?;
    app.hotlink("profile convert fast.txt --binary fast -o ours.fdata").finish()?;

    let (theirs, ours) = (app.read("theirs.fdata")?, app.read("ours.fdata")?);
    // The note cannot tell of the calls that were inlined.
    assert_eq!(["classify", "mix"].map(|name| calls_to(&theirs, name)), [320, 0]);
    let printed = app.bolt("llvm-bolt", "app -o /dev/null -data theirs.fdata")?;
    assert!(!printed.contains("invalid") && !printed.contains("stale"), "{printed}");
    assert_eq!(["classify", "rare", "hop", "twice"].map(|name| calls_to(&ours, name)), [320, 20, 320, 320]);
    let yaml = app.read("theirs.yaml")?;
    assert!(
        yaml.split("- bid:").skip(1).all(|block| block.lines().take(3).any(|line| line.contains("hash:"))),
        "{yaml}"
    );
    app.bolt("llvm-bolt", "app -o /dev/null -data theirs.yaml -infer-stale-profile")?;
    for profile in ["theirs.fdata", "theirs.yaml"] {
        assert!(percent(&app.optimize("app", &format!("--profile {profile}"))?, "lost") < 1.0, "{profile}");
    }
    Ok(())
}

#[test]
fn llvm_bolt_finds_no_false_edge_in_a_profile_of_inlined_and_shuffled_code() -> Result<()> {
    let app = App::empty("true-note", "x86_64")?;
    app.build("app", &["-no-pie", "-DTAIL_CALLS", "-DONLY_C"])?;
    app.hotlink(&format!("rewrite app -o fast --bat --shuffle 1 {}", EVERY_PASS.replace(',', " ")))
        .finish()?;
    app.write("fast.txt", Trace::of(&app, "fast")?.aggregated())?;
    app.bolt("perf2bolt", "fast -pa -p fast.txt -o theirs.fdata")?;
    assert_eq!(calls_to(&app.read("theirs.fdata")?, "classify"), 320);
    let printed = app.bolt("llvm-bolt", "app -o /dev/null -data theirs.fdata -report-stale")?;
    assert!(!printed.contains("stale"), "{printed}");
    Ok(())
}

#[test]
fn we_take_its_note() -> Result<()> {
    let app = traced("their-note", "x86_64")?;
    app.hotlink("profile convert trace.txt --binary app -o app.fdata").finish()?;
    app.bolt(
        "llvm-bolt",
        "app -o bolted -data app.fdata -enable-bat -reorder-blocks=ext-tsp -split-functions",
    )?;
    app.write("bolted.txt", Trace::of(&app, "bolted")?.aggregated())?;
    app.hotlink("profile convert bolted.txt --binary bolted -o again.fdata").finish()?;
    let fdata = app.read("again.fdata")?;
    assert_eq!(["classify", "rare"].map(|name| calls_to(&fdata, name)), [320, 20]);
    let report = app.optimize("app", "--profile bolted.txt --profiled-binary bolted")?;
    assert!(percent(&report, "lost") < 1.0, "{}", report["profile"]);
    Ok(())
}
