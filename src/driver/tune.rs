//! `hotlink tune`: from a program or library to a faster one, with proof.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::bisect::{Bisection, skip_argument};
use super::compare::{Comparison, Timing};
use super::messages::{describe, say};
use super::trial::{Difference, Expected, Stage, Trial};
use super::{files, rewrite};
use crate::{Options, Output};

/// How much longer than usual a run that counts may take. Threads that share counters are very slow.
const TRAINING_PATIENCE: u32 = 5;

#[derive(clap::Args)]
#[command(mut_arg("instrument", |it| it.help("Keep the training run's counts in this folder")))]
#[command(mut_arg("profile", |it| it.help("Add this profile to that of the training run; repeatable")))]
#[command(mut_arg("shuffle", |it| it.hide(true)), mut_arg("verify", |it| it.hide(true)))]
pub struct Arguments {
    /// An executable or shared object. It is never changed
    file: PathBuf,

    /// Where to write the result
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,

    /// Measure the gain with this shell command, and not with the one that trains
    #[arg(long, value_name = "COMMAND")]
    measure: Option<OsString>,

    /// Typical work, to train with. {} stands for the file under test
    #[arg(last = true, required = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    timing: Timing,
}

pub fn run(arguments: &Arguments, release_memory: fn()) -> Result<()> {
    let Arguments { file, output, measure, command, options, timing } = arguments;
    let image = files::map(file)?;
    let stage = Stage::in_place(file)?;
    arguments.check(&stage)?;
    let expect = |trial| {
        let expected = timing.expect(trial, file, &image)?;
        expected.failure().map_or(Ok(expected), |failure| Err(anyhow!(failure)))
    };

    eprintln!("[1/4] Instrumenting {}", file.display());
    let counts = std::path::absolute(options.instrument.clone().unwrap_or(stage.scratch().join("counts")))?;
    let counting = Options {
        instrument: Some(counts.clone()),
        profile: Vec::new(),
        require: None,
        report: None,
        ..options.clone()
    };
    let instrumented = rewrite::in_memory(file, &image, &counting)?.image;

    eprintln!("[2/4] Training");
    let mut training = expect(Trial::new(&stage, command))?;
    let measuring = measure.as_ref().map(|line| expect(Trial::in_shell(&stage, line))).transpose()?;
    try_out(&mut training, "the instrumented file", &instrumented, &counting, TRAINING_PATIENCE)?;
    drop(instrumented);
    ensure!(counts.exists(), "the command opens {} but runs none of its code", file.display());

    eprintln!("[3/4] Optimizing and verifying");
    let profile = [options.profile.clone(), vec![counts]].concat();
    let optimizing = Options { instrument: None, profile, ..options.clone() };
    let (optimized, report) = arguments.optimize(&image, &optimizing)?;
    // A child's peak memory starts from what its parent holds.
    release_memory();

    eprintln!("[4/4] Measuring");
    let name = output.display().to_string();
    if measuring.is_some() {
        try_out(&mut training, &name, &optimized.image, &optimizing, 1)?;
    }
    let mut expected = measuring.unwrap_or(training);
    let comparison = timing.compare(&mut expected, &name, &optimized.image);
    let comparison = comparison.map_err(|error| blame(error, &expected, &optimizing, 1))?;
    rewrite::save(file, output, &optimized)?;
    arguments.conclude(&comparison, &report, [image.len(), optimized.image.len()])
}

impl Arguments {
    /// Finds the mistakes that would otherwise show only after minutes of work.
    fn check(&self, stage: &Stage) -> Result<()> {
        let Arguments { file, output, options, .. } = self;
        ensure!(options.shuffle.is_none(), "--shuffle makes nothing faster; give it to `hotlink rewrite`");
        let context = || format!("cannot write {}", output.display());
        ensure!(!stage.is_original(output), "{}: tune never changes {}", context(), file.display());
        ensure!(!output.is_dir(), "{}: it is a folder", context());
        if !files::is_special(output) {
            tempfile::tempfile_in(files::folder_of(output)).with_context(context)?;
        }
        rewrite::check(file, &[], &rewrite::with_files(options, file, output))
    }

    /// The report is null if it went to the user's own file.
    fn optimize(&self, image: &[u8], options: &Options) -> Result<(Output, Value)> {
        let options = Options { verify: true, ..rewrite::with_files(options, &self.file, &self.output) };
        match options.report {
            Some(_) => Ok((rewrite::in_memory(&self.file, image, &options)?, Value::Null)),
            None => rewrite::with_report(&self.file, image, &options),
        }
    }

    fn conclude(&self, comparison: &Comparison, report: &Value, sizes: [usize; 2]) -> Result<()> {
        if self.timing.json {
            let mut result = serde_json::to_value(comparison)?;
            result["measured_on_training_input"] = json!(self.measure.is_none());
            return say(format!("{result:#}"));
        }
        let [file, output] = [&self.file, &self.output].map(|path| path.display().to_string());
        say(comparison.describe(&file, &output))?;
        if self.measure.is_none() {
            say(
                "This was measured on the training input, where a gain is largest. --measure takes another.",
            )?;
        }
        let [before, after] = sizes.map(|size| HumanBytes(size as u64));
        say(format!("Wrote {output}: {after}, from {before}."))?;
        for advice in report["advice"].as_array().into_iter().flatten().filter_map(|it| it["text"].as_str()) {
            say(advice)?;
        }
        Ok(())
    }
}

/// Runs the command once with what `options` made of the file.
fn try_out(
    expected: &mut Expected,
    name: &str,
    image: &[u8],
    options: &Options,
    patience: u32,
) -> Result<()> {
    let _progress = rewrite::spinner(format!("running {name}"));
    let run = expected.trial.run(image, expected.time_limit * patience)?;
    expected.check(name, &run).map_err(|error| blame(error, expected, options, patience))
}

/// Adds the functions that are to blame to a difference in behaviour. Other errors pass through.
fn blame(error: anyhow::Error, expected: &Expected, options: &Options, patience: u32) -> anyhow::Error {
    if !error.is::<Difference>() {
        return error;
    }
    eprintln!("The program behaves differently. Looking for the function that is to blame");
    let passes =
        |image: &[u8]| Ok(expected.agrees_with(&expected.trial.run(image, expected.time_limit * patience)?));
    let bisection = Bisection { file: expected.name, image: expected.original, options, passes: &passes };
    let finding = match bisection.find_culprits() {
        Ok(culprits) => {
            let (names, skip) = (culprits.join(" and "), skip_argument(&culprits));
            format!("All is well when hotlink leaves {names} alone. Try again with --skip={skip}")
        }
        Err(cause) => format!("No function was found: {}", describe(&cause)),
    };
    anyhow!("nothing was written, because {error}\n{finding}")
}
