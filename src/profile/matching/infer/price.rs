//! What it costs to give a block or a jump a count.
//!
//! A block's samples follow a Poisson law, so its price is the negative log-likelihood: leaving a sampled block
//! without flow is very dear, while running through a short block that has no sample costs almost nothing.
//! Costs are in hundredths of an instruction's time.

use super::network::UNBOUNDED;
use super::{Block, Evidence, Jump, SAMPLE_WEIGHT, Timing};

const INSTRUCTION: i64 = 100;
const UNLIKELY: i64 = 100 * INSTRUCTION;
/// Where nothing else decides, the compiler's layout is the best guess, and loops turn no more than they must.
const FORWARD_JUMP: i64 = INSTRUCTION / 10;
const BACKWARD_JUMP: i64 = 2 * INSTRUCTION;
/// Code that a release adds is more often a check that fails than one that passes, so flow goes round it.
const NEW_BLOCK: i64 = 2 * INSTRUCTION;
/// A count that was measured is sooner too low than too high.
const BELOW_KNOWN_COUNT: i64 = 200 * INSTRUCTION;
const ABOVE_KNOWN_COUNT: i64 = 150 * INSTRUCTION;

/// The slope of `count - estimate * ln(count)` for a tenth of an instruction, up to so many eighths of the estimate.
const POISSON_SLOPES: &[(i64, i64)] =
    &[(1, -150), (2, -45), (4, -18), (6, -6), (8, -1), (12, 2), (20, 5), (40, 7)];

/// A convex, piecewise linear function of the count.
pub struct Price {
    /// The count that the evidence suggests by itself.
    pub estimate: u64,
    /// For each piece, where it ends in eighths of the estimate, and its slope, which `weight` multiplies.
    slopes: &'static [(i64, i64)],
    weight: i64,
    /// The slope after the last piece.
    beyond: i64,
}

impl Price {
    pub fn of_block(block: &Block) -> Price {
        let rarity = if block.is_unlikely { UNLIKELY } else { 0 };
        match block.evidence {
            Evidence::None if block.is_empty => Price::linear(0),
            Evidence::None => Price::linear(NEW_BLOCK + rarity),
            Evidence::Count(count) => Price::around(count),
            Evidence::Samples(Timing { samples, duration }) => {
                let tenths = (10.0 * duration).round() as i64;
                let beyond = INSTRUCTION / 10 * tenths;
                if samples == 0.0 {
                    return Price::linear(beyond + rarity);
                }
                let estimate = (samples * SAMPLE_WEIGHT / duration).ceil() as u64;
                Price { estimate, slopes: POISSON_SLOPES, weight: tenths, beyond }
            }
        }
    }

    pub fn of_jump(jump: &Jump) -> Price {
        match jump.count {
            Some(count) => Price::around(count),
            None if jump.falls_through => Price::linear(0),
            None => Price::linear(if jump.to > jump.from { FORWARD_JUMP } else { BACKWARD_JUMP }),
        }
    }

    fn linear(slope: i64) -> Price {
        Price { estimate: 0, slopes: &[], weight: 1, beyond: slope }
    }

    fn around(estimate: u64) -> Price {
        Price { estimate, slopes: &[(8, -BELOW_KNOWN_COUNT)], weight: 1, beyond: ABOVE_KNOWN_COUNT }
    }

    /// The capacity and cost of each of the parallel arcs that stand for it, with counts divided by `scale`.
    pub fn pieces(&self, scale: u64) -> impl Iterator<Item = (i64, i64)> {
        let mut covered = 0;
        let bounded = self.slopes.iter().map(move |&(eighths, slope)| {
            let end = (self.estimate.div_ceil(scale) as i64 * eighths + 7) / 8;
            (end - std::mem::replace(&mut covered, end), slope * self.weight)
        });
        bounded.filter(|&(capacity, _)| capacity > 0).chain([(UNBOUNDED, self.beyond)])
    }
}
