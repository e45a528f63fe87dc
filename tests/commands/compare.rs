//! How well `compare` tells small differences is for `scripts/bench errors` to show.

use anyhow::Result;

use crate::folder::{Folder, assert_mentions};
use crate::support::{Run, text};

const COMPARE: &str = "hotlink compare a b --budget 0";

fn scripts(name: &str, a: &str, b: &str) -> Result<Folder> {
    let folder = Folder::new(&format!("compare-{name}"))?;
    folder.script("a", a)?;
    folder.script("b", b)?;
    Ok(folder)
}

#[test]
fn sleep_counts_as_time() -> Result<()> {
    let folder = scripts("sleep", "sleep 0.5", "true")?;
    let result = folder.json(&format!("{COMPARE} --json -- {{}}"))?;
    let [low, ratio, high] = ["low", "ratio", "high"].map(|key| result[key].as_f64().expect("a number"));
    assert!(low <= ratio && ratio <= high && high < 1.0, "{result}");
    assert_eq!([&result["verdict"], &result["clock"]], ["faster", "elapsed"]);
    assert!(result["a"]["elapsed_seconds"].as_f64() >= Some(0.5));
    Ok(())
}

#[test]
fn only_a_command_that_computes_and_prints_is_raced_unasked() -> Result<()> {
    let work = "i=0; while [ $i -lt 30000 ]; do i=$((i + 1)); done; echo $i";
    for (more, method) in [("", "race"), ("echo >>log", "turns"), ("sleep 0.1", "turns")] {
        let folder = scripts("method", work, &format!("{work}; {more}"))?;
        let method_used =
            || Ok::<_, anyhow::Error>(folder.json(&format!("{COMPARE} --json -- {{}}"))?["method"].clone());
        // When in doubt it does not race, and a busy machine can raise a doubt.
        assert!(method_used()? == method || method == "race" && method_used()? == method, "{more}");
    }
    Ok(())
}

#[test]
fn memory_and_faults_are_each_files_own() -> Result<()> {
    // The kernel's count of resident pages lags by up to a megabyte.
    let folder = scripts("memory", "true", "dd if=/dev/zero of=/dev/null bs=80M count=1")?;
    let result = folder.json(&format!("{COMPARE} --race --json -- {{}}"))?;
    let of = |side: &str, key: &str| result[side][key].as_u64().expect("a count");
    assert!(of("a", "peak_memory_bytes") < 32 << 20 && of("b", "peak_memory_bytes") > 64 << 20, "{result}");
    assert!(of("a", "page_faults") < of("b", "page_faults"));
    assert_mentions(&folder.shell(&format!("{COMPARE} -- {{}}")).succeed()?, &["Peak memory", "Page faults"]);
    Ok(())
}

#[test]
fn a_difference_in_behaviour_is_an_error() -> Result<()> {
    for (b, words) in [
        ("echo one; echo 2", &["line 2", r#"a prints "two\n", and b "2\n""#][..]),
        ("echo one", &["line 2", r#"b """#]),
        ("echo one; echo two; echo why >&2; exit 3", &["exit status: 3", "| why"]),
        ("echo one; echo two; kill -SEGV $$", &["SIGSEGV"]),
        ("echo one; echo two; sleep 100", &["still running"]),
        ("echo >>runs; echo one; [ $(wc -l <runs) = 4 ] || echo two", &["line 2"]),
    ] {
        let folder = scripts("behaviour", "echo one; echo two", b)?;
        assert_mentions(&folder.shell(&format!("{COMPARE} -- {{}}")).fail()?, words);
        folder.assert_no_litter();
    }
    Ok(())
}

#[test]
fn output_that_varies_by_itself_is_not_compared() -> Result<()> {
    // Like a clock, it stays the same for a while.
    let clock = "echo >>runs; echo $(($(wc -l <runs) / 4))";
    let folder = scripts("clock", clock, clock)?;
    let ended = folder.shell(&format!("{COMPARE} -- {{}}")).finish()?;
    assert_mentions(&text(&ended.stderr), &["output of a differs from itself"]);
    assert_mentions(&text(&ended.stdout), &["Output was not compared"]);
    folder.script("b", &format!("{clock}; exit 1"))?;
    assert_mentions(&folder.shell(&format!("{COMPARE} -- {{}}")).fail()?, &["exit status differs"]);
    Ok(())
}

#[test]
fn both_run_at_the_originals_path_and_cannot_change_it() -> Result<()> {
    let body = r#"echo "$0 $(id -u)"; env; cat "$(dirname "$0")/../share/data"; echo '# used' >>"$0""#;
    let folder = Folder::new("compare-place")?;
    folder.write("usr/share/data", "data")?;
    folder.script("usr/bin/tool", &format!("set -e; echo a >>log; {body}"))?;
    folder.script("a much longer name", &format!("set -e; echo b >>log; {body}"))?;
    let before = [folder.read("usr/bin/tool")?, folder.read("a much longer name")?];
    for (user, options) in [("", ""), ("", "--race"), ("unshare --map-user=1234 --map-group=1234", "")] {
        let line = format!(
            "{user} hotlink compare usr/bin/tool 'a much longer name' --budget 0 {options} -- usr/bin/tool"
        );
        let ended = folder.shell(&format!("rm -f log; {line}")).finish()?;
        assert_eq!(text(&ended.stderr), "");
        assert_eq!(folder.shell("sort log | uniq -c | xargs").succeed()?, "8 a 7 b\n");
    }
    // A user without a name may make no namespace, as in many containers.
    let ended = folder
        .shell("unshare --user hotlink compare usr/bin/tool 'a much longer name' --budget 0 -- {}")
        .finish()?;
    assert_mentions(&text(&ended.stderr), &["cannot test usr/bin/tool in place"]);
    assert_eq!(text(&ended.stderr).lines().count(), 1);
    assert_mentions(&text(&ended.stdout), &["output agree"]);
    assert_eq!([folder.read("usr/bin/tool")?, folder.read("a much longer name")?], before);
    folder.assert_no_litter();
    Ok(())
}

#[test]
fn every_run_reads_a_redirected_file_and_none_waits_for_a_pipe() -> Result<()> {
    let folder = scripts("input", "cat", "echo text")?;
    folder.write("input", "text\n")?;
    assert_mentions(&folder.shell(&format!("{COMPARE} -- {{}} <input")).succeed()?, &["output agree"]);
    let piped =
        folder.shell(&format!("mkfifo pipe; exec <>pipe; echo text >pipe; {COMPARE} -- {{}}")).fail()?;
    assert_mentions(&piped, &["gets no input", r#"a prints """#]);
    Ok(())
}

#[test]
fn mistakes_are_explained() -> Result<()> {
    let folder = scripts("mistakes", "sleep $1", "sleep $1")?;
    for (rest, words) in [
        ("a b -- true", "never opens a"),
        ("a b -- no-such-program {}", "cannot run no-such-program"),
        ("a missing -- {}", "cannot read missing"),
        ("a b --timeout 0.1 -- {} 100", "still running"),
        ("a b --budget nan -- {}", "expected a number"),
    ] {
        assert_mentions(&folder.shell(&format!("hotlink compare {rest}")).fail()?, &[words]);
    }
    Ok(())
}

#[test]
fn a_signal_ends_the_command_and_leaves_nothing() -> Result<()> {
    let folder = scripts("signal", "flock lock sh -c 'touch started; sleep 1000'", "true")?;
    let line = "hotlink compare a b -- {} & until [ -e started ]; do sleep 0.05; done; kill $!; wait; flock lock true";
    folder.shell(line).finish()?;
    folder.assert_no_litter();
    Ok(())
}
