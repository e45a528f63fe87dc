//! Points the code and data that stay at what has moved.

use foldhash::HashMap;
use rayon::prelude::*;

use super::elf::Writer;
use crate::arch::{Bytes, Operand, Site};
use crate::layout::{Fate, FunctionMap, Layout, relocate_all};
use crate::program::{Fragment, Program, Scan};
use crate::{Error, Result};

struct Patcher<'p> {
    program: &'p Program<'p>,
    layout: &'p Layout,
}

pub(super) fn patch(program: &Program, layout: &Layout, writer: &mut Writer) -> Result<()> {
    let patcher = Patcher { program, layout };
    let staying = program.fragments().par_iter().zip(&program.scans).filter(|(fragment, scan)| {
        let fate = layout.body(fragment.function).map_or(Fate::Kept, |body| body.fate);
        scan.flaw.is_none()
            && fate == Fate::Kept
            && (program.knows_references() || is_all_code(program, fragment, scan))
    });
    let patches: Vec<_> =
        staying.map(|(_, scan)| patcher.code_patches(scan, writer)).collect::<Result<_>>()?;
    for (address, bytes) in patches.iter().flatten() {
        writer.patch(*address, bytes);
    }

    for pointer in &program.pointers {
        let target = layout.pointer(program, pointer.target);
        if target != pointer.target {
            writer.patch(pointer.site, &target.to_le_bytes()[..pointer.size.into()]);
        }
    }
    writer.entry_point = layout.pointer(program, writer.entry_point);

    let mut maps = HashMap::default();
    for marker in &program.markers {
        let Some(body) = program.function_at(marker.target).and_then(|id| layout.body(id)) else { continue };
        let address = match program.entry_at(marker.target) {
            Some(entry) => Some(layout.addresses.entry(entry.id)),
            None => {
                maps.entry(body.function).or_insert_with(|| FunctionMap::new(body)).translate(marker.target)
            }
        };
        writer.patch_unloaded(marker.section, marker.offset, &address.unwrap_or(marker.target).to_le_bytes());
    }
    Ok(())
}

/// Without relocations or mapping symbols, data in a function could look like a call. A function that a compiler made
/// has an FDE, and nothing reads it or names an address in it.
fn is_all_code(program: &Program, fragment: &Fragment, scan: &Scan) -> bool {
    let function = program.function(fragment.function);
    let is_inner =
        |operand: &Operand| function.contains(operand.target) && program.entry_at(operand.target).is_none();
    function.pinned.is_none()
        && !program.frames.fdes_in(&fragment.range).is_empty()
        && !scan.operands.iter().any(is_inner)
}

impl Patcher<'_> {
    fn code_patches(&self, scan: &Scan, writer: &Writer) -> Result<Vec<(u64, Bytes)>> {
        let Program { arch, image, .. } = self.program;
        // A transfer that does not reach the new entry goes on through the old one.
        let mut patches: Vec<_> = (scan.transfers.iter())
            .filter_map(|insn| {
                let target = Some(self.layout.addresses.entry(self.program.entry_at(insn.target)?.id))
                    .filter(|&new| new != insn.target)?;
                Some((insn.address, arch.redirect(image.bytes_in(insn.range()), insn.address, target)?))
            })
            .collect();

        let new_target = |operand: &Operand| match self.program.section_references.get(&operand.insn) {
            Some(&section) => writer.follow_section(section, operand.target),
            None => self.layout.entry_pointer(self.program, operand.target),
        };
        for operands in scan.operands.chunk_by(|a, b| a.insn == b.insn) {
            if operands.iter().all(|operand| new_target(operand) == operand.target) {
                continue;
            }
            let (address, old) = (operands[0].insn, image.bytes_in(operands[0].insn_range()));
            let site = Site { min_size: old.len(), ..Site::at(address) };
            let new = relocate_all(
                *arch,
                old,
                site,
                operands.iter().map(|operand| (*operand, None, operand.anchor, new_target(operand))),
            );
            let new = new.filter(|new| new.len() == old.len());
            patches.push((
                address,
                new.ok_or_else(|| {
                    Error::Declined(format!("the instruction at {address:#x} cannot follow what it names"))
                })?,
            ));
        }
        Ok(patches)
    }
}
