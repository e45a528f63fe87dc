//! `app.c` in a folder of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::support::{self, HOTLINK, Host, PROJECT, Run};

/// How many numbers a traced run classifies.
pub const COUNT: &str = "320";

pub struct App {
    pub folder: PathBuf,
    pub arch: &'static str,
}

impl App {
    /// Holds `app`, linked with `-q` at a fixed address.
    pub fn new(name: &str, arch: &'static str) -> Result<App> {
        let app = App::empty(name, arch)?;
        app.build("app", &["-no-pie"])?;
        Ok(app)
    }

    pub fn empty(name: &str, arch: &'static str) -> Result<App> {
        Ok(App { folder: support::fresh_folder(&format!("profiles/{name}-{arch}"))?, arch })
    }

    pub fn build(&self, output: &str, flags: &[&str]) -> Result<()> {
        let mut cc = support::compiler("clang", self.arch, false);
        cc.current_dir(&self.folder).args(["-O2", "-w", "-Wl,-q,--build-id", "-o", output]).args(flags);
        cc.args(Host::Lld.plain()).arg(Path::new(PROJECT).join("tests/profiles/app.c")).finish().map(drop)
    }

    /// A command line whose words hold no blanks.
    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = support::command(program);
        command.current_dir(&self.folder).args(arguments.split_whitespace());
        command
    }

    pub fn hotlink(&self, arguments: &str) -> Command {
        self.command(HOTLINK, arguments)
    }

    /// Returns all that one of BOLT's tools printed.
    pub fn bolt(&self, tool: &str, arguments: &str) -> Result<String> {
        let output = self.command(&format!("/usr/lib/llvm-22/bin/{tool}"), arguments).finish()?;
        Ok(support::text(&[output.stdout, output.stderr].concat()))
    }

    pub fn read(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.folder.join(name))?)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.folder.join(name), contents)?)
    }

    /// Rewrites `input` as `fast`, checks that `classify` moved, and returns the report.
    pub fn rewrite(&self, input: &str, options: &str) -> Result<Value> {
        self.hotlink(&format!("rewrite {input} -o fast --report report.json {options}")).finish()?;
        let report = support::read_report(&self.folder.join("report.json"))?;
        ensure!(moved(&report, "classify").is_some(), "classify did not move: {report:#}");
        Ok(report)
    }

    /// Like [`App::rewrite`], and checks that both programs print the same.
    pub fn optimize(&self, input: &str, options: &str) -> Result<Value> {
        let report = self.rewrite(input, options)?;
        let run =
            |name: &str| support::target_program(self.arch, &self.folder.join(name)).arg("1000").succeed();
        ensure!(run("fast")? == run(input)?, "the optimized program prints something else");
        Ok(report)
    }
}

pub fn moved<'a>(report: &'a Value, name: &str) -> Option<&'a Value> {
    report["moved"].as_array()?.iter().find(|function| function["name"] == name)
}

pub fn percent(report: &Value, kind: &str) -> f64 {
    report["profile"][format!("{kind}_percent")].as_f64().expect("a share of the profile")
}

/// How often an `.fdata` file says that a function was entered.
pub fn calls_to(fdata: &str, name: &str) -> u64 {
    let lines = fdata.lines().map(|line| Vec::from_iter(line.split(' ')));
    let calls = lines
        .filter(|fields| fields.len() == 8 && fields[4].split('/').next() == Some(name) && fields[5] == "0");
    calls.map(|fields| fields[7].parse::<u64>().expect("a count")).sum()
}
