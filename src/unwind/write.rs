//! Writes the output's one `.eh_frame`, its search table, and the exception tables of moved code.

use std::ops::Range;

use rayon::prelude::*;

use super::cfi::Program as CfiProgram;
use super::frames::{Fde, Frames, RECORD_HEADER};
use super::lsda::{self, CallSite};
use super::{Handlers, Unwind, pointer};
use crate::elf::{Access, Writer};
use crate::layout::{Body, Layout, Part, PartKind};
use crate::program::Program;

const EXCEPTION_SECTION: &str = ".gcc_except_table.hotlink";

struct NewFde {
    range: Range<u64>,
    cie: usize,
    instructions: Vec<u8>,
    exceptions: Option<lsda::Table>,
}

pub struct Tables<'p> {
    kept: Vec<&'p Fde>,
    new: Vec<NewFde>,
}

impl<'p> Tables<'p> {
    pub fn new(program: &'p Program, layout: &Layout) -> Self {
        let is_current = |fde: &&Fde| {
            program
                .function_at(fde.range.start)
                .and_then(|id| layout.body(id))
                .is_none_or(|body| !body.vacates())
        };
        let described = layout.bodies.par_iter().filter_map(|body| Some((body, body.unwind.as_ref()?)));
        let new = described.flat_map_iter(|(body, unwind)| {
            // Cold code that follows a stub shares its FDE.
            let shares = |stub: &Part| !body.cold.items.is_empty() && stub.range().end == body.cold.address;
            let groups = body.parts().filter(move |part| part.kind != PartKind::Stub || !shares(part)).map(
                move |part| {
                    let stub = body.stubs.iter().find(|stub| part.kind == PartKind::Cold && shares(stub));
                    stub.into_iter().chain([part]).collect::<Vec<_>>()
                },
            );
            groups.map(move |parts| NewFde::new(program, body, unwind, &parts))
        });
        Tables { kept: program.frames.fdes.par_iter().filter(is_current).collect(), new: new.collect() }
    }

    pub fn write(self, frames: &Frames, writer: &mut Writer) {
        let (base, mut exceptions) = (writer.next_address(Access::Read, 4), Vec::new());
        let lsdas: Vec<u64> = self
            .new
            .iter()
            .map(|fde| fde.exceptions.as_ref().map_or(0, |table| table.append_to(&mut exceptions, base)))
            .collect();
        writer.append(Access::Read, EXCEPTION_SECTION, 4, exceptions);

        let address = writer.next_address(Access::Read, 8);
        let mut section = Section {
            frames,
            address,
            bytes: Vec::with_capacity(frames.bytes.len()),
            cies: Vec::new(),
            index: Vec::new(),
        };
        section.copy_cies();
        self.kept.iter().for_each(|fde| section.copy_fde(fde));
        self.new.iter().zip(lsdas).for_each(|(fde, lsda)| section.add_fde(fde, lsda));
        section.bytes.extend([0; 4]);
        if frames.bytes.is_empty() {
            return;
        }
        writer.append(Access::Read, ".eh_frame", 8, section.bytes);
        let header = search_table(writer.next_address(Access::Read, 4), address, section.index);
        writer.append(Access::Read, ".eh_frame_hdr", 4, header);
    }
}

impl NewFde {
    fn new(program: &Program, body: &Body, unwind: &Unwind, parts: &[&Part]) -> NewFde {
        let range = parts[0].address..parts[parts.len() - 1].range().end;
        let stack_pointer = program.arch.facts().dwarf_stack_pointer;
        let prelude =
            program.frames.cies[unwind.cie].prelude.as_ref().expect("a function with rows has a prelude");
        let mut cfi = CfiProgram::new(program.frames.bytes, prelude, range.start);
        parts.iter().for_each(|part| cfi.describe(part, &unwind.rows, stack_pointer));
        let exceptions = unwind
            .handlers
            .as_ref()
            .map(|handlers| handlers.encode(range.start, &call_sites(handlers, body, parts)));
        NewFde { range, cie: unwind.cie, instructions: cfi.bytes, exceptions }
    }
}

