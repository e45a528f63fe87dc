//! hotlink as `ld`, `ld.lld` or `ld.mold`: a host linker makes the image, and the library rewrites it.

mod dependency_file;
mod gather;
mod host;
mod image;
mod line;
pub mod response_file;
mod search;

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;

use anyhow::{Result, bail};

use self::gather::SymbolOrder;
pub use self::host::{BuiltInLld, Flavor};
use self::host::{Host, Messages};
use self::line::LinkLine;
use super::{files, library, note, warn};
use crate::capi::hotlink_status::*;

pub fn run(
    flavor: Flavor,
    arguments: Vec<OsString>,
    built_in: Option<BuiltInLld>,
    release_memory: fn(),
) -> Result<ExitCode> {
    let line = LinkLine::parse(arguments, std::env::var_os(line::FLAGS_VARIABLE))?;
    let host = Host::find(flavor, &line, built_in)?;
    if line.options.is_empty() || line.only_asks {
        return host.hand_over(&line);
    }
    let output = ["--output=".as_ref(), line.output.as_os_str()].join(OsStr::new(""));
    let mut arguments = [line.library_arguments(), vec![output]].concat();
    if gather::has_script(&line) {
        arguments.push("--hotlink-use-old-text=false".into());
    }
    let mut options = library::Options::new(&arguments)?;
    if line.emits_relocations && line.has_own_options && line.unserved.is_none() {
        bail!(
            "{}: a rewritten file cannot keep the relocations that -q asks for; drop -q, \
             or link without hotlink's options and run `hotlink rewrite` on the result",
            line.output.display()
        );
    }
    if let Some(reason) = line.unserved.as_deref().or(line.emits_relocations.then_some("-q was given")) {
        note_plain_link(&line, reason);
        return host.hand_over(&line);
    }

    let order = SymbolOrder::new(&host, &line, &options)?;
    if order.is_some() {
        options = library::Options::new(&[arguments, vec!["--gathered".into()]].concat())?;
        // What the profile took would otherwise add to the linker's peak.
        release_memory();
    }
    let image = match host.link_for_rewrite(&line, options.build_id_size(), order.as_ref()) {
        Ok(Some(image)) => image,
        Ok(None) => return Ok(ExitCode::SUCCESS),
        // A setting for a whole build must not break a link that only our additions upset.
        Err(_) if !line.has_own_options && host.run(&line, &line.plain, Messages::Hidden, None).is_ok() => {
            note(&format!("{} is linked as usual: the linker fails when -q is added", line.output.display()));
            return Ok(ExitCode::SUCCESS);
        }
        Err(error) => return Err(error),
    };
    let rewritten = options.rewrite(image.bytes());
    let name = image.into_name();
    match rewritten {
        Ok(output) => {
            output.warnings().for_each(|warning| warn(&warning));
            dependency_file::amend(&line, &name, &output.dependencies(), order.as_ref())?;
            files::replace(&line.output, output.image(), files::EXECUTABLE)?;
        }
        Err(failure) if failure.status == HOTLINK_DECLINED && line.insists => {
            bail!("cannot link {}: --hotlink-require is not met: {failure}", line.output.display());
        }
        Err(failure) if failure.status == HOTLINK_DECLINED => {
            note_plain_link(&line, &failure.message);
            host.run(&line, &line.plain, Messages::OnlyOnFailure, None)?;
            // A profile folder may gain a profile for this program later.
            dependency_file::amend(&line, &line.output, &line.profiles(), None)?;
        }
        Err(failure) => bail!("cannot link {}: {failure}", line.output.display()),
    }
    Ok(ExitCode::SUCCESS)
}

fn note_plain_link(line: &LinkLine, reason: &str) {
    // Configure checks take any message for a failure.
    if line.has_own_options {
        note(&format!("{} is linked as usual: {reason}", line.output.display()));
    }
}
