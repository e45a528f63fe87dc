//! Writes the output's one `.eh_frame`, its search table, and the exception tables of moved code.

use rayon::iter::Either;
use rayon::prelude::*;

use super::elf::Writer;
use crate::arch::Transfer;
use crate::elf::Access;
use crate::layout::{Body, Fate, Item, Layout, Part, PartKind};
use crate::program::Program;
use crate::unwind::{CallSite, EhFrameEncoder, EncodedHandlers, Fde, Frames, Handlers, NewFde, Unwind};

const EXCEPTION_SECTION: &str = ".gcc_except_table.hotlink";

pub struct UnwindTables<'p> {
    kept: Vec<&'p Fde>,
    /// Each with the address of its old exception table.
    amended: Vec<(NewFde, u64)>,
    new: Vec<(NewFde, Option<EncodedHandlers>)>,
}

impl<'p> UnwindTables<'p> {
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
            let shares = |stub: &Part| {
                body.vacates() && !body.cold.items.is_empty() && stub.range().end == body.cold.address
            };
            let groups = body
                .parts()
                .filter(move |part| part.kind != PartKind::Stub || (body.vacates() && !shares(part)))
                .map(move |part| {
                    let stub = body.stubs.iter().find(|stub| part.kind == PartKind::Cold && shares(stub));
                    stub.into_iter().chain([part]).collect::<Vec<_>>()
                });
            groups.map(move |parts| describe(program, body, unwind, &parts))
        });
        let (kept, amended): (Vec<_>, Vec<_>) =
            program.frames.fdes.par_iter().filter(is_current).partition_map(|fde| {
                amend(program, layout, fde)
                    .map_or(Either::Left(fde), |new| Either::Right((new, fde.lsda.unwrap_or(0))))
            });
        UnwindTables { kept, amended, new: new.collect() }
    }

    pub fn write(self, frames: &Frames, writer: &mut Writer) {
        let (base, mut exceptions) = (writer.next_address(Access::Read, 4), Vec::new());
        let lsdas: Vec<u64> = self
            .new
            .iter()
            .map(|(_, table)| table.as_ref().map_or(0, |table| table.append_to(&mut exceptions, base)))
            .collect();
        writer.append(Access::Read, EXCEPTION_SECTION, 4, exceptions);

        if frames.is_absent() {
            return;
        }
        let mut section = EhFrameEncoder::new(frames, writer.next_address(Access::Read, 8));
        self.kept.iter().for_each(|fde| section.copy_fde(fde));
        self.amended.iter().for_each(|(fde, lsda)| section.add_fde(fde, *lsda));
        self.new.iter().zip(lsdas).for_each(|((fde, _), lsda)| section.add_fde(fde, lsda));
        let (records, search_table) = section.finish();
        writer.append(Access::Read, ".eh_frame", 8, records);
        if writer.plan.has_search_table {
            writer.tuck_in(".eh_frame_hdr", 4, search_table.size(), |address| search_table.encode(address));
        }
    }
}

/// An entry jump of several instructions has no frame at any of them, where the old code may have begun to build one.
/// `None` if an FDE of old code is still right.
fn amend(program: &Program, layout: &Layout, fde: &Fde) -> Option<NewFde> {
    let body =
        layout.body(program.function_at(fde.range.start)?).filter(|body| body.fate == Fate::Redirected)?;
    let instructions = |jump: &Item| program.arch.cost(Transfer::Jump, jump.size as usize).instructions;
    let is_one_instruction = |stub: &&Part| matches!(&stub.items[..], [jump] if instructions(jump) == 1);
    let jumps: Vec<_> = body.stubs.iter().filter(|stub| !is_one_instruction(stub)).map(Part::range).collect();
    let covering = |address: u64| jumps.iter().find(|jump| jump.start < address && address < jump.end);
    // It may run on into the padding after a tiny function.
    let end = jumps
        .iter()
        .filter(|jump| fde.range.contains(&jump.start))
        .map(|jump| jump.end)
        .max()?
        .max(fde.range.end);
    let unwind = Unwind::read(program.image, program.frames, std::slice::from_ref(&fde.range)).ok()??;
    let rows = unwind.rows.overlapping(fde.range.clone());
    (end > fde.range.end || rows.iter().any(|row| covering(row.range.start).is_some())).then_some(())?;
    let mut cfi = unwind.encoder(program.frames, fde.range.start);
    for row in rows {
        cfi.set(
            covering(row.range.start).map_or(row.range.start, |jump| jump.end),
            unwind.rows.state(row.state),
        );
    }
    Some(NewFde { range: fde.range.start..end, cie: unwind.cie, instructions: cfi.bytes })
}

/// The FDE and the exception table of parts that follow each other.
fn describe(
    program: &Program,
    body: &Body,
    unwind: &Unwind,
    parts: &[&Part],
) -> (NewFde, Option<EncodedHandlers>) {
    let range = parts[0].address..parts[parts.len() - 1].range().end;
    let mut cfi = unwind.encoder(program.frames, range.start);
    parts.iter().for_each(|part| part.describe_frames(program.arch.facts(), &unwind.rows, &mut cfi));
    let exceptions = unwind
        .handlers
        .as_ref()
        .map(|handlers| handlers.encode(range.start, &call_sites(handlers, body, parts)));
    (NewFde { range, cie: unwind.cie, instructions: cfi.bytes }, exceptions)
}

fn call_sites(handlers: &Handlers, body: &Body, parts: &[&Part]) -> Vec<CallSite> {
    let mut sites: Vec<CallSite> = Vec::new();
    for part in parts {
        let pads = match part.kind {
            PartKind::Hot => &body.pads[0][..],
            PartKind::Cold => &body.pads[1],
            PartKind::Stub => &[],
        };
        for span in part.spans().map(|span| span.outermost(body)) {
            // The unwinder looks a call up by its last byte.
            let old = span.origin.range();
            let end = old.end.max(old.start + 1);
            let origins = if span.is_copy { old } else { end - 1..end };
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
