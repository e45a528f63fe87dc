//! Assigns addresses: places the bodies and widens their items, in rounds, until the two agree.
//!
//! Where widening is not enough, a call gets a thunk. Other faults are setbacks, after which the rounds start again: a
//! function gets its stub back, keeps its old code, keeps its parts together, or is withdrawn and stays where it is. No
//! setback is ever undone, so this ends, and no single function can make it fail.

use std::ops::Range;

use foldhash::HashSet;
use rayon::prelude::*;

use super::clearing::{self, Clearing};
use super::finished::Layout;
use super::ground::Ground;
use super::place::{self, Ends, Placer};
use super::reclaim::{self, Reclaimer};
use super::relax::{self, ItemId, Outcome, Watch};
use super::thunks::Thunks;
use super::{Addresses, Body, Content, Fate, Part, Target, home, startup};
use crate::base::Reason;
use crate::elf::{HUGE_PAGE, Plan, ROOM_MARK_SIZE};
use crate::program::{FunctionId, Program};
use crate::runtime::Startup;
use crate::{Error, Options, Result};

/// In rising order of cost.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Setback {
    KeepPartsTogether,
    KeepOldCode,
    Withdraw,
}

/// A layout in the making.
struct Draft<'p> {
    program: &'p Program<'p>,
    bodies: Vec<Body>,
    addresses: Addresses,
    placer: Placer,
    reclaimer: Option<Reclaimer<'p>>,
    /// The functions that move only to make way for others.
    bystanders: HashSet<FunctionId>,
    withdrawn: Vec<(FunctionId, Reason)>,
}

pub fn too_large() -> Error {
    Error::Declined("the program spans 2 GiB or more, so new code above it would be out of reach".into())
}

impl Layout {
    /// `bodies` are in the order that their hot parts should have.
    pub fn new(
        program: &Program,
        plan: &Plan,
        options: &Options,
        mut bodies: Vec<Body>,
        startup: Option<Startup>,
    ) -> Result<Layout> {
        let mut addresses = Addresses::new(program);
        let Startup { hooks, snippets, claims_huge_pages: has_huge_pages } = startup.unwrap_or_default();
        addresses.snippets = snippets;
        let add_body = |(hook, code): (_, Vec<_>)| {
            let entry = addresses.add_entry(0);
            bodies.push(startup::body(program, &hook, &code, entry));
            (hook, entry)
        };
        let startup = hooks.into_iter().map(add_body).collect();
        let ground = Ground::new(program, plan, options, &bodies, has_huge_pages);
        let mut draft = Draft::new(program, options, ground, bodies, addresses);
        let (mut ends, thunk_count) = draft.settle()?;
        if has_huge_pages {
            draft.claim_huge_pages(&mut ends);
        }

        let Draft { mut bodies, addresses, withdrawn, .. } = draft;
        bodies.retain(|body| !body.hot.items.is_empty());
        bodies.sort_by_cached_key(|body| body.hot.address);
        place_copied_tables(&mut bodies);
        let mut body_of = vec![None; program.functions.len()];
        for (index, id) in (0..).zip(&bodies).filter_map(|(index, body)| Some((index, body.function?))) {
            body_of[id.index()] = Some(index);
        }
        let (range, overflow) = new_code(program, plan, ends);
        let reclaimed = reclaim::reclaimed_bytes(program, &bodies);
        Ok(Layout { bodies, addresses, range, overflow, reclaimed, withdrawn, thunk_count, startup, body_of })
    }
}

/// The extents of the two sections of new code. The first is never empty, because it marks the file as rewritten.
fn new_code(program: &Program, plan: &Plan, ends: Ends) -> (Range<u64>, Range<u64>) {
    let segment = plan.code_address;
    match &program.image.room {
        Some(room) => {
            let used = ends.room.unwrap_or(room.range.start) + ROOM_MARK_SIZE;
            let end = if room.is_measured { room.range.end } else { used.min(room.range.end) };
            (room.range.start..end, segment..ends.segment.unwrap_or(segment))
        }
        None => (segment..ends.segment.unwrap_or(segment + ROOM_MARK_SIZE), 0..0),
    }
}

fn place_copied_tables(bodies: &mut [Body]) {
    let mut end = 0;
    for table in bodies.iter_mut().flat_map(|body| &mut body.tables).filter(|table| table.is_copied) {
        table.address = end;
        end += table.size();
    }
}

