//! Follows the jump tables that no relocation describes.
//!
//! AArch64 compilers make a table of distances between labels for every `switch`; the decoder reads such a
//! dispatch. A program can also write one as `&&label - &&base`. That shows as an object that has changed, and
//! some address of a label that the function takes must then be the base that makes all of its entries agree.
//! In a rewrite without relocations, any table may have been copied.

use std::ops::Range;

use foldhash::HashSet;

use super::compare::INSTRUCTIONS_DIFFER;
use super::copied_tables::CopiedTables;
use super::labels::Rebuilt;
use super::state::Walker;
use crate::verify::both::Both;
use crate::verify::claim::{Claim, PointerPair};
use crate::verify::isa::{Dispatch, History, Usage};
use crate::verify::mismatch::Mismatch;
use crate::verify::tables::EntryFormat;

impl Walker<'_, '_> {
    /// Deals with the addresses that the function takes, and pushes the targets of its tables.
    pub fn follow_tables(
        &mut self,
        copies: &CopiedTables,
        changed_objects: &[Range<u64>],
    ) -> Result<(), Mismatch> {
        let old = self.rewrite.images.old;
        self.walk.operands.pair_by_flow(self.rewrite, self.decoder, &self.walk.labels.cases)?;
        self.walk.labels.edges.sort_unstable();
        self.walk.labels.edges.dedup();
        let mut pointers = self.walk.operands.take_pointers();
        for rebuilt in std::mem::take(&mut self.walk.labels.rebuilt) {
            pointers.push(self.complete(rebuilt)?);
        }
        for pointer in pointers {
            // A new section may start at `_end`, which stays as it is, or at the end of a section that moves.
            let is_end = !pointer.value.differ() || self.rewrite.follows_section(pointer.value);
            if self.rewrite.is_added(pointer.value.new) && !is_end && !old.is_code(pointer.value.old) {
                self.walk.labels.copies.push(pointer);
            } else {
                self.rewrite.check_pointer(pointer, &mut self.found)?;
            }
            if self.walk.labels.keeps_edges {
                self.walk.labels.addresses.insert(pointer.site.old, pointer.value);
            }
        }
        if !self.walk.labels.jumps.is_empty() {
            self.follow_dispatches(copies)?;
            self.walk
                .labels
                .copies
                .clone()
                .into_iter()
                .try_for_each(|copy| self.follow_words(copies, copy))?;
            changed_objects.iter().for_each(|object| self.follow_object(object));
        }
        Ok(())
    }

    /// Finds the upper half that the old code added to. Spare entries of a table can make paths that do not exist,
    /// even from the lower half to itself. So where several lead there, the nearest one before it counts.
    fn complete(&mut self, Rebuilt { low, site, value }: Rebuilt) -> Result<PointerPair, Mismatch> {
        let (mut writers, mut seen, mut pending) = (Vec::new(), HashSet::default(), vec![low.address]);
        while let Some(address) = pending.pop() {
            for before in
                self.walk.labels.predecessors(address).into_iter().filter(|&before| seen.insert(before))
            {
                let insn = self.decoder.decode(self.rewrite.images.old, before);
                if insn.writes & low.reads != 0 { writers.push(insn) } else { pending.push(before) }
            }
        }
        writers.sort_by_key(|writer| low.address.wrapping_sub(writer.end()));
        let mut highs: Vec<_> = writers
            .iter()
            .map(|writer| writer.operand(Usage::High).or(writer.operand(Usage::Anchor)))
            .collect();
        highs.dedup();
        self.found.summary.undecided += usize::from(highs.len() > 1);
        let site = Both { old: low.address, new: site };
        let (high, low) = highs
            .first()
            .copied()
            .flatten()
            .zip(low.operand(Usage::Low))
            .ok_or(Mismatch::at(site, INSTRUCTIONS_DIFFER))?;
        Ok(PointerPair { value: Both { old: high.wrapping_add(low), new: value }, site })
    }

    fn follow_dispatches(&mut self, copies: &CopiedTables) -> Result<(), Mismatch> {
        let (labels, images) = (&self.walk.labels, self.rewrite.images);
        let predecessors = &|address| labels.predecessors(address);
        let history = History { images, predecessors, addresses: &labels.addresses, edits: &labels.edits };
        let mut found = Vec::new();
        for (jump, new) in &labels.jumps {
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
                candidates.iter().map(|dispatch| (dispatch, self.targets(copies, dispatch))).collect();
            // If none fits, the likeliest one is followed, which shows what is wrong with it.
            let likeliest = chosen.first().filter(|_| !has_one).cloned();
            chosen.retain(|(_, targets)| {
                !targets.is_empty() && targets.iter().all(|&at| self.seem_to_agree(at))
            });
            chosen.extend(likeliest.filter(|_| chosen.is_empty()));
            for (dispatch, targets) in chosen {
                self.walk.labels.followed.insert((dispatch.table, dispatch.parts[1]));
                self.walk.labels.dispatching.extend(dispatch.parts);
                self.walk.labels.bases.push(dispatch.base);
                if let Some(count) = copies.entries(dispatch.table.new, dispatch.entry_size().new) {
                    let next = dispatch.targets(self.rewrite.images, count).map(|at| at.old);
                    self.check_length(dispatch.table, count, dispatch.entry_size().old, next)?;
                }
                self.push_cases(targets, from)?;
            }
        }
        Ok(())
    }

