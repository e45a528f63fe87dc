//! Who calls each function of the old code, and which functions the program knows by address.

use std::sync::OnceLock;

use foldhash::{HashMap, HashSet};

use super::data::DataUses;
use super::isa::{self, Stored};
use super::rewrite::Rewrite;
use super::survey::{DirectCall, Survey};

pub struct Callers<'a> {
    rewrite: &'a Rewrite<'a>,
    survey: &'a Survey,
    data: &'a DataUses,
    /// The addresses of code that an instruction computes, or loads from the GOT.
    pub computed: HashSet<u64>,
    /// By group. Most rewrites never ask.
    incoming: OnceLock<HashMap<usize, Incoming>>,
}

#[derive(Clone, Default)]
pub struct Incoming {
    pub calls: Vec<DirectCall>,
    /// The groups that jump to it, and so pass their own callers on.
    jumpers: Vec<usize>,
    /// Whether it may also be called through a pointer.
    pub is_open: bool,
}

impl<'a> Callers<'a> {
    pub fn new(rewrite: &'a Rewrite<'a>, survey: &'a Survey, data: &'a DataUses) -> Self {
        let image = rewrite.images.old;
        let taken = || survey.taken.iter().map(|&(address, _)| address);
        let got = image.section_named(b".got").map_or(0..0, |section| section.range.clone());
        let slots = taken().filter(|slot| got.contains(slot)).chain(survey.loaded_slots.iter().copied());
        let in_slots = slots.flat_map(|slot| data.words_in(slot..slot + 1)).map(|word| word.value.old);
        let relocated = image.relocations_in(0..u64::MAX).iter().filter(|relocation| {
            relocation.names_code && isa::stored_by(image.machine(), relocation.kind) == Stored::SlotAddress
        });
        let all = taken().chain(in_slots).chain(relocated.map(|relocation| relocation.target));
        let computed = all.filter(|&address| image.is_code(address)).collect();
        Callers { rewrite, survey, data, computed, incoming: OnceLock::new() }
    }

    pub fn group_at(&self, address: u64) -> usize {
        self.survey.group_at(self.rewrite, address)
    }

    /// The calls that a return from `group` may go back to.
    pub fn of(&self, group: usize) -> Incoming {
        let incoming = self.incoming.get_or_init(|| self.index());
        let (mut all, mut seen, mut pending) = (Incoming::default(), HashSet::default(), vec![group]);
        while let Some(group) = pending.pop() {
            match incoming.get(&group) {
                _ if !seen.insert(group) => {}
                Some(Incoming { calls, jumpers, is_open }) => {
                    all.calls.extend(calls);
                    all.is_open |= is_open;
                    pending.extend(jumpers);
                }
                None => {}
            }
        }
        all
    }

    fn index(&self) -> HashMap<usize, Incoming> {
        let mut all = HashMap::<usize, Incoming>::default();
        for &call in &self.survey.calls {
            all.entry(self.group_at(call.target)).or_default().calls.push(call);
        }
        for &(target, tile) in &self.survey.exits {
            all.entry(self.group_at(target)).or_default().jumpers.push(self.survey.group_of(tile));
        }
        let named = self.data.words.iter().map(|word| word.value.old).chain(self.computed.iter().copied());
        for entry in named.filter(|&address| self.rewrite.is_entry(address)) {
            all.entry(self.group_at(entry)).or_default().is_open = true;
        }
        all
    }
}
