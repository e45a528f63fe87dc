//! Who calls each function of the old code, and which functions the program knows by address.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use foldhash::{HashMap, HashSet};

use super::data::DataUses;
use super::isa::{self, Stored};
use super::rewrite::Rewrite;
use super::survey::{DirectCall, Exit, Survey};

pub struct Callers<'a> {
    rewrite: &'a Rewrite<'a>,
    survey: &'a Survey,
    data: &'a DataUses,
    /// The addresses of code that an instruction computes, or loads from the GOT.
    pub computed: HashSet<u64>,
    /// Most rewrites never ask for these two.
    incoming: OnceLock<HashMap<FunctionStart, Incoming>>,
    callees: OnceLock<BTreeSet<u64>>,
}

/// Names a function by the address of one of its fragments.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FunctionStart(u64);

#[derive(Clone, Default)]
pub struct Incoming {
    pub calls: Vec<DirectCall>,
    /// The functions that jump to it, and so pass their own callers on.
    jumpers: Vec<FunctionStart>,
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
        Callers { rewrite, survey, data, computed, incoming: OnceLock::new(), callees: OnceLock::new() }
    }

    /// The fragments of a function count as one. Code without symbols or FDEs is cut where calls enter it.
    pub fn function_at(&self, address: u64) -> FunctionStart {
        let tiles = &self.rewrite.tiles;
        let Some(index) = tiles.index_at(address) else { return FunctionStart(address) };
        if !tiles.all[index].is_gap {
            return FunctionStart(tiles.all[self.survey.group_of(index)].range.start);
        }
        let callees = self.callees.get_or_init(|| self.survey.calls.iter().map(|call| call.target).collect());
        FunctionStart(
            callees
                .range(tiles.all[index].range.start..=address)
                .next_back()
                .map_or(tiles.all[index].range.start, |&callee| callee),
        )
    }

    /// The calls that a return from `function` may go back to.
    pub fn of(&self, function: FunctionStart) -> Incoming {
        let incoming = self.incoming.get_or_init(|| self.index());
        let (mut all, mut seen, mut pending) = (Incoming::default(), HashSet::default(), vec![function]);
        while let Some(function) = pending.pop() {
            match incoming.get(&function) {
                _ if !seen.insert(function) => {}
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

    fn index(&self) -> HashMap<FunctionStart, Incoming> {
        let mut all = HashMap::<FunctionStart, Incoming>::default();
        for &call in &self.survey.calls {
            all.entry(self.function_at(call.target)).or_default().calls.push(call);
        }
        for &Exit { jump, target } in &self.survey.exits {
            all.entry(self.function_at(target)).or_default().jumpers.push(self.function_at(jump));
        }
        let named = self.data.words.iter().map(|word| word.value.old).chain(self.computed.iter().copied());
        for entry in named.filter(|&address| self.rewrite.is_entry(address)) {
            all.entry(self.function_at(entry)).or_default().is_open = true;
        }
        all
    }
}
