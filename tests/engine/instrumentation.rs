//! What instrumented programs count, and what their profiles survive.

mod harmless;

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::Workshop;
use crate::support::{ARCHES, COMPILERS, HOTLINK, PROJECT, Run, command, text};

/// The lines of an `.fdata` file: source, target, the target's offset, and count.
struct Counts(Vec<(String, String, u64, u64)>);

impl Counts {
    fn parse(fdata: &str) -> Counts {
        let line = |line: &str| {
            let fields: Vec<&str> = line.split(' ').collect();
            let name = |field: &str| field.split(['/', '.']).next().unwrap_or_default().to_owned();
            Some((
                name(fields[1]),
                name(fields[4]),
                u64::from_str_radix(fields[5], 16).ok()?,
                fields.get(7)?.parse().ok()?,
            ))
        };
        Counts(fdata.lines().filter_map(line).collect())
    }

    fn of(shop: &Workshop, folder: &str) -> Result<Counts> {
        command(HOTLINK)
            .current_dir(&shop.folder)
            .args(["profile", "convert", folder, "-o", "counts.fdata"])
            .succeed()?;
        Ok(Counts::parse(&fs::read_to_string(shop.path("counts.fdata"))?))
    }

    fn between(&self, from: &str, to: &str) -> Vec<u64> {
        self.0.iter().filter(|line| line.0 == from && line.1 == to).map(|line| line.3).collect()
    }

    fn calls(&self, from: &str, to: &str) -> u64 {
        self.between(from, to).iter().sum()
    }

    fn entries(&self, name: &str) -> u64 {
        self.0.iter().filter(|line| line.1 == name && line.0 != name && line.2 == 0).map(|line| line.3).sum()
    }
}

fn folder_size(shop: &Workshop) -> Result<u64> {
    fs::read_dir(shop.path("prof"))?.map(|entry| Ok(entry?.metadata()?.len())).sum()
}

/// A program of the folder, run by another one that sets something up.
fn under(wrapper: &[&str], shop: &Workshop, name: &str) -> Command {
    let (program, mut whole) = (shop.program(name), command(wrapper[0]));
    whole.current_dir(&shop.folder).args(&wrapper[1..]).arg(program.get_program()).args(program.get_args());
    whole
}

#[test]
fn counts_are_exact() -> Result<()> {
    for (arch, cc) in ARCHES.into_iter().flat_map(|arch| COMPILERS.map(|cc| (arch, cc))) {
        let shop = Workshop::new("counts", arch, cc)?;
        shop.link("counts.cpp", "app", &["--instrument=prof", "-fno-optimize-sibling-calls"])?;
        shop.program("app").succeed()?;
        let counts = Counts::of(&shop, "prof")?;
        let calls = [
            ("[unknown]", "main", 1),
            ("main", "branches", 1000),
            ("points", "left", 300),
            ("points", "right", 700),
            ("catches", "throws", 1000),
            ("catches", "survived", 950),
            ("catches", "caught", 50),
            ("[unknown]", "catches", 50),
            ("sets", "jumps", 1000),
            ("sets", "resumed", 40),
            ("main", "in_both", 1_000_000),
            ("main", "in_child", 1),
            ("main", "leaves", 1),
            ("main", "never", 0),
        ];
        for (from, to, expected) in calls {
            assert_eq!(counts.calls(from, to), expected, "{arch} {cc}: {from} to {to}");
        }
        for (name, edges) in
            [("branches", &[250, 750][..]), ("dispatches", &[100, 200, 300, 400, 500, 600, 700])]
        {
            let found = counts.between(name, name);
            assert!(edges.iter().all(|count| found.contains(count)), "{arch} {cc}: {name} has {found:?}");
        }
    }
    Ok(())
}

#[test]
fn threads_never_warm_cold_code_and_atomic_counters_are_exact() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("threads", arch, "clang")?;
        shop.link("lives.c", "racy", &["--instrument=racy.prof"])?;
        shop.link("lives.c", "atomic", &["--instrument=atomic.prof", "--instrument-atomic"])?;
        for name in ["racy", "atomic"] {
            shop.program(name).arg("threads").succeed()?;
        }
        let (racy, atomic) = (Counts::of(&shop, "racy.prof")?, Counts::of(&shop, "atomic.prof")?);
        assert_eq!(atomic.entries("work"), 4_000_100, "{arch}");
        assert_eq!(racy.between("work", "work").len(), atomic.between("work", "work").len(), "{arch}");
        assert!(racy.between("work", "work").iter().all(|&count| count > 50_000), "{arch}");
        assert_eq!(racy.entries("rare"), 0, "{arch}");
    }
    Ok(())
}

