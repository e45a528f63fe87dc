//! hotlink as `ld`, `ld.lld` or `ld.mold`: a host linker makes the image, and the library rewrites it.

mod capture;
mod data;
mod dependency_file;
mod forecast;
mod host;
mod image;
mod import_library;
mod inputs;
mod line;
mod listings;
mod map;
mod name;
mod option;
mod packing;
mod preparation;
mod request;
pub mod response_file;
mod room;
mod scratch;
mod script;
mod search;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};

pub use self::host::BuiltInLld;
use self::host::{Crash, Host, Messages};
use self::image::Image;
use self::line::LinkLine;
use self::listings::Listings;
use self::name::LinkerName;
pub use self::name::usual_names;
use self::preparation::Preparation;
pub use self::request::Request;
use self::scratch::Scratch;
use super::files::{self, Batch, extent};
use super::library::{self, Job, Scope};
use super::messages::{ChildFailed, note, print_error};
use crate::capi::arguments;
use crate::{BuildId, Options};

struct Link {
    request: Request,
    line: LinkLine,
    host: Host,
}

pub fn is_linker(name: &str) -> bool {
    LinkerName::parse(name).is_some()
}

/// `name` is what the program was called as.
pub fn run(
    name: &str,
    arguments: Vec<OsString>,
    built_in: Option<BuiltInLld>,
    release_memory: fn(),
) -> Result<ExitCode> {
    let name = LinkerName::parse(name).context("that is not the name of a linker")?;
    let request = Request::parse(arguments, std::env::var_os(request::FLAGS_VARIABLE))?;
    let flavor = host::flavor(name, &request);
    let mut line = LinkLine::parse(&request.plain, flavor);
    let host = Host::find(name, &request, line.triple(), built_in);
    if request.asks_nothing() || line.only_asks {
        return host?.hand_over(&request);
    }
    line.complete(flavor);
    let context = format!("cannot link {}", line.output.display());
    host.and_then(|host| Link { request, line, host }.run(release_memory)).context(context)
}

impl Link {
    fn run(&self, release_memory: fn()) -> Result<ExitCode> {
        let Self { request, line, host } = self;
        let options = self.options()?;
        ensure!(
            !line.emits_relocations || !request.has_own_options() || line.unserved.is_some(),
            "a rewritten file cannot keep the relocations that -q asks for; drop -q, \
             or link without hotlink's options and run `hotlink rewrite` on the result"
        );
        let has_goal =
            !options.profile.is_empty() || options.instrument.is_some() || options.shuffle.is_some();
        let is_idle = request.options.is_empty() || !has_goal && request.expects(&line.output);
        let obstacle = (line.unserved.as_deref())
            .or(line.emits_relocations.then_some("-q was given"))
            .or(is_idle.then_some("no profile was given"));
        if let Some(reason) = obstacle {
            self.allow_plain_link(reason)?;
            return host.hand_over(request);
        }

        let scope = if request.has_own("report") { Scope::OneOutput } else { Scope::WholeBuild };
        let mut job = Job::new(options, scope);
        match self.link_and_rewrite(&mut job, release_memory) {
            Err(error) => match library::declined(&error) {
                Some(reason) => self.link_declined(reason, &job.options),
                None => Err(error),
            },
            done => done,
        }
        .map(|()| ExitCode::SUCCESS)
    }

    fn options(&self) -> Result<Options> {
        let words = self.line.delegated.iter().chain(&self.request.options);
        let mut options = arguments::parse(words.map(OsString::as_os_str))?;
        options.host.output = Some(self.line.output.clone());
        options.if_profiled |= !self.request.has_own_options();
        if self.line.has_script {
            // A script can store a function's address with no relocation, so every stub must stay.
            options.use_old_text = Some(false);
        }
        Ok(options)
    }

    fn link_and_rewrite(&self, job: &mut Job, release_memory: fn()) -> Result<()> {
        let Self { request, line, host } = self;
        let scratch = Scratch::default();
        let listings = Listings::new(line, &scratch)?;
        let outputs: Vec<_> = listings.destinations().chain([&*line.output]).collect();
        let inputs: Vec<_> = line.inputs.iter().chain(&request.response_files).map(|path| &**path).collect();
        job.check(&outputs, &inputs)?;

        let build_id_size = job.options.host.build_id.as_ref().map_or(0, BuildId::placeholder_len);
        let mut arguments = capture::arguments(host, line, build_id_size)?;
        arguments.extend(listings.arguments());
        let mut preparation = Preparation::new(host, line, &job.options, &scratch)?;
        // What reading the profile took would otherwise add to the linker's peak.
        release_memory();
        let image = match self.image(&arguments, &mut preparation) {
            Ok(Some(image)) => image,
            Ok(None) => return Ok(()),
            Err(error) => return listings.salvage_map().and_then(|()| self.recover(error)),
        };

        job.options.data_order = preparation.data_order;
        job.options.has_packed_relocations = !preparation.packing.is_empty();
        let output = job.rewrite(image.bytes())?;
        release_memory();
        let listings = listings.amend(&image, &output)?;
        let mut batch = Batch::default();
        if line.omits_section_headers {
            batch.add(
                &line.output,
                &extent::without_section_headers(output.image.bytes()),
                files::EXECUTABLE,
            )?;
        } else {
            batch.add(&line.output, &output.image, files::EXECUTABLE)?;
        }
        listings.iter().try_for_each(|(path, contents)| batch.add(path, contents, files::DATA))?;
        library::commit(&line.output, &output, batch)
    }

