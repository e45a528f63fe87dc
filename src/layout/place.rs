//! Gives every part an address, for the sizes that parts have at the moment.
//!
//! Hot parts form a row, in function order. It runs through the clearing, and on into the room and the new segment.
//! The cold parts that may well run end the row. Everything else fills the holes that are left, and then follows the row. gdb moves a breakpoint that lies below its
//! function's entry to the entry, so a cold part always lies above its hot part.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashSet;

use super::ground::Ground;
use super::space::Space;
use super::{Addresses, Body, Part, Target};
use crate::arch::{CACHE_LINE, Facts};
use crate::base::sorted::{merge, overlapping};
use crate::program::FunctionId;

/// A hot part of this size has pages of its own, so it loses nothing by lying apart from the row.
const PAGE: u64 = 4 << 10;

/// The lukewarm functions together run at most one in this many of the profile's transfers.
const LUKEWARM_SHARE: u64 = 256;

pub(super) struct Placer {
    pub ground: Ground,
    /// The stretches of old code that are meant for the row, by address.
    pub clearing: Vec<Range<u64>>,
    /// The functions that may lie in any hole.
    pub outside_row: HashSet<FunctionId>,
    /// The functions whose cold part must follow the hot one directly.
    pub undivided: HashSet<FunctionId>,
}

/// Where the code ends in the room and in the new segment, if they hold any.
#[derive(Clone, Copy, Default)]
pub(super) struct Ends {
    pub room: Option<u64>,
    pub segment: Option<u64>,
}

impl Placer {
    pub fn is_in_row(&self, body: &Body) -> bool {
        body.function.is_none_or(|id| !self.outside_row.contains(&id))
    }

    fn is_undivided(&self, body: &Body) -> bool {
        body.function.is_some_and(|id| self.undivided.contains(&id))
    }

    fn has_cold_part_in_row(&self, body: &Body) -> bool {
        body.may_run_cold && self.is_in_row(body) && !self.is_undivided(body) && !body.cold.items.is_empty()
    }

    /// `free` are the vacated bytes that no stub needs. Each of `clusters` is placed whole before the next.
    pub fn place(
        &self,
        facts: &Facts,
        free: &[Range<u64>],
        bodies: &mut [Body],
        clusters: impl Iterator<Item = Range<usize>>,
        addresses: &mut Addresses,
    ) -> Ends {
        let (room, segment) = (self.ground.room.clone(), self.ground.segment);
        let mut tail = Space::new(vec![room.clone(), segment..u64::MAX / 2]);
        let (mut clearing, mut holes) = self.divide(free);
        for cluster in clusters {
            let bodies = &mut bodies[cluster];
            let rest = self.place_row(facts, bodies, std::mem::take(&mut clearing), holes, &mut tail);
            holes = self.place_others(facts, bodies, rest, &mut tail);
        }
        for body in bodies {
            body.stubs.iter_mut().for_each(|stub| _ = stub.place(facts, stub.address));
            for &(id, label) in &body.entries {
                addresses.entries[id.0 as usize] = body.address_of(label);
            }
            for ((number, &label), id) in (0..).zip(&body.side_entries).zip(body.function.into_iter().cycle())
            {
                addresses.side_entries.insert(Target::SideEntry(id, number), body.address_of(label));
            }
        }
        let rest = tail.into_rest();
        Ends {
            room: rest.first().map(|rest| rest.start).filter(|&end| !room.is_empty() && end > room.start),
            segment: rest.last().map(|rest| rest.start).filter(|&end| end > segment),
        }
    }

    /// The free bytes in the clearing, and the others.
    fn divide(&self, free: &[Range<u64>]) -> (Vec<Range<u64>>, Vec<Range<u64>>) {
        let (mut inside, mut outside) = (Vec::new(), Vec::new());
        for range in free {
            let mut start = range.start;
            for stretch in overlapping(&self.clearing, range, |stretch| stretch) {
                let shared = stretch.start.max(start)..stretch.end.min(range.end);
                outside.push(start..shared.start);
                start = shared.end;
                inside.push(shared);
            }
            outside.push(start..range.end);
        }
        (inside, outside)
    }

