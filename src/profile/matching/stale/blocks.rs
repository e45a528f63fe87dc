//! Pairs the blocks of an old version of a function with those of the new one.
//!
//! It works like a text diff. Blocks that are unique on both sides, by hash or by what they call, are anchors.
//! Matches then spread from each anchor to neighbours that look alike, and what is left goes by position.
//! A profile without hashes still shows where its blocks start, how long they are and what they call.

use std::collections::BTreeMap;

use crate::arch::Flow;
use crate::profile::model::sketch::Sketch;
use crate::profile::model::{BlockShape, Profile};

/// How many blocks to either side of its expected place a block is looked for.
const WINDOW: usize = 32;
/// Spreading compares all neighbours with all, so it leaves large switches to the other steps.
const MOST_NEIGHBOURS: usize = 16;
/// No instruction is longer, so a branch that goes further is not a fall-through.
const LONGEST_INSTRUCTION: u32 = 15;

/// What is known about the blocks of one version, by offset.
pub struct Outline(pub Vec<Features>);

#[derive(Default)]
pub struct Features {
    pub offset: u32,
    shape: Option<BlockShape>,
    /// The new address of the first function that it calls.
    callee: Option<u64>,
    /// From its start to its last branch.
    span: Option<u32>,
    /// Indices of blocks, by [`Relation`].
    related: [Vec<usize>; RELATIONS.len()],
}

#[derive(Clone, Copy)]
enum Relation {
    FallsTo,
    JumpsTo,
    Predecessor,
    Next,
    Previous,
}

const RELATIONS: [Relation; 5] =
    [Relation::FallsTo, Relation::JumpsTo, Relation::Predecessor, Relation::Next, Relation::Previous];

impl Outline {
    /// `callee` gives the new address of a function in the profile.
    pub fn of_profile(profile: &Profile, function: u32, callee: impl Fn(u32) -> Option<u64>) -> Outline {
        let branches = profile.branches_from(function);
        let mut outline = match &profile.functions[function as usize].shape {
            Some(shape) => Outline::of_shapes(&shape.blocks),
            None => {
                let targets =
                    branches.iter().filter(|branch| branch.is_local()).map(|branch| branch.to.offset);
                let mut starts: Vec<u32> = targets.chain([0]).collect();
                starts.sort_unstable();
                starts.dedup();
                Outline(starts.into_iter().map(|offset| Features { offset, ..Features::default() }).collect())
            }
        };
        for branch in branches {
            let Some(from) = outline.block_at(branch.from.offset) else { continue };
            let block = &mut outline.0[from];
            if !branch.is_local() {
                block.callee = block.callee.or_else(|| callee(branch.to.function));
                continue;
            }
            block.span = Some(branch.from.offset - block.offset).filter(|_| !profile.coarse_sources);
            let Some(to) = outline.block_starting_at(branch.to.offset) else { continue };
            let falls = match (outline.0[from].shape, outline.0[to].shape) {
                (Some(from), Some(to)) => to.index.wrapping_sub(from.index) == 1,
                _ => to == from + 1 && branch.to.offset - branch.from.offset <= LONGEST_INSTRUCTION,
            };
            outline.link(from, to, falls);
        }
        outline
    }

    pub fn of_sketch(sketch: &Sketch, is_function: impl Fn(u64) -> bool) -> Outline {
        let mut outline = Outline::of_shapes(&sketch.shape.blocks);
        for (index, block) in sketch.blocks.iter().enumerate() {
            let leaves = |insn: &&crate::arch::Insn| {
                insn.flow == Flow::Call || insn.is_direct() && !sketch.is_local_jump(insn)
            };
            let features = &mut outline.0[index];
            features.callee = sketch
                .insns_of(index)
                .iter()
                .filter(leaves)
                .map(|insn| insn.target)
                .find(|&to| is_function(to));
            features.span = Some(sketch.offset_of(sketch.last_insn(index).address) - features.offset);
            block.taken.iter().for_each(|&to| outline.link(index, to, false));
            if block.falls_through {
                outline.link(index, index + 1, true);
            }
        }
        outline
    }

    fn of_shapes(shapes: &[BlockShape]) -> Outline {
        let features = |&shape: &BlockShape| Features {
            offset: shape.offset,
            shape: Some(shape),
            ..Features::default()
        };
        let mut blocks: Vec<Features> = shapes.iter().map(features).collect();
        for next in
            (1..shapes.len()).filter(|&next| shapes[next].index.wrapping_sub(shapes[next - 1].index) == 1)
        {
            blocks[next - 1].related[Relation::Next as usize].push(next);
            blocks[next].related[Relation::Previous as usize].push(next - 1);
        }
        Outline(blocks)
    }

    fn link(&mut self, from: usize, to: usize, falls_through: bool) {
        let relation = if falls_through { Relation::FallsTo } else { Relation::JumpsTo };
        self.0[from].related[relation as usize].push(to);
        self.0[to].related[Relation::Predecessor as usize].push(from);
    }

    pub fn block_at(&self, offset: u32) -> Option<usize> {
        self.0.partition_point(|block| block.offset <= offset).checked_sub(1)
    }

    pub fn block_starting_at(&self, offset: u32) -> Option<usize> {
        self.block_at(offset).filter(|&block| self.0[block].offset == offset)
    }
}

