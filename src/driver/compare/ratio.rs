//! From pairs of times to a ratio with an interval, and when there are enough pairs.
//!
//! Times on a busy machine drift, depend on the run before, and have outliers, so nothing here assumes a
//! distribution. The two runs of a pair follow each other, in an order that a coin decides. If the files are
//! equally fast, the sign of each pair's difference is then itself a coin toss, whatever the machine does. That is
//! all that Wilcoxon's signed-rank test needs. The interval holds the ratios that this test would not reject, and
//! the estimate is Hodges and Lehmann's: the median of the means of every two pairs.
//!
//! To stop as soon as the interval excludes 1 would find a difference in any two files, sooner or later. So only
//! the interval's width decides. That still favours a stretch that looks calm by chance, which costs about a point
//! of confidence; [`QUANTILE`] pays for it.

use serde::Serialize;

/// With fewer, even a file that wins every pair may have been lucky.
pub const LEAST_PAIRS: usize = 6;

/// With fewer, the interval's own width is too uncertain to stop on.
const LEAST_PAIRS_TO_JUDGE: usize = 10;

/// An estimate takes time and memory by the square of this.
pub const MOST_PAIRS: usize = 2000;

/// Of the normal distribution, for 97% on two sides.
const QUANTILE: f64 = 2.17;

/// The second file's time over the first's, with its 95% interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ratio {
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Verdict {
    #[serde(rename = "faster")]
    Faster,
    #[serde(rename = "slower")]
    Slower,
    #[serde(rename = "no difference found")]
    NoDifferenceFound,
}

impl Ratio {
    /// There must be [`LEAST_PAIRS`].
    pub fn of(pairs: impl Iterator<Item = [f64; 2]>) -> Ratio {
        // The kernel counts in microseconds, and may count none.
        let logs: Vec<f64> = pairs.map(|[first, second]| (second.max(1e-6) / first.max(1e-6)).ln()).collect();
        let mut means: Vec<f64> = logs
            .iter()
            .enumerate()
            .flat_map(|(at, a)| logs[at..].iter().map(move |b| a.midpoint(*b)))
            .collect();
        let (last, outside) = (means.len() - 1, means_outside(logs.len()));
        let mut ranked = |rank| means.select_nth_unstable_by(rank, f64::total_cmp).1.exp();
        let ratio = (ranked(last / 2) * ranked(last.div_ceil(2))).sqrt();
        Ratio { ratio, low: ranked(outside), high: ranked(last - outside) }
    }

    pub fn verdict(&self) -> Verdict {
        match self {
            Ratio { high, .. } if *high < 1.0 => Verdict::Faster,
            Ratio { low, .. } if *low > 1.0 => Verdict::Slower,
            _ => Verdict::NoDifferenceFound,
        }
    }

    /// Half the interval's width, as a share of the ratio.
    pub fn margin(&self) -> f64 {
        (self.high / self.low).ln() / 2.0
    }

    pub fn overlaps(&self, other: &Ratio) -> bool {
        self.low <= other.high && other.low <= self.high
    }

    /// A large change needs no more than a tenth of itself as its margin.
    pub fn is_precise(&self, pairs: usize, margin: f64) -> bool {
        pairs >= LEAST_PAIRS_TO_JUDGE && self.margin() <= margin.max(self.ratio.ln().abs() / 10.0)
    }
}

/// When to look at the interval next. Each look is a chance to stop too early, so they grow rarer.
pub fn next_look(pairs: usize) -> usize {
    (pairs + pairs.div_ceil(5)).min(MOST_PAIRS)
}

/// How many of the means lie beyond each end of the interval: the critical value of the signed-rank statistic.
fn means_outside(pairs: usize) -> usize {
    let means = (pairs * (pairs + 1) / 2) as f64;
    let deviation = (means * (2 * pairs + 1) as f64 / 12.0).sqrt();
    (means / 2.0 - QUANTILE * deviation - 0.5).max(0.0) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_most_one_sequence_of_coins_in_twenty_is_called_a_difference() {
        // How many of the 2^pairs sequences give each sum of ranks.
        let mut ways = vec![1.0];
        for pairs in 1..=100 {
            ways.resize(ways.len() + pairs, 0.0);
            (pairs..ways.len()).rev().for_each(|sum| ways[sum] += ways[sum - pairs]);
            let chance = 2.0 * ways[..=means_outside(pairs)].iter().sum::<f64>() / 2f64.powi(pairs as i32);
            assert_eq!(chance <= 0.05, pairs >= LEAST_PAIRS, "{chance} with {pairs} pairs");
        }
    }

    /// Drifts, slows the second run of each pair, and stalls one run in ten.
    struct Machine {
        draws: u64,
        speed: f64,
        noise: f64,
    }

    impl Machine {
        fn uniform(&mut self) -> f64 {
            self.draws += 1;
            xxhash_rust::xxh3::xxh3_64(&self.draws.to_le_bytes()) as f64 / u64::MAX as f64
        }

        fn time(&mut self) -> f64 {
            self.speed *= 1.0 + self.noise * (self.uniform() - 0.5);
            let jitter = 2.0 * self.noise * (self.uniform() + self.uniform() + self.uniform() - 1.5);
            let stall = if self.uniform() < 0.1 { 20.0 * self.noise * self.uniform() } else { 0.0 };
            self.speed * (jitter + stall).exp()
        }

        fn compare(&mut self, truth: f64) -> Ratio {
            let (mut pairs, mut look) = (Vec::new(), LEAST_PAIRS);
            loop {
                pairs.resize_with(look, || {
                    let times = [self.time(), self.time() * (1.0 + self.noise)];
                    let coin = usize::from(self.uniform() < 0.5);
                    [times[coin], truth * times[1 - coin]]
                });
                let ratio = Ratio::of(pairs.iter().copied());
                if ratio.is_precise(look, 0.01) || look > 100 {
                    return ratio;
                }
                look = next_look(look);
            }
        }
    }

    #[test]
    fn the_interval_keeps_its_confidence_although_it_decides_when_to_stop() {
        for (truth, noise) in
            [1.0, 1.03, 0.75].into_iter().flat_map(|it| [(it, 0.005), (it, 0.012), (it, 0.025)])
        {
            let mut machine = Machine { draws: 0, speed: 1.0, noise };
            let ratios: Vec<_> = (0..1000).map(|_| machine.compare(truth)).collect();
            let covered = ratios.iter().filter(|it| (it.low..=it.high).contains(&truth)).count();
            let found = ratios.iter().filter(|it| it.verdict() != Verdict::NoDifferenceFound).count();
            assert!(covered >= 950, "{covered} intervals hold {truth} at a noise of {noise}");
            assert!(truth == 1.0 || found >= 980, "{found} trials find {truth} at a noise of {noise}");
        }
    }
}