    fn push_cases(&mut self, targets: Vec<Both<u64>>, from: Both<u64>) -> Result<(), Mismatch> {
        self.found.summary.references += targets.len();
        self.walk.labels.cases.extend(targets.iter().map(|at| at.old));
        targets.into_iter().try_for_each(|at| self.push(Claim::indirect(at, from), true))
    }

    /// A table ends where the next named or taken address is, or with an entry that leaves the function.
    fn targets(&self, copies: &CopiedTables, dispatch: &Dispatch) -> Vec<Both<u64>> {
        let (table, size) = (dispatch.table, dispatch.entry_size());
        let count = copies.entries(table.new, size.new);
        let count = count
            .unwrap_or_else(|| (self.survey.end_of_object(self.rewrite, table.old) - table.old) / size.old);
        let all = (0..count).map_while(|index| dispatch.targets(self.rewrite.images, index));
        let inner = all.take_while(|at| {
            at.old.is_multiple_of(4) && (self.is_own(at.old) || self.is_own(at.old.wrapping_sub(4)))
        });
        inner.filter(|at| self.is_own(at.old) && (at.differ() || !self.rewrite.keeps_old_code)).collect()
    }

    /// Follows a copied table that the same instructions read as they read the old one. A copy may be longer than
    /// the table, but an entry that still leads where it did needs no proof.
    fn follow_words(
        &mut self,
        copies: &CopiedTables,
        PointerPair { value: table, site }: PointerPair,
    ) -> Result<(), Mismatch> {
        let Both { old, new } = self.rewrite.images;
        if self.walk.labels.followed.iter().any(|&(known, _)| known == table) {
            return Ok(());
        }
        let read = |format: EntryFormat| {
            let entry = |index| {
                Some(Both {
                    old: format.target(old, table.old, index)?,
                    new: format.target(new, table.new, index)?,
                })
            };
            let mut entries: Vec<_> =
                (0..copies.entries(table.new, format.size()).unwrap_or(0)).map_while(entry).collect();
            // The next copy may need padding before it.
            entries.pop_if(|last| last.new == 0 || last.new == table.new);
            (entries.iter().filter(|at| self.is_own(at.old)).count(), format, entries)
        };
        let Some((1.., format, mut entries)) =
            EntryFormat::ALL.map(read).into_iter().max_by_key(|&(own, ..)| own)
        else {
            return Ok(());
        };
        self.walk.labels.followed.insert((table, site.old));
        let count = entries.len() as u64;
        self.check_length(table, count, format.size(), format.target(old, table.old, count))?;
        entries.retain(|at| at.differ() && old.is_code(at.old));
        self.push_cases(entries, site)
    }

    /// A copy of `count` entries is long enough if the old table ends there too, or if the index is checked against
    /// that number. `next` is where one more old entry would lead.
    fn check_length(
        &mut self,
        table: Both<u64>,
        count: u64,
        old_size: u64,
        next: Option<u64>,
    ) -> Result<(), Mismatch> {
        let has_more = table.old + (count + 1) * old_size
            <= self.survey.end_of_object(self.rewrite, table.old)
            && next.is_some_and(|target| self.is_own(target));
        match has_more && !self.has_guard(count) {
            // Any bytes after a table of small entries look like more of them.
            true if old_size < 4 => self.found.summary.undecided += 1,
            true => return Err(Mismatch::at(table, "the copy of a jump table is too short")),
            false => {}
        }
        Ok(())
    }

    /// Whether an instruction shortly before an indirect jump names `count`, or the last index. A compiler may leave
    /// an unused table right after a used one, and then only this tells them apart.
    fn has_guard(&self, count: u64) -> bool {
        const NEAREST: usize = 16;
        let labels = &self.walk.labels;
        let names_bound = |&address: &u64| {
            let number =
                self.decoder.text(self.rewrite.images.old, address).and_then(|text| text.last_number());
            number.is_some_and(|number| number == count || number.wrapping_add(1) == count)
        };
        labels.jumps.iter().any(|(jump, _)| {
            let mut near = vec![jump.address];
            for index in 0..NEAREST {
                near.extend(near.get(index).map(|&address| labels.predecessors(address)).unwrap_or_default());
            }
            near.iter().take(NEAREST).any(names_bound)
        })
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
                let entry = self.rewrite.images.map(|image| image.signed(site, 4).unwrap_or(0));
                let at = base.plus(entry);
                Claim::indirect(at, Both::same(site))
            };
            let claims: Vec<_> = object.clone().step_by(4).map(claim).collect();
            if claims.iter().all(|claim| self.is_own(claim.at.old) && self.seem_to_agree(claim.at))
                && self.try_out(&claims)
            {
                self.walk.labels.objects.push(object.start);
                self.walk.labels.bases.push(base);
                self.found.summary.references += claims.len();
                return;
            }
        }
    }

    /// A first look, which only chooses among readings of a table. The walk then checks the choice.
    fn seem_to_agree(&mut self, at: Both<u64>) -> bool {
        let (images, first) = (self.rewrite.images, self.decode(at));
        let Both { old, new } = self.skip(first);
        let (Some(old), Some(new)) = (old, new) else { return old.is_none() && new.is_none() };
        self.widened(&old, new).shape == old.shape
            || self.decoder.is_dispatch_edit((images.old, old.address), (images.new, new.address))
            || !self.is_own(old.address)
    }
}
