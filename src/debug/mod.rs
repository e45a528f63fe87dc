//! Makes DWARF describe the moved code.
//!
//! Most of `.debug_info` is types, and is full of references to offsets within itself; so are expressions and
//! the name indexes. So no entry changes its size here, and none of that is read. Addresses are patched where
//! they are, and a scope that is now in pieces gets `DW_AT_ranges` in the bytes of its two addresses. What does
//! grow is in other sections: line tables, lists and abbreviations.
//!
//! Of a unit without moved code, only the root entry is read.

#![allow(non_upper_case_globals, reason = "DWARF's constants keep the names of the standard")]

mod abbreviations;
mod bytes;
mod edits;
mod entries;
mod frames;
mod indexes;
mod input;
mod lines;
mod lists;
mod object;
mod output;
mod placement;
mod pool;
mod sections;
mod sites;
mod space;
mod split;
mod unit;

use std::ops::Range;
use std::path::Path;

use rayon::prelude::*;

use crate::HostOptions;
use crate::base::SideFile;
use crate::base::sorted::merge;
use crate::elf::{Image, NewSection};
use crate::layout::{AddressMap, Body, Layout};
use crate::program::Program;
use input::Input;
use object::Object;
use unit::Unit;

/// Why some debug information stays as it is. That never fails the link.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("it is malformed: {0}")]
    Read(#[from] gimli::Error),
    #[error("it is malformed: {0}")]
    Malformed(&'static str),
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("{0}")]
    Other(String),
}

type Result<T> = std::result::Result<T, Fault>;

/// What the updates of all objects share.
struct Job<'a> {
    input: &'a Input<'a>,
    map: &'a AddressMap<'a>,
    /// Where each table in `.debug_addr` starts, in order.
    address_tables: Vec<usize>,
    /// The `.dwp` file that came with the image.
    package: Option<Result<split::Container<'a>>>,
    output: Option<&'a Path>,
}

pub struct DebugInfo<'a> {
    /// Absent if the output has none, or it cannot be read.
    input: Option<Input<'a>>,
    host: &'a HostOptions,
    /// The code that units describe, merged and in order.
    described: Vec<Range<u64>>,
    warnings: Vec<String>,
}

impl<'a> DebugInfo<'a> {
    pub fn read(image: &'a Image<'a>, host: &'a HostOptions) -> Self {
        let mut warnings = Vec::new();
        let warn = |fault| warnings.push(format!("debug information is not updated: {fault}"));
        let input =
            (!host.strip_all && !host.strip_debug).then(|| Input::read(image).map_err(warn).ok()).flatten();
        let mut described = Vec::new();
        if let Some(input) = &input {
            // The update meets the same faults, and reports them.
            let (objects, address_tables) = input.objects(&mut Vec::new());
            let units = objects.par_iter().flat_map_iter(Object::code_units);
            described.par_extend(
                units.flat_map_iter(|unit| {
                    object::ranges_of(input, &address_tables, unit).unwrap_or_default()
                }),
            );
        }
        merge(&mut described);
        DebugInfo { input, host, described, warnings }
    }

    /// Whether a debugger will know the code at `address`.
    fn describes(&self, address: u64) -> bool {
        !crate::base::sorted::overlapping(&self.described, &(address..address + 1), |range| range).is_empty()
    }

    /// gdb takes any address below a function's entry for part of its prologue, and moves a breakpoint on a line
    /// there to the entry. So the cold part of a described function does not go back to the vacated bytes.
    pub fn keep_cold_code_above_entries(&self, program: &Program, bodies: &mut [Body]) {
        for body in bodies.iter_mut().filter(|_| !self.described.is_empty()) {
            if body.function.is_some_and(|id| self.describes(program.function(id).address())) {
                body.cold.home = None;
            }
        }
    }

    /// Returns the sections that change. Split DWARF that changes goes beside the output.
    pub fn update(self, program: &Program, layout: &Layout) -> crate::Result<Updated> {
        let mut warnings = self.warnings;
        let Some(input) = self.input.filter(|_| !layout.bodies.is_empty()) else {
            return Ok(Updated { warnings, ..Updated::default() });
        };
        let (mut sections, side_files) =
            update_units(&input, &AddressMap::new(program, layout), self.host, &mut warnings)?;
        match frames::update(program, layout, &mut warnings) {
            Ok(section) => sections.extend(section),
            Err(fault) => warnings.push(frames::warning(&fault)),
        }
        Ok(Updated { sections, side_files, warnings })
    }
}

/// The debug information that changes.
#[derive(Default)]
pub struct Updated {
    pub sections: Vec<NewSection>,
    pub side_files: Vec<SideFile>,
    pub warnings: Vec<String>,
}

fn update_units(
    input: &Input,
    map: &AddressMap,
    host: &HostOptions,
    warnings: &mut Vec<String>,
) -> crate::Result<(Vec<NewSection>, Vec<SideFile>)> {
    let (objects, address_tables) = input.objects(warnings);
    let units = || objects.iter().flat_map(|object| &object.units);
    let package = host.package.as_deref().filter(|_| units().any(|unit| unit.split_id().is_some()));
    let package = package.map(|path| std::fs::read(path).map_err(crate::Error::io(path))).transpose()?;
    let job = Job {
        input,
        map,
        address_tables,
        package: package.as_deref().map(split::Container::parse),
        output: host.output.as_deref(),
    };

    let outcomes: Vec<_> = objects
        .par_iter()
        .enumerate()
        .with_max_len(1)
        .map(|(index, object)| job.run(index, object))
        .collect();
    let (mut updates, mut lines) = (Vec::new(), Vec::new());
    for outcome in outcomes {
        updates.extend(outcome.update);
        lines.extend(outcome.lines);
        warnings.extend(outcome.warnings);
    }
    output::assemble(&job, &objects, updates, lines)
}

#[derive(Default)]
struct Outcome {
    update: Option<object::Update>,
    lines: Vec<(Range<usize>, Vec<u8>)>,
    warnings: Vec<String>,
}

impl Job<'_> {
    fn run(&self, index: usize, object: &Object) -> Outcome {
        let mut outcome = Outcome::default();
        let mut moved: Vec<&Unit> = Vec::new();
        for unit in object.code_units() {
            match object::ranges_of(self.input, &self.address_tables, unit) {
                Ok(ranges) => {
                    moved.extend(ranges.iter().any(|range| self.map.touches(range)).then_some(unit))
                }
                Err(fault) => outcome.warnings.push(self.input.blame(unit, &fault)),
            }
        }
        if moved.is_empty() {
            return outcome;
        }
        let update_lines = |unit: &&Unit| {
            let offset = unit.root_value(&[gimli::DW_AT_stmt_list])? as usize;
            Some(
                lines::update(self.map, &self.input.line.bytes, offset)
                    .map_err(|fault| self.input.blame(unit, &fault)),
            )
        };
        let (update, lines): (_, Vec<_>) = rayon::join(
            || object.update(self, index, &mut outcome.warnings),
            || moved.par_iter().filter_map(update_lines).collect(),
        );
        for table in lines {
            match table {
                Ok(table) => outcome.lines.push(table),
                Err(warning) => outcome.warnings.push(warning),
            }
        }
        Outcome { update, ..outcome }
    }
}