impl Features {
    /// Zero if they are not alike at all.
    fn likeness(&self, other: &Features) -> u32 {
        let same_callee = self.callee.is_some() && self.callee == other.callee;
        let Some((ours, theirs)) = self.shape.zip(other.shape) else {
            let same_span = self.span.is_some() && self.span == other.span;
            return if self.callee.is_some() && !same_callee {
                0
            } else {
                u32::from(same_span) + 2 * u32::from(same_callee)
            };
        };
        let details = [
            ours.strict == theirs.strict,
            ours.predecessors == theirs.predecessors,
            ours.successors == theirs.successors,
        ];
        let hashes =
            if ours.loose == theirs.loose { 1 + details.into_iter().map(u32::from).sum::<u32>() } else { 0 };
        hashes + 2 * u32::from(same_callee)
    }
}

type Key = fn(&Features) -> Option<(u64, u64)>;

/// From the most telling to the least.
const ANCHOR_KEYS: [Key; 6] = [
    |block| Some((block.shape?.packed() >> 16, 0)),
    |block| Some((block.shape?.loose.into(), block.shape?.strict.into())),
    |block| Some((block.shape?.loose.into(), block.callee?)),
    |block| Some((block.span?.into(), block.callee?)),
    |block| Some((0, block.callee?)),
    |block| Some((block.shape?.loose.into(), block.shape?.packed() >> 48)),
];

/// For each old block, its new one.
pub fn pair(old: &Outline, new: &Outline) -> Vec<Option<usize>> {
    let mut pairing = Pairing {
        old: &old.0,
        new,
        partner: vec![None; old.0.len()],
        taken: vec![false; new.0.len()],
        fresh: Vec::new(),
    };
    if let Some(entry) = old.block_starting_at(0).filter(|_| !new.0.is_empty()) {
        pairing.join(entry, 0);
    }
    for key in ANCHOR_KEYS {
        pairing.anchor(key);
        pairing.spread(1);
    }
    pairing.by_position();
    // A block that has changed beyond recognition still has its place in the graph.
    pairing.fresh = (0..old.0.len()).filter(|&block| pairing.partner[block].is_some()).collect();
    pairing.spread(0);
    pairing.partner
}

struct Pairing<'a> {
    old: &'a [Features],
    new: &'a Outline,
    partner: Vec<Option<usize>>,
    taken: Vec<bool>,
    /// Old blocks whose match has yet to spread.
    fresh: Vec<usize>,
}

impl Pairing<'_> {
    fn join(&mut self, old: usize, new: usize) {
        (self.partner[old], self.taken[new]) = (Some(new), true);
        self.fresh.push(old);
    }

    fn anchor(&mut self, key: Key) {
        let mut groups: BTreeMap<(u64, u64), [Vec<usize>; 2]> = BTreeMap::new();
        let old = (0..self.old.len())
            .filter(|&old| self.partner[old].is_none())
            .map(|old| (0, old, &self.old[old]));
        let new = (0..self.taken.len()).filter(|&new| !self.taken[new]).map(|new| (1, new, &self.new.0[new]));
        for (side, index, block) in old.chain(new) {
            if let Some(key) = key(block) {
                groups.entry(key).or_default()[side].push(index);
            }
        }
        for [old, new] in groups.into_values() {
            if let ([old], [new]) = (&old[..], &new[..]) {
                self.join(*old, *new);
            }
        }
    }

    fn spread(&mut self, least_likeness: u32) {
        while let Some(block) = self.fresh.pop() {
            let Some(partner) = self.partner[block] else { continue };
            let (ours, theirs) = (&self.old[block].related, &self.new.0[partner].related);
            for relation in RELATIONS {
                // A compiler may have inverted the branch.
                let opposite: &[usize] = match relation {
                    Relation::FallsTo if least_likeness > 0 => &theirs[Relation::JumpsTo as usize],
                    Relation::JumpsTo if least_likeness > 0 => &theirs[Relation::FallsTo as usize],
                    Relation::Next | Relation::Previous | Relation::Predecessor if least_likeness == 0 => {
                        continue;
                    }
                    _ => &[],
                };
                let candidates = &theirs[relation as usize];
                for &neighbour in
                    ours[relation as usize].iter().filter(|_| candidates.len() <= MOST_NEIGHBOURS)
                {
                    self.join_likeliest(
                        neighbour,
                        candidates.iter().chain(opposite).copied(),
                        least_likeness,
                    );
                }
            }
        }
    }

    /// Of equal candidates the first wins.
    fn join_likeliest(&mut self, old: usize, candidates: impl Iterator<Item = usize>, least_likeness: u32) {
        let free = candidates.filter(|&new| self.partner[old].is_none() && !self.taken[new]);
        let scored = free.map(|new| (self.old[old].likeness(&self.new.0[new]), new));
        let best =
            scored.filter(|&(likeness, _)| likeness >= least_likeness).min_by_key(|&(likeness, _)| !likeness);
        if let Some((_, new)) = best {
            self.join(old, new);
        }
    }

    /// Expects each block to have moved as far as the last one that was found.
    fn by_position(&mut self) {
        let mut shift = 0;
        for old in 0..self.old.len() {
            let block = &self.old[old];
            if self.partner[old].is_none() && (block.shape.is_some() || block.callee.is_some()) {
                let expected = self.new.block_at(block.offset.saturating_add_signed(shift)).unwrap_or(0);
                let around = (0..=WINDOW)
                    .flat_map(|distance| [expected.wrapping_sub(distance), expected + distance + 1]);
                let len = self.taken.len();
                self.join_likeliest(old, around.filter(|&new| new < len), 1);
                self.spread(1);
            }
            if let Some(new) = self.partner[old] {
                shift = self.new.0[new].offset.wrapping_sub(block.offset) as i32;
            }
        }
    }
}
