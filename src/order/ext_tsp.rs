//! Block order by the extended travelling salesman score (Newell and Pupyrev, *Improved Basic Block
//! Reordering*, 2020): an edge earns its count if it falls through, and up to a tenth of that if it is short.
//!
//! Chains may be cut when they merge, and scoring every cut afresh is what makes the published algorithm
//! slow. Here a cut is first given a ceiling, from the few edges between the two chains and a bound that is
//! kept per cut; the edges inside the chain are visited only if that ceiling beats the best merge so far.

use std::cmp::Reverse;

use super::chains::{Chains, Merge, Objective, Splicing};
use super::{Edge, Node, densest_first, distinct, normalized};

const ENTRY: u32 = 0;

/// Falling through from a block with one successor also saves the jump instruction.
const SOLE_FALL_THROUGH_WEIGHT: f64 = 1.05;
const JUMP_WEIGHT: f64 = 0.1;
/// The distances, in bytes, at which a jump stops earning anything.
const FORWARD_REACH: f64 = 1024.0;
const BACKWARD_REACH: f64 = 640.0;

const MOST_BLOCKS_IN_CHAIN: usize = 512;
/// Each seam is tried with each neighbour, at a cost that grows with the chain. Where the product of the
/// three is larger than this, seams are thinned out evenly.
const MOST_WORK_AT_SEAMS: usize = 1 << 16;
/// Keeps lukewarm blocks out of the cache lines of hot ones.
const MOST_DENSITY_RATIO: f64 = 100.0;

/// Orders the blocks of a function. Node 0 is the entry, and stays first.
pub fn ext_tsp(nodes: &[Node], edges: &[Edge]) -> Vec<u32> {
    if nodes.len() <= 2 {
        return (0..nodes.len() as u32).collect();
    }
    let edges = distinct(edges);
    let mut nodes = normalized(nodes, &edges);
    nodes[ENTRY as usize].count = nodes[ENTRY as usize].count.max(1);

    let mut blocks = vec![Block::default(); nodes.len()];
    for edge in &edges {
        blocks[edge.from as usize].successors += 1;
        blocks[edge.to as usize].predecessors += 1;
    }
    // A block and its sole successor, if nothing else leads there, are never worth parting.
    let glue = edges.iter().filter(|edge| {
        edge.to != ENTRY
            && blocks[edge.from as usize].successors == 1
            && blocks[edge.to as usize].predecessors == 1
    });
    let glued = paths(nodes.len(), glue.map(|edge| (edge.from, edge.to)));
    for &block in glued.iter().flat_map(|path| &path[1..]) {
        blocks[block as usize].glued_to_previous = true;
    }

    let mut score = Score { blocks, seams: vec![Vec::new(); glued.len()] };
    let chains = Chains::new(&nodes, &edges, glued).merge_greedily(&mut score);
    densest_first(&nodes, join_along_edges(&nodes, &edges, &chains), Some(ENTRY))
}

/// Saves jumps where the search saw no gain or met a limit, notably among blocks that never ran.
fn join_along_edges(nodes: &[Node], edges: &[Edge], chains: &[Vec<u32>]) -> Vec<Vec<u32>> {
    let (mut starting, mut ending) = (vec![None; nodes.len()], vec![None; nodes.len()]);
    for (index, chain) in (0..).zip(chains) {
        let hot = chain.iter().any(|&node| nodes[node as usize].count > 0);
        starting[chain[0] as usize] = Some((index, hot));
        ending[chain[chain.len() - 1] as usize] = Some((index, hot));
    }
    let mut edges: Vec<&Edge> = edges.iter().filter(|edge| edge.to != ENTRY).collect();
    edges.sort_by_key(|edge| (Reverse(edge.count), edge.to != edge.from + 1));
    let joints = edges.iter().filter_map(|edge| {
        let ((first, first_hot), (second, second_hot)) =
            (ending[edge.from as usize]?, starting[edge.to as usize]?);
        (first_hot == second_hot).then_some((first, second))
    });
    let blocks_of =
        |path: Vec<u32>| path.iter().flat_map(|&chain| &chains[chain as usize]).copied().collect();
    paths(chains.len(), joints).into_iter().map(blocks_of).collect()
}

