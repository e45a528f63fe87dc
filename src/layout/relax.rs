//! Gives every item its size.
//!
//! Items start at their shortest, and those that do not reach are widened. Nothing ever shrinks, so the rounds end. A
//! branch within a part depends only on that part, and is looked at again only when the part has changed. Of the other
//! items, only those are watched that could be too short for some distance in this image.

use std::ops::Range;

use super::{Addresses, Body, Content, DataAddresses, Item, Part, Target};
use crate::arch::{Arch, Facts, Site};
use crate::program::Program;

/// Widening one branch can push the next out of reach, and so on. From this round on, those that nearly fail are
/// widened too, by a margin that doubles, so that no such chain takes a round for each link.
const PATIENT_ROUNDS: u32 = 8;

/// Two parts are taken to be at least this far apart.
const APART: u64 = 1 << 13;

/// No item needs to reach further.
pub(super) const ANYWHERE: u64 = 1 << 30;

/// An item of a body: its part, numbered as by [`Body::part`], and its index there.
#[derive(Clone, Copy)]
pub(super) struct ItemId {
    pub part: u32,
    pub index: u32,
}

/// What relaxation still has to look at in one body.
pub(super) struct Watch {
    /// The items that name something outside their part.
    outward: Vec<ItemId>,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub has_grown: bool,
    /// The items that no form would serve.
    pub failures: Vec<ItemId>,
    /// Whether that goes for a branch within a part.
    pub fails_within: bool,
}

/// `target`, as it would be if it lay `margin` bytes further from `site`.
pub(super) fn further(site: u64, target: u64, margin: u64) -> u64 {
    if target >= site { target.wrapping_add(margin) } else { target.wrapping_sub(margin) }
}

pub(super) fn margin_in(round: u32) -> u64 {
    round.checked_sub(PATIENT_ROUNDS).map_or(0, |late| 4 << late.min(24))
}

impl Watch {
    /// All code of the image lies in `span`.
    pub fn new(arch: &dyn Arch, body: &Body, span: &Range<u64>) -> Watch {
        let (mut outward, longest) = (Vec::new(), (span.end - span.start).min(ANYWHERE));
        for part in 0..2 + body.stubs.len() as u32 {
            let is_watched = |item: &Item| match item.fixed_target() {
                Some(target) if !span.contains(&target) => true,
                _ => {
                    item.may_grow && body.target_within(part, item).is_none() && !item.reaches(arch, longest)
                }
            };
            let watched = (0..).zip(&body.part(part).items).filter(|(_, item)| is_watched(item));
            outward.extend(watched.map(|(index, _)| ItemId { part, index }));
        }
        Watch { outward }
    }

    /// Widens what does not reach at the body's present addresses.
    pub fn widen(
        &mut self,
        program: &Program,
        addresses: &Addresses,
        body: &mut Body,
        margin: u64,
    ) -> Outcome {
        let (arch, mut outcome, mut changes) = (program.arch, Outcome::default(), Vec::new());
        for &id in &self.outward {
            match size_needed(program, addresses, body, id, margin) {
                Some(size) if size > body.item(id).size => changes.push((id, size)),
                Some(_) => {}
                None => outcome.failures.push(id),
            }
        }
        for changes in changes.chunk_by(|a, b| a.0.part == b.0.part) {
            let number = changes[0].0.part;
            let part = body.part_mut(number);
            changes.iter().for_each(|&(id, size)| part.items[id.index as usize].grow_to(arch, size));
            part.pack(arch.facts());
            outcome.has_grown = true;
        }
        self.outward.retain(|&id| body.item(id).may_grow || body.item(id).fixed_target().is_some());

        for number in 0..2 {
            if body.part(number).reaches_within.is_none() {
                outcome.has_grown |= body.widen_within(arch, number);
            }
            outcome.fails_within |= body.part(number).reaches_within == Some(false);
        }
        outcome
    }
}

/// `None` if no form reaches. The margin is a wish, so it causes no failure.
fn size_needed(
    program: &Program,
    addresses: &Addresses,
    body: &Body,
    id: ItemId,
    margin: u64,
) -> Option<u32> {
    let (part, item, unplaced) = (body.part(id.part), body.item(id), DataAddresses::default());
    let size = addresses.encode(program, &unplaced, body, part, item)?.len() as u32;
    let with_margin = || match item.content {
        Content::Transfer { target, .. } if margin > 0 => {
            let site = part.address_of(item);
            item.size_for(
                program.arch,
                site,
                further(site, addresses.resolve(&unplaced, body, target)?, margin),
            )
        }
        _ => None,
    };
    Some(with_margin().unwrap_or(size))
}

impl Item {
    /// The size of a transfer at `address` that reaches `target`, and is no shorter than now.
    pub(super) fn size_for(&self, arch: &dyn Arch, address: u64, target: u64) -> Option<u32> {
        let Content::Transfer { transfer, scratch, .. } = self.content else { return None };
        Some(arch.encode(transfer, Site { address, min_size: self.size as usize, scratch }, target)?.len()
            as u32)
    }

    fn fixed_target(&self) -> Option<u64> {
        let Content::Transfer { target: Target::Fixed(address), .. } = self.content else { return None };
        Some(address)
    }

    /// Whether it is a transfer that spans a distance as it is.
    fn reaches(&self, arch: &dyn Arch, distance: u64) -> bool {
        self.size_for(arch, 0, distance.next_multiple_of(4)) == Some(self.size)
    }

