//! Writes `.sframe` again. Each new instruction gets the rule that its origin had.

use rayon::prelude::*;

use super::elf::Writer;
use crate::arch::Facts;
use crate::elf::Access;
use crate::layout::{Body, Layout, Part, PartKind};
use crate::program::Program;
use crate::unwind::sframe::{SFRAME_SECTION, SimpleFrames, SimpleFunction, SimpleRule};

/// Version 3 counts a function's rows in 16 bits.
const MOST_ROWS: usize = u16::MAX as usize;

pub(super) fn write(program: &Program, layout: &Layout, writer: &mut Writer) {
    let Some(table) = SimpleFrames::parse(program.image) else { return };
    let stays = |function: &&SimpleFunction| {
        program
            .function_at(function.range.start)
            .and_then(|id| layout.body(id))
            .is_none_or(|body| !body.vacates())
    };
    let mut functions: Vec<SimpleFunction> = table.functions.iter().filter(stays).cloned().collect();
    functions.par_extend(layout.bodies.par_iter().flat_map_iter(|body| {
        let parts = body.parts().filter(|part| part.kind != PartKind::Stub || body.vacates());
        parts.flat_map(|part| describe(program.arch.facts(), &table, body, part))
    }));
    let bytes = table.encode(writer.next_address(Access::Read, 8), functions);
    writer.append(Access::Read, SFRAME_SECTION, 8, bytes);
}

/// One entry of the index, unless the input describes only some of the part's code.
fn describe(facts: &Facts, table: &SimpleFrames, body: &Body, part: &Part) -> Vec<SimpleFunction> {
    let mut described: Vec<SimpleFunction> = Vec::new();
    for (span, depth, frame) in part.own_spans(body) {
        let old = span.origin.range();
        let can_describe = |(source, _): &(&SimpleFunction, _)| frame.is_none() || source.traits.are_plain();
        let Some((source, first)) = table.rule_at(old.start).filter(can_describe) else { continue };
        let continues = |last: &SimpleFunction| {
            (last.range.end, last.traits) == (span.new.start, source.traits)
                && last.rows.len() + source.rows.len() <= MOST_ROWS
        };
        if !described.last().is_some_and(continues) {
            described.push(SimpleFunction {
                range: span.new.clone(),
                traits: source.traits,
                rows: Vec::new(),
            });
        }
        let function = described.last_mut().expect("there is one now");
        function.range.end = span.new.end;
        let rows =
            source.rows[first..].iter().map(|(offset, rule)| (source.range.start + u64::from(*offset), rule));
        for (start, rule) in
            rows.take_while(|&(start, _)| start <= old.start || (span.is_copy && start < old.end))
        {
            let (offset, rule) = (
                span.project(&(start..start)).start - function.range.start,
                frame.map_or_else(
                    || rule.deeper(source.traits, depth),
                    |frame| SimpleRule::of_frame(facts, frame),
                ),
            );
            if function.rows.last().is_none_or(|last| last.1 != rule) {
                function.rows.push((offset as u32, rule));
            }
        }
    }
    described
}
