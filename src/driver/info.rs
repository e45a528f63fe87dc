//! `hotlink info`: what hotlink has done to a file, read from the file alone.

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use object::{Object, ObjectSection};
use serde::Serialize;

use super::files;
use super::messages::{ChildFailed, describe, print_error, say};
use crate::base::stamp::{self, Purpose, Stamp};
use crate::elf::CODE_SECTION;

#[derive(clap::Args)]
pub struct Arguments {
    /// Executables and shared objects, which may be stripped
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Fail unless every file is in this state
    #[arg(long, value_name = "STATE")]
    expect: Option<State>,

    /// Print a JSON array, with an object for each file
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum State {
    Plain,
    Instrumented,
    Optimized,
    Shuffled,
    RewrittenByBolt,
}

#[derive(Serialize)]
struct Info {
    file: String,
    state: State,
    #[serde(flatten)]
    stamp: Option<Stamp>,
}

pub fn run(Arguments { files, expect, json }: &Arguments) -> Result<()> {
    let (mut infos, mut faults) = (Vec::new(), Vec::new());
    for path in files {
        match Info::read(path) {
            Ok(info) => infos.push(info),
            Err(error) => faults.push(describe(&error)),
        }
    }
    match json {
        true => say(serde_json::to_string_pretty(&infos)?)?,
        false => infos.iter().try_for_each(say)?,
    }
    for Info { file, state, .. } in &infos {
        faults.extend(
            expect.filter(|wanted| wanted != state).map(|wanted| format!("{file} is {state}, not {wanted}")),
        );
    }
    faults.iter().for_each(|fault| print_error(fault));
    ensure!(faults.is_empty(), ChildFailed(1));
    Ok(())
}

impl Info {
    fn read(path: &Path) -> Result<Info> {
        let (bytes, file) = (files::map(path)?, path.display().to_string());
        ensure!(bytes.starts_with(&object::elf::ELFMAG), "{file} is not an ELF file");
        let elf = object::File::parse(&*bytes).with_context(|| format!("{file} is damaged"))?;
        let stamp =
            find_stamp(&elf, &bytes).with_context(|| format!("{file}: cannot read {}", stamp::SECTION))?;
        let has = |name| elf.section_by_name(name).is_some();
        let state = match stamp.as_ref().map(|stamp| stamp.purpose) {
            Some(Purpose::Optimized) => State::Optimized,
            Some(Purpose::Instrumented) => State::Instrumented,
            Some(Purpose::Shuffled) => State::Shuffled,
            Some(Purpose::Copied) => State::Plain,
            // The first release left no stamp, and a separate debug file has only the names of sections.
            None if has(".hotlink.counters") => State::Instrumented,
            None if has(CODE_SECTION) => State::Optimized,
            None if has(".note.bolt_info") || has(".bolt.org.text") => State::RewrittenByBolt,
            None => State::Plain,
        };
        Ok(Info { file, state, stamp })
    }
}

fn find_stamp(elf: &object::File, bytes: &[u8]) -> Result<Option<Stamp>> {
    if elf.sections().next().is_none() {
        // Some packagers drop the section headers, but the stamp is loaded and so still there.
        let parse = |start| serde_json::Deserializer::from_slice(&bytes[start..]).into_iter().next()?.ok();
        return Ok(memchr::memmem::rfind_iter(bytes, br#"{"version":"#).find_map(parse));
    }
    let text = elf.section_by_name(stamp::SECTION).map(|section| section.data()).transpose()?;
    Ok(text.filter(|text| !text.is_empty()).map(serde_json::from_slice).transpose()?)
}

impl Display for State {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Display for Info {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.file, self.state)?;
        let Some(Stamp { version, purpose, profiles, functions, moved_functions, optimized_percent }) =
            &self.stamp
        else {
            return Ok(());
        };
        let verb = if *purpose == Purpose::Copied { ", but copied" } else { "" };
        write!(out, "{verb} by hotlink {version}")?;
        if !profiles.is_empty() {
            write!(out, " with {}", profiles.join(", "))?;
        }
        write!(out, "; {moved_functions} of {functions} functions moved")?;
        optimized_percent
            .map_or(Ok(()), |percent| write!(out, ", with {percent:.2}% of the profile's weight"))
    }
}
