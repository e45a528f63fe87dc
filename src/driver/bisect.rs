//! `hotlink bisect`: finds the functions whose rewrite makes a test fail.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use regex::bytes::RegexBuilder;

use super::messages::say;
use super::trial::{Stage, Trial, time_limit_after};
use super::{files, rewrite};
use crate::Options;

#[derive(clap::Args)]
pub struct Arguments {
    /// An executable or shared object
    file: PathBuf,

    /// Where the test expects the file to try [default: a temporary path]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,

    /// Let the test see the file to try at FILE's own path. FILE is not changed
    #[arg(long, conflicts_with = "output")]
    in_place: bool,

    #[command(flatten)]
    options: Options,

    /// A command that fails for a bad file. The file to try stands in for {} and for FILE; with neither,
    /// and without --output and --in-place, it is the last argument
    #[arg(last = true, required = true)]
    test: Vec<OsString>,
}

pub fn run(Arguments { file, output, in_place, options, test }: &Arguments) -> Result<()> {
    let image = files::map(file)?;
    let stage = match output {
        Some(output) => Stage::at(file, output)?,
        None if *in_place => Stage::in_place(file)?,
        None => Stage::aside(file)?,
    };
    ensure!(
        !output.as_deref().is_some_and(|output| stage.is_original(output)),
        "--output would overwrite FILE; use --in-place"
    );
    let trial = Trial::new(&stage, test);
    let trial = if output.is_some() || *in_place { trial } else { trial.naming_the_file() };

    let first = trial.run(&image, Duration::MAX)?;
    let (name, last_words) = (file.display(), first.last_words());
    ensure!(
        first.has_succeeded(),
        "the test fails for {name} as it is, so there is nothing to find{last_words}"
    );
    let time_limit = time_limit_after(first.cost.elapsed_seconds);
    let passes = |image: &[u8]| Ok(trial.run(image, time_limit)?.has_succeeded());

    let culprits = Bisection { file, image: &image, options, passes: &passes }.find_culprits()?;
    eprintln!("The test passes when hotlink leaves {} alone:", culprits.join(" and "));
    say(format!("--hotlink-skip={}", skip_argument(&culprits)))?;
    Ok(())
}

pub struct Bisection<'a> {
    pub file: &'a Path,
    pub image: &'a [u8],
    pub options: &'a Options,
    pub passes: &'a dyn Fn(&[u8]) -> Result<bool>,
}

impl Bisection<'_> {
    /// The names of the functions that must stay where they are for the test to pass.
    pub fn find_culprits(&self) -> Result<Vec<String>> {
        let mut suspects = self.suspects()?;
        ensure!(
            self.passes_skipping(&suspects)?,
            "the test fails even when no function moves; does the program check its own file?"
        );
        let mut culprits = Vec::new();
        loop {
            // The test passes when the first `good` suspects move, and fails when the first `bad` do.
            let (mut good, mut bad) = (0, suspects.len());
            ensure!(bad > 0, "the test does not always give the same result for the same file");
            while bad - good > 1 {
                let middle = good.midpoint(bad);
                let _progress = rewrite::spinner(format!("{} suspects left", bad - good));
                let passes = self.passes_skipping(&[&suspects[middle..], &culprits].concat())?;
                *(if passes { &mut good } else { &mut bad }) = middle;
            }
            culprits.push(suspects.remove(good));
            if self.passes_skipping(&culprits)? {
                return Ok(culprits);
            }
        }
    }

    fn suspects(&self) -> Result<Vec<String>> {
        let (rewritten, report) = rewrite::with_report(self.file, self.image, self.options)?;
        ensure!(
            !(self.passes)(&rewritten.image)?,
            "the test passes after the rewrite, so there is nothing to find"
        );
        let moved = report["moved"].as_array().into_iter().flatten();
        let mut names: Vec<_> =
            moved.filter_map(|function| function["name"].as_str()).map(String::from).collect();
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn passes_skipping(&self, names: &[String]) -> Result<bool> {
        let mut options = Options { require: None, report: None, ..self.options.clone() };
        // The default limit is too small for all the names of a large program.
        options.skip.push(RegexBuilder::new(&exactly(names)).size_limit(usize::MAX).build()?);
        (self.passes)(&rewrite::in_memory(self.file, self.image, &options)?.image)
    }
}

/// The value of `skip` that leaves these functions alone, quoted for a shell.
pub fn skip_argument(names: &[String]) -> String {
    format!("'{}'", exactly(names).replace('\'', r"'\''"))
}

fn exactly(names: &[String]) -> String {
    format!("^({})$", names.iter().map(|name| regex::escape(name)).collect::<Vec<_>>().join("|"))
}
