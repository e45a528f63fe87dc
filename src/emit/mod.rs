//! Writes the output: new code, patched references, tables and symbols.

mod bat;
mod code;
mod counters;
mod elf;
mod references;
mod sframe;
mod startup;
mod symbols;
mod unwind;

use std::ops::Range;

use foldhash::HashMap;
use rayon::prelude::*;

pub use elf::{OutputFile, SymbolEdits};

use crate::base::stamp::{self, Stamp};
use crate::elf::{Access, CODE_SECTION, NewSection, OVERFLOW_SECTION, Plan};
use crate::layout::{DataAddresses, Layout, Target, too_large};
use crate::program::Program;
use crate::runtime::Counters;
use crate::{Options, Result};
use elf::{Blueprint, NewCode, NewSymbol, Writer};
use unwind::UnwindTables;

/// Unwind tables, and x86-64 code, hold signed 32-bit distances.
const LARGEST_SPAN: u64 = 1 << 31;

/// The symbol at which the linker's code ends and the code in the room begins.
const ROOM_START: &str = "__hotlink_code";

pub struct Emitted {
    pub blueprint: Blueprint,
    pub symbols: SymbolEdits,
}

/// `unloaded` are the sections that earlier stages made.
pub fn emit(
    program: &Program,
    plan: &Plan,
    options: &Options,
    layout: &Layout,
    counters: Option<Counters>,
    stamp: &Stamp,
    unloaded: Vec<NewSection>,
) -> Result<Emitted> {
    let size = |range: &Range<u64>| range.end - range.start;
    let has_room = program.image.room.is_some();
    let new_code = NewCode {
        in_room: if has_room { layout.range.clone() } else { 0..0 },
        has_huge_pages: (1..plan.code_address).contains(&layout.addresses.hot_pages.end),
    };
    let mut writer = Writer::new(program.image, plan, &options.host, new_code);
    let (unwind_tables, mut symbols) =
        rayon::join(|| UnwindTables::new(program, layout), || symbols::edits(program, layout));
    symbols.added.extend(has_room.then(|| label(ROOM_START.as_bytes(), layout.range.start)));
    // The code names data that follows it, so it is filled in last.
    if !has_room {
        writer.append_zeros(Access::Execute, CODE_SECTION, 64, size(&layout.range));
    } else if !layout.overflow.is_empty() {
        writer.append_zeros(Access::Execute, OVERFLOW_SECTION, 64, size(&layout.overflow));
        let code_mark = program.arch.facts().mapping_symbols.map(|[code, _]| code);
        symbols.added.extend(code_mark.map(|mark| label(mark, layout.overflow.start)));
    }
    let tables = code::write_jump_tables(layout, &mut writer);
    unwind_tables.write(program.frames, &mut writer);
    sframe::write(program, layout, &mut writer);
    writer.append(Access::Read, stamp::SECTION, 1, serde_json::to_vec(stamp).expect("a stamp is plain data"));
    let counters = counters.map(|counters| counters::append(program, layout, counters, &mut writer));
    if writer.end_address() - program.image.lowest_address() >= LARGEST_SPAN {
        return Err(too_large());
    }
    let in_sections = follow_moved_sections(layout, &writer);
    let data = DataAddresses { in_sections, tables: Some(tables), counters: counters.unwrap_or_default() };

    code::write(program, layout, &data, &mut writer)?;
    references::patch(program, layout, &mut writer)?;
    startup::install(program, layout, &mut writer)?;
    let bat = if options.bat { bat::sections(program, layout, options) } else { Vec::new() };
    for section in unloaded.into_iter().chain(code::list_reclaimed(program, layout)).chain(bat) {
        writer.set_unloaded(section);
    }
    Ok(Emitted { blueprint: writer.finish(&symbols), symbols })
}

fn label(name: &[u8], address: u64) -> NewSymbol {
    NewSymbol { name: name.into(), kind: object::elf::STT_NOTYPE, range: address..address, parent: u32::MAX }
}

/// The new address of everything that moved code names in a section that moves.
fn follow_moved_sections(layout: &Layout, writer: &Writer) -> HashMap<Target, u64> {
    let links = layout.bodies.par_iter().flat_map_iter(|body| &body.links);
    let follow = |target| match target {
        Target::Section(section, address) => Some((target, writer.follow_section(section.into(), address))),
        _ => None,
    };
    links.filter_map(|link| follow(link.target)).collect()
}
