//! Getting the image from the host, while the old output stays where it is.
//!
//! lld and mold write to a temporary file beside any output but `-`, so that name is the only way to keep the
//! image in memory. GNU ld seeks in its output, and gets a temporary file. But a host can use its output's name
//! for a symbol version or for further files. It then writes under the real name, and the old file steps aside.
//!
//! A large link is better off with a temporary file too. A host that writes to its standard output holds the image
//! twice, and the built-in lld keeps a fifth of its memory after it has returned.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::fs::{Access, MemfdFlags, StatVfs, access, statvfs};

use super::host::{Host, Messages, memory_file};
use super::image::Image;
use super::line::LinkLine;
use super::name::Flavor;
use crate::driver::interrupt::Temporary;
use crate::driver::messages::{ChildFailed, warn};

/// The line's arguments, changed to leave a blank build ID and to go well with `-q`.
pub fn arguments(host: &Host, line: &LinkLine, build_id_size: usize) -> Result<Vec<OsString>> {
    let mut arguments = line.kept.clone();
    arguments.push(format!("--build-id=0x{}", "00".repeat(build_id_size)).into());
    // That optimization retargets calls and zeroes the relocations of debug sections.
    if line.may_shortcut_branches && host.is_lld_with("--no-branch-to-branch")? {
        arguments.push("--no-branch-to-branch".into());
    }
    if line.merges_debug_names && host.flavor == Flavor::Lld {
        warn(&format!(
            "{}: --debug-names is turned off, since lld crashes on it under -q; each unit keeps its own index",
            line.output.display()
        ));
        arguments.push("--no-debug-names".into());
    }
    if host.flavor == Flavor::Mold {
        // Its child would otherwise hold on to its memory while we work.
        arguments.push("--no-fork".into());
    }
    Ok(arguments)
}

/// A line such as `ld -v` gives no image.
pub fn image(
    host: &Host,
    line: &LinkLine,
    arguments: &[OsString],
    messages: Messages,
) -> Result<Option<Image>> {
    let output = &*line.output;
    let prefers_file = is_large_and_has_space(line);
    // The built-in lld can neither be silenced nor run twice, so a second link goes to a child.
    if let Some(lld) = host.built_in.filter(|_| messages == Messages::Shown && !prefers_file) {
        let memory = memory_file(MemfdFlags::CLOEXEC)?;
        return match (lld.link)(&with_output(arguments, output), Some(&memory)) {
            0 => Image::whole(&memory, output.into()),
            status => bail!(ChildFailed(status)),
        };
    }
    let image = match host.flavor {
        _ if line.uses_output_name => return under_real_name(host, arguments, output, messages),
        _ if prefers_file => in_temporary_file(host, arguments, output, messages)?,
        Flavor::Gnu => in_temporary_file(host, arguments, output, messages)?,
        // mold closes its standard output after the image.
        Flavor::Mold if line.prints_afterwards => in_temporary_file(host, arguments, output, messages)?,
        Flavor::Lld | Flavor::Mold => on_standard_output(host, arguments, messages)?,
    };
    if image.as_ref().is_some_and(Image::holds_its_name) {
        drop(image);
        return under_real_name(host, arguments, output, Messages::OnlyOnFailure);
    }
    Ok(image)
}

fn is_large_and_has_space(line: &LinkLine) -> bool {
    const LARGE: u64 = 64 << 20;
    let size: u64 = line.inputs.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
    // Libraries that are named by `-l` are not counted, and other links may share the folder.
    let has_space = |folder: StatVfs| folder.f_bavail.saturating_mul(folder.f_frsize) / 8 >= size;
    let folder = std::env::temp_dir();
    size >= LARGE
        && !line.uses_output_name
        && access(&folder, Access::WRITE_OK).is_ok()
        && statvfs(&folder).is_ok_and(has_space)
}

/// Traces and version lines share that stream with the image.
fn on_standard_output(host: &Host, arguments: &[OsString], messages: Messages) -> Result<Option<Image>> {
    let memory = memory_file(MemfdFlags::CLOEXEC)?;
    let ran = host.run(&with_output(arguments, Path::new("-")), messages, Some(&memory));
    let (image, text) = Image::among_text(&memory)?;
    if messages == Messages::Shown {
        io::stdout().write_all(&text)?;
    }
    ran.map(|()| image)
}

fn in_temporary_file(
    host: &Host,
    arguments: &[OsString],
    output: &Path,
    messages: Messages,
) -> Result<Option<Image>> {
    let folder = Temporary::folder()?;
    // GNU ld names symbol versions after the last component.
    let path = folder.join(output.file_name().unwrap_or(OsStr::new("a.out")));
    let renamed = Messages::Renamed { from: &path, to: output };
    in_file(host, arguments, &path, if messages == Messages::Shown { renamed } else { messages })
}

fn under_real_name(
    host: &Host,
    arguments: &[OsString],
    output: &Path,
    messages: Messages,
) -> Result<Option<Image>> {
    let path = Temporary::in_place_of(output).context("cannot move the old file aside")?;
    in_file(host, arguments, &path, messages)
}

fn in_file(host: &Host, arguments: &[OsString], path: &Path, messages: Messages) -> Result<Option<Image>> {
    host.run(&with_output(arguments, path), messages, None)?;
    if path.exists() { Image::whole(&File::open(path)?, path.into()) } else { Ok(None) }
}

fn with_output(arguments: &[OsString], output: &Path) -> Vec<OsString> {
    [arguments, &["-o".into(), output.into()]].concat()
}
