//! What has happened to the code, as the updates of all units need to know it.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use rayon::prelude::*;

use crate::base::sorted::{merge, overlapping};
use crate::debug::read::callee::{self, Callee};
use crate::debug::read::input::Input;
use crate::layout::{AddressMap, Body, InlinedCopy, Layout};
use crate::program::{FunctionId, Program};

pub struct Moves<'a> {
    pub program: &'a Program<'a>,
    pub map: AddressMap<'a>,
    callees: HashMap<FunctionId, Callee>,
    /// By unit, the code that it takes on. A function without DWARF that has inlined one with DWARF needs a unit
    /// to say so, and goes to that of the callee.
    pub adopted: Vec<Vec<Range<u64>>>,
}

impl<'a> Moves<'a> {
    pub fn new(program: &'a Program<'a>, layout: &'a Layout, input: &Input) -> Self {
        let (map, owners) = (AddressMap::new(program, layout), owners(input));
        let owner =
            |range: &Range<u64>| overlapping(&owners, range, |(code, _)| code).first().map(|owner| owner.1);
        let unit_of = |id: FunctionId| program.function(id).fragments.iter().find_map(owner);

        let callers =
            layout.bodies.par_iter().filter(|body| has_inlined_code(body)).filter_map(|body| body.function);
        let with_callees = |caller| {
            let mut callees = Vec::new();
            map.inlined_in(&program.function(caller).fragments)
                .into_iter()
                .for_each(|copy| list(copy, &mut callees));
            (caller, callees)
        };
        let mut adopted = vec![Vec::new(); input.units.len()];
        let mut by_unit = BTreeMap::<Option<usize>, Vec<FunctionId>>::new();
        for (caller, callees) in callers.map(with_callees).collect::<Vec<_>>() {
            if unit_of(caller).is_none() {
                let Some(unit) = callees.iter().find_map(|&callee| unit_of(callee)) else { continue };
                adopted[unit].extend_from_slice(&program.function(caller).fragments);
            }
            callees.into_iter().for_each(|callee| by_unit.entry(unit_of(callee)).or_default().push(callee));
        }

        let read = |(unit, mut ids): (Option<usize>, Vec<FunctionId>)| {
            ids.sort_unstable_by_key(|id| id.index());
            ids.dedup();
            let callees = match unit {
                Some(unit) => callee::read(program, input, &input.units[unit], &ids),
                None => ids.iter().map(|&id| Callee::from_symbol(program, id)).collect(),
            };
            ids.into_iter().zip(callees)
        };
        Moves { program, callees: by_unit.into_par_iter().flat_map_iter(read).collect(), map, adopted }
    }

    /// Absent only where no unit describes the code that the copy lies in.
    pub fn callee(&self, copy: &InlinedCopy) -> Option<&Callee> {
        self.callees.get(&copy.callee)
    }

    /// The input's code that a unit will describe, merged and in order.
    pub fn code_of(&self, input: &Input, unit: usize) -> Vec<Range<u64>> {
        let mut code = [&input.code[unit][..], &self.adopted[unit]].concat();
        merge(&mut code);
        code
    }
}

fn has_inlined_code(body: &Body) -> bool {
    body.parts().flat_map(|part| &part.items).any(|item| item.origin.inlined.is_some())
}

fn list(copy: &InlinedCopy, callees: &mut Vec<FunctionId>) {
    callees.push(copy.callee);
    copy.inlined().iter().for_each(|nested| list(nested, callees));
}

/// The unit of each range of code, in order. Of several that describe the same code, one counts.
fn owners(input: &Input) -> Vec<(Range<u64>, usize)> {
    let ranges = input
        .code
        .iter()
        .enumerate()
        .flat_map(|(unit, code)| code.iter().map(move |range| (range.clone(), unit)));
    let (mut owners, mut end): (Vec<_>, _) = (ranges.collect(), 0);
    owners.sort_by_key(|(range, _)| range.start);
    owners.retain_mut(|(range, _)| {
        range.start = range.start.max(end);
        end = end.max(range.end);
        !range.is_empty()
    });
    owners
}
