//! Split DWARF: the image has only a skeleton of each unit, and its entries are in a `.dwo` or `.dwp` file.
//!
//! Those files hold lengths and lists, so they change too. They are the user's, and other links may use them.
//! So a changed `.dwo` file is written to a folder beside the output, and its skeleton gets that name and a new
//! ID, which keeps a debugger from pairing it with an old package. A package is written as the output's.

mod container;
mod index;

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gimli::constants::*;
use rayon::prelude::*;

pub use container::Container;

use super::abbreviations::{self, Twins};
use super::bytes::store;
use super::edits::{Edits, Value};
use super::entries::{Base, Changes, Updater};
use super::input::{Input, string_slot};
use super::lists::{Kind, Source};
use super::output::Changed;
use super::pool::Pool;
use super::sites::Sites;
use super::unit::{Field, Unit};
use super::{Fault, Job, Result};
use crate::Error;
use crate::base::SideFile;

const NAME: &[DwAt] = &[DW_AT_dwo_name, DW_AT_GNU_dwo_name];

/// What changes in the split units of one object.
pub struct Update {
    pub changes: Changes,
    /// The input's ID of the first unit.
    id: u64,
    /// Absent for units in a package.
    file: Option<File>,
}

struct File {
    from: PathBuf,
    to: PathBuf,
    /// Where each skeleton has the offset of the name: in `.debug_info`, or else in `.debug_str_offsets`.
    names: Vec<(bool, Field)>,
}

