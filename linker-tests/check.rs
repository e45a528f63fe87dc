//! What must hold for a case after a rewrite.

use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::build::{Linked, Workspace};
use crate::support::{self, EVERY_PASS, Host, NO_STUBS};

pub type Check = fn(&Workspace) -> Result<()>;

/// In the order of their names.
pub const CHECKS: [Check; 3] = [shuffled, trained, stripped];

/// hotlink was right to give the plain link, so the test has shown nothing about a rewrite.
#[derive(Debug, thiserror::Error)]
#[error("hotlink declines this link")]
pub struct Declined;

/// Under several seeds the program prints what the plain link does, and the right functions move.
fn shuffled(workspace: &Workspace) -> Result<()> {
    let plain = Plain::new(workspace)?;
    let count: u64 = env::var("SEEDS").map_or(Ok(3), |count| count.parse()).context("SEEDS")?;
    // Each host gets seeds of its own, so that a case sees more layouts in the same time.
    let first = workspace.host as u64 * count + 1;
    for seed in first..first + count {
        let more = ["", EVERY_PASS, NO_STUBS][..=(seed - first) as usize % 3].concat();
        let options = format!("shuffle={seed}{more}");
        let linked = plain.relink(&format!("seed-{seed}"), &options)?;
        expect_directives(workspace, &reports(&linked)?).with_context(|| format!("with seed {seed}"))?;
        if seed == first {
            workspace.strip(&linked)?;
            plain.expect_same_output(&linked).context("after strip")?;
        }
    }
    Ok(())
}

/// The program prints the same while it is instrumented, and again when optimized with that profile.
fn trained(workspace: &Workspace) -> Result<()> {
    let plain = Plain::new(workspace)?;
    let profile = workspace.folder.join("profile");
    plain.relink("instrumented", &format!("instrument={}", profile.display()))?;
    for report in reports(&plain.relink("optimized", &format!("profile={}", profile.display()))?)? {
        ensure!(report["profile"]["weight"].as_u64() > Some(0), "the profile is empty");
    }
    Ok(())
}

/// The plain link is stripped, and then rewritten with neither relocations nor symbols to go by.
fn stripped(workspace: &Workspace) -> Result<()> {
    let plain = Plain::new(workspace)?;
    workspace.strip(&plain.linked)?;
    let profile = workspace.folder.join("profile");
    let shuffle = format!("shuffle={}{EVERY_PASS}", workspace.host as u64 + 1);
    for (name, options) in [
        ("shuffled", shuffle),
        ("instrumented", format!("instrument={}", profile.display())),
        ("optimized", format!("profile={}", profile.display())),
    ] {
        let rewritten = workspace.rewrite(&plain.linked, name, &options)?;
        plain.expect_same_output(&rewritten)?;
        reports(&rewritten)?;
    }
    Ok(())
}

struct Plain<'a> {
    workspace: &'a Workspace<'a>,
    linked: Linked,
    output: String,
}

impl<'a> Plain<'a> {
    fn new(workspace: &'a Workspace) -> Result<Self> {
        let linked = workspace.link("plain", None)?;
        let output = workspace.run(&linked).context("the plain link fails")?;
        Ok(Self { workspace, linked, output })
    }

    /// Links with `option` and runs the result. Fails with [`Declined`] where hotlink rightly declines.
    fn relink(&self, name: &str, option: &str) -> Result<Linked> {
        let linked = self.workspace.link(name, Some(option))?;
        if !linked.messages.contains("is linked as usual") {
            self.expect_same_output(&linked)?;
            return Ok(linked);
        }
        // mold's RISC-V relocations ignore the bytes that relaxation deleted.
        let must_decline = self.workspace.host == Host::Mold && self.workspace.variant.arch == "riscv64";
        ensure!(must_decline, "{}", linked.messages);
        for (file, plain) in linked.files.iter().zip(&self.linked.files) {
            let is_declined =
                linked.messages.contains(&format!("{} is linked", file.file_name().unwrap().display()));
            ensure!(
                !is_declined || fs::read(file)? == fs::read(plain)?,
                "{} is not the plain link",
                file.display()
            );
        }
        self.expect_same_output(&linked)?;
        Err(Declined.into())
    }

    fn expect_same_output(&self, linked: &Linked) -> Result<()> {
        let output = self.workspace.run(linked)?;
        ensure!(
            output == self.output,
            "{} prints {output:?}, not {:?}",
            linked.folder.display(),
            self.output
        );
        Ok(())
    }
}

/// The report of each file. Something must have moved, since an untouched program would pass.
fn reports(linked: &Linked) -> Result<Vec<Value>> {
    let read = |file: &std::path::PathBuf| support::read_report(format!("{}.json", file.display()).as_ref());
    let reports = linked.files.iter().map(read).collect::<Result<Vec<_>>>()?;
    for (report, file) in reports.iter().zip(&linked.files) {
        ensure!(report["functions"]["moved"].as_u64() > Some(0), "nothing moved in {}", file.display());
    }
    Ok(reports)
}

fn expect_directives(workspace: &Workspace, reports: &[Value]) -> Result<()> {
    // The directives describe a rewrite with relocations, and mold's are of no use on RISC-V.
    if workspace.host == Host::Mold && workspace.variant.arch == "riscv64" {
        return Ok(());
    }
    let find = |list: &str, name: &str| {
        let mut functions = reports.iter().filter_map(|report| report[list].as_array()).flatten();
        functions.find(|function| function["name"].as_str().is_some_and(|symbol| stands_for(symbol, name)))
    };
    let reason = |name: &str| find("left", name).and_then(|function| function["reason"].as_str());
    for name in workspace.variant.words("moved") {
        ensure!(
            find("moved", name).is_some(),
            "{name} did not move: {}",
            reason(name).unwrap_or("not in the report")
        );
    }
    for directive in workspace.variant.values("left") {
        let (name, words) = directive.split_once(' ').unwrap_or((directive, ""));
        let reason = reason(name).with_context(|| format!("{name} was not left alone"))?;
        ensure!(reason.contains(words), "{name} was left because of {reason:?}, not {words:?}");
    }
    Ok(())
}

/// Whether `symbol` is `name` itself, a compiler's clone of it, or its mangled form.
fn stands_for(symbol: &str, name: &str) -> bool {
    symbol.split('.').next() == Some(name)
        || symbol.starts_with('_') && symbol.contains(&format!("{}{name}", name.len()))
}
