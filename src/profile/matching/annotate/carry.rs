//! Carries the counts of a function that has changed over to the blocks that can be recognised.

use std::ops::Add;

use super::member::Member;
use super::tally::{Tally, block_starting_at};
use crate::arch::Flow;
use crate::ir::Graph;
use crate::profile::matching::pairing::Pairing;
use crate::profile::matching::stale::blocks::{Outline, pair};
use crate::profile::model::sketch::Sketch;
use crate::profile::model::{Branch, increase, total};

/// How much of a profile's weight was about code that has changed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Staleness {
    /// Carried over to blocks that were recognised.
    pub inferred: u64,
    pub lost: u64,
}

impl Add for Staleness {
    type Output = Staleness;
    fn add(self, other: Staleness) -> Staleness {
        Staleness { inferred: total([self.inferred, other.inferred]), lost: total([self.lost, other.lost]) }
    }
}

pub fn over(member: &Member, graph: &Graph, tally: &mut Tally) -> Staleness {
    let Member { pairing, program, number, home } = *member;
    let Pairing { profile, names, weights, .. } = pairing;
    let sketch = member.sketch(graph);
    let old = Outline::of_profile(profile, number, |callee| pairing.home(callee));
    let partners = pair(&old, &Outline::of_sketch(&sketch, |address| names.starts_routine(address)));
    let start_of = |new: usize| home + u64::from(sketch.shape.blocks[new].offset);

    let extent = names.extent_from(home);
    for id in graph.ids().filter(|&id| extent.contains(&graph[id].range.start)) {
        tally.blocks[id.index()].is_stale = true;
    }
    let mut lost = 0;
    for sample in profile.samples_in(number) {
        let like_place = |block: usize| {
            let (new, offset) = (partners[block]?, sample.at.offset - old.0[block].offset);
            Some((start_of(new) + u64::from(offset)).min(sketch.last_insn(new).address))
        };
        let place = old.block_at(sample.at.offset).and_then(like_place);
        // Samples without hashes cannot be placed, but they still tell that the function is hot.
        let is_placed = place.is_some() && profile.functions[number as usize].shape.is_some();
        tally.sample(graph, place, sample.count);
        increase(&mut lost, if is_placed { 0 } else { sample.count });
    }

    let mut flows = vec![OldFlow::default(); old.0.len()];
    if let Some(entry) = old.block_starting_at(0) {
        flows[entry].inflow = graph.block_at(home).map_or(0, |id| tally.blocks[id.index()].arrivals);
    }
    for site in profile.branches_from(number).chunk_by(|a, b| a.from == b.from) {
        let Some(from) = old.block_at(site[0].from.offset) else { continue };
        let calls = total(site.iter().filter(|branch| !branch.is_local()).map(|call| call.count));
        flows[from].calls = flows[from].calls.max(calls);
        for branch in site {
            increase(&mut lost, partners[from].map_or(branch.count, |_| 0));
            let ends = if branch.is_local() {
                let to = old.block_starting_at(branch.to.offset);
                increase(&mut flows[from].outflow, branch.count);
                to.inspect(|&to| increase(&mut flows[to].inflow, branch.count));
                partners[from].map(start_of).zip(to.and_then(|to| partners[to]).map(start_of))
            } else {
                partners[from].and_then(|new| indirect_call(pairing, &sketch, new, branch))
            };
            match ends.and_then(|(from, to)| tally.route(program, graph, (Some(from), Some(to)), true)) {
                Some(route) => tally.add(route, branch.count),
                None => flows[from].lost_an_edge |= branch.is_local(),
            }
        }
    }
    for (flow, partner) in flows.iter().zip(&partners) {
        if let Some(id) = partner.and_then(|new| block_starting_at(graph, start_of(new))) {
            let block = &mut tally.blocks[id.index()];
            increase(block.carried.get_or_insert(0), flow.inflow.max(flow.outflow).max(flow.calls));
            block.has_all_edges = !flow.lost_an_edge && flow.outflow > 0;
        }
    }
    Staleness { inferred: weights[number as usize].saturating_sub(lost), lost }
}

#[derive(Clone, Copy, Default)]
struct OldFlow {
    inflow: u64,
    outflow: u64,
    /// At its busiest call site.
    calls: u64,
    lost_an_edge: bool,
}

/// The new site and target of a call that the new block can only make through its one indirect call. Direct
/// calls need no carrying, since they run as often as their block.
fn indirect_call(pairing: &Pairing, sketch: &Sketch, block: usize, call: &Branch) -> Option<(u64, u64)> {
    let callee = pairing.home(call.to.function)?;
    let insns = sketch.insns_of(block);
    let mut sites = insns.iter().filter(|insn| insn.flow == Flow::IndirectCall);
    let site = sites.next().filter(|_| sites.next().is_none())?;
    (!insns.iter().any(|insn| insn.is_direct() && insn.target == callee)).then_some((site.address, callee))
}
