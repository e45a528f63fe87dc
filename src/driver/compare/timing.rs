//! Times a command with two versions of a file, pair by pair, until the answer is good enough.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::comparison::{Comparison, Method};
use super::ratio::{LEAST_PAIRS, MOST_PAIRS, next_look};
use crate::driver::rewrite::spinner;
use crate::driver::trial::{Cost, Expected, Trial};

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
pub struct Timing {
    /// Stop timing after this long, though never before six pairs of runs
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    budget: Duration,

    /// Stop timing when the interval reaches no further than this to each side
    #[arg(long, value_name = "PERCENT", default_value = "1", value_parser = amount)]
    precision: f64,

    /// Run the two at once on one core, and compare CPU time. Far more precise on a noisy machine, but two runs
    /// of the command must not get in each other's way
    #[arg(long)]
    race: bool,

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
        let start = Instant::now();
        let progress = spinner(format!("timing {name}"));
        let (warm_up, _) = expected.trial.study(other, expected.time_limit)?;
        expected.check(name, &warm_up)?;
        let method = match self.race {
            true => Method::Race,
            false => Method::Turns { is_serial: expected.first.is_serial && warm_up.is_serial },
        };

        let (coins, mut pairs, mut look) = (RandomState::new(), Vec::new(), LEAST_PAIRS);
        loop {
            pairs.push(self.pair(expected, name, other, coins.hash_one(pairs.len()) % 2 == 0)?);
            let (count, spent) = (pairs.len(), start.elapsed());
            let is_last = count >= MOST_PAIRS || spent + spent / count as u32 > self.budget;
            if count < LEAST_PAIRS {
                progress.set_message(format!("timing {name}: pair {count} of at least {LEAST_PAIRS}"));
            } else if is_last || count == look {
                let mut comparison = Comparison::of(&pairs, method, expected.compares_output);
                comparison.is_precise = comparison.time.is_precise(count, self.precision / 100.0);
                if is_last || comparison.is_precise {
                    return Ok(comparison);
                }
                progress.set_message(format!("timing {name}: {} after {count} pairs", comparison.time));
                look = next_look(count);
            }
        }
    }

    /// Returns the original's cost, then the other's.
    fn pair(&self, expected: &mut Expected, name: &str, other: &[u8], is_swapped: bool) -> Result<[Cost; 2]> {
        let Expected { trial, original, time_limit, .. } = &*expected;
        let order = if is_swapped { [other, original] } else { [original, other] };
        let mut runs = match self.race {
            true => trial.race(order, *time_limit)?,
            false => [trial.run(order[0], *time_limit)?, trial.run(order[1], *time_limit)?],
        };
        runs.rotate_left(is_swapped.into());
        let checked = expected.note_repeat(&runs[0]).and_then(|()| expected.check(name, &runs[1]));
        match self.race {
            // Both agreed when they ran alone, so the file is not the first suspect.
            true => checked.map_err(|error| anyhow::anyhow!("with two runs at once (--race), {error}"))?,
            false => checked?,
        }
        Ok(runs.map(|run| run.cost))
    }
}
