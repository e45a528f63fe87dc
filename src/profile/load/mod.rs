//! From files of any format to one profile.

mod bat;
mod binary;
mod copies;
mod mappings;
mod recording;
mod retrace;
mod symbolize;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use binary::{Binary, BinaryFile};
pub use recording::is_library;

use super::counts;
use super::fault::fault;
use super::format::{self, Content, Recorded, measure};
use super::model::Profile;
use super::model::names::Names;
use super::model::trace::Trace;
use crate::elf::Image;
use crate::{Error, Options, Result};
use recording::{ADVICE, Unusable, Wanted};
use symbolize::{fits, symbolize};

/// A link's profiles.
#[derive(Default)]
pub struct Loaded<'a> {
    /// Their sum.
    pub profile: Profile,
    /// The names under which they would know the image's functions.
    pub names: Names<'a>,
    /// The files and folders that decide what they say.
    pub dependencies: Vec<PathBuf>,
}

pub fn load<'a>(options: &Options, image: Option<&Image<'a>>) -> Result<Loaded<'a>> {
    if options.profile.is_empty() {
        return Ok(Loaded::default());
    }
    let names = image.map(|image| Names::of_input(image, options));
    let (mut files, mut folders) = (Vec::new(), Vec::new());
    for path in &options.profile {
        match path.is_dir() {
            true => files.extend(
                counts::files_for(path, image.zip(names.as_ref())).inspect(|_| folders.push(path.clone()))?,
            ),
            false => files.push(path.clone()),
        }
    }
    let (input, output, is_optional) =
        (options.input.as_deref(), options.host.output.as_deref(), options.if_profiled);
    let loader = Loader {
        binary: options.profiled_binary.as_deref(),
        wanted: image.zip(names.as_ref()).map(|(image, names)| Wanted {
            image,
            names,
            input,
            output,
            is_optional,
        }),
        ..Loader::default()
    };
    let (profile, _) = loader.load(files.iter().map(|path| (1.0, path.as_path())))?;
    if let Some(folder) = folders.first().filter(|_| files.is_empty()) {
        return Err(Error::Declined(format!(
            "{} holds no profile of this program from an instrumented run; name other profiles by their files",
            folder.display()
        )));
    }
    let dependencies = files.into_iter().chain(folders).chain(options.profiled_binary.clone()).collect();
    Ok(Loaded { profile, names: names.unwrap_or_default(), dependencies })
}

#[derive(Clone, Copy, Default)]
pub struct Loader<'a> {
    /// The binary that the profiles were taken on.
    pub binary: Option<&'a Path>,
    /// The program that a profile is wanted for. Without it, the busiest one in a recording is taken.
    pub wanted: Option<Wanted<'a>>,
    /// Use a recording's plain samples even if it has branch stacks.
    pub ignores_branch_stacks: bool,
}

/// The binary that the user named, or what is wrong with it.
type Named<'a> = Result<(&'a BinaryFile, Binary<'a>), String>;