fn call_sites(handlers: &Handlers, body: &Body, parts: &[&Part]) -> Vec<CallSite> {
    let mut sites: Vec<CallSite> = Vec::new();
    for part in parts {
        let pads = match part.kind {
            PartKind::Hot => &body.pads[0][..],
            PartKind::Cold => &body.pads[1],
            PartKind::Stub => &[],
        };
        for span in part.spans() {
            // The unwinder looks a call up by its last byte.
            let origins = if span.is_copy || span.old.is_empty() {
                span.origins()
            } else {
                span.old.end - 1..span.old.end
            };
            for site in handlers.overlapping(origins) {
                // Only new code, which throws nothing, can have an origin whose pad this part lacks.
                let pad = site
                    .pad
                    .and_then(|pad| pads.binary_search_by_key(&pad, |pad| pad.0).ok())
                    .map(|index| body.address_of(pads[index].1));
                let new = CallSite {
                    range: span.project(&site.range),
                    pad,
                    action: if pad.is_some() { site.action } else { 0 },
                };
                match sites.last_mut() {
                    Some(last)
                        if (last.range.end, last.pad, last.action)
                            == (new.range.start, new.pad, new.action) =>
                    {
                        last.range.end = new.range.end
                    }
                    _ => sites.push(new),
                }
            }
        }
    }
    sites
}

struct Section<'f> {
    frames: &'f Frames<'f>,
    address: u64,
    bytes: Vec<u8>,
    /// The offset of each CIE.
    cies: Vec<usize>,
    /// The first address and the address of each FDE.
    index: Vec<(u64, u64)>,
}

impl Section<'_> {
    fn store(&mut self, offset: usize, encoding: gimli::DwEhPe, target: u64) {
        pointer::store(&mut self.bytes[offset..], encoding, self.address + offset as u64, target);
    }

    fn copy_cies(&mut self) {
        for cie in &self.frames.cies {
            let start = self.bytes.len();
            self.cies.push(start);
            self.bytes.extend_from_slice(&self.frames.bytes[cie.record.clone()]);
            if let Some(personality) = cie.personality {
                self.store(start + personality.field, personality.encoding, personality.target);
            }
        }
    }

    fn copy_fde(&mut self, fde: &Fde) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&self.frames.bytes[fde.record.clone()]);
        self.link_fde(start, fde.cie, fde.range.start, (fde.lsda_field, fde.lsda.unwrap_or(0)));
    }

    fn add_fde(&mut self, fde: &NewFde, lsda: u64) {
        let (start, cie) = (self.bytes.len(), &self.frames.cies[fde.cie]);
        let size = |encoding| pointer::size(encoding).expect("CIEs have encodings of fixed size");
        self.bytes.resize(start + RECORD_HEADER + size(cie.address_encoding), 0);
        self.bytes.extend_from_slice(
            &(fde.range.end - fde.range.start).to_le_bytes()[..size(cie.address_encoding)],
        );
        let lsda_size = cie.lsda_encoding.map_or(0, size);
        if !cie.augmentation.is_empty() {
            self.bytes.push(lsda_size as u8);
        }
        let lsda_field = self.bytes.len() - start;
        self.bytes.resize(self.bytes.len() + lsda_size, 0);
        self.bytes.extend_from_slice(&fde.instructions);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), gimli::DW_CFA_nop.0);
        self.store(start, gimli::DW_EH_PE_udata4, (self.bytes.len() - start - 4) as u64);
        self.link_fde(start, fde.cie, fde.range.start, (lsda_field, lsda));
    }

    /// Fills in the pointers of the FDE at offset `start`.
    fn link_fde(&mut self, start: usize, cie: usize, first: u64, (lsda_field, lsda): (usize, u64)) {
        self.store(start + 4, gimli::DW_EH_PE_udata4, (start + 4 - self.cies[cie]) as u64);
        self.store(start + RECORD_HEADER, self.frames.cies[cie].address_encoding, first);
        if let Some(encoding) = self.frames.cies[cie].lsda_encoding {
            self.store(start + lsda_field, encoding, lsda);
        }
        self.index.push((first, self.address + start as u64));
    }
}

fn search_table(address: u64, frames: u64, mut index: Vec<(u64, u64)>) -> Vec<u8> {
    index.par_sort_unstable();
    index.dedup_by_key(|entry| entry.0);
    let signed = gimli::DW_EH_PE_sdata4.0;
    let mut bytes = vec![
        1,
        gimli::DW_EH_PE_pcrel.0 | signed,
        gimli::DW_EH_PE_udata4.0,
        gimli::DW_EH_PE_datarel.0 | signed,
    ];
    let entries =
        index.iter().flat_map(|&(first, fde)| [first, fde]).map(|target| target.wrapping_sub(address));
    for word in [frames.wrapping_sub(address + 4), index.len() as u64].into_iter().chain(entries) {
        bytes.extend((word as u32).to_le_bytes());
    }
    bytes
}
