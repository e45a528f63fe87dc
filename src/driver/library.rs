//! Calling the library, and preparing what it returns for the disk. Links and commands share this.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::files::{self, Batch};
use super::interrupt::Temporary;
use super::messages::warn;
use crate::base::SideFile;
use crate::emit::OutputFile;
use crate::profile::counts;
use crate::{Error, Options, Output, capi};

/// How many outputs the option `report` was given for.
#[derive(Clone, Copy, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub enum Scope {
    OneOutput,
    WholeBuild,
}

/// One rewrite, with the files that it reads and writes.
pub struct Job {
    pub options: Options,
    /// Where the report goes: one path, or two in a whole build.
    reports: Vec<PathBuf>,
}

impl Job {
    pub fn new(options: Options, scope: Scope) -> Self {
        let reports = match (&options.report, &options.host.output) {
            (Some(report), Some(output)) => report_paths(report, output, scope),
            (report, _) => report.iter().cloned().collect(),
        };
        Self { options, reports }
    }

    /// Fails before any work is done, if the reports or `outputs` would destroy a profile or one of `inputs`.
    pub fn check(&self, outputs: &[&Path], inputs: &[&Path]) -> Result<()> {
        let written: Vec<_> =
            outputs.iter().copied().chain(self.reports.iter().map(|path| &**path)).collect();
        files::refuse_overwriting(&written, inputs)?;
        files::refuse_overwriting(&written, &self.profile_files())?;
        for report in &self.reports {
            let (name, folder) = (report.display(), files::folder_of(report));
            ensure!(!files::is_compiled(report), "the report would overwrite {name}, which is compiled code");
            // A folder for each output's report is made. A missing folder for a single one is a slip.
            let is_named = self.options.report.as_ref() == Some(report);
            ensure!(
                folder.is_dir() || !is_named,
                "cannot write {name}: there is no folder {}",
                folder.display()
            );
        }
        Ok(())
    }

    /// The report is returned among the side files, unless it is wanted to explain a rejection.
    pub fn rewrite<'a>(&self, image: &'a [u8]) -> Result<Output<OutputFile<'a>>> {
        let run = |options: &Options| capi::stop_panic(|| crate::rewrite_unwritten(image, options));
        let Some(name) = self.reports.first().and_then(|report| report.file_name()) else {
            return Ok(run(&self.options)?);
        };
        let folder = Temporary::folder()?;
        let draft = folder.join(name);
        let outcome = run(&Options { report: Some(draft.clone()), ..self.options.clone() });
        let text = fs::read(&draft).ok();
        let reports = (self.reports.iter())
            .filter_map(|path| Some(SideFile { path: path.clone(), bytes: text.clone()? }));
        match outcome {
            Ok(mut output) => {
                output.side_files.extend(reports);
                Ok(output)
            }
            Err(error) => {
                let mut batch = Batch::default();
                for report in reports {
                    batch.add_with_folder(&report.path, &report.bytes)?;
                }
                batch.commit()?;
                Err(error.into())
            }
        }
    }

    fn profile_files(&self) -> Vec<PathBuf> {
        let folders = self.options.profile.iter().chain(&self.options.instrument);
        let entries = folders.filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
        let is_counts = |path: &PathBuf| path.extension() == Some(OsStr::new(counts::EXTENSION));
        entries.map(|entry| entry.path()).filter(is_counts).chain(self.options.profile.clone()).collect()
    }
}

/// The reason, if `error` only says that the library cannot serve the image.
pub fn declined(error: &anyhow::Error) -> Option<&str> {
    if let Some(Error::Declined(reason)) = error.downcast_ref() { Some(reason) } else { None }
}

/// Prints the warnings about the output at `path`, and completes the batch that holds its image.
pub fn commit<Bytes>(path: &Path, output: &Output<Bytes>, mut batch: Batch) -> Result<()> {
    output.warnings.iter().for_each(|warning| warn(&format!("{}: {warning}", path.display())));
    let written: Vec<_> = output.side_files.iter().map(|file| &*file.path).chain([path]).collect();
    let profiles: Vec<_> = output.dependencies.iter().filter(|file| !files::is_compiled(file)).collect();
    files::refuse_overwriting(&written, &profiles)?;
    for file in &output.side_files {
        batch.add_with_folder(&file.path, &file.bytes)?;
    }
    batch.commit()
}

/// A `%` in the report's name stands for the output, and a folder means `%.json` in it. With neither, each link
/// of a whole build would replace the last one's report, so it also writes a copy that is named after its output.
fn report_paths(report: &Path, output: &Path, scope: Scope) -> Vec<PathBuf> {
    if report.is_dir() || report.as_os_str().as_bytes().ends_with(b"/") {
        return report_paths(&report.join("%.json"), output, scope);
    }
    let name = report.file_name().unwrap_or_default().as_bytes();
    let label = label(output, files::folder_of(report)).unwrap_or_default();
    let named = |parts: &[&[u8]]| report.with_file_name(OsString::from_vec(parts.concat()));
    match memchr::memchr(b'%', name) {
        Some(at) => vec![named(&[&name[..at], &label, &name[at + 1..]])],
        None if scope == Scope::WholeBuild && !files::is_special(report) => {
            let (stem, extension) = name.split_at(memchr::memrchr(b'.', name).unwrap_or(name.len()));
            vec![named(&[stem, b".", &label, extension]), report.into()]
        }
        None => vec![report.into()],
    }
}

/// The output's path as one word, without the folders that it shares with `folder`. So `a/test` and `b/test`
/// get different reports.
fn label(output: &Path, folder: &Path) -> Result<Vec<u8>> {
    const LONGEST: usize = 200;
    let home = files::folder_of(output).canonicalize()?;
    let folder = std::path::absolute(folder)?
        .ancestors()
        .find_map(|made| made.canonicalize().ok())
        .unwrap_or_default();
    let shared = home.components().zip(folder.components()).take_while(|(one, other)| one == other).count();
    let name = output.file_name().context("the output has no name")?;
    let parts = home.components().skip(shared).map(Component::as_os_str).chain([name]);
    let label = parts.map(OsStr::as_bytes).collect::<Vec<_>>().join(&b'-');
    Ok(label[label.len().saturating_sub(LONGEST)..].into())
}
