//! Sends calls that do not reach through thunks, on an ISA whose calls have one length.
//!
//! The new code is a row of clusters, each with hot parts, then their thunks, then their cold parts. Only a program with
//! more moved code than a call can span has several.

use std::ops::Range;

use foldhash::HashMap;

use super::{Addresses, Body, Content, Item, Target};
use crate::arch::Transfer;
use crate::ir::{Liveness, Origin};
use crate::program::{EntryId, Program};
use crate::unwind::Unwind;

pub(super) struct Thunks {
    clusters: Vec<Cluster>,
    /// By function, whether it has a body.
    has_moved: Vec<bool>,
    /// How many entries there are without those of thunks.
    entry_count: usize,
    /// By a thunk's number among them, where it leads.
    targets: Vec<Target>,
}

struct Cluster {
    /// The last one holds the thunks.
    bodies: Range<usize>,
    thunks: HashMap<Target, EntryId>,
}

impl Thunks {
    /// Ends each cluster of `bodies` with an empty body for its thunks.
    pub fn new(program: &Program, bodies: &mut Vec<Body>, addresses: &Addresses) -> Thunks {
        let facts = program.arch.facts();
        // The other half is for growth and thunks.
        let limit = if facts.has_thunks { facts.jump_reach / 2 } else { u64::MAX };
        let mut has_moved = vec![false; program.functions.len()];
        bodies.iter().filter_map(|body| body.function).for_each(|id| has_moved[id.index()] = true);
        let (mut clusters, mut start) = (Vec::new(), 0);
        while start < bodies.len() {
            let mut size = 0;
            let fits = |body: &&Body| {
                size += body.hot.size() + body.cold.size();
                size <= limit
            };
            let end = start + bodies[start..].iter().take_while(fits).count().max(1);
            let (alignment, unwind) = (facts.instruction_alignment, Unwind::frameless(program.frames));
            bodies.insert(end, Body { name: "__hotlink_thunks", alignment, unwind, ..Body::default() });
            clusters.push(Cluster { bodies: start..end + 1, thunks: HashMap::default() });
            start = end + 1;
        }
        Thunks { clusters, has_moved, entry_count: addresses.entries.len(), targets: Vec::new() }
    }

    pub fn clusters(&self) -> impl Iterator<Item = Range<usize>> {
        self.clusters.iter().map(|cluster| cluster.bodies.clone())
    }

    pub fn count(&self) -> usize {
        self.targets.len()
    }

    /// The thunk through which body number `caller` can reach `target`, and the body that holds it.
    pub fn for_target(
        &mut self,
        program: &Program,
        bodies: &mut [Body],
        addresses: &mut Addresses,
        caller: usize,
        target: Target,
    ) -> Option<(EntryId, usize)> {
        let cluster = self
            .clusters
            .iter_mut()
            .find(|cluster| caller < cluster.bodies.end - 1 && cluster.bodies.contains(&caller))?;
        let index = cluster.bodies.end - 1;
        if let Some(&thunk) = cluster.thunks.get(&target) {
            return Some((thunk, index));
        }
        let old_address = match target {
            _ if !program.arch.facts().has_thunks => return None,
            Target::Entry(id) => program.entries.get(id.0 as usize)?.address,
            Target::Fixed(address) => address,
            _ => return None,
        };
        let scratch = Some(Liveness::scratch_for_function(program, old_address)?);
        let has_mark = program.function_at(old_address).is_some_and(|id| self.has_moved[id.index()])
            || !program.arch.landing_mark(program.image.bytes_from(old_address)).is_empty();
        let needs_mark = !program.arch.facts().entry_mark.is_empty();
        let transfer = if needs_mark && !has_mark { Transfer::UnmarkedJump } else { Transfer::Jump };
        addresses.marks_entries = true;

        let island = &mut bodies[index];
        let thunk = addresses.add_entry(island.hot.address);
        let label = island.label_next(false);
        island.entries.push((thunk, label));
        island.hot.items.push(Item {
            offset: island.hot.size() as u32,
            may_grow: true,
            ..Item::new(Origin::default(), Content::Transfer { transfer, target, scratch })
        });
        cluster.thunks.insert(target, thunk);
        self.targets.push(target);
        Some((thunk, index))
    }

    /// Takes all thunks away again, and lets their users go direct.
    pub fn remove(self, bodies: &mut Vec<Body>, addresses: &mut Addresses) {
        self.clusters.iter().rev().for_each(|cluster| drop(bodies.remove(cluster.bodies.end - 1)));
        addresses.entries.truncate(self.entry_count);
        let users = bodies.iter_mut().filter(|_| !self.targets.is_empty());
        for item in users.flat_map(|body| body.hot.items.iter_mut().chain(&mut body.cold.items)) {
            if let Content::Transfer { target, .. } = &mut item.content
                && let Target::Entry(id) = *target
                && let Some(number) = (id.0 as usize).checked_sub(self.entry_count)
            {
                *target = self.targets[number];
            }
        }
    }
}