#[test]
fn a_profile_survives_any_end() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("ends", arch, "gcc")?;
        shop.link("lives.c", "app", &["--instrument=prof", "-static"])?;
        shop.program("app").arg("_exit").succeed()?;
        assert!(!shop.program("app").arg("kill").output()?.status.success());
        assert_eq!(Counts::of(&shop, "prof")?.entries("work"), 200, "{arch}");

        let mut server =
            shop.program("app").arg("serve").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut output = BufReader::new(server.stdout.take().context("a pipe")?);
        output.read_line(&mut String::new())?;
        assert_eq!(Counts::of(&shop, "prof")?.entries("work"), 300, "{arch}");
        assert!(server.wait()?.success());
    }
    Ok(())
}

#[test]
fn a_thousand_runs_reuse_a_few_slabs() -> Result<()> {
    let shop = Workshop::new("many", "x86_64", "gcc")?;
    shop.link("lives.c", "app", &["--instrument=prof"])?;
    shop.program("app").arg("exec").succeed()?;
    let one_slab = folder_size(&shop)?;
    command("sh").current_dir(&shop.folder).args(["-c", "seq 1000 | xargs -P 8 -n 1 ./app"]).succeed()?;
    assert_eq!(Counts::of(&shop, "prof")?.entries("work"), 100_200);
    assert!(folder_size(&shop)? <= 8 * one_slab);
    Ok(())
}

#[test]
fn programs_and_libraries_share_a_folder_that_can_be_copied() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("shared", arch, "clang")?;
        let (library, program) = (["-shared", "-fPIC"], ["-DLOADS"]);
        shop.link("plugin.c", "libplugin.so", &[&library[..], &["--instrument=unused"]].concat())?;
        shop.link("lives.c", "app", &[&program[..], &["--instrument=unused"]].concat())?;
        shop.program("app").env("HOTLINK_PROFILE_DIR", "on/the/device").succeed()?;
        assert!(!shop.path("unused").exists());
        command("cp").current_dir(&shop.folder).args(["-r", "on/the/device", "prof"]).succeed()?;
        let counts = Counts::of(&shop, "prof")?;
        assert_eq!(
            (counts.entries("work"), counts.entries("plugin"), counts.entries("step")),
            (100, 2, 140),
            "{arch}"
        );

        // The program's code is changed by -O1, so it is recognised by its names.
        for (source, output, flags, hot) in [
            ("plugin.c", "libplugin.so", &library[..], "step"),
            ("lives.c", "app", &["-DLOADS", "-O1"], "work"),
        ] {
            shop.link(source, output, &[flags, &["--profile=prof", "--report=report.json"]].concat())?;
            assert!(
                shop.report()?["moved"]
                    .as_array()
                    .context("a list")?
                    .iter()
                    .any(|moved| moved["name"] == hot),
                "{arch} {output}"
            );
        }
        assert_eq!(shop.program("app").succeed()?, "done\n");

        let (plain, unserved) =
            (shop.link("counts.cpp", "plain", &[])?, shop.link("counts.cpp", "other", &["--profile=prof"])?);
        assert!(fs::read(plain)? == fs::read(unserved)?, "{arch}");
    }
    Ok(())
}

#[test]
fn a_folder_that_cannot_be_written_is_reported_once() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("unwritable", arch, "clang")?;
        fs::write(shop.path("file"), "")?;
        shop.link("counts.cpp", "app", &["--instrument=file/prof"])?;
        let complaint = text(&shop.program("app").finish()?.stderr);
        assert_eq!(complaint.lines().count(), 1, "{complaint}");
        assert!(
            complaint.contains(&format!("cannot write the profile {}/", shop.path("file/prof").display())),
            "{complaint}"
        );
    }
    Ok(())
}

#[test]
fn a_limit_on_file_size_kills_nothing_and_spoils_no_other_profile() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("size-limit", arch, "clang")?;
        shop.link("counts.cpp", "limited", &["--instrument=prof"])?;
        let mut limited = under(&["prlimit", "--fsize=1000"], &shop, "limited");
        assert!(text(&limited.finish()?.stderr).contains("cannot write the profile"), "{arch}");

        shop.link("lives.c", "app", &["--instrument=prof"])?;
        shop.program("app").succeed()?;
        assert_eq!(fs::read_dir(shop.path("prof"))?.count(), 2);
        shop.link("lives.c", "fast", &["--profile=prof", "--require=90"])?;
    }
    Ok(())
}

