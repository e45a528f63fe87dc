//! Tables of distances between a function's own labels, which have no relocations.
//!
//! AArch64 compilers make them for every `switch`; the decoder reads such a dispatch. A program can also write
//! one as `&&label - &&base`. That shows as an object that has changed, and some address of a label that the
//! function takes must then be the base that makes all of its entries agree.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::Walker;
use crate::verify::isa::{Dispatch, History, Insn};
use crate::verify::{Both, Claim, Fault, Pointer};

#[derive(Clone, Default)]
pub struct Labels {
    /// Whether the function has an indirect jump. If not, nothing needs to be remembered.
    keeps_edges: bool,
    /// The old code's control flow, as pairs of an instruction and one that runs before it.
    edges: Vec<(u64, u64)>,
    /// Indirect jumps, each with its new address.
    jumps: Vec<(Insn, u64)>,
    addresses: HashMap<u64, Both<u64>>,
    edits: HashMap<u64, u64>,
    /// The pointers to copied tables.
    copies: Vec<Pointer>,
    /// The tables that have been followed, each with the old address of its addition.
    followed: HashSet<(Both<u64>, u64)>,
    /// The instructions of their dispatches.
    dispatching: HashSet<u64>,
    pub objects: Vec<u64>,
}

impl Labels {
    pub fn new(keeps_edges: bool) -> Self {
        Labels { keeps_edges, ..Labels::default() }
    }

    pub fn add_edge(&mut self, from: u64, to: u64) {
        if self.keeps_edges {
            self.edges.push((to, from));
        }
    }

    pub fn add_jump(&mut self, old: Insn, new: u64) {
        self.jumps.push((old, new));
    }

    pub fn add_edit(&mut self, at: Both<u64>) {
        self.edits.insert(at.old, at.new);
    }

    pub fn finish(&self) -> Result<(), Fault> {
        let tables: HashSet<_> = self.followed.iter().map(|&(table, _)| table).collect();
        let unused = self.copies.iter().filter(|copy| !tables.contains(&copy.value));
        let edits = self.edits.iter().filter(|(old, _)| !self.dispatching.contains(old));
        let faults = (unused.map(|copy| Fault::at(copy.site, "an address of data has changed")))
            .chain(edits.map(|(&old, &new)| Fault::at(Both { old, new }, "the instructions differ")));
        faults.min().map_or(Ok(()), Err)
    }
}

impl Walker<'_, '_> {
    /// Deals with the addresses that the function takes, and pushes the targets of its tables.
    pub(super) fn follow_tables(&mut self, changed_objects: &[Range<u64>]) -> Result<(), Fault> {
        let Both { old, new } = self.subject.images;
        for pointer in self.walk.references.take_pointers() {
            let is_new = new
                .section_at(pointer.value.new)
                .is_some_and(|section| old.section_named(section.name).is_none());
            // A new section may start at `_end`, which stays as it is, or at the end of a section that moves.
            let is_end = !pointer.value.differ() || self.subject.follows_section(pointer.value);
            if is_new && !is_end && !old.is_code(pointer.value.old) {
                self.walk.labels.copies.push(pointer);
            } else {
                self.subject.check_pointer(pointer, &mut self.found)?;
            }
            if self.walk.labels.keeps_edges {
                self.walk.labels.addresses.insert(pointer.site.old, pointer.value);
            }
        }
        if !self.walk.labels.jumps.is_empty() {
            self.follow_dispatches()?;
            changed_objects.iter().for_each(|object| self.follow_object(object));
        }
        Ok(())
    }

    fn is_own(&self, address: u64) -> bool {
        self.survey.group_at(self.subject, address) == self.walk.group
    }