impl<'p> Draft<'p> {
    fn new(
        program: &'p Program<'p>,
        options: &Options,
        ground: Ground,
        mut bodies: Vec<Body>,
        addresses: Addresses,
    ) -> Self {
        let may_have_script = program.image.room.is_none();
        let reclaimer = ground.reclaims.then(|| Reclaimer::new(program, may_have_script));
        let clear = |reclaimer| {
            clearing::clear(program, options, reclaimer, &bodies, ground.hot_floor, ground.saves_space)
        };
        let Clearing { stretches, bystanders: aside, suffices } =
            reclaimer.as_ref().map(clear).unwrap_or_default();

        let bystanders: HashSet<_> = aside.iter().filter_map(|body| body.function).collect();
        let lukewarm = if ground.saves_space && !suffices { place::lukewarm(&bodies) } else { Vec::new() };
        let outside_row = bystanders.iter().copied().chain(lukewarm).collect();
        bodies.extend(aside);
        let placer = Placer { ground, clearing: stretches, outside_row, undivided: HashSet::default() };
        Draft { program, bodies, addresses, placer, reclaimer, bystanders, withdrawn: Vec::new() }
    }

    /// Returns where the new code ends, and how many thunks it has.
    fn settle(&mut self) -> Result<(Ends, usize)> {
        loop {
            self.withdraw_dependents();
            self.reclaimer.iter_mut().for_each(|reclaimer| reclaimer.take_stubs(&mut self.bodies));
            let mut thunks = Thunks::new(self.program, &mut self.bodies, &self.addresses);
            let (ends, setbacks) = self.relax(&mut thunks);
            let are_reached = (self.reclaimer.as_mut())
                .is_none_or(|reclaimer| reclaimer.confirm_reach(&self.bodies, &self.addresses));
            if are_reached && setbacks.is_empty() {
                return Ok((ends, thunks.count()));
            }

            self.reclaimer.iter_mut().for_each(|reclaimer| reclaimer.return_stubs(&mut self.bodies));
            let mut leaving = HashSet::default();
            for (index, setback) in setbacks {
                // Code that hotlink makes up has nowhere to stay.
                let id = self.bodies[index].function.ok_or_else(too_large)?;
                if self.suffer(id, index, setback) == Setback::Withdraw {
                    leaving.insert(id);
                }
            }
            thunks.remove(&mut self.bodies, &mut self.addresses);
            self.bodies.retain(|body| body.function.is_none_or(|id| !leaving.contains(&id)));
        }
    }

    /// A function that stays has no side entries, so those that would call them stay too.
    fn withdraw_dependents(&mut self) {
        loop {
            let offering = self.bodies.iter().filter(|body| !body.side_entries.is_empty());
            let offering: HashSet<_> = offering.filter_map(|body| body.function).collect();
            let is_stranded = |body: &Body| body.relies_on.iter().any(|callee| !offering.contains(callee));
            let Some(index) = self.bodies.iter().position(is_stranded) else { return };
            self.bodies[index].function.inspect(|&id| _ = self.suffer(id, index, Setback::Withdraw));
            self.bodies.remove(index);
        }
    }

    /// Places and widens until nothing grows. Returns the setbacks that are left then, each with its body's index.
    fn relax(&mut self, thunks: &mut Thunks) -> (Ends, Vec<(usize, Setback)>) {
        let (program, ground) = (self.program, &self.placer.ground);
        let free = if ground.uses_old_text { home::free_bytes(program, &self.bodies) } else { Vec::new() };
        let span = ground.span.clone();
        let mut watches: Vec<_> =
            self.bodies.par_iter().map(|body| Watch::new(program.arch, body, &span)).collect();
        let mut round = 0;
        loop {
            let ends = self.placer.place(
                program.arch.facts(),
                &free,
                &mut self.bodies,
                thunks.clusters(),
                &mut self.addresses,
            );
            let (addresses, margin) = (&self.addresses, relax::margin_in(round));
            let widen =
                |(body, watch): (&mut Body, &mut Watch)| watch.widen(program, addresses, body, margin);
            let outcomes: Vec<Outcome> = self.bodies.par_iter_mut().zip(&mut watches).map(widen).collect();

            let mut has_changed = self.mark_entries_for_far_stubs();
            let (mut setbacks, mut islands) = (Vec::new(), HashSet::default());
            for (index, outcome) in outcomes.into_iter().enumerate() {
                has_changed |= outcome.has_grown;
                let mut worst = outcome.fails_within.then_some(Setback::Withdraw);
                worst =
                    worst.max(self.bodies[index].stubs.iter().any(overflows).then_some(Setback::KeepOldCode));
                for item in outcome.failures {
                    match self.repair(thunks, index, item) {
                        Ok(island) => _ = islands.insert(island),
                        Err(setback) => worst = worst.max(Some(setback)),
                    }
                }
                setbacks.extend(worst.map(|setback| (index, setback)));
            }
            if !has_changed && islands.is_empty() {
                return (ends, setbacks);
            }
            for island in islands {
                watches[island] = Watch::new(program.arch, &self.bodies[island], &span);
            }
            round += 1;
        }
    }

