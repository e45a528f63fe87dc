//! The result of timing two files, for people and for scripts.

use std::fmt::{self, Display, Formatter};

use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::ratio::{Ratio, Verdict};
use crate::driver::trial::{Cost, Study};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// One run at a time.
    Turns,
    /// Two at once on one core.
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
    method: Method,
    clock: Clock,
    /// A race has none that means anything.
    elapsed: Option<Ratio>,
    cpu: Ratio,
    pairs: usize,
    #[serde(rename = "precise")]
    pub is_precise: bool,
    output_compared: bool,
    a: Usage,
    b: Usage,
}

/// Of a typical run.
#[derive(Clone, Copy, Serialize)]
struct Usage {
    elapsed_seconds: f64,
    cpu_seconds: f64,
    peak_memory_bytes: u64,
    page_faults: u64,
}

impl Comparison {
    pub fn of(
        pairs: &[[Cost; 2]],
        method: Method,
        studies: &[Study; 2],
        precision: f64,
        output_compared: bool,
    ) -> Self {
        let by = |clock: fn(Cost) -> f64| Ratio::of(pairs.iter().map(|pair| pair.map(clock)));
        let elapsed = (method == Method::Turns).then(|| by(|cost| cost.elapsed_seconds));
        let cpu = by(|cost| cost.cpu_seconds);
        let is_serial = studies.iter().all(|study| study.is_serial);
        let (clock, time) = match elapsed {
            Some(elapsed) if !(is_serial && is_steadier_account(&cpu, &elapsed)) => (Clock::Elapsed, elapsed),
            _ => (Clock::Cpu, cpu),
        };
        let [a, b] = [0, 1].map(|side| usage(pairs.iter().map(|pair| pair[side]), &studies[side]));
        let (verdict, pairs) = (time.verdict(), pairs.len());
        let is_precise = time.is_precise(pairs, precision);
        Comparison { time, verdict, method, clock, elapsed, cpu, pairs, is_precise, output_compared, a, b }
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
        if self.method == Method::Race {
            lines.push("The runs of a pair shared one core, so that both met the same noise.".into());
        } else if self.clock == Clock::Cpu {
            lines.push(
                "The verdict is by CPU time: the command never waits, and elapsed time is noisier.".into(),
            );
        }
        if !self.is_precise {
            let remedy =
                if self.elapsed.is_some() { "raise --budget or try --race" } else { "raise --budget" };
            lines.push(format!("The budget ended first. For a narrower interval, {remedy}."));
        }
        lines.join("\n")
    }
}

/// Elapsed time is what a user waits for. But on a busy machine it is mostly the wait for a core, and a serial
/// command's CPU time is what its elapsed time would be without that wait.
fn is_steadier_account(cpu: &Ratio, elapsed: &Ratio) -> bool {
    cpu.margin() < elapsed.margin() * 2.0 / 3.0 && cpu.overlaps(elapsed)
}

fn usage(costs: impl Iterator<Item = Cost> + Clone, study: &Study) -> Usage {
    let median = |figure: fn(Cost) -> f64| {
        let mut values: Vec<f64> = costs.clone().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    Usage {
        elapsed_seconds: median(|cost| cost.elapsed_seconds),
        cpu_seconds: median(|cost| cost.cpu_seconds),
        peak_memory_bytes: study.peak_memory_bytes,
        page_faults: median(|cost| cost.page_faults as f64) as u64,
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
        let cpu = around(1.0, 0.01);
        assert!(is_steadier_account(&cpu, &around(1.05, 0.1)));
        assert!(!is_steadier_account(&cpu, &around(1.0, 0.01)));
        assert!(!is_steadier_account(&cpu, &around(1.05, 0.02)));
    }
}
