//! Makes DWARF describe the output's code.
//!
//! A unit with moved code is written afresh, because its scopes are in pieces now and inlined code needs entries
//! of its own. That moves the units after it, so every other unit is searched for the offsets that it holds, and
//! keeps its bytes but for those. Object files are done in parallel, and the sections are put together last.

#![allow(non_upper_case_globals, reason = "DWARF's constants keep the names of the standard")]

// What the three steps share.
mod bytes;
mod entry;
mod expression;
mod fault;
mod package_index;
mod section;

mod read;
mod update;
mod write;

use rayon::prelude::*;

use crate::base::SideFile;
use crate::elf::{Image, NewSection};
use crate::layout::Layout;
use crate::program::Program;
use crate::{Error, HostOptions};
use fault::Fault;
use read::input::{Input, Sections};
use read::split::Container;
use update::moves::Moves;
use write::object::Job;

/// The debug information that changes.
#[derive(Default)]
pub struct Updated {
    pub sections: Vec<NewSection>,
    /// Split DWARF, which goes beside the output.
    pub side_files: Vec<SideFile>,
    pub warnings: Vec<String>,
}

pub fn update(program: &Program, layout: &Layout, host: &HostOptions) -> crate::Result<Updated> {
    let mut updated = Updated { warnings: lost_debug_file(program.image), ..Updated::default() };
    if host.strip_all || host.strip_debug || layout.bodies.is_empty() {
        return Ok(updated);
    }
    match Sections::read(program.image) {
        Ok(sections) => update_units(program, layout, host, &sections, &mut updated)?,
        Err(fault) => updated.warnings.push(not_updated(&fault)),
    }
    match write::frames::update(program, layout, &mut updated.warnings) {
        Ok(section) => updated.sections.extend(section),
        Err(fault) => updated.warnings.push(write::frames::warning(&fault)),
    }
    Ok(updated)
}

fn update_units(
    program: &Program,
    layout: &Layout,
    host: &HostOptions,
    sections: &Sections,
    updated: &mut Updated,
) -> crate::Result<()> {
    let input = Input::read(sections, &mut updated.warnings);
    if input.units.is_empty() {
        return Ok(());
    }
    let package =
        host.package.as_deref().filter(|_| input.units.iter().any(|unit| unit.split_id().is_some()));
    let package = package.map(|path| std::fs::read(path).map_err(Error::io(path))).transpose()?;
    let input = Input { package: package.as_deref().map(Container::parse), ..input };

    let moves = Moves::new(program, layout, &input);
    let job = Job { input: &input, moves: &moves, output: host.output.as_deref() };
    let objects = input.objects.par_iter().enumerate().with_max_len(1);
    let mut objects: Vec<_> =
        objects.map(|(number, units)| write::object::write(job, number, units)).collect();
    objects.iter_mut().for_each(|object| updated.warnings.append(&mut object.warnings));
    match write::sections::assemble(job, objects) {
        Ok(new) => (updated.sections, updated.side_files) = new,
        Err(fault) => updated.warnings.push(not_updated(&fault)),
    }
    Ok(())
}

fn not_updated(fault: &Fault) -> String {
    format!("debug information is not updated: {fault}")
}

/// What was split off the input describes the old code, so the output does not lead to it.
fn lost_debug_file(image: &Image) -> Vec<String> {
    let links =
        [".gnu_debuglink", ".gnu_debugdata"].into_iter().filter(|name| image.section_named(name).is_some());
    let warning = |name| {
        format!(
            "{name} is dropped, because the debug information behind it describes the old code; \
             to keep that, rewrite the file before it is stripped, or join the two with eu-unstrip"
        )
    };
    links.map(warning).collect()
}
