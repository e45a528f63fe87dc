//! Running the host linker, and catching its image before it reaches the disk.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use super::gather::SymbolOrder;
use super::image::Image;
use super::line::{FLAGS_VARIABLE, LinkLine};
use super::{response_file, search};
use crate::driver::{ChildFailed, print_error, warn};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    /// With the name that it goes by.
    Gnu(&'static str),
    Lld,
    Mold,
}

/// The lld that the `lld` feature links into the program.
#[derive(Clone, Copy)]
pub struct BuiltInLld {
    pub version: &'static str,
    /// Links and returns the exit status. Given a file, it writes the image there and not to `-o`.
    pub link: fn(&[OsString], Option<&File>) -> u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Messages {
    Shown,
    /// For a second run of one link, whose warnings the user has seen.
    OnlyOnFailure,
    Hidden,
}

pub struct Host {
    pub flavor: Flavor,
    program: PathBuf,
    built_in: Option<BuiltInLld>,
}

impl Host {
    pub fn find(called_as: Flavor, line: &LinkLine, built_in: Option<BuiltInLld>) -> Result<Self> {
        let built_in = built_in.filter(|_| called_as == Flavor::Lld && line.linker.is_none());
        let (flavor, program) = match &line.linker {
            Some(name) => (flavor_of(name), search::by_name(name)?),
            None if built_in.is_some() => (called_as, std::env::current_exe()?),
            None => (called_as, search::by_flavor(called_as, line.triple())?),
        };
        Ok(Self { flavor, program, built_in })
    }

    /// Becomes the host, for a link in which hotlink has no part.
    pub fn hand_over(&self, line: &LinkLine) -> Result<ExitCode> {
        let arguments = line.verbatim.as_ref().unwrap_or(&line.plain);
        if let Some(lld) = self.built_in {
            return Ok((lld.link)(arguments, None).into());
        }
        let (mut command, _file) =
            self.command(arguments, line.had_response_file && line.verbatim.is_none())?;
        Err(command.exec()).with_context(|| self.cannot_run())
    }

    /// Links with relocations and a blank build ID. A line such as `ld -v` gives no image.
    pub fn link_for_rewrite(
        &self,
        line: &LinkLine,
        build_id_size: usize,
        order: Option<&SymbolOrder>,
    ) -> Result<Option<Image>> {
        let mut arguments = line.unstripped.clone();
        arguments.extend(order.into_iter().flat_map(SymbolOrder::arguments));
        arguments.push("--emit-relocs".into());
        arguments.push(format!("--build-id=0x{}", "00".repeat(build_id_size)).into());
        // That optimization retargets calls and zeroes the relocations of debug sections.
        if line.may_shortcut_branches && self.knows("--no-branch-to-branch")? {
            arguments.push("--no-branch-to-branch".into());
        }
        if line.merges_debug_names && self.flavor == Flavor::Lld {
            warn(
                "--debug-names is turned off, since lld crashes on it under -q; each unit keeps its own index",
            );
            arguments.push("--no-debug-names".into());
        }
        match (self.built_in, self.flavor) {
            (Some(lld), _) => link_in_process(lld, line, &arguments),
            (None, Flavor::Gnu(_)) => self.link_to_temporary_file(line, arguments),
            // mold closes its standard output after the image.
            (None, Flavor::Mold) if line.prints_afterwards => self.link_to_temporary_file(line, arguments),
            (None, Flavor::Lld | Flavor::Mold) => self.link_to_standard_output(line, arguments),
        }
    }

    /// GNU ld seeks in its output, so it needs a real file.
    fn link_to_temporary_file(&self, line: &LinkLine, mut arguments: Vec<OsString>) -> Result<Option<Image>> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder; check TMPDIR")?;
        // The last component can end up in the image, as the name of its base version.
        let path = folder.path().join(line.output.file_name().unwrap_or(OsStr::new("a.out")));
        arguments.extend(["-o".into(), path.clone().into()]);
        self.run(line, &arguments, Messages::Shown, None)?;
        if path.exists() { Image::whole(&File::open(&path)?, path) } else { Ok(None) }
    }

