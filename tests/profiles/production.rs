//! The loop of a deployed server: link with `bat`, strip, deploy under another name, sample, link again.

use std::env::consts::ARCH;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::app::{App, moved, percent};
use crate::support::{self, Host, PROJECT, Run};

const RECORD: &str = "record -q -e cpu-clock:u -F 10000";

/// A folder with `build/`, `deployed/`, `recordings/` and `store/`, of which hotlink knows nothing.
struct Site(App);

impl Site {
    /// Links `build/app` with `bat` and a profile of a plain link, and splits it with the commands in
    /// `split`. Also returns the plain link's answers.
    fn new(name: &str, split: &[&str]) -> Result<(Site, String)> {
        let site = Site(App::empty(name, ARCH)?);
        site.run("mkdir build deployed recordings store")?;
        site.run(&format!("gcc -O2 -g -c {PROJECT}/tests/profiles/server.c"))?;
        site.link("plain", "").finish()?;
        let answers = site.serve(&format!("perf {RECORD} -N -o first.data ./plain"))?;
        site.link("build/app", ",--hotlink-bat,--hotlink-profile=first.data").finish()?;
        split.iter().try_for_each(|line| site.run(line).map(drop))?;
        Ok((site, answers))
    }

    /// With a home of its own, which is where `perf` has its cache.
    fn command(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = self.0.command(program, arguments);
        command.env("HOME", &self.0.folder);
        command
    }

    fn run(&self, line: &str) -> Result<String> {
        self.command(line).succeed()
    }

    fn link(&self, output: &str, options: &str) -> Command {
        let mut gcc = self.command(&format!("gcc server.o -o {output} -Wl,--build-id{options}"));
        gcc.args(Host::Lld.hosted());
        gcc
    }

    /// Starts the server, and returns what it answers to some requests.
    fn serve(&self, line: &str) -> Result<String> {
        let mut server = self.command(line).stdout(Stdio::piped()).spawn()?;
        let mut port = String::new();
        BufReader::new(server.stdout.as_mut().expect("a pipe")).read_line(&mut port)?;
        let mut connection = TcpStream::connect((Ipv4Addr::LOCALHOST, port.trim().parse()?))?;
        connection.write_all("1000000\n".repeat(20).as_bytes())?;
        connection.shutdown(Shutdown::Write)?;
        let answers = io::read_to_string(connection)?;
        ensure!(server.wait()?.success() && answers.lines().count() == 20, "{line}: {answers}");
        Ok(answers)
    }

    fn second_link(&self, options: &str) -> Command {
        let options =
            format!(",--hotlink-profile=recordings/perf.data,--hotlink-report=report.json{options}");
        self.link("second", &options)
    }

    /// Checks that the samples reach the functions that ran, of which `step` ran only as an inlined copy.
    fn relink(&self, options: &str) -> Result<()> {
        self.second_link(options).finish()?;
        let report: Value = support::read_report(&self.0.folder.join("report.json"))?;
        let weight = |name| moved(&report, name).and_then(|it| it["weight"].as_u64()).unwrap_or(0);
        let are_placed = weight("step") > 50 && weight("digest") > 0 && weight("complain") == 0;
        ensure!(are_placed && percent(&report, "exact") == 100.0, "{options}: {report:#}");
        Ok(())
    }
}

#[test]
fn a_stripped_and_renamed_server_is_sampled_and_linked_again() -> Result<()> {
    let (site, answers) = Site::new(
        "production",
        &[
            "objcopy --only-keep-debug --compress-debug-sections build/app store/app.debug",
            "strip -R .note.bolt_bat -o deployed/daemon build/app",
        ],
    )?;
    let code = site.run("llvm-objdump-22 --disassemble-symbols=digest build/app")?;
    assert!(code.contains("div"), "step was not inlined: {code}");
    let sections = site.run("readelf -SW deployed/daemon")?;
    assert!(!sections.contains(".debug") && !sections.contains("bolt"), "{sections}");
    site.run("mv build/app store/whole")?;
    assert_eq!(site.serve(&format!("perf {RECORD} -N -o recordings/perf.data deployed/daemon"))?, answers);

    let complaint = site.second_link("").fail()?;
    assert!(complaint.contains("no debug file has its build ID"), "{complaint}");
    for named in ["store/app.debug", "store/whole"] {
        site.relink(&format!(",--hotlink-profiled-binary={named}"))?;
    }
    assert_eq!(site.serve("./second")?, answers);
    site.run("mv store/app.debug deployed")?;
    site.relink("")?;

    // On another machine, the deployed path is not there.
    site.run("mv deployed/daemon deployed/app.debug recordings")?;
    site.relink("")?;
    site.run("rm recordings/daemon")?;
    let complaint = site.second_link("").fail()?;
    assert!(complaint.contains("put the stripped file beside it"), "{complaint}");
    site.relink(",--hotlink-profiled-binary=store/whole")
}

#[test]
fn the_parts_of_a_binary_are_found_by_debug_link_and_in_perfs_cache() -> Result<()> {
    let (site, _) =
        Site::new("cache", &["eu-strip -f deployed/symbols -o deployed/daemon build/app", "rm build/app"])?;
    assert!(!site.run("readelf -SW deployed/daemon")?.contains("bolt"));
    site.serve(&format!("perf {RECORD} -o recordings/perf.data deployed/daemon"))?;
    site.relink("")?;
    fs::remove_file(site.0.folder.join("deployed/daemon"))?;
    site.relink(",--hotlink-profiled-binary=deployed/symbols")
}
