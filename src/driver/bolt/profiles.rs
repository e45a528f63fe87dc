//! The command lines of BOLT's that only read and write profiles.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::flags::Flags;
use crate::driver::{files, rewrite};
use crate::profile::model::Profile;
use crate::profile::{Format, Loader};

const PROFILE_FLAGS: [&str; 5] = ["data", "data2", "b", "p", "perfdata"];

pub fn profile_paths(flags: &Flags) -> Vec<PathBuf> {
    PROFILE_FLAGS.iter().flat_map(|name| flags.values(name)).map(PathBuf::from).collect()
}

pub fn aggregate(flags: &Flags, binary: &Path, output: &Path) -> Result<()> {
    let written: Vec<_> = flags.last("w").map(Path::new).into_iter().chain([output]).collect();
    files::refuse_overwriting(&written, &[profile_paths(flags), vec![binary.into()]].concat())?;
    let profile = load(flags, binary)?;
    let format = if flags.text("profile-format") == Some("yaml") { Format::Yaml } else { Format::Fdata };
    write(output, format, &profile)?;
    flags.last("w").map_or(Ok(()), |path| write(path.as_ref(), Format::Yaml, &profile))
}

/// `llvm-bolt -w FILE`
pub fn write_yaml_copy(flags: &Flags, binary: &Path) -> Result<()> {
    flags.last("w").map_or(Ok(()), |path| write(path.as_ref(), Format::Yaml, &load(flags, binary)?))
}

pub fn merge_fdata(words: &[OsString]) -> Result<()> {
    let flags = Flags::parse("merge-fdata", &["o= q", "print="], words)?;
    let inputs: Vec<_> = flags.values("files").map(PathBuf::from).collect();
    // A running total may be among the inputs, since its counts live on in the sum. Live counters may not.
    let is_text = |path: &&PathBuf| files::map(path).is_ok_and(|bytes| !bytes.contains(&0));
    let others: Vec<_> = inputs.iter().filter(|path| !is_text(path)).collect();
    files::refuse_overwriting(flags.last("o").as_slice(), &others)?;
    let profile = sum(Loader::default(), &inputs)?;
    // Like BOLT's tool, answer YAML with YAML.
    let is_yaml = inputs[0].is_file() && files::map(&inputs[0])?.starts_with(b"---");
    let format = if is_yaml { Format::Yaml } else { Format::Fdata };
    match flags.last("o") {
        Some(path) => write(path.as_ref(), format, &profile),
        None if flags.is_on("q") && is_yaml => Ok(()),
        None => io::stdout().write_all(&format.write(&profile)?).context("cannot write to standard output"),
    }
}

fn load(flags: &Flags, binary: &Path) -> Result<Profile> {
    let paths = profile_paths(flags);
    ensure!(!paths.is_empty(), "name the recording with -p FILE");
    let _progress = rewrite::spinner(format!("reading {}", paths[0].display()));
    let ignores_branch_stacks = ["nl", "ba", "basic-events"].iter().any(|name| flags.is_on(name));
    sum(Loader { binary: Some(binary), ignores_branch_stacks, ..Loader::default() }, &paths)
}

fn sum(loader: Loader, paths: &[PathBuf]) -> Result<Profile> {
    Ok(loader.load(paths.iter().map(|path| (1.0, path.as_path())))?.0)
}

fn write(path: &Path, format: Format, profile: &Profile) -> Result<()> {
    files::replace(path, &format.write(profile)?, files::DATA)
}
