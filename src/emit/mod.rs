//! Writes the output: new code, patched references, tables and symbols.

mod code;
mod map;
mod references;
mod symbols;

use rayon::prelude::*;

pub use map::{AddressMap, FunctionMap, Piece, Role, Span, merge};

use crate::elf::{Access, CODE_SECTION, NewSection, Writer};
use crate::layout::{Layout, Target};
use crate::profile::bat;
use crate::program::Program;
use crate::runtime::{Hugify, Instrumented};
use crate::unwind::Tables;
use crate::{Error, Options, Result};

/// Unwind tables, and x86-64 code, hold signed 32-bit distances.
const LARGEST_SPAN: u64 = 1 << 31;

pub fn emit(
    program: &Program,
    mut writer: Writer,
    options: &Options,
    layout: &mut Layout,
    mut instrumented: Option<Instrumented>,
    hugify: Option<Hugify>,
    debug: Vec<NewSection>,
) -> Result<Vec<u8>> {
    if hugify.is_some() {
        Hugify::claim_pages(layout);
    }
    let code_size = layout.range.end - layout.range.start;
    let (tables, symbols) = rayon::join(|| Tables::new(program, layout), || symbols::edits(program, layout));
    // The code names tables that follow it, so it is filled in last.
    writer.append_zeros(Access::Execute, CODE_SECTION, 64, code_size);
    code::place_jump_tables(layout, &mut writer);
    tables.write(program.frames, &mut writer);

    if let Some(instrumented) = &mut instrumented {
        instrumented.append(program, layout, &mut writer);
    }
    if writer.end_address() - program.image.lowest_address() >= LARGEST_SPAN {
        return Err(too_large());
    }
    let links = layout.bodies.par_iter().flat_map_iter(|body| &body.links);
    let in_sections: Vec<Target> =
        links.map(|link| link.target).filter(|target| matches!(target, Target::Section(..))).collect();
    for target in in_sections {
        if let Target::Section(section, address) = target {
            layout.addresses.late.insert(target, writer.follow_section(section.into(), address));
        }
    }

    code::write(program, layout, &mut writer)?;
    references::patch(program, layout, &mut writer)?;
    if let Some(instrumented) = instrumented {
        instrumented.hook(layout, &mut writer);
    }
    if let Some(hugify) = hugify {
        hugify.hook(layout, &mut writer);
    }
    debug.into_iter().chain(code::list_reclaimed(layout)).for_each(|section| writer.set_unloaded(section));
    if options.bat {
        writer.set_unloaded(bat::section(program, layout));
    }
    Ok(writer.finish(&symbols))
}

pub fn too_large() -> Error {
    Error::Declined("the program spans 2 GiB or more, so new code above it would be out of reach".into())
}