impl Loader<'_> {
    /// Sums profiles, each with a weight. Also returns the profiled binary, if that is known.
    pub fn load<'p>(
        &self,
        inputs: impl Iterator<Item = (f64, &'p Path)>,
    ) -> Result<(Profile, Option<BinaryFile>)> {
        let inputs: Vec<(f64, &Path)> = inputs.collect();
        let near = inputs.first().map(|&(_, path)| self.places(path)).unwrap_or_default();
        // A recording may know where the rest of the binary is, so a fault counts only once the binary is needed.
        let file = self.binary.map(|path| BinaryFile::open(path, &near).map_err(unusable));
        let named = file.as_ref().map(|file| {
            let file = file.as_ref().map_err(String::clone)?;
            Ok((file, file.parse().map_err(unusable)?))
        });
        let mut found = None;
        // Sums of about equal size, as in a binary counter, so that a fleet's profiles need not fit in memory.
        let mut sums: Vec<Profile> = Vec::new();
        for (number, &(weight, path)) in (1u64..).zip(&inputs) {
            let mut profile = self.read(path, named.as_ref(), &mut found)?;
            sums.iter().try_for_each(|sum| check_events(sum, &profile, path))?;
            profile.scale(weight);
            let mut parts = sums.split_off(sums.len() - number.trailing_zeros() as usize);
            parts.push(profile);
            sums.push(sum_of_canonical(parts));
        }
        let profile = sum_of_canonical(sums);
        let profile = if let Some(Ok((_, binary))) = named { binary.add_shapes(profile) } else { profile };
        Ok((profile, found.or(file.and_then(Result::ok))))
    }

    fn read(&self, path: &Path, named: Option<&Named>, found: &mut Option<BinaryFile>) -> Result<Profile> {
        let binary = || {
            let named = named.map(|named| named.as_ref().map_err(|cause| Error::Options(cause.clone())));
            named.transpose().map(|named| named.map(|(_, binary)| binary))
        };
        if path.is_dir() {
            let files = counts::files_for(path, binary()?.map(|binary| (&binary.image, &binary.names)))?;
            let profile = Profile::sum(files.iter().map(|file| counts::read(file)).collect::<Result<_>>()?);
            return if files.is_empty() {
                Err(fault(path, "the folder holds no profile of the program"))
            } else {
                Ok(profile)
            };
        }
        let profile = match (format::read(path)?, named) {
            (Content::Counts(profile), _) => return binary().map(|_| profile),
            (Content::Addresses(trace), _) => {
                let binary =
                    binary()?.ok_or_else(|| fault(path, format!("it holds only addresses; {ADVICE}")))?;
                self.symbolize(binary.retrace(trace), binary)
            }
            (Content::Recording(recording), Some(Ok((file, binary)))) if file.has_symbols() => {
                self.read_recording(path, &recording, file, binary)?
            }
            (Content::Recording(recording), _) => {
                let file = found.insert(self.find_binary(path, &recording)?);
                self.read_recording(path, &recording, file, &file.parse()?)?
            }
        };
        if profile.is_empty() {
            return Err(fault(path, format!("none of its addresses lies in a function; {ADVICE}")));
        }
        Ok(profile)
    }

    /// The files beside which a user is likely to keep a binary.
    fn places<'p>(&'p self, profile: &'p Path) -> Vec<&'p Path> {
        let of_link = self.wanted.iter().flat_map(|wanted| [wanted.input, wanted.output]).flatten();
        [profile].into_iter().chain(of_link).collect()
    }

    fn find_binary(&self, path: &Path, recording: &[Recorded]) -> Result<BinaryFile> {
        let near = self.places(path);
        if let Some(named) = self.binary {
            let ran = recording.iter().map(|file| &*file.path);
            let near = Vec::from_iter(near.into_iter().chain(ran));
            return BinaryFile::open(named, &near).map_err(|error| Error::Options(unusable(error)));
        }
        let chosen = match self.wanted {
            Some(wanted) => wanted.choose(recording, &near),
            None => recording::open(&recording[0], &near).map_err(Unusable::Unreadable),
        };
        chosen.map_err(|unusable| match unusable {
            Unusable::OtherProgram(cause) => Error::Declined(format!("{}: {cause}", path.display())),
            Unusable::Unreadable(cause) => fault(path, cause),
        })
    }

    fn read_recording(
        &self,
        path: &Path,
        recording: &[Recorded],
        file: &BinaryFile,
        binary: &Binary,
    ) -> Result<Profile> {
        let trace = recording::trace_of(binary, recording, file.is_rewritten())
            .map_err(|cause| fault(path, cause))?;
        let absent = || fault(path, format!("profiled-binary {} has no samples in it", file.code.identity()));
        let trace = binary.retrace(trace.ok_or_else(absent)?);
        let is_known_by_id = recording.iter().any(|file| recording::is_copy_of(file, &binary.image));
        if !is_known_by_id && !fits(&trace, binary) {
            return Err(fault(
                path,
                format!("{} seems to have been rebuilt since; {ADVICE}", binary.path.display()),
            ));
        }
        Ok(self.symbolize(trace, binary))
    }

    fn symbolize(&self, mut trace: Trace, binary: &Binary) -> Profile {
        let has_branches = !trace.branches.is_empty() || !trace.runs.is_empty();
        if has_branches && (!self.ignores_branch_stacks || trace.samples.is_empty()) {
            trace.samples.clear();
        } else {
            trace = Trace { samples: trace.samples, events: trace.events, ..Trace::default() };
        }
        symbolize(&trace, binary)
    }
}

/// Refuses to add samples of one thing to samples of another.
fn check_events(sum: &Profile, next: &Profile, path: &Path) -> Result<()> {
    let measures = |profile: &Profile| -> BTreeSet<String> {
        profile
            .events
            .iter()
            .filter(|_| !profile.samples.is_empty())
            .map(|event| measure(event).into())
            .collect()
    };
    let (ours, theirs) = (measures(sum), measures(next));
    match (sum.events.first(), next.events.first()) {
        (Some(one), Some(other)) if !ours.is_empty() && !theirs.is_empty() && ours.is_disjoint(&theirs) => {
            Err(fault(
                path,
                format!(
                    "its samples of {other} cannot be added to samples of {one}; record all runs with one event"
                ),
            ))
        }
        _ => Ok(()),
    }
}

fn sum_of_canonical(mut parts: Vec<Profile>) -> Profile {
    if parts.len() == 1 { parts.remove(0) } else { Profile::sum(parts) }
}

fn unusable(error: Error) -> String {
    format!("profiled-binary {error}")
}
