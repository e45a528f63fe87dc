//! Times a command with two versions of a file, pair by pair, until the answer is good enough.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;

use super::comparison::{Comparison, Method};
use super::ratio::{LEAST_PAIRS, MOST_PAIRS, next_look};
use crate::driver::messages::note;
use crate::driver::rewrite::spinner;
use crate::driver::trial::{Cost, Expected, Run, Study, Trial};

/// Two commands that each need more are not run at once unasked.
const MOST_RACING_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
pub struct Timing {
    /// Stop timing after this long, though never before six pairs of runs
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    budget: Duration,

    /// Stop timing when the interval reaches no further than this to each side
    #[arg(long, value_name = "PERCENT", default_value = "1", value_parser = amount)]
    precision: f64,

    /// Run the two at once on one core and compare CPU time, which resists noise far better [default: if the
    /// machine is noisy, and the command has one thread, never waits and writes no file]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    race: Option<bool>,

    /// Give up on a run after this long [default: 600 for the first, then 20 times what that took, plus 5]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,

    /// Check only the exit status, and not standard output
    #[arg(long)]
    ignore_output: bool,

    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

fn amount(text: &str) -> Result<f64> {
    text.parse().ok().filter(|number| (0.0..1e9).contains(number)).context("expected a number from 0 to 1e9")
}

fn seconds(text: &str) -> Result<Duration> {
    amount(text).map(Duration::from_secs_f64)
}

impl Timing {
    /// Learns how the command behaves with the original, which is called `name`.
    pub fn expect<'a>(&self, trial: Trial<'a>, name: &'a Path, original: &'a [u8]) -> Result<Expected<'a>> {
        let _progress = spinner(format!("running {}", name.display()));
        let expected = Expected::learn(trial, name, original, self.timeout)?;
        Ok(Expected { compares_output: !self.ignore_output, ..expected })
    }

    /// Compares `other`, which is called `name`, with the original. Every run is also checked.
    pub fn compare(&self, expected: &mut Expected, name: &str, other: &[u8]) -> Result<Comparison> {
        let (start, progress) = (Instant::now(), spinner(format!("timing {name}")));
        // The very first run may have waited for the disk, so the original is studied anew.
        let (a, study_a) = expected.trial.study(expected.original, expected.time_limit)?;
        let (b, study_b) = expected.trial.study(other, expected.time_limit)?;
        let studies = [study_a, study_b];
        let mut session = Session { timing: self, expected, name, other, studies, progress };
        session.check(&[a, b])?;

        let may_race =
            |it: &Study| it.is_serial && it.only_prints && it.peak_memory_bytes < MOST_RACING_BYTES;
        let (trial_end, end) = (start + self.budget / 10, start + self.budget);
        match self.race {
            Some(true) => session.race(end),
            None if studies.iter().all(may_race) => {
                // Runs that are alone are truer to life, so they get the first chance.
                if let Some(comparison) = session.take_turns_if_precise_by(trial_end)? {
                    return Ok(comparison);
                }
                session.race(end).or_else(|trouble| {
                    note(&format!("{trouble}\nTiming one run at a time instead"));
                    session.take_turns(end)
                })
            }
            Some(false) | None => session.take_turns(end),
        }
    }
}

struct Session<'s, 'e> {
    timing: &'s Timing,
    expected: &'s mut Expected<'e>,
    name: &'s str,
    other: &'s [u8],
    studies: [Study; 2],
    progress: ProgressBar,
}

impl Session<'_, '_> {
    fn take_turns(&mut self, end: Instant) -> Result<Comparison> {
        let pairs = self.collect(Method::Turns, end, LEAST_PAIRS)?;
        Ok(self.judge(Method::Turns, &pairs))
    }

    fn take_turns_if_precise_by(&mut self, end: Instant) -> Result<Option<Comparison>> {
        let pairs = self.collect(Method::Turns, end, 0)?;
        Ok((pairs.len() >= LEAST_PAIRS).then(|| self.judge(Method::Turns, &pairs)).filter(|it| it.is_precise))
    }

    fn race(&mut self, end: Instant) -> Result<Comparison> {
        let pairs = self.collect(Method::Race, end, LEAST_PAIRS);
        // Both agreed when they ran alone, so this is no `Difference` to blame on the file.
        let pairs = pairs.map_err(|error| anyhow!("with two runs at once, {error:#}"))?;
        Ok(self.judge(Method::Race, &pairs))
    }

    /// Runs `least` pairs, and then more until they are precise or the time ends.
    fn collect(&mut self, method: Method, end: Instant, least: usize) -> Result<Vec<[Cost; 2]>> {
        let (coins, mut pairs, mut look) = (RandomState::new(), Vec::new(), LEAST_PAIRS);
        let mut estimate = String::new();
        while pairs.len() < least || pairs.len() < MOST_PAIRS && Instant::now() < end {
            self.progress.set_message(format!("timing {}: pair {}{estimate}", self.name, pairs.len() + 1));
            let runs = self.pair(method, coins.hash_one(pairs.len()) % 2 == 0)?;
            self.check(&runs)?;
            pairs.push(runs.map(|run| run.cost));
            if pairs.len() == look {
                let comparison = self.judge(method, &pairs);
                if comparison.is_precise {
                    break;
                }
                (estimate, look) = (format!(", so far {}", comparison.time), next_look(look));
            }
        }
        Ok(pairs)
    }

    /// Returns the original's run, then the other's.
    fn pair(&self, method: Method, is_swapped: bool) -> Result<[Run; 2]> {
        let Expected { trial, original, time_limit, .. } = &*self.expected;
        let order = if is_swapped { [self.other, original] } else { [original, self.other] };
        let mut runs = match method {
            Method::Race => trial.race(order, *time_limit)?,
            Method::Turns => [trial.run(order[0], *time_limit)?, trial.run(order[1], *time_limit)?],
        };
        runs.rotate_left(is_swapped.into());
        Ok(runs)
    }

    fn check(&mut self, [original, other]: &[Run; 2]) -> Result<()> {
        self.expected.note_repeat(original)?;
        self.expected.check(self.name, other)
    }

    fn judge(&self, method: Method, pairs: &[[Cost; 2]]) -> Comparison {
        let precision = self.timing.precision / 100.0;
        Comparison::of(pairs, method, &self.studies, precision, self.expected.compares_output)
    }
}