    /// Returns the old bytes that are still free.
    fn place_row(
        &self,
        facts: &Facts,
        bodies: &mut [Body],
        clearing: Vec<Range<u64>>,
        holes: Vec<Range<u64>>,
        tail: &mut Space,
    ) -> Vec<Range<u64>> {
        let (mut clearing, mut holes) = (Space::new(clearing), Space::new(holes));
        let (floor, mut last_end) = (self.ground.hot_floor, 0);
        for body in bodies.iter_mut().filter(|body| self.is_in_row(body) && !body.hot.items.is_empty()) {
            let (size, is_undivided) = (body.hot.size(), self.is_undivided(body));
            let mut place = |free| place_hot(facts, body, preferred_start(free, body), is_undivided);
            // What a large function has skipped is used once the rest is full.
            let end =
                clearing.take(last_end, size, &mut place).or_else(|| clearing.take(0, size, &mut place));
            last_end = end.unwrap_or(last_end);
            let may_lie_apart = self.ground.saves_space && size >= PAGE;
            end.or_else(|| may_lie_apart.then(|| holes.take(floor, size, &mut place))?)
                .or_else(|| tail.take(floor, size, &mut place));
        }
        for body in bodies.iter_mut().filter(|body| self.has_cold_part_in_row(body)) {
            let (floor, size) = (body.hot.range().end, body.cold.size());
            let take =
                |space: &mut Space| space.take(floor, size, |free| place_cold(facts, &mut body.cold, free));
            [&mut clearing, &mut holes, &mut *tail].into_iter().find_map(take);
        }
        let mut rest = [clearing.into_rest(), holes.into_rest()].concat();
        rest.retain(|range| !range.is_empty());
        merge(&mut rest);
        rest
    }

    /// Returns the old bytes that are still free.
    fn place_others(
        &self,
        facts: &Facts,
        bodies: &mut [Body],
        holes: Vec<Range<u64>>,
        tail: &mut Space,
    ) -> Vec<Range<u64>> {
        let mut holes = Space::new(holes);
        let mut take = |floor, size, place: &mut dyn FnMut(u64) -> u64| {
            holes.take(floor, size, &mut *place).or_else(|| tail.take(floor, size, place));
        };
        // Lukewarm functions keep their order. The rest packs best with the largest first.
        let mut loose: Vec<(u64, usize)> = Vec::new();
        for (index, body) in bodies.iter_mut().enumerate() {
            let (is_undivided, has_cold) = (self.is_undivided(body), !body.cold.items.is_empty());
            if !self.is_in_row(body) && (has_cold || body.count > 0) {
                take(0, body.hot.size(), &mut |free| place_hot(facts, body, free, is_undivided));
            } else if !self.is_in_row(body) {
                loose.push((body.hot.size(), index));
            }
            let is_loose = has_cold && !is_undivided && !self.has_cold_part_in_row(body);
            loose.extend(is_loose.then(|| (body.cold.size(), index)));
        }
        if self.ground.uses_old_text {
            loose.sort_unstable_by_key(|&(size, index)| (Reverse(size), index));
        }
        for (size, index) in loose {
            let body = &mut bodies[index];
            match body.cold.items.is_empty() {
                true => take(0, size, &mut |free| place_hot(facts, body, free, false)),
                false => {
                    take(body.hot.range().end, size, &mut |free| place_cold(facts, &mut body.cold, free))
                }
            }
        }
        holes.into_rest()
    }
}

fn place_hot(facts: &Facts, body: &mut Body, free: u64, is_undivided: bool) -> u64 {
    let end = body.hot.place(facts, free.next_multiple_of(body.alignment));
    if is_undivided { place_cold(facts, &mut body.cold, end) } else { end }
}

fn place_cold(facts: &Facts, cold: &mut Part, free: u64) -> u64 {
    cold.place(facts, free.next_multiple_of(facts.instruction_alignment))
}

/// The start of a cache line for a function that would cross one, or else that of a fetch group.
fn preferred_start(free: u64, body: &Body) -> u64 {
    let (line, group) = (free.next_multiple_of(CACHE_LINE), free.next_multiple_of(16));
    let mut choices = Some(line).filter(|&line| group + body.hot.size() > line).into_iter().chain([group]);
    choices.find(|start| start - free <= body.most_padding).unwrap_or(free)
}

/// The functions that run so little for their size that any hole will do for them.
pub(super) fn lukewarm(bodies: &[Body]) -> Vec<FunctionId> {
    let mut functions: Vec<_> = bodies
        .iter()
        .filter_map(|body| Some((body.heat(), body.hot.size().max(1), body.function?)))
        .collect();
    functions.sort_by_key(|&(heat, size, _)| (u128::from(heat) << 32) / u128::from(size));
    let mut allowance =
        functions.iter().map(|function| function.0).fold(0, u64::saturating_add) / LUKEWARM_SHARE;
    let within_allowance = |(heat, _, id): (u64, u64, FunctionId)| {
        allowance = allowance.checked_sub(heat)?;
        Some(id)
    };
    functions.into_iter().map_while(within_allowance).collect()
}
