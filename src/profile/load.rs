//! From files of any format to one profile.

use std::path::{Path, PathBuf};

use super::binary::{Binary, BinaryFile, fault};
use super::counts;
use super::format::{self, Content, Recorded};
use super::model::Profile;
use super::names::{LEAST_AGREEMENT, Names};
use super::symbolize::{fits, symbolize};
use super::trace::Trace;
use crate::elf::Image;
use crate::{Error, Options, Result};

const ADVICE: &str = "name the binary that was profiled with profiled-binary (--binary to `hotlink profile`)";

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
    let names = image.map(if options.is_gathered { Names::of_gathered } else { Names::of });
    let (mut files, mut folders) = (Vec::new(), Vec::new());
    for path in &options.profile {
        match path.is_dir() {
            true => files.extend(
                counts::files_for(path, image.zip(names.as_ref())).inspect(|_| folders.push(path.clone()))?,
            ),
            false => files.push(path.clone()),
        }
    }
    let loader = Loader {
        binary: options.profiled_binary.as_deref(),
        program: names.as_ref(),
        optional_for: options.host.output.as_deref().filter(|_| options.if_profiled),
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
    pub program: Option<&'a Names<'a>>,
    /// The output of a link that is declined if a recording has not seen its program.
    pub optional_for: Option<&'a Path>,
    /// Use a recording's plain samples even if it has branch stacks.
    pub ignores_branch_stacks: bool,
}

impl Loader<'_> {
    /// Sums profiles, each with a weight. Also returns the profiled binary, if that is known.
    pub fn load<'p>(
        &self,
        inputs: impl Iterator<Item = (f64, &'p Path)>,
    ) -> Result<(Profile, Option<PathBuf>)> {
        let file = self.binary.map(BinaryFile::open).transpose().map_err(unusable)?;
        let binary = file.as_ref().map(BinaryFile::parse).transpose().map_err(unusable)?;
        let mut binary_path = self.binary.map(PathBuf::from);
        // Sums of about equal size, as in a binary counter, so that a fleet's profiles need not fit in memory.
        let mut sums: Vec<Profile> = Vec::new();
        for (number, (weight, path)) in (1u64..).zip(inputs) {
            let mut profile = self.read(path, binary.as_ref(), &mut binary_path)?;
            profile.scale(weight);
            let mut parts = sums.split_off(sums.len() - number.trailing_zeros() as usize);
            parts.push(profile);
            sums.push(sum_of_canonical(parts));
        }
        let profile = sum_of_canonical(sums);
        Ok((if let Some(binary) = binary { binary.add_shapes(profile) } else { profile }, binary_path))
    }

    fn read(&self, path: &Path, binary: Option<&Binary>, found: &mut Option<PathBuf>) -> Result<Profile> {
        if path.is_dir() {
            let files = counts::files_for(path, binary.map(|binary| (&binary.image, &binary.names)))?;
            let profile = Profile::sum(files.iter().map(|file| counts::read(file)).collect::<Result<_>>()?);
            return if files.is_empty() {
                Err(fault(path, "the folder holds no profile of the program"))
            } else {
                Ok(profile)
            };
        }
        let profile = match (format::read(path)?, binary) {
            (Content::Counts(profile), _) => return Ok(profile),
            (Content::Addresses(trace), Some(binary)) => self.symbolize(trace, binary),
            (Content::Addresses(_), None) => {
                return Err(fault(path, format!("it holds only addresses; {ADVICE}")));
            }
            (Content::Recording(recording), Some(binary)) => {
                let absent =
                    || fault(path, format!("profiled-binary {} has no samples in it", identity(binary)));
                self.symbolize(binary.trace_in(&recording).ok_or_else(absent)?, binary)
            }
            (Content::Recording(recording), None) => {
                let is_unseen =
                    |output: &Path| recording.iter().all(|it| it.path.file_name() != output.file_name());
                let file = self.choose(&recording).map_err(|cause| match self.optional_for {
                    Some(output) if is_unseen(output) => Error::Declined(cause),
                    _ => fault(path, format!("{cause}; {ADVICE}")),
                })?;
                let binary = file.parse()?;
                let trace = binary.trace_in(&recording).unwrap_or_default();
                let has_no_id = recording.iter().any(|it| it.path == file.path && it.build_id.is_none());
                if has_no_id && !fits(&trace, &binary) {
                    let cause = format!("{} seems to have been rebuilt since; {ADVICE}", file.path.display());
                    return Err(fault(path, cause));
                }
                *found = Some(file.path.clone());
                self.symbolize(trace, &binary)
            }
        };
        if profile.is_empty() {
            return Err(fault(path, format!("none of its addresses lies in a function; {ADVICE}")));
        }
        Ok(profile)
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

    /// The recorded file that is most like the program. If none is, the busiest file that could not be looked
    /// at is probably the one.
    fn choose(&self, recording: &[Recorded]) -> Result<BinaryFile, String> {
        let Some(program) = self.program else {
            return open_recorded(&recording[0], |_| ()).map(|(file, ())| file);
        };
        let stems = program.stems();
        let (mut best, mut first_failure) = (None, None);
        for recorded in recording {
            match open_recorded(recorded, |binary| binary.names.stems().agreement(&stems)) {
                Ok((file, agreement))
                    if agreement > best.as_ref().map_or(LEAST_AGREEMENT, |&(_, best)| best) =>
                {
                    best = Some((file, agreement));
                }
                Ok(_) => {}
                Err(cause) => first_failure = first_failure.or(Some(cause)),
            }
        }
        best.map(|(file, _)| file).ok_or_else(|| match first_failure {
            Some(cause) => format!("found no samples of this program ({cause})"),
            None => "found no samples of this program".into(),
        })
    }
}

/// Opens a file where a recording saw it, and looks at it if it is still the same.
fn open_recorded<T>(recorded: &Recorded, look: impl Fn(&Binary) -> T) -> Result<(BinaryFile, T), String> {
    let file = BinaryFile::open(&recorded.path).map_err(|error| error.to_string())?;
    let binary = file.parse().map_err(|error| error.to_string())?;
    if let Some(id) = recorded.build_id.as_ref().filter(|id| !binary.has_build_id(id)) {
        return Err(format!("{} was sampled with build ID {}", identity(&binary), hex(id)));
    }
    let seen = look(&binary);
    drop(binary);
    Ok((file, seen))
}

fn sum_of_canonical(mut parts: Vec<Profile>) -> Profile {
    if parts.len() == 1 { parts.remove(0) } else { Profile::sum(parts) }
}

fn unusable(error: Error) -> Error {
    Error::Options(format!("profiled-binary {error}"))
}

fn identity(binary: &Binary) -> String {
    let id = binary.image.build_id().map_or("no build ID".into(), |id| format!("build ID {}", hex(id)));
    format!("{}, which has {id},", binary.path.display())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