    /// Links with relocations and with what was prepared. If the host fails only for one of those, it goes without.
    fn image(&self, arguments: &[OsString], preparation: &mut Preparation) -> Result<Option<Image>> {
        let Self { line, host, .. } = self;
        let link =
            |more: &[OsString], messages| capture::image(host, line, &[arguments, more].concat(), messages);
        let relocations = host.can_keep_relocations().then(|| OsString::from("--emit-relocs"));
        let Preparation { placement, packing, data_order } = preparation;
        let placed = [relocations.as_slice(), placement].concat();
        let error = match link(&[&placed[..], packing].concat(), Messages::Shown) {
            Ok(Some(image)) if !packing.is_empty() && !packing::needs_new_glibc(image.bytes()) => {
                drop(image);
                packing.clear();
                return link(&placed, Messages::OnlyOnFailure);
            }
            Ok(image) => return Ok(image),
            Err(error) => error,
        };
        if link(&[], Messages::Hidden).is_err() {
            return Err(error);
        }
        let output = line.output.display();
        (*data_order, *packing) = (None, Vec::new());
        // The room lies between code and data, which is too far for some programs, as in AArch64's tiny code model.
        if !placement.is_empty()
            && let Ok(image) = link(relocations.as_slice(), Messages::Hidden)
        {
            note(&format!(
                "{output}: those errors came from the room for new code or from the order of data; the code gets its own segment instead"
            ));
            return Ok(image);
        }
        note(&format!(
            "{output}: the linker fails when -q is added, so its hot code is copied, which gains less"
        ));
        link(&[], Messages::OnlyOnFailure)
    }

    /// A setting for a whole build must not break a link that only our additions upset.
    fn recover(&self, error: anyhow::Error) -> Result<()> {
        let Self { request, line, host } = self;
        let may_be_plain = !request.has_own_options() && !request.expects(&line.output);
        if may_be_plain && host.run(&request.plain, Messages::Hidden, None).is_ok() {
            note_plain_link(&line.output, "the linker fails with the options that hotlink adds");
            Ok(())
        } else if let Some(crash) = error.downcast_ref::<Crash>() {
            print_error(&format!(
                "cannot link {}: {crash}; hotlink adds -q to the link, but the linker fails without it too; \
                 use a newer one, or another with -fuse-ld= or --hotlink-linker=",
                line.output.display()
            ));
            Err(ChildFailed::from(crash.status).into())
        } else {
            Err(error)
        }
    }

    fn link_declined(&self, reason: &str, options: &Options) -> Result<()> {
        let Self { request, line, host } = self;
        ensure!(!request.has_own("require"), "--hotlink-require is not met: {reason}");
        self.allow_plain_link(reason)?;
        // The first run has printed all but its listings.
        let prints_listing =
            line.map.iter().chain(&line.dependency_file).any(|path| path == files::STANDARD_OUTPUT);
        host.run(
            &request.plain,
            if prints_listing { Messages::Shown } else { Messages::OnlyOnFailure },
            None,
        )?;

        // A profile folder may gain a profile for this program later.
        let Some(path) = line.dependency_file.as_ref().filter(|path| !files::is_special(path)) else {
            return Ok(());
        };
        let rules = dependency_file::amend(&files::map(path)?, &line.output, &line.output, &options.profile)?;
        files::replace(path, &rules, files::DATA)
    }

    /// Fails if the output was expected to be rewritten, and otherwise tells those who care that it is not.
    fn allow_plain_link(&self, reason: &str) -> Result<()> {
        let Self { request, line, .. } = self;
        if request.expects(&line.output) {
            bail!("--hotlink-expect names it, but it would be linked as usual: {reason}");
        }
        // A whole build has many links that no profile is for, and configure takes a message for a failure.
        if request.has_own_options() || request.inherits("require") && !line.output.ends_with("conftest") {
            note_plain_link(&line.output, reason);
        }
        Ok(())
    }
}

fn note_plain_link(output: &Path, reason: &str) {
    note(&format!("{} is linked as usual: {reason}", output.display()));
}
