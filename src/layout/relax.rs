//! Gives every item its size and address.
//!
//! Items start at their shortest, and each round widens those that do not reach. Where widening is not enough,
//! a cold part leaves its vacated home, a function keeps its old code instead of stubs, or a call gets a
//! thunk. None of these steps is ever undone, so the rounds end.
//!
//! The new segment is a row of clusters, each with hot parts, then their thunks, then their cold parts. Only
//! a program with more moved code than a call can span has several. The row starts in reclaimed bytes, if any.

use std::ops::Range;

use foldhash::HashMap;
use rayon::prelude::*;

use super::reclaim::{Space, reclaim};
use super::{Addresses, Body, Content, DataAddresses, Fate, Item, Part, PartKind, Target, startup};
use crate::arch::{Arch, CACHE_LINE, Facts, Site, Transfer};
use crate::elf::{HUGE_PAGE, Plan};
use crate::ir::{Liveness, Origin};
use crate::program::{EntryId, FunctionId, Program};
use crate::runtime::{Hook, Startup};
use crate::unwind::Unwind;
use crate::{Error, Options, Result};

pub struct Layout {
    /// In the order of their hot parts.
    pub bodies: Vec<Body>,
    pub addresses: Addresses,
    /// The code in the new segment.
    pub range: Range<u64>,
    /// The stretches of old code that hold new code instead.
    pub reclaimed: Vec<Range<u64>>,
    pub thunk_count: usize,
    /// What the loader runs first, and the start-up code that must run before that.
    pub startup: Option<(Hook, EntryId)>,
    /// By function, its index in `bodies`.
    body_of: Vec<Option<u32>>,
}

struct Cluster {
    /// The last one holds the thunks.
    bodies: Range<usize>,
    thunks: HashMap<Target, EntryId>,
}

/// An item that does not reach: its part's index in [`Body::parts`], and its own in the part.
type Failure = (usize, usize);

/// With `-fsanitize=function`, callers read the bytes before a function, so the first one needs some.
const LEAD_IN: u64 = 64;

impl Layout {
    pub fn new(
        program: &Program,
        plan: &Plan,
        options: &Options,
        mut bodies: Vec<Body>,
        startup: Option<Startup>,
    ) -> Result<Layout> {
        let (mut addresses, start) = (Addresses::new(program), plan.code_address);
        let claims_huge_pages = startup.as_ref().is_some_and(|startup| startup.claims_huge_pages);
        let startup = startup.map(|startup| {
            let entry = addresses.add_entry(0);
            bodies.push(startup::body(program, &startup, entry));
            addresses.snippets = startup.snippets;
            (startup.hook, entry)
        });
        let reclaimed = if options.reclaims() { reclaim(program, &mut bodies) } else { Vec::new() };
        let (bodies, mut clusters) = cluster(program, bodies);
        let mut body_of = vec![None; program.functions.len()];
        for (index, body) in (0..).zip(&bodies) {
            if let Some(id) = body.function {
                body_of[id.index()] = Some(index);
            }
        }
        let mut layout =
            Layout { bodies, addresses, range: start..start, reclaimed, thunk_count: 0, startup, body_of };
        layout.relax(program, &mut clusters)?;
        layout.place_copied_tables();
        if claims_huge_pages {
            layout.claim_huge_pages();
        }
        Ok(layout)
    }

    fn relax(&mut self, program: &Program, clusters: &mut [Cluster]) -> Result<()> {
        loop {
            self.place(program.arch.facts(), clusters);
            let addresses = &self.addresses;
            let outcomes: Vec<_> =
                self.bodies.par_iter_mut().map(|body| widen(program, addresses, body)).collect();
            let mut has_changed = false;
            for cluster in clusters.iter_mut() {
                for index in cluster.bodies.clone() {
                    let (has_grown, failures) = &outcomes[index];
                    has_changed |= has_grown | self.repair(program, cluster, index, failures)?;
                }
            }
            if !has_changed {
                return Ok(());
            }
        }
    }

    pub fn body(&self, id: FunctionId) -> Option<&Body> {
        Some(&self.bodies[self.body_of[id.index()]? as usize])
    }

