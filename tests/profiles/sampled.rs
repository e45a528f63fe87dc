//! Recordings by the real `perf`.

use std::env::consts::ARCH;
use std::fs;

use anyhow::Result;
use object::{Object, ObjectSection};

use crate::app::App;
use crate::support::Run;

const RECORD: &str = "record -q -N -e cpu-clock:u -F 10000";
const TWO_PROCESSES: [&str; 3] = ["sh", "-c", "./app 5000000 >&2 & ./app 5000000 >&2; wait"];

#[test]
fn files_pipes_and_compressed_recordings_of_a_position_independent_program_are_read() -> Result<()> {
    let app = App::new("perf", ARCH)?;
    app.build("app", &["-pie"])?;
    app.command("perf", &format!("{RECORD} -o plain.data")).args(TWO_PROCESSES).finish()?;
    app.command("perf", &format!("{RECORD} -z -g -o compressed.data")).args(TWO_PROCESSES).finish()?;
    app.write(
        "piped.data",
        app.command("perf", &format!("{RECORD} -o -")).args(TWO_PROCESSES).finish()?.stdout,
    )?;
    for recording in ["plain.data", "compressed.data", "piped.data"] {
        let script = app.command("perf", &format!("script -G -F ip,sym -i {recording}")).succeed()?;
        let expected = script.lines().filter(|line| line.ends_with(" classify")).count() as u64;
        let report = app.optimize("app", &format!("--profile {recording}"))?;
        assert_eq!(
            crate::app::moved(&report, "classify").and_then(|it| it["weight"].as_u64()),
            Some(expected)
        );
    }
    Ok(())
}

#[test]
fn a_shared_object_finds_its_own_samples() -> Result<()> {
    let app = App::new("perf-shared", ARCH)?;
    app.build("libapp.so", &["-shared", "-fPIC", "-Wl,-Bsymbolic"])?;
    app.command("gcc", "-o app -L. -lapp -Wl,-rpath,$ORIGIN").finish()?;
    app.command("perf", &format!("{RECORD} -o perf.data")).args(TWO_PROCESSES).finish()?;
    app.rewrite("libapp.so", "--profile perf.data")?;
    let expected = app.command("./app", "1000").succeed()?;
    fs::rename(app.folder.join("fast"), app.folder.join("libapp.so"))?;
    assert_eq!(app.command("./app", "1000").succeed()?, expected);
    Ok(())
}

#[test]
fn a_missing_or_rebuilt_binary_is_an_error_that_names_the_option() -> Result<()> {
    let app = App::new("perf-moved", ARCH)?;
    app.command("perf", &format!("{RECORD} -o perf.data")).args(TWO_PROCESSES).finish()?;
    fs::rename(app.folder.join("app"), app.folder.join("kept"))?;
    app.build("next", &["-no-pie", "-DNEXT_RELEASE"])?;
    let complaint =
        |options: &str| app.hotlink(&format!("rewrite next -o fast --profile perf.data {options}")).fail();
    let missing = complaint("")?;
    fs::copy(app.folder.join("next"), app.folder.join("app"))?;
    let (rebuilt, wrong) = (complaint("")?, complaint("--profiled-binary app")?);
    for (complaint, cause) in
        [(missing, "No such file"), (rebuilt, "was sampled with build ID"), (wrong, "no samples")]
    {
        assert!(complaint.contains("profiled-binary") && complaint.contains(cause), "{complaint}");
    }
    app.optimize("app", "--profile perf.data --profiled-binary kept")?;
    // The input is itself the file that ran.
    app.optimize("kept", "--profile perf.data").map(drop)
}

#[test]
fn a_rebuilt_binary_is_noticed_without_a_build_id() -> Result<()> {
    let app = App::new("perf-no-id", "x86_64")?;
    app.command("perf", &format!("{RECORD} -B -o perf.data")).args(TWO_PROCESSES).finish()?;
    fs::copy(app.folder.join("app"), app.folder.join("kept"))?;
    app.build("app", &["-no-pie", "-O0"])?;
    assert!(app.hotlink("rewrite kept -o fast --profile perf.data").fail()?.contains("profiled-binary"));
    // BOLT's command lines name the sampled binary as their input.
    app.hotlink("bolt kept -o fast -data=perf.data").finish().map(drop)
}

#[test]
fn a_stripped_program_is_sampled_and_its_profile_serves_with_and_without_symbols() -> Result<()> {
    let app = App::empty("perf-stripped", ARCH)?;
    // Without symbols, only code with unwind tables is found.
    app.build("app", &["-DONLY_C"])?;
    app.command("strip", "-o stripped app").finish()?;
    for name in ["app", "stripped"] {
        app.command("perf", &format!("{RECORD} -o {name}.data ./{name} 10000000")).finish()?;
        app.hotlink(&format!("profile convert {name}.data -o {name}.hlprof")).finish()?;
    }
    let listed = app.hotlink("profile show stripped.hlprof").succeed()?;
    assert!(listed.contains(" function.") && !listed.contains("classify"), "{listed}");

    let cases = [("stripped", "stripped.data"), ("stripped", "app.hlprof"), ("app", "stripped.hlprof")];
    for (input, profile) in cases {
        app.hotlink(&format!("rewrite {input} -o fast --profile {profile} --require 95")).finish()?;
        assert_eq!(app.command("./fast", "1000").succeed()?, app.command("./app", "1000").succeed()?);
    }

    // In a second round, a function that did not move in the first has no symbol either.
    let hottest = listed.lines().nth(2).and_then(|line| line.split(' ').next_back()).expect("a function");
    app.hotlink(&format!("rewrite stripped -o fast --bat --profile stripped.data --skip {hottest}"))
        .finish()?;
    app.command("perf", &format!("{RECORD} -o fast.data ./fast 10000000")).finish()?;
    assert!(app.hotlink("profile show fast.data").succeed()?.contains(hottest));
    app.hotlink("rewrite stripped -o again --profile fast.data --require 95").finish()?;
    Ok(())
}

#[test]
fn samples_are_placed_though_strip_has_moved_the_code_in_the_file() -> Result<()> {
    let app = App::empty("perf-offsets", ARCH)?;
    app.build("app", &["-DLARGE_BSS"])?;
    app.rewrite("app", "--shuffle 1 --bat")?;
    app.command("strip", "-o deployed fast").finish()?;
    let offset_of_code = |name: &str| -> Result<_> {
        let bytes = fs::read(app.folder.join(name))?;
        Ok(object::File::parse(&*bytes)?.section_by_name(".text.hotlink").and_then(|code| code.file_range()))
    };
    assert_ne!(offset_of_code("fast")?, offset_of_code("deployed")?);

    app.command("perf", &format!("{RECORD} -o perf.data ./deployed 10000000")).finish()?;
    let show = || app.hotlink("profile show perf.data --binary fast").succeed();
    let through_the_file_that_ran = show()?;
    assert!(through_the_file_that_ran.contains(" classify\n"), "{through_the_file_that_ran}");
    fs::remove_file(app.folder.join("deployed"))?;
    assert_eq!(show()?, through_the_file_that_ran);
    Ok(())
}
