//! Links each program in `cases/` plainly and through hotlink, runs both, and compares what they
//! print. README.md describes the directives and how to choose tests.

mod build;
mod case;
mod check;
mod mode;
#[path = "../tests/support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};

use build::{Build, Workspace};
use support::Host;

type Check = fn(&Workspace) -> Result<()>;

const CHECKS: [(&str, Check); 2] = [("shuffle", check::shuffled), ("profile", check::trained)];

fn main() -> Result<ExitCode> {
    let mut trials = Vec::new();
    for (number, variant) in case::all_variants()?.into_iter().enumerate() {
        let build = Arc::new(Build::new(variant));
        let hosts: Vec<Host> = Host::ALL.iter().copied().filter(|&host| build.variant.suits(host)).collect();
        for (position, &host) in hosts.iter().enumerate() {
            for (offset, (name, check)) in CHECKS.into_iter().enumerate() {
                // The hosts take turns, and each round starts one later, so that no mode keeps to one host.
                let turn = (number + number / hosts.len() + offset) % hosts.len();
                trials.push(trial(build.clone(), host, name, check).with_ignored_flag(position != turn));
            }
        }
    }
    Ok(libtest_mimic::run(&Arguments::from_args(), trials).exit_code())
}

fn trial(build: Arc<Build>, host: Host, check_name: &str, check: Check) -> Trial {
    let name = format!("{}/{}/{check_name}", build.variant.name(), host.name());
    Trial::test(name.clone(), move || {
        let workspace = Workspace::new(&build, host, &name).map_err(|error| format!("{error:#}"))?;
        check(&workspace)
            .map_err(|error| format!("{error:#}\nthe files are in {}", workspace.folder.display()))?;
        Ok(std::fs::remove_dir_all(&workspace.folder)?)
    })
}