    /// Sends an item that does not reach through a thunk, and returns the index of the body that holds the thunk.
    fn repair(&mut self, thunks: &mut Thunks, index: usize, item: ItemId) -> Result<usize, Setback> {
        let target = match self.bodies[index].item(item).content {
            _ if item.part > 1 => return Err(Setback::KeepOldCode),
            Content::Transfer { target: Target::Label(_), .. } => return Err(Setback::KeepPartsTogether),
            Content::Transfer { target, .. } => target,
            _ => return Err(Setback::Withdraw),
        };
        let thunk = thunks.for_target(self.program, &mut self.bodies, &mut self.addresses, index, target);
        let (thunk, island) = thunk.ok_or(Setback::Withdraw)?;
        if let Content::Transfer { target, .. } =
            &mut self.bodies[index].part_mut(item.part).items[item.index as usize].content
        {
            *target = Target::Entry(thunk);
        }
        Ok(island)
    }

    /// A stub that does not reach with one instruction jumps indirectly. Returns whether that is news.
    fn mark_entries_for_far_stubs(&mut self) -> bool {
        let facts = self.program.arch.facts();
        let is_indirect =
            |stub: &Part| stub.items.last().is_some_and(|jump| jump.size as usize > facts.nops[0].len());
        let is_news = !self.addresses.marks_entries
            && !facts.entry_mark.is_empty()
            && self.bodies.iter().flat_map(|body| &body.stubs).any(is_indirect);
        self.addresses.marks_entries |= is_news;
        is_news
    }

    /// Applies a setback, or a worse one if it would not help. Returns the one that was applied.
    fn suffer(&mut self, id: FunctionId, index: usize, setback: Setback) -> Setback {
        let (body, is_bystander) = (&mut self.bodies[index], self.bystanders.contains(&id));
        // The old code would go on using such a table with its own base.
        let shares_table =
            body.tables.iter().any(|table| !table.is_copied && matches!(table.base, Target::Label(_)));
        match setback {
            Setback::KeepPartsTogether if self.placer.undivided.insert(id) => setback,
            Setback::KeepOldCode if !is_bystander && !shares_table => {
                (body.fate, body.stubs) = (Fate::Kept, Vec::new());
                setback
            }
            _ => {
                for entry in &self.program.function(id).entries {
                    self.addresses.entries[entry.id.0 as usize] = entry.address;
                }
                self.withdrawn.extend((!is_bystander).then_some((id, Reason::NoScratchRegister)));
                Setback::Withdraw
            }
        }
    }

    /// Notes the huge pages that hold the row, and extends the new code to the end of the last one.
    fn claim_huge_pages(&mut self, ends: &mut Ends) {
        let Ground { room, segment, hot_floor, .. } = &self.placer.ground;
        let row = self.bodies.iter().filter(|body| body.function.is_some() && self.placer.is_in_row(body));
        // The pages must lie in one segment.
        let limit = if hot_floor < segment { room.end / HUGE_PAGE * HUGE_PAGE } else { u64::MAX };
        let parts = row.map(|body| body.hot.range()).filter(|part| part.end <= limit);
        let Some(hot) = parts.reduce(|all, part| all.start.min(part.start)..all.end.max(part.end)) else {
            return;
        };
        let pages = hot.start / HUGE_PAGE * HUGE_PAGE..hot.end.next_multiple_of(HUGE_PAGE);
        if hot_floor >= segment {
            ends.segment = ends.segment.max(Some(pages.end));
        } else if self.program.image.room.as_ref().is_some_and(|room| pages.end > room.range.start) {
            ends.room = ends.room.max(Some(pages.end));
        }
        self.addresses.hot_pages = pages;
    }
}

fn overflows(stub: &Part) -> bool {
    stub.home.as_ref().is_some_and(|home| stub.range().end > home.end)
}