    /// What a pointer that held the address of an entry holds now. Any other address stays as it is.
    pub fn entry_pointer(&self, program: &Program, address: u64) -> u64 {
        program.followed_entry(address).map_or(address, |entry| self.addresses.entry(entry.id))
    }

    /// Likewise for a pointer in data, which may also hold a label.
    pub fn pointer(&self, program: &Program, address: u64) -> u64 {
        let label = || {
            let body =
                self.body(program.function_at(address)?).filter(|_| program.entry_at(address).is_none())?;
            let index = body.labels.binary_search_by_key(&address, |label| label.0).ok()?;
            Some(body.address_of(body.labels[index].1))
        };
        label().unwrap_or_else(|| self.entry_pointer(program, address))
    }

    fn place_copied_tables(&mut self) {
        let mut end = 0;
        for table in self.bodies.iter_mut().flat_map(|body| &mut body.tables).filter(|table| table.is_copied)
        {
            table.address = end;
            end += table.size();
        }
    }

    /// Extends the new code to the end of its last hot page.
    fn claim_huge_pages(&mut self) {
        let functions = self.bodies.iter().filter(|body| body.function.is_some());
        let hot_end = functions.map(|body| body.hot.range().end).fold(self.range.start, u64::max);
        self.addresses.hot_pages = self.range.start..hot_end.next_multiple_of(HUGE_PAGE);
        self.range.end = self.range.end.max(self.addresses.hot_pages.end);
    }

    fn place(&mut self, facts: &Facts, clusters: &[Cluster]) {
        let mut space = Space::new(&self.reclaimed, self.range.start + LEAD_IN);
        for cluster in clusters {
            let bodies = &mut self.bodies[cluster.bodies.clone()];
            for body in bodies.iter_mut() {
                space.take(|free| {
                    let start = preferred_start(free, body.hot.size(), body.most_padding);
                    body.hot.place(facts, start.next_multiple_of(body.alignment))
                });
            }
            for body in bodies {
                let mut free = body.cold.home.as_ref().map(|home| home.start);
                for stub in &mut body.stubs {
                    let stub_end = stub.place(facts, stub.address);
                    free = free.map(|start| if start == stub.address { stub_end } else { start });
                }
                match free {
                    Some(home) => _ = body.cold.place(facts, home),
                    None => space.take(|free| body.cold.place(facts, free)),
                }
                for &(id, label) in &body.entries {
                    self.addresses.entries[id.0 as usize] = body.address_of(label);
                }
            }
        }
        self.range.end = space.segment_end();
    }

