//! How a command behaves with the original file, and whether another run agrees with that.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::run::{OUR_INPUT, Run, Trial, time_limit_after};
use crate::driver::messages::{note, warn};

const FIRST_TIME_LIMIT: Duration = Duration::from_secs(600);

pub struct Expected<'a> {
    pub trial: Trial<'a>,
    pub name: &'a Path,
    pub original: &'a [u8],
    pub first: Run,
    pub time_limit: Duration,
    /// False once the original has been seen to print something else.
    pub compares_output: bool,
}

/// Another version of the file does not behave as the original does.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Difference(String);

impl<'a> Expected<'a> {
    /// Runs the command with the original, which is called `name`.
    pub fn learn(
        trial: Trial<'a>,
        name: &'a Path,
        original: &'a [u8],
        limit: Option<Duration>,
    ) -> Result<Self> {
        let (first, study) = trial.study(original, limit.unwrap_or(FIRST_TIME_LIMIT))?;
        let (file, last_words) = (name.display(), first.last_words());
        ensure!(first.status.is_some(), "with {file}, the command {}{last_words}", ending(&first));
        ensure!(
            study.opens_the_file,
            "the command never opens {file}; write {{}} where the file belongs{last_words}"
        );
        if !Path::new(OUR_INPUT).is_file() && rustix::io::ioctl_fionread(std::io::stdin()).unwrap_or(0) > 0 {
            warn("the command gets no input, since only a file can be read again by every run; use < FILE");
        }
        let time_limit = limit.unwrap_or(time_limit_after(first.cost.elapsed_seconds));
        Ok(Expected { trial, name, original, first, time_limit, compares_output: true })
    }

    /// Says how the command ended with the original, if that was a failure.
    pub fn failure(&self) -> Option<String> {
        let Expected { first, name, .. } = self;
        let describe =
            || format!("with {}, the command {}{}", name.display(), ending(first), first.last_words());
        (!first.has_succeeded()).then(describe)
    }

    pub fn agrees_with(&self, run: &Run) -> bool {
        run.status == self.first.status && (!self.compares_output || *run.output == *self.first.output)
    }

    /// Takes in a further run of the original.
    pub fn note_repeat(&mut self, run: &Run) -> Result<()> {
        ensure!(
            run.status == self.first.status,
            "{} differs from itself: one run {}, and another {}{}",
            self.name.display(),
            ending(&self.first),
            ending(run),
            run.last_words()
        );
        if !self.agrees_with(run) {
            self.compares_output = false;
            let name = self.name.display();
            note(&format!("the output of {name} differs from itself, so only the exit status is compared"));
        }
        Ok(())
    }

    /// Fails with a [`Difference`] if the run of the version called `name` is to blame for one.
    pub fn check(&mut self, name: &str, run: &Run) -> Result<()> {
        // A printed time may stay the same for several runs, so the original gets many chances to differ.
        let start = Instant::now();
        for repeat in 1..=20 {
            if self.agrees_with(run) || repeat > 3 && start.elapsed().as_secs() >= 2 {
                break;
            }
            self.note_repeat(&self.trial.run_in(repeat % 2, self.original, self.time_limit)?)?;
        }
        if self.agrees_with(run) { Ok(()) } else { Err(self.describe(name, run).into()) }
    }

    fn describe(&self, name: &str, run: &Run) -> Difference {
        let (original, first) = (self.name.display(), &self.first);
        if run.status != first.status {
            let (old, new, last_words) = (ending(first), ending(run), run.last_words());
            return Difference(format!(
                "the exit status differs: {original} {old}, and {name} {new}{last_words}"
            ));
        }
        let common = first.output.iter().zip(&*run.output).take_while(|(old, new)| old == new).count();
        let line = 1 + memchr::memchr_iter(b'\n', &first.output[..common]).count();
        let start = memchr::memrchr(b'\n', &first.output[..common]).map_or(0, |end| end + 1);
        let start = start.max(common.saturating_sub(40));
        let [old, new] = [first, run].map(|run| {
            let rest = run.output[start..].split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
            rest[..rest.len().min(80)].escape_ascii()
        });
        Difference(format!(
            "standard output differs in line {line}: {original} prints \"{old}\", and {name} \"{new}\""
        ))
    }
}

fn ending(run: &Run) -> String {
    match run.status {
        Some(status) => format!("ends with {status}"),
        None => format!("is still running after {:.0} s (see --timeout)", run.cost.elapsed_seconds),
    }
}
