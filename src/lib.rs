//! hotlink: a post-link optimizer that lives inside the linker.

// In the order of the pipeline. Each module imports only from those before it.

mod base;

mod arch;
mod elf;
mod order;
mod unwind;

mod program;

mod ir;

mod lift;

mod profile;

mod passes;
mod runtime;

mod layout;

mod debug;

mod emit;

mod report;
mod verify;

mod pipeline;

mod capi;
#[doc(hidden)]
pub mod driver;

use std::path::PathBuf;
use std::sync::Arc;

use rayon::{ThreadPool, ThreadPoolBuilder};

pub use base::error::{Error, Result};
pub use base::options::{BlockOrder, BuildId, FunctionOrder, HostOptions, Options};

use base::{SideFile, Stopwatch};
use elf::{Image, Plan};
use emit::{Emitted, OutputFile, SymbolEdits};
use layout::Layout;
use pipeline::Moves;
use program::{DebugFile, Program, RecoveredSymbols};
use unwind::Frames;

/// A rewritten image, and what the host must pass on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output<Bytes = Vec<u8>> {
    pub image: Bytes,
    pub warnings: Vec<String>,
    /// The files that were read, for `--dependency-file`.
    pub dependencies: Vec<PathBuf>,
    /// Those that are still to be written.
    pub(crate) side_files: Vec<SideFile>,
    /// What became of the symbols, even if the image keeps none.
    pub(crate) symbols: SymbolEdits,
}

impl Output<OutputFile<'_>> {
    pub(crate) fn in_memory(self) -> Output {
        let Output { image, warnings, dependencies, side_files, symbols } = self;
        Output { image: image.into_bytes(), warnings, dependencies, side_files, symbols }
    }
}

/// Rewrites an ELF image, best one that was linked with `-q`. Split DWARF that changes is written once all else has succeeded.
pub fn rewrite(image: &[u8], options: &Options) -> Result<Output> {
    let mut output = rewrite_unwritten(image, options)?.in_memory();
    output.side_files.drain(..).try_for_each(|file| file.commit())?;
    Ok(output)
}

/// Leaves it to the caller to write the image and the side files.
pub(crate) fn rewrite_unwritten<'a>(image: &'a [u8], options: &Options) -> Result<Output<OutputFile<'a>>> {
    let threads = Arc::new(own_threads(options)?);
    threads.install(|| run(read_image(image, options)?, options, &threads))
}

fn on_own_threads<T: Send>(options: &Options, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    own_threads(options)?.install(work)
}

fn own_threads(options: &Options) -> Result<ThreadPool> {
    // Far more threads than cores only take turns, and starting them all can take minutes.
    let most = 4 * std::thread::available_parallelism().map_or(1, usize::from);
    let pool = ThreadPoolBuilder::new().num_threads(options.threads.unwrap_or(0).min(most)).build();
    pool.map_err(|error| Error::Internal(error.to_string()))
}

/// The stages, in order.
fn run<'a>(image: Image<'a>, options: &Options, threads: &Arc<ThreadPool>) -> Result<Output<OutputFile<'a>>> {
    let input = image.bytes;
    let mut clock = Stopwatch::default();
    let arch = arch::for_image(&image).map_err(|error| first_fault(error, options))?;
    let frames = clock.stage("read unwind tables", || Frames::parse(&image, arch.facts()))?;
    let debug_file =
        image.symbols.is_empty().then(|| DebugFile::find(&image, options.input.as_deref())).flatten();
    let symbols =
        clock.stage("read image", || RecoveredSymbols::new(&image, &*arch, &frames, debug_file.as_ref()));
    let image = symbols.lend_to(image);
    let plan = Plan::new(&image, options).map_err(|error| first_fault(error, options))?;
    let (found, profiles) = clock.stage("find functions and read profiles", || {
        let find = |plan: &Plan| Program::new(&image, &*arch, &frames, plan);
        rayon::join(|| plan.or_more_cautious(&image, options, find), || profile::load(options, Some(&image)))
    });
    let (profiles, (plan, program)) = match (profiles?, found) {
        (_, Err(Error::Declined(cause))) if image.has_emitted_relocations() => {
            return run_without_relocations(input, options, threads, &cause);
        }
        (profiles, found) => (profiles, found?),
    };
    let dependencies =
        profiles.dependencies.iter().cloned().chain(debug_file.map(|file| file.path)).collect();

    let Moves { bodies, startup, counters, mut account, warnings } =
        match (options.shuffle, &options.instrument) {
            (Some(seed), _) => pipeline::shuffle(&program, options, seed, &mut clock)?,
            (_, Some(folder)) => pipeline::instrument(&program, options, folder, &mut clock)?,
            _ if !options.profile.is_empty() => pipeline::optimize(&program, options, profiles, &mut clock)?,
            _ if options.require.is_some() => {
                return Err(Error::Options(
                    "require: there is no profile; name one with the option profile".into(),
                ));
            }
            _ => Moves::default(),
        };

    let layout =
        clock.stage("assign addresses", || Layout::new(&program, &plan, options, bodies, startup))?;
    account.left.extend(&layout.withdrawn);
    let debug = clock.stage("update debug info", || debug::update(&program, &layout, &options.host))?;
    let stamp = account.stamp(&program, &layout, options);
    let Emitted { blueprint, symbols } = clock
        .stage("emit", || emit::emit(&program, &plan, options, &layout, counters, &stamp, debug.sections))?;
    let image = OutputFile::new(blueprint, input, Arc::clone(threads));
    let verified =
        options.verify.then(|| clock.stage("verify", || verify::verify(input, image.bytes()))).transpose()?;
    let summary = verified.and_then(|summary| serde_json::to_value(summary).ok());
    report::conclude(&program, &layout, &account, summary, clock.stages, options)?;

    let caveat = verified.and_then(|summary| summary.caveat());
    let warnings = warnings.into_iter().chain(debug.warnings).chain(caveat).collect();
    Ok(Output { image, warnings, dependencies, side_files: debug.side_files, symbols })
}

/// Relocations that cannot be followed are as good as none.
fn run_without_relocations<'a>(
    bytes: &'a [u8],
    options: &Options,
    threads: &Arc<ThreadPool>,
    cause: &str,
) -> Result<Output<OutputFile<'a>>> {
    let mut output = run(read_image(bytes, options)?.without_relocations(), options, threads)?;
    output.warnings.push(format!("{cause}; so the old code stays, and the new code is a copy"));
    Ok(output)
}

fn read_image<'a>(bytes: &'a [u8], options: &Options) -> Result<Image<'a>> {
    let image = Image::parse(bytes).and_then(|image| program::admit(&image).map(|()| image));
    image.map_err(|error| first_fault(error, options))
}

/// A bad profile is an error even if the image is declined.
fn first_fault(error: Error, options: &Options) -> Error {
    profile::load(options, None).err().unwrap_or(error)
}
