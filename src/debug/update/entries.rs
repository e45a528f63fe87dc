//! Makes the entries of a unit follow their code: addresses, scopes, locations and call sites.

use std::collections::BTreeSet;
use std::ops::Range;

use gimli::constants::*;

use super::calls::survives_calls;
use super::displaced;
use super::inlined::{Additions, Named, claim, join, lead_with};
use super::moves::Moves;
use crate::debug::entry::{Entry, Location, Value};
use crate::debug::read::callee::names_from_symbol;
use crate::debug::read::calls::{self, Call};
use crate::layout::{AddressMap, InlinedCopy, Role};

pub struct Updater<'m, 'f> {
    moves: &'m Moves<'m>,
    map: &'m AddressMap<'m>,
    additions: Additions<'m, 'f>,
    /// The calls whose copies have no entry yet.
    undescribed: BTreeSet<u64>,
}

impl<'m, 'f> Updater<'m, 'f> {
    /// Each inlined call in `code` gets an entry, even in a function that has none.
    pub fn new(moves: &'m Moves<'m>, additions: Additions<'m, 'f>, code: &[Range<u64>]) -> Self {
        let undescribed = moves.map.inlined_in(code).into_iter().map(InlinedCopy::site).collect();
        Updater { moves, map: &moves.map, additions, undescribed }
    }

    pub fn will_add_entries(&self) -> bool {
        !self.undescribed.is_empty()
    }

    /// The base address stays as it is, so a split unit and its skeleton go on agreeing on it.
    pub fn root(&self, root: &mut Entry, adopted: &[Range<u64>]) {
        let old = [root.ranges(), adopted].concat();
        if old.iter().any(|range| self.map.touches(range)) {
            let mut ranges = self.map.cover(&old, |_| true);
            ranges.extend(old.into_iter().filter(|range| range.start == 0));
            root.set(DW_AT_ranges, Value::Ranges(ranges));
        }
    }

