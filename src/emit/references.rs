//! Points the code and data that stay at what has moved.

use foldhash::HashMap;
use rayon::prelude::*;

use super::elf::{Patches, Writer};
use crate::arch::{Operand, Site};
use crate::layout::{Fate, FunctionMap, Layout, relocate_all};
use crate::program::{Fragment, Pointer, Program, Scan};
use crate::{Error, Result};

/// How many fragments or pointers a thread takes at a time.
const BATCH: usize = 1024;

struct Patcher<'p> {
    program: &'p Program<'p>,
    layout: &'p Layout,
}

pub(super) fn patch(program: &Program, layout: &Layout, writer: &mut Writer) -> Result<()> {
    let patcher = Patcher { program, layout };
    let is_patched = |&(fragment, scan): &(&Fragment, &Scan)| {
        let fate = layout.body(fragment.function).map_or(Fate::Kept, |body| body.fate);
        scan.flaw.is_none()
            && fate == Fate::Kept
            && (program.knows_references() || is_all_code(program, fragment, scan))
    };
    let in_code = |(fragments, scans): (&[Fragment], &[Scan])| {
        let mut patches = Patches::default();
        for (_, scan) in fragments.iter().zip(scans).filter(is_patched) {
            patcher.patch_transfers(scan, &mut patches)?;
            patcher.patch_operands(scan, writer, &mut patches)?;
        }
        Ok(patches)
    };
    let scans = program.fragments().par_chunks(BATCH).zip(program.scans.par_chunks(BATCH));
    let in_data = program.pointers.par_chunks(BATCH).map(|pointers| Ok(patcher.patch_pointers(pointers)));
    let batches: Vec<Result<Patches>> = scans.map(in_code).chain(in_data).collect();
    batches.into_iter().try_for_each(|patches| patches.map(|patches| writer.apply(patches)))?;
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
    fn patch_pointers(&self, pointers: &[Pointer]) -> Patches {
        let mut patches = Patches::default();
        for pointer in pointers {
            let (target, size) = (self.layout.pointer(self.program, pointer.target), pointer.size.into());
            if target != pointer.target {
                patches.add(pointer.site, size).copy_from_slice(&target.to_le_bytes()[..size]);
            }
        }
        patches
    }

    fn patch_transfers(&self, scan: &Scan, patches: &mut Patches) -> Result<()> {
        let Patcher { program, layout } = self;
        for insn in &scan.transfers {
            let target = program.entry_id_at(insn.target).map(|id| layout.addresses.entry(id));
            let Some(target) = target.filter(|&new| new != insn.target) else { continue };
            let callee = || layout.body(program.function_at(insn.target)?);
            match program.arch.redirect(program.image.bytes_in(insn.range()), insn.address, target) {
                Some(new) => patches.add(insn.address, new.len()).copy_from_slice(&new),
                // It goes on through the old entry.
                None if callee().is_none_or(|callee| callee.fate != Fate::Reclaimed) => {}
                None => {
                    return Err(Error::Internal(format!(
                        "the transfer at {:#x} has lost its stub",
                        insn.address
                    )));
                }
            }
        }
        Ok(())
    }

    fn patch_operands(&self, scan: &Scan, writer: &Writer, patches: &mut Patches) -> Result<()> {
        let Program { arch, image, .. } = self.program;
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
            let new = new.filter(|new| new.len() == old.len()).ok_or_else(|| {
                Error::Declined(format!("the instruction at {address:#x} cannot follow what it names"))
            })?;
            patches.add(address, new.len()).copy_from_slice(&new);
        }
        Ok(())
    }
}