    fn follow_dispatches(&mut self) -> Result<(), Fault> {
        let labels = &mut self.walk.labels;
        labels.edges.sort_unstable();
        labels.edges.dedup();
        let Labels { edges, addresses, edits, jumps, .. } = &*labels;
        let predecessors = |address| {
            let rest = &edges[edges.partition_point(|&(to, _)| to < address)..];
            rest.iter().take_while(|&&(to, _)| to == address).map(|&(_, from)| from).collect()
        };
        let history = History { images: self.subject.images, predecessors: &predecessors, addresses, edits };
        let mut found = Vec::new();
        for (jump, new) in jumps {
            let from = Both { old: jump.address, new: *new };
            found.extend(
                self.decoder.dispatches(&history, jump).into_iter().map(|candidates| (from, candidates)),
            );
        }
        for (from, mut candidates) in found {
            candidates.retain(|dispatch| dispatch.table.differ() || dispatch.is_compressed());
            let is_known = |dispatch: &Dispatch| {
                self.walk.labels.followed.contains(&(dispatch.table, dispatch.parts[1]))
            };
            let has_one = candidates.iter().any(is_known);
            candidates.retain(|dispatch| !is_known(dispatch));
            let mut chosen: Vec<_> =
                candidates.iter().map(|dispatch| (dispatch, self.targets(dispatch))).collect();
            // If none fits, the likeliest one is followed, which shows what is wrong with it.
            let likeliest = chosen.first().filter(|_| !has_one).cloned();
            chosen.retain(|(_, targets)| {
                !targets.is_empty() && targets.iter().all(|&at| self.seem_to_agree(at))
            });
            chosen.extend(likeliest.filter(|_| chosen.is_empty()));
            for (dispatch, targets) in chosen {
                self.walk.labels.followed.insert((dispatch.table, dispatch.parts[1]));
                self.walk.labels.dispatching.extend(dispatch.parts);
                self.found.summary.references += targets.len();
                targets
                    .into_iter()
                    .try_for_each(|at| self.push(Claim { at, is_indirect: true, from }, true))?;
            }
        }
        Ok(())
    }

    /// A table ends where the next named or taken address is, or with an entry that leaves the function.
    fn targets(&self, dispatch: &Dispatch) -> Vec<Both<u64>> {
        let (subject, table) = (self.subject, dispatch.table.old);
        let (taken, objects) = (&self.survey.taken, &subject.units.objects);
        let ends = [
            taken.get(taken.partition_point(|&(address, _)| address <= table)).map(|&(address, _)| address),
            objects.get(objects.partition_point(|object| object.start <= table)).map(|object| object.start),
            subject.images.old.section_at(table).map(|section| section.range.end),
        ];
        let count = (ends.into_iter().flatten().min().unwrap_or(table) - table) / dispatch.old_entry_size();
        let all = (0..count).map_while(|index| dispatch.targets(subject.images, index));
        let inner = all.take_while(|at| {
            at.old.is_multiple_of(4) && (self.is_own(at.old) || self.is_own(at.old.wrapping_sub(4)))
        });
        inner.filter(|at| self.is_own(at.old)).collect()
    }

    fn follow_object(&mut self, object: &Range<u64>) {
        // A compiler may reach several objects from the address of the first.
        let reach = object.start.saturating_sub(4096)..object.end + 4096;
        let labels = &self.walk.labels;
        if labels.objects.contains(&object.start)
            || !labels.addresses.values().any(|address| reach.contains(&address.old))
        {
            return;
        }
        let mut bases: Vec<_> =
            labels.addresses.values().copied().filter(|base| self.is_own(base.old)).collect();
        bases.sort_unstable();
        bases.dedup();
        for base in bases {
            let claim = |site| {
                let entry = self.subject.images.map(|image| image.signed(site, 4).unwrap_or(0));
                let at =
                    Both { old: base.old.wrapping_add(entry.old), new: base.new.wrapping_add(entry.new) };
                Claim { at, is_indirect: true, from: Both::same(site) }
            };
            let claims: Vec<_> = object.clone().step_by(4).map(claim).collect();
            if claims.iter().all(|claim| self.is_own(claim.at.old) && self.seem_to_agree(claim.at))
                && self.try_out(&claims)
            {
                self.walk.labels.objects.push(object.start);
                self.found.summary.references += claims.len();
                return;
            }
        }
    }

    /// A first look, which only chooses among readings of a table. The walk then checks the choice.
    fn seem_to_agree(&mut self, at: Both<u64>) -> bool {
        let (images, first) = (self.subject.images, self.decode(at));
        let Both { old, new } = self.skip(first);
        let (Some(old), Some(new)) = (old, new) else { return old.is_none() && new.is_none() };
        let widened =
            old.operands[0].and_then(|operand| self.decoder.widened(images.new, new.address, operand.usage));
        [Some(new), widened].iter().flatten().any(|new| new.shape == old.shape)
            || self.decoder.is_dispatch_edit((images.old, old.address), (images.new, new.address))
            || !self.is_own(old.address)
    }
}
