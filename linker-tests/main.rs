//! Links each program in `cases/` plainly and through hotlink, runs both, and compares what they
//! print. README.md describes the directives and how to choose tests.

mod build;
mod case;
mod check;
mod language;
mod linkers;
mod mode;
mod round;
#[path = "../tests/support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use libtest_mimic::{Arguments, Completion, Trial};

use build::{Build, Workspace};
use check::{CHECKS, Check, Declined};
use round::Round;
use support::Host;

fn main() -> Result<ExitCode> {
    let (arguments, round) = (Arguments::from_args(), Round::of_this_commit()?);
    let builds: Vec<_> = case::all_variants()?.into_iter().map(Build::new).map(Arc::new).collect();
    let mut trials = Vec::new();
    for family in builds.chunk_by(|one, other| one.variant.family() == other.variant.family()) {
        for (name, check) in case::CHECK_NAMES.into_iter().zip(CHECKS) {
            let links = family.iter().flat_map(|build| Host::ALL.iter().map(move |&host| (build, host)));
            let links: Vec<_> = links.filter(|(build, host)| build.variant.suits(*host, name)).collect();
            for (position, &(build, host)) in links.iter().enumerate() {
                let is_chosen = round.chooses((build.variant.family(), name), position, links.len());
                trials.push(trial(build.clone(), host, name, check).with_ignored_flag(!is_chosen));
            }
        }
    }
    if !arguments.list {
        println!("{round} chooses these linker tests");
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

fn trial(build: Arc<Build>, host: Host, check_name: &str, check: Check) -> Trial {
    let name = format!("{}/{}/{check_name}", build.variant.name(), host.name());
    Trial::ignorable_test(name.clone(), move || {
        let workspace = Workspace::new(&build, host, &name).map_err(|error| format!("{error:#}"))?;
        let completion = match check(&workspace) {
            Ok(()) => Completion::Completed,
            Err(error) if error.is::<Declined>() => Completion::ignored_with(error),
            Err(error) => Err(format!("{error:#}\nthe files are in {}", workspace.folder.display()))?,
        };
        std::fs::remove_dir_all(&workspace.folder)?;
        Ok(completion)
    })
}