/// Strings `0..len` into paths, taking each pair of neighbours in turn unless it would make a fork or a cycle.
fn paths(len: usize, pairs: impl Iterator<Item = (u32, u32)>) -> Vec<Vec<u32>> {
    let mut next = vec![None; len];
    let mut starts_path = vec![true; len];
    let mut other_end: Vec<u32> = (0..len as u32).collect();
    for (first, second) in pairs {
        let (start, end) = (other_end[first as usize], other_end[second as usize]);
        if next[first as usize].is_none() && starts_path[second as usize] && start != second {
            next[first as usize] = Some(second);
            starts_path[second as usize] = false;
            other_end[start as usize] = end;
            other_end[end as usize] = start;
        }
    }
    let path_from = |start| std::iter::successors(Some(start), |&item| next[item as usize]).collect();
    (0..len as u32).filter(|&item| starts_path[item as usize]).map(path_from).collect()
}

#[derive(Clone, Copy, Default)]
struct Block {
    successors: u32,
    predecessors: u32,
    glued_to_previous: bool,
    /// What the fall-through into this block earns, and a cut before it therefore loses.
    fall_through: f64,
    /// The most that the chain's own edges gain if it is rotated to start with this block.
    rotation_ceiling: f64,
}

struct Score {
    blocks: Vec<Block>,
    /// For each chain, the cuts that break no fall-through.
    seams: Vec<Vec<u32>>,
}

impl Objective for Score {
    fn best_merge(&self, chains: &Chains, a: u32, b: u32, edges: &[u32]) -> Option<Merge> {
        let (first, second) = (chains.chain(a), chains.chain(b));
        let ratio = first.density() / second.density();
        if first.nodes.len() + second.nodes.len() >= MOST_BLOCKS_IN_CHAIN
            || ratio.max(1.0 / ratio) > MOST_DENSITY_RATIO
        {
            return None;
        }
        // Of equal merges the first one tried wins, so begin with the input's order.
        let (a, b) = if first.nodes[0] < second.nodes[0] { (a, b) } else { (b, a) };
        let mut search = Search { score: self, chains, edges, best: None };
        for (host, guest) in [(a, b), (b, a)] {
            search.try_merge(host, guest, chains.chain(host).nodes.len(), Splicing::HeadGuestTail);
        }
        for (host, guest) in [(a, b), (b, a)] {
            search.try_cuts(host, guest);
        }
        search.best
    }

    fn chain_changed(&mut self, chains: &Chains, id: u32) {
        let chain = chains.chain(id);
        for &node in &chain.nodes {
            let block = &mut self.blocks[node as usize];
            (block.fall_through, block.rotation_ceiling) = (0.0, 0.0);
        }
        // An edge bears on every cut between its ends: note it at both, and take running sums below.
        for edge in chain.inner_edges.iter().map(|&edge| &chains.edges[edge as usize]) {
            let (from, to) = (chains.place(edge.from).index as usize, chains.place(edge.to).index as usize);
            let earned = self.earned(chains, edge, |node| chains.place(node).offset);
            if to == from + 1 {
                self.blocks[edge.to as usize].fall_through = earned;
            }
            let wraps_around = to == 0 && from + 1 == chain.nodes.len();
            let ceiling =
                edge.count as f64 * if wraps_around { SOLE_FALL_THROUGH_WEIGHT } else { JUMP_WEIGHT };
            self.blocks[chain.nodes[from.min(to)] as usize].rotation_ceiling += ceiling - earned;
            self.blocks[chain.nodes[from.max(to)] as usize].rotation_ceiling -= ceiling - earned;
        }
        let seams = &mut self.seams[id as usize];
        seams.clear();
        let mut crossing = 0.0;
        for (index, &node) in (0..).zip(&chain.nodes) {
            let block = &mut self.blocks[node as usize];
            crossing += std::mem::replace(&mut block.rotation_ceiling, crossing);
            if index > 0 && block.fall_through == 0.0 {
                seams.push(index);
            }
        }
        let stride = 1 + seams.len() * chain.neighbours() * chain.nodes.len() / MOST_WORK_AT_SEAMS;
        if stride > 1 {
            *seams = seams.iter().copied().skip(stride / 2).step_by(stride).collect();
        }
    }
}

