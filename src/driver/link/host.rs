//! Running the host linker.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use regex::bytes::{NoExpand, Regex};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::name::{Flavor, LinkerName};
use super::request::{FLAGS_VARIABLE, Request};
use super::{response_file, search};
use crate::driver::interrupt;
use crate::driver::messages::ChildFailed;

/// The lld that the `lld` feature links into the program.
#[derive(Clone, Copy)]
pub struct BuiltInLld {
    pub version: &'static str,
    /// Links and returns the exit status. Given a file, it writes the image there and not to `-o`.
    pub link: fn(&[OsString], Option<&File>) -> u8,
}

/// What becomes of the host's warnings and errors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Messages<'a> {
    Shown,
    /// Shown with the name of the real output in place of a temporary one.
    Renamed {
        from: &'a Path,
        to: &'a Path,
    },
    /// For a second run of one link, whose warnings the user has seen.
    OnlyOnFailure,
    Hidden,
}

/// The host was ended by a signal, so it has not said what went wrong.
#[derive(Debug, thiserror::Error)]
#[error("{} died of {status}", program.display())]
pub struct Crash {
    program: PathBuf,
    pub status: std::process::ExitStatus,
}

pub struct Host {
    pub flavor: Flavor,
    pub built_in: Option<BuiltInLld>,
    program: PathBuf,
    /// The line came in a response file, so it may be too long for `exec`.
    wants_response_file: bool,
    version: OnceLock<Option<[u32; 2]>>,
}

impl Host {
    pub fn find(
        name: LinkerName,
        request: &Request,
        triple: Option<&str>,
        built_in: Option<BuiltInLld>,
    ) -> Result<Self> {
        let is_meant =
            |lld: &BuiltInLld| name.version.is_none() || name.version == lld.version.split('.').next();
        let built_in =
            built_in.filter(|lld| name.flavor == Flavor::Lld && request.linker.is_none() && is_meant(lld));
        let program = match &request.linker {
            Some(linker) => search::by_name(linker)?,
            None if built_in.is_some() => std::env::current_exe()?,
            None => search::namesake(name, triple)?,
        };
        let wants_response_file = !request.response_files.is_empty();
        Ok(Self {
            flavor: flavor(name, request),
            built_in,
            program,
            wants_response_file,
            version: OnceLock::new(),
        })
    }

    /// Becomes the host, for a link in which hotlink has no part.
    pub fn hand_over(&self, request: &Request) -> Result<ExitCode> {
        let arguments = request.verbatim.as_ref().unwrap_or(&request.plain);
        if let Some(lld) = self.built_in {
            return Ok((lld.link)(arguments, None).into());
        }
        let (mut command, _file) =
            self.command(arguments, self.wants_response_file && request.verbatim.is_none())?;
        Err(command.exec()).with_context(|| self.cannot_run())
    }

    pub fn run(&self, arguments: &[OsString], messages: Messages, stdout: Option<&File>) -> Result<()> {
        let (mut command, _file) = self.command(arguments, self.wants_response_file)?;
        match messages {
            Messages::Shown => &mut command,
            Messages::Renamed { .. } => command.stderr(Stdio::piped()),
            Messages::OnlyOnFailure | Messages::Hidden => {
                command.stdout(Stdio::null()).stderr(Stdio::piped())
            }
        };
        if let Some(file) = stdout {
            command.stdout(file.try_clone()?);
        }
        // Even after SIGKILL, no host may go on to finish an image that nobody will rewrite.
        // SAFETY: the closure makes one system call, which is allowed between `fork` and `exec`.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let ended = interrupt::run(&mut command).with_context(|| self.cannot_run())?;
        match messages {
            Messages::Renamed { from, to } => io::stderr().write_all(&rename(&ended.stderr, from, to))?,
            Messages::OnlyOnFailure if !ended.status.success() => io::stderr().write_all(&ended.stderr)?,
            _ => {}
        }
        match ended.status {
            status if status.success() => Ok(()),
            status if status.signal().is_some() => bail!(Crash { program: self.program.clone(), status }),
            status => bail!(ChildFailed::from(status)),
        }
    }

    /// wild is known to lack `-q`. Of any other host, that is learnt by trying.
    pub fn can_keep_relocations(&self) -> bool {
        !self.program.file_name().is_some_and(|name| name == "wild" || name == "ld.wild")
    }

    /// The major and minor version, if it is lld or GNU ld. Other linkers are only driven as those are.
    pub fn version(&self) -> Option<[u32; 2]> {
        *self.version.get_or_init(|| {
            let ask = || {
                String::from_utf8(self.command(&["--version".into()], false).ok()?.0.output().ok()?.stdout)
                    .ok()
            };
            let text = self.built_in.map(|lld| format!("LLD {}", lld.version)).or_else(ask)?;
            let name = if self.flavor == Flavor::Lld { r"\bLLD" } else { "^GNU ld .*" };
            let [major, minor] =
                regex::Regex::new(&format!(r"{name} (\d+)\.(\d+)")).ok()?.captures(&text)?.extract().1;
            Some([major.parse().ok()?, minor.parse().ok()?])
        })
    }

    pub fn is_lld_with(&self, option: &str) -> Result<bool> {
        if self.flavor != Flavor::Lld {
            return Ok(false);
        }
        let (mut command, _) = self.command(&[option.into(), "--version".into()], false)?;
        Ok(command.output().with_context(|| self.cannot_run())?.status.success())
    }

    /// The command, and the response file that must stay open until it has started.
    fn command(&self, arguments: &[OsString], in_file: bool) -> Result<(Command, Option<File>)> {
        let mut command = Command::new(&self.program);
        let name = self.program.file_name().and_then(OsStr::to_str).unwrap_or_default();
        if self.built_in.is_some() {
            // lld cannot always run twice in one process.
            command.arg0("ld.lld").env_remove(FLAGS_VARIABLE);
        } else if self.flavor == Flavor::Lld && !name.starts_with("ld") && !name.contains("-ld.") {
            command.args(["-flavor", "gnu"]);
        }
        if !in_file {
            command.args(arguments);
            return Ok((command, None));
        }
        let mut file = memory_file(MemfdFlags::empty())?;
        file.write_all(&response_file::join(arguments))?;
        command.arg(format!("@/proc/self/fd/{}", file.as_raw_fd()));
        Ok((command, Some(file)))
    }

    fn cannot_run(&self) -> String {
        format!("cannot run {}", self.program.display())
    }
}

/// That of the linker which the request names, or else of the one that hotlink was called as.
pub fn flavor(name: LinkerName, request: &Request) -> Flavor {
    request.linker.as_deref().map_or(name.flavor, Flavor::of)
}

/// Replaces every mention of one path in what a host wrote.
pub fn rename(text: &[u8], from: &Path, to: &Path) -> Vec<u8> {
    let pattern: String = from.as_os_str().as_bytes().iter().map(|byte| format!(r"\x{byte:02x}")).collect();
    let pattern = Regex::new(&format!("(?-u){pattern}")).expect("escaped bytes are a valid pattern");
    pattern.replace_all(text, NoExpand(to.as_os_str().as_bytes())).into_owned()
}

pub fn memory_file(flags: MemfdFlags) -> Result<File> {
    Ok(memfd_create("hotlink", flags).context("cannot make a file in memory")?.into())
}
