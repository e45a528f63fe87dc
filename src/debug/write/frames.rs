//! Replaces the FDEs of moved functions in `.debug_frame`.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, Format, FrameDescriptionEntry, LittleEndian, UnwindSection,
};
use rayon::prelude::*;

use super::splice::Splice;
use crate::debug::bytes::{Push, Slice, set_length, store, table_at, tables};
use crate::debug::fault::{Fault, Result};
use crate::debug::section::DebugSection;
use crate::elf::{NewSection, integer};
use crate::layout::Layout;
use crate::program::{FunctionId, Program};
use crate::unwind::DebugRows;

type Fde<'a> = FrameDescriptionEntry<Slice<'a>>;

pub fn update(program: &Program, layout: &Layout, warnings: &mut Vec<String>) -> Result<Option<NewSection>> {
    let input = DebugSection::find(&program.image.sections, ".debug_frame")?;
    let (bytes, facts, bases) = (&input.bytes[..], program.arch.facts(), BaseAddresses::default());
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(facts.dwarf_vendor);

    let mut moved = BTreeMap::<FunctionId, Vec<Fde>>::new();
    let mut entries = section.entries(&bases);
    while let Some(entry) = entries.next()? {
        let CieOrFde::Fde(fde) = entry else { continue };
        let fde = fde.parse(DebugFrame::cie_from_offset)?;
        if let Some(id) = program.function_at(fde.initial_address()).filter(|&id| layout.body(id).is_some()) {
            moved.entry(id).or_default().push(fde);
        }
    }

    // A function's new FDEs follow its first old one, and the old ones go if their code does.
    let replace = |(id, mut fdes): (FunctionId, Vec<Fde>)| {
        let body = layout.body(id).expect("the function moved");
        let extents = fdes.iter().map(|fde| table_at(bytes, fde.offset())).collect::<Result<Vec<_>>>()?;
        let removed =
            extents.iter().filter(|_| body.vacates()).map(|(extent, _)| (extent.clone(), Vec::new()));
        // Folding identical code leaves several for one function.
        fdes.sort_by_key(Fde::initial_address);
        fdes.dedup_by_key(|fde| fde.initial_address());
        let old = DebugRows::read(facts, (&section, bytes), &fdes).ok_or_else(|| {
            Fault::Other(format!(
                "the state of {} is not understood",
                String::from_utf8_lossy(&program.name(id))
            ))
        })?;
        let (first, format) = &extents[0];
        let new = body.parts().flat_map(|part| {
            let mut cfi = old.encoder(part.address);
            part.describe_frames_by_origin(facts, body, &old.rows, &mut cfi);
            record(&fdes[0], *format, part.range(), &cfi.bytes)
        });
        Ok([(first.start..first.start, new.collect())].into_iter().chain(removed).collect::<Vec<_>>())
    };
    let mut replacements = Vec::new();
    for outcome in moved.into_par_iter().map(replace).collect::<Vec<Result<_>>>() {
        replacements.extend(outcome.map_err(|fault| warnings.push(warning(&fault))).unwrap_or_default());
    }

    if replacements.is_empty() {
        return Ok(None);
    }
    let mut splice = Splice::new(replacements);
    let mut output = splice.apply(bytes);
    for (extent, format) in tables(&output).collect::<Vec<_>>() {
        let cie = output[extent].get_mut(format.initial_length_size().into()..);
        let cie = cie.and_then(|rest| rest.get_mut(..format.word_size().into()));
        // A CIE has -1 in this place.
        if let Some(cie) = cie.filter(|cie| integer(cie, true) != u64::MAX) {
            store(cie, splice.follow(integer(cie, false)));
        }
    }
    Ok(Some(input.with(output)))
}

pub fn warning(fault: &Fault) -> String {
    format!(".debug_frame is not updated: {fault}")
}

fn record(model: &Fde, format: Format, range: Range<u64>, instructions: &[u8]) -> Vec<u8> {
    let mut record = vec![0; format.initial_length_size().into()];
    record.push_fixed(model.cie().offset() as u64, format.word_size().into());
    record.push_fixed(range.start, 8);
    record.push_fixed(range.end - range.start, 8);
    record.extend_from_slice(instructions);
    record.resize(record.len().next_multiple_of(8), gimli::DW_CFA_nop.0);
    set_length(&mut record, format);
    record
}
