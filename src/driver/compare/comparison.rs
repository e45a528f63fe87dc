//! The result of timing two files, for people and for scripts.

use std::fmt::{self, Display, Formatter};

use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::ratio::{Ratio, Verdict};
use crate::driver::trial::Cost;

#[derive(Clone, Copy)]
pub enum Method {
    /// One run at a time. A serial command keeps one thread at work from start to end.
    Turns {
        is_serial: bool,
    },
    Race,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Clock {
    Elapsed,
    Cpu,
}

#[derive(Serialize)]
pub struct Comparison {
    /// By `clock`.
    #[serde(flatten)]
    pub time: Ratio,
    verdict: Verdict,
    clock: Clock,
    /// A race has none that means anything.
    elapsed: Option<Ratio>,
    cpu: Ratio,
    pairs: usize,
    #[serde(rename = "precise")]
    pub is_precise: bool,
    output_compared: bool,
    /// Medians.
    a: Cost,
    b: Cost,
}

impl Comparison {
    pub fn of(pairs: &[[Cost; 2]], method: Method, output_compared: bool) -> Self {
        let by = |clock: fn(Cost) -> f64| Ratio::of(pairs.iter().map(|pair| pair.map(clock)));
        let (elapsed, cpu) = (by(|cost| cost.elapsed_seconds), by(|cost| cost.cpu_seconds));
        let clock = choose_clock(method, &elapsed, &cpu);
        let time = if clock == Clock::Cpu { cpu } else { elapsed };
        let elapsed = matches!(method, Method::Turns { .. }).then_some(elapsed);
        let ([a, b], pairs) = ([0, 1].map(|side| median(pairs, side)), pairs.len());
        let verdict = time.verdict();
        Comparison { time, verdict, clock, elapsed, cpu, pairs, is_precise: false, output_compared, a, b }
    }

    /// The verdict in a sentence, the figures in a table, and what limits them.
    pub fn describe(&self, a: &str, b: &str) -> String {
        let Ratio { ratio, low, high } = self.time;
        let time = if self.clock == Clock::Cpu { "CPU time" } else { "time" };
        let percent = |ratio: f64| format!("{:.1}%", 100.0 * (ratio - 1.0).abs());
        let verdict = match self.verdict {
            Verdict::Faster => format!("{b} is faster than {a}: it takes {} less {time}.", percent(ratio)),
            Verdict::Slower => format!("{b} is slower than {a}: it takes {} more {time}.", percent(ratio)),
            Verdict::NoDifferenceFound => format!(
                "{b} against {a}: no difference found. It takes between {} less and {} more {time}.",
                percent(low),
                percent(high)
            ),
        };
        let mut lines =
            vec![verdict, String::new(), row("", ["A".into(), "B".into()], "B / A (95% interval)")];
        let costs = [self.a, self.b];
        if let Some(ratio) = self.elapsed {
            lines.push(row("Elapsed time", costs.map(|cost| duration(cost.elapsed_seconds)), ratio));
        }
        lines.extend([
            row("CPU time", costs.map(|cost| duration(cost.cpu_seconds)), self.cpu),
            row("Peak memory", costs.map(|cost| HumanBytes(cost.peak_memory_bytes).to_string()), ""),
            row("Page faults", costs.map(|cost| HumanCount(cost.page_faults).to_string()), ""),
            String::new(),
        ]);
        lines.push(match self.output_compared {
            true => format!("Exit status and output agree in all {} pairs of runs.", self.pairs),
            false => {
                format!("Exit status agrees in all {} pairs of runs. Output was not compared.", self.pairs)
            }
        });
        if self.clock == Clock::Cpu && self.elapsed.is_some() {
            lines.push(
                "The verdict is by CPU time: the command never waits, and elapsed time is noisier.".into(),
            );
        }
        if !self.is_precise {
            let remedy =
                if self.elapsed.is_some() { "Raise --budget, or try --race" } else { "Raise --budget" };
            lines.push(format!("The budget ended first. {remedy}, for a narrower interval."));
        }
        lines.join("\n")
    }
}

/// Elapsed time is what a user waits for. But on a busy machine it is mostly the wait for a core, and a serial
/// command's CPU time is what its elapsed time would be without that wait.
fn choose_clock(method: Method, elapsed: &Ratio, cpu: &Ratio) -> Clock {
    let is_steadier = cpu.margin() < elapsed.margin() * 2.0 / 3.0;
    match method {
        Method::Race => Clock::Cpu,
        Method::Turns { is_serial: true } if is_steadier && cpu.overlaps(elapsed) => Clock::Cpu,
        Method::Turns { .. } => Clock::Elapsed,
    }
}

fn median(pairs: &[[Cost; 2]], side: usize) -> Cost {
    let of = |figure: fn(&Cost) -> f64| {
        let mut values: Vec<f64> = pairs.iter().map(|pair| figure(&pair[side])).collect();
        *values.select_nth_unstable_by(pairs.len() / 2, f64::total_cmp).1
    };
    Cost {
        elapsed_seconds: of(|cost| cost.elapsed_seconds),
        cpu_seconds: of(|cost| cost.cpu_seconds),
        peak_memory_bytes: of(|cost| cost.peak_memory_bytes as f64) as u64,
        page_faults: of(|cost| cost.page_faults as f64) as u64,
    }
}

fn row(label: &str, [a, b]: [String; 2], ratio: impl Display) -> String {
    format!("  {label:12} {a:>11} {b:>11}   {ratio}").trim_end().into()
}

fn duration(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.1} ms", 1e3 * seconds) } else { format!("{seconds:.3} s") }
}

impl Display for Ratio {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{:.3} ({:.3} to {:.3})", self.ratio, self.low, self.high)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_decides_only_where_it_stands_for_elapsed_time() {
        let around = |ratio, margin| Ratio { ratio, low: ratio - margin, high: ratio + margin };
        let (serial, cpu) = (Method::Turns { is_serial: true }, around(1.0, 0.01));
        assert_eq!(choose_clock(serial, &around(1.05, 0.1), &cpu), Clock::Cpu);
        assert_eq!(choose_clock(serial, &around(1.0, 0.01), &cpu), Clock::Elapsed);
        assert_eq!(choose_clock(serial, &around(1.05, 0.02), &cpu), Clock::Elapsed);
        assert_eq!(
            choose_clock(Method::Turns { is_serial: false }, &around(1.05, 0.1), &cpu),
            Clock::Elapsed
        );
    }
}
