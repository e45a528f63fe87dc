//! Keeping an image with relocations for each program that Cargo links.
//!
//! rustc deletes its objects after a link, so linking again later would mean compiling the crate again, with
//! all of its LTO. So this program stands in as rustc's wrapper, and from there as its linker. It runs each link
//! twice: as asked, so that Cargo's own file is the plain one, and with relocations into `target/hotlink/images`.
//! Cargo does not notice a wrapper, so it rebuilds nothing for this one, and shares its work with `cargo build`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::driver::files;
use crate::driver::interrupt::{self, Temporary};
use crate::driver::link::response_file;
use crate::driver::messages::ChildFailed;
use crate::{BuildId, HostOptions};

/// Set while we are the wrapper: the folder of the images, and the user's own wrapper or nothing.
const FOLDER: &str = "CARGO_HOTLINK_IMAGES";
const INNER_WRAPPER: &str = "CARGO_HOTLINK_INNER_WRAPPER";
/// Set while we are the linker. It names the real one.
const LINKER: &str = "CARGO_HOTLINK_LINKER";

const BUILD_ID: BuildId = BuildId::Digest(20);
/// Stripping must wait until after the rewrite, so an image's extension says what was asked for.
const STRIP_ALL: &str = "strip-all";
const STRIP_DEBUG: &str = "strip-debug";
const STRIP_NOTHING: &str = "whole";

#[derive(Clone, Deserialize, Serialize)]
pub struct Images(pub PathBuf);

pub struct Image {
    pub path: PathBuf,
    /// Tells this build of the program from others.
    pub build: String,
    pub host: HostOptions,
}

impl Images {
    /// Has `cargo` keep an image for each link from now on.
    pub fn install(&self, cargo: &mut Command, users_wrapper: Option<&Path>) -> Result<()> {
        cargo.env("RUSTC_WRAPPER", env::current_exe()?).env(FOLDER, &self.0);
        cargo.env(INNER_WRAPPER, users_wrapper.unwrap_or(Path::new("")));
        Ok(())
    }

    /// Undoes that for a program that Cargo runs, which may run Cargo in turn.
    pub fn uninstall(program: &mut Command) {
        program.env("RUSTC_WRAPPER", env::var_os(INNER_WRAPPER).unwrap_or_default());
        program.env_remove(FOLDER).env_remove(INNER_WRAPPER);
    }

    /// The image that was linked together with `plain`. It is found by that file's contents, so it is never stale.
    pub fn of(&self, plain: &Path) -> Result<Option<Image>> {
        let name = digest(&files::map(plain)?);
        let links = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut candidates = links.flat_map(|link| {
            [STRIP_ALL, STRIP_DEBUG, STRIP_NOTHING]
                .map(|strip| (link.path().join(&name).with_extension(strip), strip))
        });
        Ok(candidates.find(|(path, _)| path.exists()).map(|(path, strip)| {
            let (strip_all, strip_debug) = (strip == STRIP_ALL, strip == STRIP_DEBUG);
            Image {
                path,
                build: name.clone(),
                host: HostOptions { strip_all, strip_debug, build_id: Some(BUILD_ID), ..Default::default() },
            }
        }))
    }