    fn grow_to(&mut self, arch: &dyn Arch, size: u32) {
        self.size = size;
        self.may_grow = matches!(self.content, Content::Transfer { .. }) && !self.reaches(arch, ANYWHERE);
    }
}

impl Part {
    /// Moves it to `address`, and returns its end.
    pub(super) fn place(&mut self, facts: &Facts, address: u64) -> u64 {
        if std::mem::replace(&mut self.address, address) != address && !self.is_rigid {
            self.pack(facts);
        }
        self.range().end
    }

    /// Puts the items one after another.
    pub(super) fn pack(&mut self, facts: &Facts) {
        const PAGE: u64 = 0x1000;
        let mut end = self.address;
        (self.is_rigid, self.reaches_within) = (true, None);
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
                    | Content::Recoded { link: Some(_), .. }
                    | Content::Micro(_, Some(_))
                    | Content::Counted(..),
                    Some(hazard),
                ) => {
                    self.is_rigid = false;
                    let size = Some(item.counter_size()).filter(|&size| size > 0).unwrap_or(item.size);
                    if end % PAGE + u64::from(size) > hazard.start {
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
    /// The hot part is number 0 and the cold part number 1. The stubs follow.
    pub(super) fn part(&self, number: u32) -> &Part {
        match number {
            0 => &self.hot,
            1 => &self.cold,
            stub => &self.stubs[stub as usize - 2],
        }
    }

    pub(super) fn part_mut(&mut self, number: u32) -> &mut Part {
        match number {
            0 => &mut self.hot,
            1 => &mut self.cold,
            stub => &mut self.stubs[stub as usize - 2],
        }
    }

    pub(super) fn item(&self, id: ItemId) -> &Item {
        &self.part(id.part).items[id.index as usize]
    }

    /// The index of the item that a transfer leads to, if that is in the same part.
    fn target_within(&self, part: u32, item: &Item) -> Option<u32> {
        let Content::Transfer { target: Target::Label(label), .. } = item.content else { return None };
        let position = self.positions[label.0 as usize];
        (u32::from(position.is_cold) == part).then_some(position.item)
    }

    /// Widens the branches within a part until they agree. Returns whether any grew.
    fn widen_within(&mut self, arch: &dyn Arch, number: u32) -> bool {
        let growable = (0..).zip(&self.part(number).items).filter(|(_, item)| item.may_grow);
        let mut branches: Vec<(usize, usize)> = growable
            .filter_map(|(index, item)| Some((index, self.target_within(number, item)? as usize)))
            .collect();
        let (part, mut round) = (self.part_mut(number), 0);
        loop {
            let size = |part: &Part, (from, to): (usize, usize), margin| {
                let (site, target) = (part.address_of(&part.items[from]), part.address_of(&part.items[to]));
                part.items[from].size_for(arch, site, further(site, target, margin))
            };
            let (mut has_grown, mut all_reach, margin) = (false, true, margin_in(round));
            for &branch in &branches {
                let wished = (margin > 0).then(|| size(part, branch, margin)).flatten();
                match wished.or_else(|| size(part, branch, 0)) {
                    Some(size) if size > part.items[branch.0].size => {
                        part.items[branch.0].grow_to(arch, size);
                        has_grown = true;
                    }
                    Some(_) => {}
                    None => all_reach = false,
                }
            }
            if !has_grown {
                part.reaches_within = Some(all_reach);
                return round > 0;
            }
            branches.retain(|&(from, _)| part.items[from].may_grow);
            part.pack(arch.facts());
            round += 1;
        }
    }

    /// Gives each item the least size that it can have, wherever the parts go.
    pub fn start_sizes(&mut self, program: &Program) {
        let arch = program.arch;
        for number in 0..2 + self.stubs.len() as u32 {
            for index in 0..self.part(number).items.len() {
                let mut item = self.part(number).items[index];
                self.start_size(arch, number, &mut item);
                self.part_mut(number).items[index] = item;
            }
            self.part_mut(number).pack(arch.facts());
        }
        (0..2).for_each(|number| _ = self.widen_within(arch, number));
    }

    fn start_size(&self, arch: &dyn Arch, part: u32, item: &mut Item) {
        // Even a long operand cannot follow an address that lies far outside the image.
        let is_remote = |link: u32| {
            let operand = self.links[link as usize].operand;
            operand.target.abs_diff(operand.insn) > ANYWHERE
        };
        match item.content {
            Content::Transfer { target, .. } => {
                // A hot part may well end up beside the function that it jumps to.
                let may_be_near = self.target_within(part, item).is_some()
                    || (part == 0 && !matches!(target, Target::Label(_)))
                    || part > 1;
                let apart = (!may_be_near).then(|| item.size_for(arch, 0, APART)).flatten();
                item.grow_to(arch, apart.or_else(|| item.size_for(arch, 0, 0)).unwrap_or(0));
            }
            Content::Linked { first, count } => {
                item.may_grow = self.links[first as usize].operand.is_short
                    || (first..first + u32::from(count)).any(is_remote);
            }
            Content::Borrowed { link, .. } | Content::Recoded { link, .. } => {
                item.may_grow = link.is_some_and(is_remote)
            }
            Content::Micro(micro, _) => {
                item.size = arch.assemble(micro, 0, 0).map_or(0, |bytes| bytes.len() as u32)
            }
            Content::EntryMark | Content::Capture { .. } => item.may_grow = true,
            Content::Copy
            | Content::Edited(_)
            | Content::Literal(_)
            | Content::Align { .. }
            | Content::Counted(..)
            | Content::Snippet(_) => {}
        }
    }
}