fn beside(output: &Path, suffix: &str) -> PathBuf {
    let mut path = output.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// `object` is a number that tells files of one name apart. `edits` are those of the skeletons.
pub fn update(
    job: &Job,
    object: usize,
    skeletons: &[(&Unit, Base)],
    pool: &mut Pool,
    edits: &mut Edits,
) -> Result<Update> {
    let output = job.output.ok_or(Fault::Unsupported("split DWARF without the output's name"))?;
    let id = |unit: &Unit| unit.split_id().expect("a skeleton has an ID");
    let (file, (mut changes, ids)) = match &job.package {
        Some(Ok(package)) => (None, update_units(job, package, skeletons, pool)?),
        Some(Err(fault)) => return Err(Fault::Other(format!("its package: {fault}"))),
        None => {
            let file = File::new(job.input, skeletons, output, object)?;
            let in_file =
                |cause: &dyn std::fmt::Display| Fault::Other(format!("{}: {cause}", file.from.display()));
            let bytes = fs::read(&file.from).map_err(|error| in_file(&error))?;
            let updated = Container::parse(&bytes).and_then(|dwo| update_units(job, &dwo, skeletons, pool));
            let updated = updated.map_err(|fault| in_file(&fault))?;
            (Some(file), updated)
        }
    };
    let layout = pool.digest();
    for ((skeleton, _), split_id) in skeletons.iter().zip(ids) {
        if file.is_some() {
            let new_id = Value::Fixed(id(skeleton).1 ^ layout);
            edits.set(id(skeleton).0, new_id);
            changes.edits.set(split_id, new_id);
        }
        skeleton.root(&[DW_AT_GNU_ranges_base]).inspect(|base| edits.set(base.field, Value::Fixed(0)));
    }
    Ok(Update { changes, id: id(skeletons[0].0).1, file })
}

/// Also returns where each unit has its ID.
fn update_units(
    job: &Job,
    container: &Container,
    skeletons: &[(&Unit, Base)],
    pool: &mut Pool,
) -> Result<(Changes, Vec<Field>)> {
    let id = |unit: &Unit| unit.split_id().map_or(0, |(_, id)| id);
    let (encoding, tables) = (skeletons[0].0.encoding(), container.tables_of(id(skeletons[0].0))?);
    let first = container.unit(id(skeletons[0].0))?;
    let abbreviations = abbreviations::parse(tables.abbreviations, &first)?;
    let mut changes =
        Changes::new(Twins::new(tables.abbreviations, first.abbreviations().1 as usize)?, encoding, true);
    let mut updater = Updater { map: job.map, pool, changes: &mut changes };
    let (mut listed, mut ids) = (Vec::new(), Vec::new());
    for &(skeleton, mut base) in skeletons {
        let unit = container.unit(id(skeleton))?;
        let mut sources = Kind::ALL.map(|kind| Source::new(kind, &unit, tables.lists[kind as usize], true));
        if encoding.version < 5 {
            sources[Kind::Ranges as usize] = job.input.lists_of(Kind::Ranges, skeleton);
            sources[Kind::Ranges as usize].origin =
                skeleton.root_value(&[DW_AT_GNU_ranges_base]).unwrap_or(0) as usize;
        } else {
            // Not every reader looks for the base in the skeleton.
            base.new = None;
        }
        listed.extend(updater.update(&Sites::find(&unit, &abbreviations)?, &sources, &mut base)?);
        ids.extend(unit.split_id().map(|(field, _)| field));
    }
    updater.convert(listed)?;
    Ok((changes, ids))
}

impl File {
    fn new(input: &Input, skeletons: &[(&Unit, Base)], output: &Path, object: usize) -> Result<File> {
        let path =
            |names| Path::new(OsStr::from_bytes(input.string(skeletons[0].0, names).unwrap_or_default()));
        let (folder, name) = (path(&[DW_AT_comp_dir]), path(NAME));
        let mut to = beside(output, "-dwo").join(format!("{object}-"));
        to.as_mut_os_string().push(name.with_extension("dwo").file_name().unwrap_or_default());
        // A relative name counts from the compiler's folder. Where that is ours, the build stays relocatable.
        if folder.is_absolute() && std::env::current_dir().is_ok_and(|here| here != folder) {
            to = std::path::absolute(&to).unwrap_or(to);
        }
        let locate = |(skeleton, _): &(&Unit, Base)| match skeleton.root(NAME)? {
            name if name.form == DW_FORM_strp => Some((true, name.field)),
            name if name.form == DW_FORM_line_strp => None,
            name => input.string(skeleton, NAME).and(string_slot(skeleton, name)).map(|slot| (false, slot)),
        };
        let names = skeletons.iter().map(locate).collect::<Option<_>>();
        let names = names.ok_or(Fault::Unsupported("a .dwo name outside .debug_str"))?;
        Ok(File { from: folder.join(name), to, names })
    }
}

/// Gives skeletons the names of their new files.
pub fn rename<'s>(input: &'s Input<'s>, updates: &[Update], info: &mut Cow<[u8]>, changed: &mut Changed<'s>) {
    let mut files = updates.iter().filter_map(|update| update.file.as_ref()).peekable();
    if files.peek().is_none() {
        return;
    }
    let old = input.strings();
    let (mut strings, mut offsets) = (old.plain.bytes.to_vec(), old.offsets.bytes.to_vec());
    for file in files {
        for &(is_in_info, field) in &file.names {
            let section = if is_in_info { info.to_mut() } else { &mut offsets };
            store(&mut section[field.range()], strings.len() as u64);
        }
        strings.extend(file.to.as_os_str().as_bytes().iter().chain(&[0]));
    }
    changed.add(&old.plain, Some(strings));
    changed.add(&old.offsets, Some(offsets).filter(|offsets| !offsets.is_empty()));
}

pub fn files(job: &Job, updates: Vec<Update>) -> crate::Result<Vec<SideFile>> {
    let file = |path: PathBuf, bytes: Result<Vec<u8>>| match bytes {
        Ok(bytes) => Ok(SideFile { path, bytes }),
        Err(fault) => Err(Error::Image(format!("cannot make {}: {fault}", path.display()))),
    };
    if let Some((Ok(package), output)) = job.package.as_ref().zip(job.output) {
        return Ok(vec![file(beside(output, ".dwp"), package.rewrite(updates))?]);
    }
    let copies = updates.into_par_iter().filter_map(|mut update| Some((update.file.take()?, update)));
    copies
        .map(|(File { from, to, .. }, update)| {
            let bytes = fs::read(&from).map_err(Error::io(from))?;
            file(to, Container::parse(&bytes).and_then(|dwo| dwo.rewrite(vec![update])))
        })
        .collect()
}