    fn link_to_standard_output(
        &self,
        line: &LinkLine,
        mut arguments: Vec<OsString>,
    ) -> Result<Option<Image>> {
        arguments.extend(["-o", "-"].map(OsString::from));
        if self.flavor == Flavor::Mold {
            // Its child would otherwise hold on to its memory while we work.
            arguments.push("--no-fork".into());
        }
        let image = self.capture(line, &arguments, Messages::Shown)?;
        if !image.as_ref().is_some_and(Image::base_version_is_a_dash) {
            return Ok(image);
        }
        // A file with symbol versions and no soname takes the output's name for its base version.
        // Only a soname overrides that, so lend it one.
        drop(image);
        arguments.extend(["-soname".into(), line.output.clone().into()]);
        self.capture(line, &arguments, Messages::OnlyOnFailure)?.map(Image::without_soname).transpose()
    }

    fn capture(&self, line: &LinkLine, arguments: &[OsString], messages: Messages) -> Result<Option<Image>> {
        let memory = memory_file(MemfdFlags::CLOEXEC)?;
        let ran = self.run(line, arguments, messages, Some(&memory));
        let (image, text) = Image::among_text(&memory)?;
        if messages == Messages::Shown {
            io::stdout().write_all(&text)?;
        }
        ran.map(|()| image)
    }

    pub fn run(
        &self,
        line: &LinkLine,
        arguments: &[OsString],
        messages: Messages,
        stdout: Option<&File>,
    ) -> Result<()> {
        let (mut command, _file) = self.command(arguments, line.had_response_file)?;
        if messages != Messages::Shown {
            command.stdout(Stdio::null()).stderr(Stdio::piped());
        }
        if let Some(file) = stdout {
            command.stdout(file.try_clone()?);
        }
        let ended = command.spawn().with_context(|| self.cannot_run())?.wait_with_output()?;
        if ended.status.success() {
            return Ok(());
        }
        if messages == Messages::OnlyOnFailure {
            io::stderr().write_all(&ended.stderr)?;
        }
        if ended.status.signal().is_some() {
            const ADVICE: &str = "; hotlink adds -q to the link, so if that is the cause, \
                use a newer linker, or another with -fuse-ld= or --hotlink-linker=";
            let advice = if arguments == line.plain { "" } else { ADVICE };
            print_error(&format!("{} died of {}{advice}", self.program.display(), ended.status));
        }
        Err(ChildFailed::from(ended.status).into())
    }

    fn knows(&self, option: &str) -> Result<bool> {
        if self.flavor != Flavor::Lld {
            return Ok(false);
        }
        let (mut command, _) = self.command(&[option.into(), "--version".into()], false)?;
        Ok(command.output().with_context(|| self.cannot_run())?.status.success())
    }

    /// The command, and the response file that must stay open until it has started.
    fn command(&self, arguments: &[OsString], in_file: bool) -> Result<(Command, Option<File>)> {
        let mut command = Command::new(&self.program);
        if self.built_in.is_some() {
            // lld cannot always run twice in one process.
            command.arg0("ld.lld").env_remove(FLAGS_VARIABLE);
        } else if self.flavor == Flavor::Lld && !file_name(&self.program).starts_with("ld") {
            command.args(["-flavor", "gnu"]);
        }
        if !in_file {
            command.args(arguments);
            return Ok((command, None));
        }
        let mut file = memory_file(MemfdFlags::empty())?;
        file.write_all(&response_file::join(arguments))?;
        command.arg(format!("@{}", path_of(&file)));
        Ok((command, Some(file)))
    }

    fn cannot_run(&self) -> String {
        format!("cannot run {}", self.program.display())
    }
}

fn link_in_process(lld: BuiltInLld, line: &LinkLine, arguments: &[OsString]) -> Result<Option<Image>> {
    let memory = memory_file(MemfdFlags::CLOEXEC)?;
    match (lld.link)(arguments, Some(&memory)) {
        0 => Image::whole(&memory, line.output.clone()),
        status => Err(ChildFailed(status).into()),
    }
}

/// A linker of another name is driven as GNU ld is, which works for all.
fn flavor_of(program: &Path) -> Flavor {
    match file_name(program) {
        name if name.contains("mold") => Flavor::Mold,
        name if name.contains("lld") => Flavor::Lld,
        _ => Flavor::Gnu("ld"),
    }
}

fn file_name(program: &Path) -> &str {
    program.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

/// A child that inherits the file finds it there too.
fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn memory_file(flags: MemfdFlags) -> Result<File> {
    Ok(memfd_create("hotlink", flags).context("cannot make a file in memory")?.into())
}
