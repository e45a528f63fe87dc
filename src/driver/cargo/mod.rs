//! `cargo hotlink`: instrumenting, training and optimizing for a Cargo project.
//!
//! Cargo builds each program once, with the user's own options and linker, and we keep an image of it with
//! relocations. Every step then rewrites that image into the place where Cargo has put the program.

mod arguments;
mod counts;
mod images;
mod pgo;
mod program;
mod training;
mod workspace;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};

use self::arguments::CargoArguments;
use self::counts::Counts;
use self::pgo::Pgo;
use self::program::{Kind, status};
use self::training::Training;
use self::workspace::Workspace;
use super::library::{self, Scope};
use super::link::Request;
use super::messages::note;
use crate::{BlockOrder, Options};

/// Make a Cargo project's programs faster: train them, then optimize
#[derive(Parser)]
#[command(name = "cargo-hotlink", bin_name = "cargo hotlink", version, arg_required_else_help = true)]
#[command(
    override_usage = "cargo hotlink <STEP> [--pgo] [CARGO OPTIONS] [--hotlink-NAME=VALUE]... [-- ARGS]"
)]
#[command(
    after_help = "All options of `cargo build`, `run`, `test` or `bench` are passed on; the default profile is \
    release. hotlink's link options, such as --hotlink-report=FILE, apply to each program."
)]
struct Cli {
    step: Step,
    /// Put rustc's profile-guided optimization beneath hotlink's; give it to every step
    #[arg(long)]
    pgo: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Step {
    /// Build programs that count their branches into target/hotlink
    Instrument,
    /// Train by running a program with ARGS
    Run,
    /// Train by running the tests
    Test,
    /// Train by running the benchmarks
    Bench,
    /// Build programs that are laid out for the training so far
    Optimize,
}

pub fn run(mut words: Vec<OsString>) -> Result<ExitCode> {
    if words.first().is_some_and(|word| word == "hotlink") {
        words.remove(0);
    } else if let Some(ended) = images::as_linker(&words) {
        return ended;
    } else if let Some(command) = training::as_runner(&words).or_else(|| images::as_wrapper(&words)) {
        return exec(command?);
    }

    let for_program = words.split_off(words.iter().position(|word| word == "--").unwrap_or(words.len()));
    let mut request = Request::parse(words, None)?;
    let mut is_first = true;
    let is_ours = |word: &mut OsString| {
        std::mem::take(&mut is_first) || ["--pgo", "-h", "--help"].iter().any(|ours| word == ours)
    };
    let ours: Vec<_> = request.plain.extract_if(.., is_ours).collect();
    let Cli { step, pgo } = Cli::parse_from(["cargo-hotlink".into()].into_iter().chain(ours));
    let options = crate::capi::arguments::parse(request.options.iter().map(OsString::as_os_str))?;
    let runs = !matches!(step, Step::Instrument | Step::Optimize);
    ensure!(runs || for_program.is_empty(), "this step runs nothing, so it takes no arguments after --");

    let mut workspace = Workspace::load(CargoArguments(std::mem::take(&mut request.plain)))?;
    let pgo = pgo.then(|| Pgo::new(&workspace)).transpose()?;
    if let Some(pgo) = &pgo {
        if step == Step::Optimize {
            pgo.merge(&workspace)?;
        }
        workspace.rustflags = Some(pgo.rustflags(&workspace)?);
    }
    let steps = Steps { workspace, request, pgo };
    match step {
        Step::Instrument => steps.instrument()?,
        Step::Run => return exec(steps.train("run", &for_program)?),
        Step::Test => return exec(steps.train("test", &for_program)?),
        Step::Bench => return exec(steps.train("bench", &for_program)?),
        Step::Optimize => steps.optimize(options)?,
    }
    Ok(ExitCode::SUCCESS)
}

struct Steps {
    workspace: Workspace,
    request: Request,
    pgo: Option<Pgo>,
}

impl Steps {
    fn instrument(&self) -> Result<()> {
        let programs = self.workspace.build("build", None)?;
        let training = self.training(programs.len())?;
        programs.into_iter().try_for_each(|(program, image)| training.instrument(&program, image))
    }