impl Score {
    fn earned(&self, chains: &Chains, edge: &Edge, address: impl Fn(u32) -> u64) -> f64 {
        let source_end = address(edge.from) + chains.nodes[edge.from as usize].size;
        let weight = match address(edge.to) as i64 - source_end as i64 {
            0 if self.blocks[edge.from as usize].successors == 1 => SOLE_FALL_THROUGH_WEIGHT,
            0 => 1.0,
            forward @ 1.. => JUMP_WEIGHT - forward as f64 * (JUMP_WEIGHT / FORWARD_REACH),
            backward => JUMP_WEIGHT + backward as f64 * (JUMP_WEIGHT / BACKWARD_REACH),
        };
        weight.max(0.0) * edge.count as f64
    }
}

/// The search for the best merge of two chains.
struct Search<'a> {
    score: &'a Score,
    chains: &'a Chains<'a>,
    /// Those between the two chains.
    edges: &'a [u32],
    best: Option<Merge>,
}

impl Search<'_> {
    fn try_cuts(&mut self, host: u32, guest: u32) {
        use Splicing::{GuestTailHead, HeadGuestTail, TailHeadGuest};
        let Search { score, chains, edges, .. } = *self;
        let mut try_cut = |cut: u32, arrangements: &[Splicing]| {
            let next = chains.chain(host).nodes.get(cut as usize);
            if cut > 0 && next.is_some_and(|&next| !score.blocks[next as usize].glued_to_previous) {
                for &arrangement in arrangements {
                    self.try_merge(host, guest, cut as usize, arrangement);
                }
            }
        };
        let guests = &chains.chain(guest).nodes;
        for edge in edges.iter().map(|&edge| &chains.edges[edge as usize]) {
            if edge.to == guests[0] {
                try_cut(chains.place(edge.from).index + 1, &[HeadGuestTail, TailHeadGuest]);
            } else if edge.from == guests[guests.len() - 1] {
                try_cut(chains.place(edge.to).index, &[HeadGuestTail, GuestTailHead]);
            }
        }
        for &seam in &score.seams[host as usize] {
            try_cut(seam, &[HeadGuestTail, GuestTailHead, TailHeadGuest]);
        }
    }

    fn try_merge(&mut self, host: u32, guest: u32, cut: usize, arrangement: Splicing) {
        let Search { score, chains, .. } = *self;
        let (hosts, guests) = (chains.chain(host), chains.chain(guest));
        if hosts.nodes[0] == ENTRY && arrangement != Splicing::HeadGuestTail
            || guests.nodes[0] == ENTRY && arrangement != Splicing::GuestTailHead
        {
            return;
        }
        let after_cut = hosts.nodes.get(cut);
        let head_size = after_cut.map_or(hosts.size, |&node| chains.place(node).offset);
        let tail_size = hosts.size - head_size;
        let (head_start, tail_start, guest_start) = match arrangement {
            Splicing::HeadGuestTail => (0, head_size + guests.size, head_size),
            Splicing::GuestTailHead => (guests.size + tail_size, guests.size, 0),
            Splicing::TailHeadGuest => (tail_size, 0, hosts.size),
        };
        let new_address = |node| match chains.place(node) {
            place if place.chain == guest => guest_start + place.offset,
            place if place.offset < head_size => head_start + place.offset,
            place => tail_start + place.offset - head_size,
        };
        let edge = |&index: &u32| &chains.edges[index as usize];
        let to_beat = self.best.map_or(0.0, |best| best.gain);

        let mut gain: f64 =
            self.edges.iter().map(edge).map(|edge| score.earned(chains, edge, new_address)).sum();
        if let Some(block) = after_cut.map(|&node| &score.blocks[node as usize]) {
            let inserts = arrangement == Splicing::HeadGuestTail;
            if gain + if inserts { -block.fall_through } else { block.rotation_ceiling } <= to_beat {
                return;
            }
            let old_address = |node| chains.place(node).offset;
            for edge in hosts.inner_edges.iter().map(edge) {
                if (old_address(edge.from) < head_size) != (old_address(edge.to) < head_size) {
                    gain += score.earned(chains, edge, new_address) - score.earned(chains, edge, old_address);
                }
            }
        }
        if gain > to_beat {
            self.best = Some(Merge { gain, host, guest, cut, arrangement });
        }
    }
}