#[test]
fn damaged_and_foreign_files_are_errors() -> Result<()> {
    let shop = Workshop::new("damaged", "x86_64", "gcc")?;
    shop.link("lives.c", "app", &["--instrument=prof"])?;
    shop.program("app").succeed()?;
    let path = fs::read_dir(shop.path("prof"))?.next().context("a file")??.path();
    let whole = fs::read(&path)?;
    let changed = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    let cases = [
        (whole[..20].to_vec(), "truncated"),
        (whole[..200].to_vec(), "truncated"),
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        (changed(100), "damaged"),
        (changed(6), "format version"),
        (vec![b'x'; 100], "not a file that an instrumented program wrote"),
    ];
    for (bytes, cause) in cases {
        fs::write(&path, bytes)?;
        let error = format!("{:#}", shop.link("lives.c", "fast", &["--profile=prof"]).expect_err(cause));
        assert!(error.contains(cause) && error.contains(".hlcounts"), "{error}");
    }
    Ok(())
}

/// The files in `stored/` come from one run of `lives.c`. Every later release must still read them.
#[test]
fn stored_profiles_open() -> Result<()> {
    let shop = Workshop::new("stored", "x86_64", "gcc")?;
    let convert = |input: &str| {
        command(HOTLINK)
            .current_dir(&shop.folder)
            .args(["profile", "convert", input, "-o", "new.hlprof"])
            .finish()?;
        anyhow::Ok(fs::read(shop.path("new.hlprof"))?)
    };
    for version in [1, 2] {
        let stored = format!("{PROJECT}/tests/engine/stored/version-{version}");
        let counters = command("xz").args(["-dc", &format!("{stored}.hlcounts.xz")]).finish()?.stdout;
        fs::write(shop.path("old.hlcounts"), counters)?;
        let counts = Counts::of(&shop, "old.hlcounts")?;
        assert_eq!((counts.entries("main"), counts.entries("work")), (1, 100));
        let whole = convert("old.hlcounts")?;
        assert!(whole == convert(&format!("{stored}.hlprof"))?, "version {version}");
        // The list of first entries comes last, and ends with a rank.
        assert_eq!(whole.last() == Some(&0), version == 1);
    }
    Ok(())
}

#[test]
fn counts_agree_with_bolt_on_sqlite() -> Result<()> {
    let shop = Workshop::new("sqlite", "x86_64", "clang")?;
    let workloads = format!("{PROJECT}/workloads");
    let source = format!("{workloads}/sqlite.c");
    let run = |program: &str, arguments: &[&str]| {
        command(program).current_dir(&shop.folder).args(arguments).finish()
    };
    shop.link(&source, "plain", &["-l:libsqlite3.a", "-lm", "-Wl,-q"])?;
    run(HOTLINK, &["rewrite", "plain", "-o", "ours", "--instrument=prof"])?;
    run("llvm-bolt-22", &["plain", "-o", "theirs", "-instrument", "-instrumentation-file=bolt.fdata"])?;
    let query = "create table t(a, b); with recursive n(i) as (select 1 union all select i + 1 from n where i < 5000) \
        insert into t select i, hex(i * i) from n; create index k on t(b); select count(*), sum(a) from t where b like '3%1';";
    assert_eq!(run("./ours", &[query])?.stdout, run("./theirs", &[query])?.stdout);

    let (ours, theirs) =
        (Counts::of(&shop, "prof")?, Counts::parse(&fs::read_to_string(shop.path("bolt.fdata"))?));
    let (mut agreed, mut all) = (0, 0);
    for line in theirs
        .0
        .iter()
        .filter(|line| line.3 >= 100 && line.0.starts_with("sqlite3") && !line.1.contains(['@', '[']))
    {
        all += 1;
        agreed += usize::from(ours.0.contains(line));
    }
    // The two cut a few blocks differently.
    assert!(all > 500 && agreed * 100 >= all * 99, "{agreed} of {all} records agree");

    let log =
        run("llvm-bolt-22", &["plain", "-o", "bolted", "-data=counts.fdata", "-reorder-blocks=ext-tsp"])?;
    let log = text(&[log.stdout, log.stderr].concat());
    assert!(log.contains("have non-empty execution profile") && !log.contains("invalid"), "{log}");
    Ok(())
}