    /// Builds, and returns the `cargo VERB` that runs the training.
    fn train(&self, verb: &str, for_program: &[OsString]) -> Result<Command> {
        let workspace = &self.workspace;
        workspace.arguments.refuse_setting("runner")?;
        let programs = match verb {
            "run" => workspace.build("build", workspace.choice_to_run().as_deref())?,
            _ => workspace.build(verb, Some("--no-run"))?,
        };
        let runner = workspace.config.runner(&workspace.triple)?;
        let runner = runner.into_iter().flat_map(|runner| [vec![runner.path.into()], runner.args]).flatten();

        let mut cargo = workspace.command(verb)?;
        cargo.args(&workspace.arguments.0).args(for_program);
        let (training, images) = (self.training(programs.len())?, workspace.images.clone());
        let programs = programs.into_iter().map(|(program, _)| program).collect();
        training.install(&mut cargo, &workspace.triple, runner.collect(), images, programs)?;
        Ok(cargo)
    }

    fn optimize(&self, mut options: Options) -> Result<()> {
        let pgo_flag = if self.pgo.is_some() { " --pgo" } else { "" };
        let advice = format!("train with `cargo hotlink run{pgo_flag} -- ARGS` first");
        let mut counts =
            Some(self.counts()).filter(|_| options.profile.is_empty() && options.shuffle.is_none());
        let lacks_counts = counts.as_ref().is_some_and(|counts| !counts.exists());
        if let Some(pgo) = self.pgo.as_ref().filter(|_| lacks_counts) {
            // Those counts are of other code. They tell which functions are hot, but PGO knows more about blocks.
            counts = Some(pgo.first_round.clone());
            (options.reorder_blocks, options.split_functions) = (BlockOrder::None, false);
        } else {
            ensure!(!lacks_counts, "there is no profile in {}; {advice}", self.counts().display());
        }

        let mut programs = self.workspace.build("build", None)?;
        programs.retain(|(program, _)| program.kind != Kind::Test);
        let (scope, mut optimized) = (scope(programs.len()), Vec::new());
        for (program, image) in programs {
            let mut options = options.clone();
            if let Some(counts) = &counts {
                let packages = self.workspace.with_dependencies(&program.package).into_iter();
                options.profile = Counts(counts.clone()).find(&program, &image, packages);
                if options.profile.is_empty() {
                    note(&format!("{} is built as usual: it has not been trained", program.file.display()));
                    continue;
                }
            } else {
                options.if_profiled |= scope == Scope::WholeBuild;
            }
            let Err(error) = program.rewrite(image, options, scope) else {
                self.status("Optimized", program.file.display());
                optimized.push(program.file);
                continue;
            };
            let Some(reason) = library::declined(&error) else { return Err(error) };
            note(&format!("{} is built as usual: {reason}", program.file.display()));
        }
        if let Some(pattern) = self.request.unmet_expectation(&optimized) {
            bail!("--hotlink-expect={}: no such program was optimized; {advice}", pattern.display());
        }
        ensure!(!optimized.is_empty(), "nothing was optimized; {advice}");
        if lacks_counts {
            note(
                "only functions are ordered so far; to lay out their blocks too, train and optimize once more with --pgo",
            );
        }
        Ok(())
    }

    /// The folder that training counts into at present.
    fn counts(&self) -> PathBuf {
        match &self.pgo {
            Some(pgo) if pgo.is_first_round() => pgo.first_round.clone(),
            Some(pgo) => pgo.second_round.clone(),
            None => self.workspace.profile_folder(),
        }
    }

    fn training(&self, program_count: usize) -> Result<Training> {
        match &self.pgo {
            Some(pgo) if pgo.is_first_round() => self.status("Training", "rustc's PGO (round 1 of 2)"),
            Some(_) => self.status("Training", "the layout of the code that PGO made (round 2 of 2)"),
            None => {}
        }
        Ok(Training {
            options: self.request.options.clone(),
            folder: std::env::current_dir()?,
            counts: Counts(self.counts()),
            scope: scope(program_count),
            is_quiet: self.workspace.arguments.is_quiet(),
        })
    }

    fn status(&self, verb: &str, subject: impl std::fmt::Display) {
        if !self.workspace.arguments.is_quiet() {
            status(verb, subject);
        }
    }
}

fn scope(program_count: usize) -> Scope {
    if program_count > 1 { Scope::WholeBuild } else { Scope::OneOutput }
}

fn exec(mut command: Command) -> Result<ExitCode> {
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}