    /// rustc tells the kind of a linker from its name, so ours gets the name of the real one.
    fn stand_in_for(&self, linker: &Path) -> Result<PathBuf> {
        let program = env::current_exe()?;
        let folder = self.0.join(format!("linkers-{}", digest(program.as_os_str().as_bytes())));
        let link = folder.join(linker.file_name().unwrap_or_default());
        match fs::create_dir_all(&folder).and_then(|()| std::os::unix::fs::symlink(program, &link)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                Err(error).with_context(|| format!("cannot make {}", link.display()))
            }
            _ => Ok(link),
        }
    }

    fn link_twice(&self, linker: &OsStr, arguments: &[OsString]) -> Result<()> {
        let link = |arguments: &[OsString]| {
            let mut command = Command::new(linker);
            let ended = interrupt::run(command.args(arguments).env_remove(LINKER));
            match ended.with_context(|| format!("cannot run {}", linker.display()))?.status {
                status if status.success() => Ok(()),
                status => bail!(ChildFailed::from(status)),
            }
        };
        let mut words = response_file::expand(arguments)?;
        let strip = words.iter().filter_map(|word| strip_level(word)).min().unwrap_or(STRIP_NOTHING);
        words.retain(|word| strip_level(word).is_none());
        let at = words.iter().rposition(|word| word == "-o").context("rustc named no output")? + 1;
        let plain = PathBuf::from(words.get(at).context("rustc named no output")?);

        // One folder for each of Cargo's files, so that a new image replaces the last.
        let folder = self.0.join(digest(plain.as_os_str().as_bytes()));
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let draft = folder.join(plain.file_name().unwrap_or_default());
        words[at] = draft.clone().into();
        let prefix = if words.iter().any(|word| word.as_bytes().starts_with(b"-Wl,")) { "-Wl," } else { "" };
        words.push(format!("{prefix}--emit-relocs").into());
        words.push(format!("{prefix}--build-id=0x{}", "00".repeat(BUILD_ID.placeholder_len())).into());
        if arguments.iter().any(|word| word.as_bytes().starts_with(b"@")) {
            let scratch = Temporary::folder()?;
            fs::write(scratch.join("arguments"), response_file::join(&words))?;
            link(&[["@".as_ref(), scratch.join("arguments").as_os_str()].into_iter().collect()])?;
        } else {
            link(&words)?;
        }

        // This one comes last, so that a map or other side file describes Cargo's file.
        link(arguments)?;
        Ok(fs::rename(draft, folder.join(digest(&files::map(&plain)?)).with_extension(strip))?)
    }
}

/// If rustc has started this program as its linker, does that job.
pub fn as_linker(arguments: &[OsString]) -> Option<Result<ExitCode>> {
    let (linker, images) = (env::var_os(LINKER)?, Images(env::var_os(FOLDER)?.into()));
    Some(images.link_twice(&linker, arguments).map(|()| ExitCode::SUCCESS))
}

/// If Cargo has started this program as its wrapper, the command to become.
pub fn as_wrapper(words: &[OsString]) -> Option<Result<Command>> {
    let images = Images(env::var_os(FOLDER)?.into());
    let inner = env::var_os(INNER_WRAPPER).filter(|wrapper| !wrapper.is_empty());
    let mut whole = inner.iter().chain(words);
    let mut rustc = Command::new(whole.next()?);
    rustc.args(whole);
    if !makes_program(words) {
        return Some(Ok(rustc));
    }
    let linker = chosen_linker(words).unwrap_or(Path::new("cc"));
    Some(images.stand_in_for(linker).map(|stand_in| {
        rustc.env(LINKER, linker).arg(["-Clinker=".as_ref(), stand_in.as_os_str()].join(OsStr::new("")));
        rustc
    }))
}

fn makes_program(rustc: &[OsString]) -> bool {
    let is_type = |pair: &[OsString]| pair[0] == "--crate-type" && (pair[1] == "bin" || pair[1] == "cdylib");
    // A test without the usual harness gets only the `cfg`.
    let is_test = |pair: &[OsString]| pair[1] == "--test" || pair[0] == "--cfg" && pair[1] == "test";
    env::var("CARGO_CRATE_NAME").is_ok_and(|name| !name.starts_with("build_script_"))
        && rustc.windows(2).any(|pair| is_type(pair) || is_test(pair))
}

fn chosen_linker(rustc: &[OsString]) -> Option<&Path> {
    rustc.windows(2).rev().find_map(|pair| {
        let word = pair[1].as_bytes();
        let setting =
            if pair[0] == "-C" || pair[0] == "--codegen" { word } else { word.strip_prefix(b"-C")? };
        Some(Path::new(OsStr::from_bytes(setting.strip_prefix(b"linker=")?)))
    })
}

fn strip_level(word: &OsStr) -> Option<&'static str> {
    let word = word.to_str()?;
    match word.strip_prefix("-Wl,").unwrap_or(word) {
        "-s" | "--strip-all" => Some(STRIP_ALL),
        "-S" | "--strip-debug" => Some(STRIP_DEBUG),
        _ => None,
    }
}

fn digest(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}
