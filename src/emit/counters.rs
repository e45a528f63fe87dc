//! Adds an instrumented program's counters, their description and the runtime's state.

use super::elf::Writer;
use crate::elf::Access;
use crate::layout::{CounterAddresses, Label, Layout};
use crate::program::Program;
use crate::runtime::{CounterSections, Counters};

pub(super) fn append(
    program: &Program,
    layout: &Layout,
    counters: Counters,
    writer: &mut Writer,
) -> CounterAddresses {
    let landings = landings(program, layout, &counters);
    let keeps_old_code = |id| layout.body(id).is_none_or(|body| !body.vacates());
    let CounterSections { description, geometry, state } =
        counters.into_sections(program, landings, writer.plan.page_size, keeps_old_code);
    let header = writer.append(Access::Read, ".hotlink.description", 8, description);
    // The page after the slab is for the mapping that holds its lock.
    let slab =
        writer.append_zeros(Access::Write, ".hotlink.counters", 8, geometry.slab_size + geometry.page_size);
    let state = writer.append(Access::Write, ".hotlink.state", 8, state);
    let clock = slab + geometry.table_size;
    CounterAddresses { header, slab, clock, counters: clock + geometry.ranks_size, state }
}

/// Where an indirect transfer can land in the new code, and the input address that this stands for.
fn landings(program: &Program, layout: &Layout, counters: &Counters) -> Vec<(u64, u64)> {
    let entries = program.entries.iter().map(|entry| (layout.addresses.entry(entry.id), entry.address));
    let moved = counters.ledgers.iter().filter_map(|(id, ledger)| Some((layout.body(*id)?, ledger)));
    let inner = moved.flat_map(|(body, ledger)| {
        ledger.traced_landings.iter().map(|&(address, block)| (body.address_of(Label(block)), address))
    });
    entries.chain(inner).collect()
}
