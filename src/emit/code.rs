//! Writes moved code and its jump tables, and fills what it left with traps.

use object::elf;
use rayon::prelude::*;

use super::elf::Writer;
use crate::elf::{Access, CODE_SECTION, NewSection};
use crate::layout::{
    Body, Content, DataAddresses, Layout, Part, RECLAIMED_SECTION, TargetTable, out_of_reach, vacated,
};
use crate::program::Program;
use crate::{Error, Result};

const COPIED_SECTION: &str = ".hotlink.copied";
const TABLE_SECTION: &str = ".rodata.hotlink";

/// Returns the address of the first copied table.
pub(super) fn write_jump_tables(layout: &Layout, writer: &mut Writer) -> u64 {
    let start = writer.next_address(Access::Read, TargetTable::ALIGNMENT);
    let data = DataAddresses { tables: Some(start), ..DataAddresses::default() };
    let mut copies = Vec::new();
    for body in &layout.bodies {
        let resolve =
            |target| layout.addresses.resolve(&data, body, target).expect("tables name code or tables");
        for table in &body.tables {
            let (base, size) = (resolve(table.base), usize::from(table.entry_size));
            if table.is_copied {
                copies.resize((table.address + table.size()) as usize, 0);
            }
            for (site, target) in (table.address..).step_by(size).zip(&table.targets) {
                let Some(target) = *target else { continue };
                let entry = &(resolve(target).wrapping_sub(base) as i64 >> table.shift).to_le_bytes()[..size];
                match table.is_copied {
                    true => copies[site as usize..][..size].copy_from_slice(entry),
                    false => writer.patch(site, entry),
                }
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
    facts.fill_with_traps(writer.appended_mut(CODE_SECTION));
    for id in layout.bodies.iter().filter(|body| body.vacates()).filter_map(|body| body.function) {
        for range in vacated(program, id) {
            facts.fill_with_traps(writer.bytes_mut(range.start, (range.end - range.start) as usize));
        }
    }
    // In batches, so that no second copy of all the code is ever held.
    for bodies in layout.bodies.chunks(4096) {
        let encode_body =
            |body| Body::parts(body).map(|part| encode(program, layout, data, body, part)).collect();
        let encoded: Vec<Vec<Vec<u8>>> = bodies.par_iter().map(encode_body).collect::<Result<_>>()?;
        for (body, parts) in bodies.iter().zip(encoded) {
            for (part, bytes) in body.parts().zip(parts) {
                match part.address.checked_sub(layout.range.start) {
                    Some(offset) => writer.appended_mut(CODE_SECTION)[offset as usize..][..bytes.len()]
                        .copy_from_slice(&bytes),
                    None => writer.patch(part.address, &bytes),
                }
            }
        }
    }
    Ok(())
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
) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(part.size() as usize);
    for item in &part.items {
        let gap = bytes.len()..item.offset as usize;
        bytes.resize(gap.end, 0);
        program.arch.facts().fill_with_nops(&mut bytes[gap]);
        match item.content {
            Content::Copy => bytes.extend_from_slice(program.image.bytes_in(item.origin.range())),
            Content::Snippet(index) => {
                bytes.extend_from_slice(&layout.addresses.snippets[usize::from(index)])
            }
            Content::Literal(literal) => bytes.extend_from_slice(literal),
            // Relaxation leaves the longest forms alone, but even they cannot name what is 2 GiB away.
            _ => match layout.addresses.encode(program, data, body, part, item) {
                Some(code) => bytes.extend_from_slice(&code),
                None => return Err(out_of_reach(program, body.function)),
            },
        }
        if bytes.len() != (item.offset + item.size) as usize {
            return Err(Error::Internal(format!(
                "the instruction from {:#x} does not fit its place",
                item.origin.range().start
            )));
        }
    }
    Ok(bytes)
}