    /// Returns a function's entry, and after it a second one if its old code can still run. With one entry for
    /// both, gdb would set each breakpoint in only one of them.
    pub fn function<'e>(&mut self, mut entry: Entry<'e>) -> (Entry<'e>, Option<Entry<'e>>)
    where
        'm: 'e,
    {
        let kept = entry.ranges().iter().any(|range| self.map.keeps(range)).then(|| twin(&entry));
        let mut copies = self.map.inlined_in(entry.ranges());
        let has_copies = !copies.is_empty();
        let as_it_is = |value: &[u8]| Some(value.to_vec());
        let calls =
            if has_copies { calls::of(&entry, self.additions.encoding, &as_it_is) } else { Vec::new() };
        let of_outer_functions = self.additions.call_sites.len();
        self.tree(&mut entry, &mut copies, &calls);
        if has_copies {
            // A callee's tail call is a call of this function now, and may have no entry.
            entry.attributes.iter_mut().for_each(|(name, _)| *name = of_tail_calls_only(*name));
            let sites = self.additions.call_sites.split_off(of_outer_functions);
            if entry.get(DW_AT_call_all_tail_calls).or(entry.get(DW_AT_GNU_all_tail_call_sites)).is_some() {
                entry.children.extend(sites);
            }
        }
        if kept.is_some() {
            entry.remove(DW_AT_sibling);
        }
        (entry, kept)
    }

    /// Returns whether the entry stays. `copies` are those of its function that no scope has claimed yet.
    fn tree<'e>(&mut self, entry: &mut Entry<'e>, copies: &mut Vec<&InlinedCopy>, calls: &[Call]) -> bool
    where
        'm: 'e,
    {
        let mut added = Vec::new();
        self.list_locations(entry);
        entry.children.retain_mut(|child| {
            // It would skip new siblings.
            child.remove(DW_AT_sibling);
            if child.tag != DW_TAG_subprogram {
                return self.tree(child, copies, calls);
            }
            let (moved, kept) = self.function(std::mem::replace(child, Entry::new(DW_TAG_null, Vec::new())));
            *child = moved;
            added.extend(kept);
            true
        });
        for copy in claim(entry.ranges(), copies) {
            self.undescribed.remove(&copy.site());
            added.extend(self.additions.subroutine(copy, calls));
        }
        entry.children.append(&mut added);
        self.attributes(entry)
    }

    /// A variable with one location for its whole scope needs a list, if that location may not hold in all new code.
    fn list_locations(&self, scope: &mut Entry) {
        let ranges: Vec<_> = scope.ranges().into();
        if ranges.iter().any(|range| self.map.alters(range)) {
            scope
                .children
                .iter_mut()
                .for_each(|child| list_location(child, &ranges, self.additions.encoding));
        }
    }

    /// Returns false for the site of a call that is gone.
    pub fn attributes(&self, entry: &mut Entry) -> bool {
        let (tag, map) = (entry.tag, self.map);
        let old_start = match entry.ranges() {
            [only] if map.touches(only) && entry.get(DW_AT_entry_pc).is_none() => Some(only.start),
            _ => None,
        };
        let (mut stays, is_moved) = (true, entry.ranges().iter().any(|range| map.touches(range)));
        entry.attributes.retain_mut(|(name, value)| {
            match value {
                Value::Ranges(ranges) if ranges.iter().any(|range| map.touches(range)) => {
                    *ranges = self.ranges(tag, ranges);
                }
                Value::Locations { list, .. } if list.iter().any(|location| map.touches(&location.range)) => {
                    *list = self.locations(list);
                }
                Value::Address(address) => {
                    let Some(new) = self.address(tag, *name, *address) else {
                        stays &= !matches!(tag, DW_TAG_call_site | DW_TAG_GNU_call_site);
                        return false;
                    };
                    *address = new;
                }
                // A number counts from the scope's old start.
                _ => return !(is_moved && *name == DW_AT_entry_pc),
            }
            true
        });
        // `DW_AT_low_pc` used to say where it is entered.
        let is_function = matches!(tag, DW_TAG_subprogram | DW_TAG_inlined_subroutine);
        if let Some(start) =
            old_start.filter(|_| is_function && entry.ranges().len() > 1).and_then(|old| map.start(old))
        {
            entry.set(DW_AT_entry_pc, Value::Address(start));
        }
        stays
    }

    fn address(&self, tag: DwTag, name: DwAt, address: u64) -> Option<u64> {
        let in_transfer = |byte| Some(self.map.transfer(byte)?.at(address));
        match (name, tag) {
            _ if !AddressMap::is_live(address) => Some(address),
            (DW_AT_call_return_pc, _) | (DW_AT_low_pc, DW_TAG_GNU_call_site) => in_transfer(address - 1),
            (DW_AT_call_pc, _) => in_transfer(address),
            (DW_AT_low_pc | DW_AT_entry_pc, _) => self.map.start(address),
            _ => Some(self.map.pointer(address)),
        }
    }

    fn ranges(&self, tag: DwTag, old: &[Range<u64>]) -> Vec<Range<u64>> {
        let is_wanted = |role| role != Role::Kept && (role != Role::Stub || tag == DW_TAG_subprogram);
        let mut ranges = self.map.cover(old, is_wanted);
        if let Some(entry) = self.map.start(old[0].start).filter(|_| tag != DW_TAG_lexical_block) {
            lead_with(entry, &mut ranges);
        }
        ranges
    }

    fn locations<'e>(&self, old: &[Location<'e>]) -> Vec<Location<'e>> {
        let mut new = Vec::new();
        for location in old {
            let Range { start, end } = location.range;
            // An empty range at a function's entry gives the value that a parameter came with.
            if start == end {
                new.extend(
                    self.map.start(start).map(|start| Location { range: start..start, ..location.clone() }),
                );
            }
            self.map.for_each_piece(&location.range, |piece| {
                let holds = match piece.role {
                    Role::Kept | Role::Stub => false,
                    // clang lets a location run to the end of the call that overwrites it.
                    Role::Inlined => {
                        end > piece.old.end
                            || start == piece.old.start
                            || survives_calls(
                                &location.expression,
                                self.additions.encoding,
                                self.moves.program,
                            )
                    }
                    _ => true,
                };
                let is_own = matches!(piece.role, Role::Unmoved | Role::Moved);
                let ends = [piece.old.start == start, piece.old.end == end];
                let views = [0, 1].map(|side| location.views[side] * u64::from(is_own && ends[side]));
                let (facts, encoding) = (self.moves.program.arch.facts(), self.additions.encoding);
                self.map.for_each_alteration(piece.new.clone(), |range, alteration| {
                    let expression =
                        displaced::follow(facts, &location.expression, encoding, &alteration.own);
                    let views = if range == piece.new { views } else { [0, 0] };
                    let at = |expression| Location { range, views, expression, ..*location };
                    new.extend(expression.filter(|_| holds).map(at));
                });
            });
        }
        join(&mut new);
        new
    }

    /// Returns the entries that go at the end of the unit, and the names of all new ones.
    pub fn finish(mut self) -> (Vec<Entry<'m>>, Vec<Named>) {
        let (program, mut functions) = (self.moves.program, Vec::new());
        while let Some(site) = self.undescribed.pop_first() {
            let Some(id) = program.function_at(site) else { continue };
            let mut entry = Entry::new(DW_TAG_subprogram, names_from_symbol(program, id));
            entry.id = Some(self.additions.name(entry.tag, &entry.attributes));
            let mut ranges = program.function(id).fragments.clone();
            lead_with(program.function(id).address(), &mut ranges);
            entry.set(DW_AT_ranges, Value::Ranges(ranges));
            let (moved, kept) = self.function(entry);
            functions.extend([moved].into_iter().chain(kept));
        }
        functions.append(&mut self.additions.entries);
        (functions, self.additions.named)
    }
}

/// An entry without code of its own, such as a pack of parameters, passes its scope on.
fn list_location(entry: &mut Entry, scope: &[Range<u64>], encoding: gimli::Encoding) {
    match (entry.tag, entry.get(DW_AT_location)) {
        (DW_TAG_subprogram | DW_TAG_call_site | DW_TAG_GNU_call_site, _) => {}
        (_, Some(Value::Expression(expression))) if displaced::may_be_displaced(expression, encoding) => {
            let over = |range: &Range<u64>| Location {
                range: range.clone(),
                expression: expression.clone(),
                ..Location::default()
            };
            entry.set(
                DW_AT_location,
                Value::Locations { list: scope.iter().map(over).collect(), has_views: false },
            );
        }
        _ if entry.ranges().is_empty() => {
            entry.children.iter_mut().for_each(|child| list_location(child, scope, encoding))
        }
        _ => {}
    }
}

fn of_tail_calls_only(name: DwAt) -> DwAt {
    match name {
        DW_AT_call_all_calls | DW_AT_call_all_source_calls => DW_AT_call_all_tail_calls,
        DW_AT_GNU_all_call_sites | DW_AT_GNU_all_source_call_sites => DW_AT_GNU_all_tail_call_sites,
        other => other,
    }
}

/// A copy that nothing refers to. The functions that are nested in it get their own.
fn twin<'e>(entry: &Entry<'e>) -> Entry<'e> {
    let children =
        entry.children.iter().filter(|child| child.tag != DW_TAG_subprogram || child.ranges().is_empty());
    let mut twin =
        Entry { children: children.map(twin).collect(), ..Entry::new(entry.tag, entry.attributes.clone()) };
    twin.remove(DW_AT_sibling);
    twin
}
