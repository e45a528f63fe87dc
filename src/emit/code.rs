//! Writes moved code and its jump tables, and fills what it left with traps.

use std::ops::Range;

use object::elf;
use rayon::prelude::*;

use super::elf::{Patches, Writer};
use crate::elf::{Access, NewSection};
use crate::layout::{Body, Content, DataAddresses, Layout, Part, TargetTable, vacated};
use crate::program::Program;
use crate::{Error, Result};

const COPIED_SECTION: &str = ".hotlink.copied";
const TABLE_SECTION: &str = ".rodata.hotlink";

/// Lists the old code that has no stubs for the verifier, each stretch as two 64-bit addresses.
const RECLAIMED_SECTION: &str = ".hotlink.reclaimed";

/// Enough work for a thread to take at a time.
const BODIES_PER_BATCH: usize = 128;

/// Returns the address of the first copied table.
pub(super) fn write_jump_tables(layout: &Layout, writer: &mut Writer) -> u64 {
    let start = writer.next_address(Access::Read, TargetTable::ALIGNMENT);
    let data = DataAddresses { tables: Some(start), ..DataAddresses::default() };
    let (mut copies, mut entries) = (Vec::new(), Vec::new());
    for body in &layout.bodies {
        let resolve =
            |target| layout.addresses.resolve(&data, body, target).expect("tables name code or tables");
        for table in &body.tables {
            let (base, size) = (resolve(table.base), usize::from(table.entry_size));
            if table.is_copied {
                copies.resize((table.address + table.size()) as usize, 0);
            }
            let mut site = table.address;
            for run in table.targets.chunk_by(|a, b| a.is_some() == b.is_some()) {
                entries.clear();
                for &target in run.iter().flatten() {
                    entries.extend(
                        &(resolve(target).wrapping_sub(base) as i64 >> table.shift).to_le_bytes()[..size],
                    );
                }
                match table.is_copied {
                    true => copies[site as usize..][..entries.len()].copy_from_slice(&entries),
                    false => writer.patch(site, &entries),
                }
                site += (run.len() * size) as u64;
            }
        }
    }
    writer.append(Access::Read, TABLE_SECTION, TargetTable::ALIGNMENT, copies)
}

pub(super) fn write(
    program: &Program,
    layout: &Layout,
    data: &DataAddresses,
    writer: &mut Writer,
) -> Result<()> {
    let facts = program.arch.facts();
    let vacating = layout.bodies.iter().filter(|body| body.vacates()).filter_map(|body| body.function);
    let unused =
        vacating.flat_map(|id| vacated(program, id)).chain([layout.range.clone(), layout.overflow.clone()]);
    // The room starts wherever the linker's code ends.
    let aligned = |range: Range<u64>| range.start.next_multiple_of(facts.instruction_alignment)..range.end;
    let encode_batch = |bodies: &[Body]| {
        let parts = || bodies.iter().flat_map(|body| body.parts().map(move |part| (body, part)));
        let mut patches = Patches::with_capacity(parts().map(|(_, part)| part.size() as usize).sum());
        for (body, part) in parts() {
            encode(program, layout, data, body, part, patches.add(part.address, part.size() as usize))?;
        }
        Ok(patches)
    };
    let (batches, ()): (Vec<Result<Patches>>, _) = rayon::join(
        || layout.bodies.par_chunks(BODIES_PER_BATCH).map(encode_batch).collect(),
        || writer.fill(unused.map(aligned), facts.trap),
    );
    refuse_overlaps(layout)?;
    batches.into_iter().try_for_each(|patches| patches.map(|patches| writer.apply(patches)))
}

fn refuse_overlaps(layout: &Layout) -> Result<()> {
    let parts = layout.bodies.par_iter().flat_map_iter(|body| body.parts().map(Part::range));
    let mut parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
    parts.par_sort_unstable_by_key(|part| part.start);
    match parts.windows(2).find(|pair| pair[0].end > pair[1].start) {
        Some(pair) => Err(Error::Internal(format!("new code overlaps at {:#x}", pair[1].start))),
        None => Ok(()),
    }
}

/// Says which old entries are gone on purpose, or that all old code stays.
pub(super) fn list_reclaimed(program: &Program, layout: &Layout) -> Option<NewSection> {
    let name = if program.knows_references() { RECLAIMED_SECTION } else { COPIED_SECTION };
    let bounds = layout.reclaimed.iter().flat_map(|range| [range.start, range.end]);
    (!layout.reclaimed.is_empty() || !program.knows_references()).then(|| NewSection {
        name: name.into(),
        kind: elf::SHT_PROGBITS,
        flags: elf::SectionFlags(0),
        alignment: 8,
        bytes: bounds.flat_map(u64::to_le_bytes).collect(),
    })
}

fn encode(
    program: &Program,
    layout: &Layout,
    data: &DataAddresses,
    body: &Body,
    part: &Part,
    bytes: &mut [u8],
) -> Result<()> {
    let mut end = 0;
    for item in &part.items {
        let mut place = item.offset as usize..(item.offset + item.size) as usize;
        if end < place.start {
            program.arch.facts().fill_with_nops(&mut bytes[end..place.start]);
        }
        end = place.end;
        if let Content::Counted(..) = item.content {
            place.end -= usize::from(item.origin.len);
            bytes[place.end..end].copy_from_slice(program.image.bytes_in(item.origin.range()));
        }
        let encoded;
        let code = match item.content {
            Content::Copy => Some(program.image.bytes_in(item.origin.range())),
            Content::Snippet(index) => Some(&layout.addresses.snippets[usize::from(index)][..]),
            Content::Literal(literal) => Some(literal),
            _ => {
                encoded = layout.addresses.encode(program, data, body, part, item);
                encoded.as_deref()
            }
        };
        // The layout has withdrawn every function with an item that does not reach.
        let misfit = || {
            Error::Internal(format!(
                "the instruction from {:#x} does not fit its place",
                item.origin.range().start
            ))
        };
        bytes[place.clone()]
            .copy_from_slice(code.filter(|code| code.len() == place.len()).ok_or_else(misfit)?);
    }
    Ok(())
}
