//! Writes moved code and its jump tables, and fills what it left with traps.

use object::elf;
use rayon::prelude::*;

use super::elf::Writer;
use crate::elf::{Access, CODE_SECTION, NewSection};
use crate::layout::{Body, Content, DataAddresses, Layout, Part, RECLAIMED_SECTION, out_of_reach, vacated};
use crate::program::Program;
use crate::{Error, Result};

const TABLE_SECTION: &str = ".rodata.hotlink";

/// Returns the address of the first copied table.
pub(super) fn write_jump_tables(layout: &Layout, writer: &mut Writer) -> u64 {
    let data =
        DataAddresses { tables: Some(writer.next_address(Access::Read, 4)), ..DataAddresses::default() };
    let mut copies = Vec::new();
    for body in &layout.bodies {
        for table in &body.tables {
            let base = layout.addresses.resolve(&data, body, table.base).expect("a base is code or a table");
            for (site, target) in (table.address..).step_by(4).zip(&table.targets) {
                let entry = target.map(|label| {
                    ((body.address_of(label).wrapping_sub(base) as i64 >> table.shift) as i32).to_le_bytes()
                });
                match entry {
                    _ if table.is_copied => copies.extend(entry.unwrap_or_default()),
                    Some(entry) => writer.patch(site, &entry),
                    None => {}
                }
            }
        }
    }
    writer.append(Access::Read, TABLE_SECTION, 4, copies)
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

/// Says which old entries are gone on purpose.
pub(super) fn list_reclaimed(layout: &Layout) -> Option<NewSection> {
    let bounds = layout.reclaimed.iter().flat_map(|range| [range.start, range.end]);
    (!layout.reclaimed.is_empty()).then(|| NewSection {
        name: RECLAIMED_SECTION.into(),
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
