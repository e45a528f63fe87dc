//! Branches that look alike mostly go the same way, so those with samples can speak for those without.
//!
//! Eight runs of clang leave less than one sample for each block that ran. But a program repeats itself: the same
//! inlined check for a full vector stands in thousands of functions. So each branch is described in several ways,
//! from coarse to fine, and each description learns by how much its branches depart from what the coarser ones
//! predict. All of it comes from the profile at hand, so it suits any compiler, language and ISA.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::discriminant;

use foldhash::HashMap;

use crate::arch::{Fingerprint, Flow};
use crate::ir::{Block, BlockId, Edge, Exit, Graph};
use crate::profile::matching::infer::Estimate;
use crate::program::Program;

const DESCRIPTIONS: usize = 8;
/// The most instructions that a description takes from one end of a block.
const LONGEST_EXCERPT: usize = 4;
/// How often a branch is taken, if nothing is known of it.
const USUAL_SHARE: f64 = 0.4;
/// No branch is taken to be surer than this.
const LEAST_SHARE: f64 = 0.03;
/// As many well-sampled branches as this are needed to believe half of their departure.
const DOUBT: f64 = 4.0;

/// The hashes of a branch's descriptions.
pub type Looks = [u64; DESCRIPTIONS];

/// For each description, the departure that goes with each of its hashes.
#[derive(Default)]
pub struct Habits([HashMap<u64, f64>; DESCRIPTIONS]);

impl Habits {
    pub fn learn(branches: &[(Looks, Estimate)]) -> Habits {
        let mut predictions = vec![USUAL_SHARE; branches.len()];
        Habits(std::array::from_fn(|description| {
            let mut sums = HashMap::<u64, (f64, f64)>::default();
            for ((looks, taken), prediction) in branches.iter().zip(&predictions) {
                let (departure, weight) = sums.entry(looks[description]).or_insert((0.0, DOUBT));
                *departure += taken.confidence * (taken.share - prediction);
                *weight += taken.confidence;
            }
            let departures: HashMap<u64, f64> =
                sums.into_iter().map(|(hash, (departure, weight))| (hash, departure / weight)).collect();
            for ((looks, _), prediction) in branches.iter().zip(&mut predictions) {
                *prediction = corrected(*prediction, departures[&looks[description]]);
            }
            departures
        }))
    }

    /// The share of its executions in which such a branch is taken.
    pub fn predict(&self, looks: &Looks) -> f64 {
        let departures = self.0.iter().zip(looks).filter_map(|(departures, hash)| departures.get(hash));
        departures.copied().fold(USUAL_SHARE, corrected)
    }
}

fn corrected(share: f64, departure: f64) -> f64 {
    (share + departure).clamp(LEAST_SHARE, 1.0 - LEAST_SHARE)
}

/// Each block that ends in a conditional branch, and how that looks.
pub fn branches(program: &Program, graph: &Graph) -> Vec<(BlockId, Looks)> {
    let mut outlines: Vec<Outline> =
        graph.blocks.iter().map(|block| Outline::new(program, graph, block)).collect();
    for to in
        graph.blocks.iter().flat_map(|block| block.exit.direct_edges()).filter_map(|edge| edge.to.block())
    {
        outlines[to.index()].predecessors += 1;
    }
    let elsewhere = Outline::default();
    let side = |edge: &Edge| edge.to.block().map_or(&elsewhere, |id| &outlines[id.index()]);
    let describe = |id: BlockId| {
        let Exit::Branch { taken, next, .. } = &graph[id].exit else { return None };
        let is_backward = taken.to.block().is_none_or(|to| to <= id);
        let is_rejoined = next
            .to
            .block()
            .is_some_and(|next| graph[next].exit.direct_edges().any(|edge| edge.to == taken.to));
        let exit = |edge: &Edge| edge.to.block().map(|id| discriminant(&graph[id].exit));
        let exits = (exit(taken), exit(next));
        let (own, taken, next) = (&outlines[id.index()], side(taken), side(next));
        let descriptions = [
            hash((exits, taken.role(), next.role(), is_rejoined)),
            hash((mnemonics(own.tail(2)), is_rejoined)),
            hash(bits(own.tail(2))),
            hash((next.callee, taken.callee.filter(|_| next.callee.is_none()))),
            hash((mnemonics(own.tail(1)), mnemonics(next.head(3)))),
            hash((mnemonics(own.tail(1)), mnemonics(taken.head(3)))),
            hash(bits(own.tail(LONGEST_EXCERPT))),
            hash((mnemonics(own.tail(LONGEST_EXCERPT)), mnemonics(next.head(LONGEST_EXCERPT)))),
        ];
        Some((id, descriptions.map(|description| description ^ u64::from(is_backward))))
    };
    graph.ids().filter_map(describe).collect()
}

#[derive(Default)]
struct Outline {
    prints: Vec<Fingerprint>,
    /// The first one.
    callee: Option<u64>,
    predecessors: u32,
}

impl Outline {
    fn new(program: &Program, graph: &Graph, block: &Block) -> Outline {
        let insns = graph.insns(block).chain(&block.terminator);
        let prints =
            insns.map(|insn| program.arch.fingerprint(program.image.bytes_in(insn.range()), insn.address).1);
        let callee = graph.insns(block).find(|insn| insn.flow == Flow::Call).map(|call| call.target);
        Outline { prints: prints.collect(), callee, predecessors: 0 }
    }

    /// Whether it calls, and whether paths join in it.
    fn role(&self) -> (bool, bool) {
        (self.callee.is_some(), self.predecessors > 1)
    }

    fn head(&self, len: usize) -> &[Fingerprint] {
        &self.prints[..len.min(self.prints.len())]
    }

    fn tail(&self, len: usize) -> &[Fingerprint] {
        &self.prints[self.prints.len().saturating_sub(len)..]
    }
}

fn mnemonics(prints: &[Fingerprint]) -> u64 {
    prints.iter().fold(0, |before, print| hash((before, print.mnemonic)))
}

fn bits(prints: &[Fingerprint]) -> u64 {
    prints.iter().fold(0, |before, print| hash((before, print.bits)))
}

/// Only equality matters, so the layout does not depend on how a platform feeds a hasher.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_follows_those_that_are_most_like_it() {
        let seen = |looks, share| vec![(looks, Estimate { share, confidence: 1.0 }); 20];
        let habits = Habits::learn(
            &[seen([1; 8], 1.0), seen([1, 1, 1, 1, 2, 2, 2, 2], 0.0), seen([3; 8], 0.0)].concat(),
        );
        assert!(habits.predict(&[1, 1, 1, 1, 1, 9, 9, 9]) > 0.85);
        assert!(habits.predict(&[1, 1, 1, 1, 2, 9, 9, 9]) < 0.15);
        assert!(habits.predict(&[3, 9, 9, 9, 9, 9, 9, 9]) < 0.15);
        assert_eq!(habits.predict(&[9; 8]), USUAL_SHARE);
    }
}