    /// Deals with what does not fit or does not reach. Returns whether there was any.
    fn repair(
        &mut self,
        program: &Program,
        cluster: &mut Cluster,
        index: usize,
        failures: &[Failure],
    ) -> Result<bool> {
        let body = &mut self.bodies[index];
        let overflows = |part: &Part| {
            !part.items.is_empty() && part.home.as_ref().is_some_and(|home| part.range().end > home.end)
        };
        let failed = |&(part, item): &Failure| {
            body.parts().nth(part).map(|part| (part.kind, part.items[item].content))
        };
        let involves_cold = |(kind, content)| {
            kind == PartKind::Cold || matches!(content, Content::Transfer { target: Target::Label(_), .. })
        };
        let is_indirect = |stub: &Part| {
            stub.items.last().is_some_and(|jump| jump.size as usize > program.arch.facts().nops[0].len())
        };

        if body.stubs.iter().any(overflows)
            || failures.iter().filter_map(failed).any(|(kind, _)| kind == PartKind::Stub)
        {
            // The old code would go on using such a table with its own base.
            if body.tables.iter().any(|table| !table.is_copied && matches!(table.base, Target::Label(_))) {
                return Err(out_of_reach(program, body.function));
            }
            body.stubs.clear();
            body.fate = Fate::Kept;
            body.cold.home = None;
        } else if overflows(&body.cold)
            || (body.cold.home.is_some() && failures.iter().filter_map(failed).any(involves_cold))
        {
            body.cold.home = None;
        } else if !failures.is_empty() {
            failures.iter().try_for_each(|&failure| self.add_thunk(program, cluster, index, failure))?;
        } else if !self.addresses.marks_entries
            && !program.arch.facts().entry_mark.is_empty()
            && body.stubs.iter().any(is_indirect)
        {
            self.addresses.marks_entries = true;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Sends a call or a jump to another function through its cluster's thunk for that function.
    fn add_thunk(
        &mut self,
        program: &Program,
        cluster: &mut Cluster,
        index: usize,
        (part, item): Failure,
    ) -> Result<()> {
        let (bodies, [island]) = self.bodies[..cluster.bodies.end].split_at_mut(cluster.bodies.end - 1)
        else {
            unreachable!()
        };
        let Some(body) = bodies.get_mut(index) else { return Err(too_large()) };
        let function = body.function;
        let out_of_reach = || out_of_reach(program, function);
        if !program.arch.facts().has_thunks {
            return Err(out_of_reach());
        }
        let part = if part == 0 { &mut body.hot } else { &mut body.cold };
        let Content::Transfer { target, .. } = &mut part.items[item].content else {
            return Err(out_of_reach());
        };
        if let Some(&thunk) = cluster.thunks.get(target) {
            *target = Target::Entry(thunk);
            return Ok(());
        }

        let old_address = match *target {
            Target::Entry(id) => program.entries.get(id.0 as usize).map(|entry| entry.address),
            Target::Fixed(address) => Some(address),
            _ => None,
        };
        let old_address = old_address.ok_or_else(out_of_reach)?;
        let scratch = Some(Liveness::scratch_for_function(program, old_address).ok_or_else(out_of_reach)?);
        let has_moved = program.function_at(old_address).is_some_and(|id| self.body_of[id.index()].is_some());
        let has_mark =
            has_moved || !program.arch.landing_mark(program.image.bytes_from(old_address)).is_empty();
        let transfer = if has_mark || program.arch.facts().entry_mark.is_empty() {
            Transfer::Jump
        } else {
            Transfer::UnmarkedJump
        };
        self.addresses.marks_entries = true;

        self.thunk_count += 1;
        let thunk = self.addresses.add_entry(island.hot.address);
        let label = island.label_next(false);
        island.entries.push((thunk, label));
        island.hot.items.push(Item {
            offset: island.hot.size() as u32,
            may_grow: true,
            ..Item::new(Origin::default(), Content::Transfer { transfer, target: *target, scratch })
        });
        cluster.thunks.insert(std::mem::replace(target, Target::Entry(thunk)), thunk);
        Ok(())
    }
}

/// The start of a cache line for a function that would cross one, or else that of a fetch group.
fn preferred_start(free: u64, size: u64, max_padding: u64) -> u64 {
    let (line, group) = (free.next_multiple_of(CACHE_LINE), free.next_multiple_of(16));
    let choices = Some(line).filter(|&line| group + size > line).into_iter().chain([group]);
    choices.filter(|_| size > 0).find(|start| start - free <= max_padding).unwrap_or(free)
}

pub fn out_of_reach(program: &Program, function: Option<FunctionId>) -> Error {
    let name = function.map(|id| program.name(id)).unwrap_or_default();
    Error::Declined(format!(
        "code would be out of reach once {} moves; try skipping it",
        String::from_utf8_lossy(&name)
    ))
}

pub fn too_large() -> Error {
    Error::Declined("the program spans 2 GiB or more, so new code above it would be out of reach".into())
}

/// Ends each cluster with an empty body for its thunks.
fn cluster(program: &Program, bodies: Vec<Body>) -> (Vec<Body>, Vec<Cluster>) {
    let facts = program.arch.facts();
    // The other half is for growth and thunks.
    let limit = if facts.has_thunks { facts.jump_reach / 2 } else { u64::MAX };
    let (mut all, mut clusters) = (Vec::with_capacity(bodies.len() + 1), Vec::new());
    let (mut start, mut size) = (0, 0);
    let mut bodies = bodies.into_iter().peekable();
    while let Some(body) = bodies.next() {
        size += body.hot.size() + body.cold.size();
        all.push(body);
        if bodies.peek().is_none_or(|next| size + next.hot.size() + next.cold.size() > limit) {
            all.push(Body {
                name: "__hotlink_thunks",
                alignment: facts.instruction_alignment,
                unwind: Unwind::frameless(program.frames),
                ..Body::default()
            });
            clusters.push(Cluster { bodies: start..all.len(), thunks: HashMap::default() });
            (start, size) = (all.len(), 0);
        }
    }
    (all, clusters)
}

/// Widens a body's items until they agree with each other. Returns whether any grew, and those that cannot reach.
fn widen(program: &Program, addresses: &Addresses, body: &mut Body) -> (bool, Vec<Failure>) {
    let (mut has_grown, unplaced) = (false, DataAddresses::default());
    loop {
        let (mut changes, mut failures) = (Vec::new(), Vec::new());
        for (part_index, part) in body.parts().enumerate() {
            for (index, item) in part.items.iter().enumerate().filter(|(_, item)| item.may_grow) {
                match addresses.encode(program, &unplaced, body, part, item).map(|bytes| bytes.len() as u32) {
                    Some(size) if size > item.size => changes.push((part_index, index, size)),
                    Some(_) => {}
                    None => failures.push((part_index, index)),
                }
            }
        }
        if changes.is_empty() {
            return (has_grown, failures);
        }
        has_grown = true;
        let parts = [&mut body.hot, &mut body.cold].into_iter().chain(&mut body.stubs);
        let mut changes = changes.into_iter().peekable();
        for (part_index, part) in parts.filter(|part| !part.items.is_empty()).enumerate() {
            while let Some((_, index, size)) = changes.next_if(|change| change.0 == part_index) {
                part.items[index].grow_to(program.arch, size);
            }
            part.pack(program.arch.facts());
        }
    }
}

impl Item {
    fn grow_to(&mut self, arch: &dyn Arch, size: u32) {
        self.size = size;
        self.may_grow = match self.content {
            Content::Transfer { transfer, scratch, .. } => {
                let farthest = arch.encode(transfer, Site { scratch, ..Site::at(0) }, 1 << 30);
                farthest.is_none_or(|bytes| bytes.len() > size as usize)
            }
            _ => false,
        };
    }
}

impl Part {
    /// Moves it to `address`, and returns its end.
    fn place(&mut self, facts: &Facts, address: u64) -> u64 {
        if std::mem::replace(&mut self.address, address) != address && !self.is_rigid {
            self.pack(facts);
        }
        self.range().end
    }

    /// Puts the items one after another.
    pub(super) fn pack(&mut self, facts: &Facts) {
        const PAGE: u64 = 0x1000;
        let mut end = self.address;
        self.is_rigid = true;
        for item in &mut self.items {
            match (item.content, &facts.hazard) {
                (Content::Align { to, most }, _) => {
                    self.is_rigid = false;
                    end = Some(end.next_multiple_of(to.into()))
                        .filter(|start| start - end <= most.into())
                        .unwrap_or(end);
                }
                (
                    Content::Linked { .. }
                    | Content::Borrowed { link: Some(_), .. }
                    | Content::Micro(_, Some(_)),
                    Some(hazard),
                ) => {
                    self.is_rigid = false;
                    if end % PAGE + u64::from(item.size) > hazard.start {
                        end += hazard.end.saturating_sub(end % PAGE);
                    }
                }
                _ => {}
            }
            item.offset = (end - self.address) as u32;
            end += u64::from(item.size);
        }
    }
}

impl Body {
    /// Gives each item its shortest size, as if everything lay next to it.
    pub fn start_sizes(&mut self, program: &Program) {
        let arch = program.arch;
        for part in [&mut self.hot, &mut self.cold].into_iter().chain(&mut self.stubs) {
            for item in &mut part.items {
                match item.content {
                    Content::Transfer { transfer, .. } => item.grow_to(
                        arch,
                        arch.encode(transfer, Site::at(0), 0).map_or(0, |bytes| bytes.len() as u32),
                    ),
                    Content::Linked { first, .. } => {
                        item.may_grow = self.links[first as usize].operand.is_short
                    }
                    Content::Micro(micro, _) => {
                        item.size = arch.assemble(micro, 0, 0).map_or(0, |bytes| bytes.len() as u32)
                    }
                    Content::EntryMark | Content::Capture { .. } => item.may_grow = true,
                    Content::Copy
                    | Content::Edited(_)
                    | Content::Borrowed { .. }
                    | Content::Literal(_)
                    | Content::Align { .. }
                    | Content::Snippet(_) => {}
                }
            }
            part.pack(arch.facts());
        }
    }
}
