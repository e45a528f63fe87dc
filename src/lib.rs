//! hotlink: a post-link optimizer that lives inside the linker.

mod arch;
mod capi;
mod debug;
#[doc(hidden)]
pub mod driver;
mod elf;
mod emit;
mod error;
mod goal;
mod layout;
mod lift;
mod options;
mod passes;
mod profile;
mod program;
mod report;
mod runtime;
mod select;
mod sorted;
mod spare;
mod unwind;
mod verify;

use std::path::PathBuf;

pub use error::{Error, Result};
pub use options::{BlockOrder, BuildId, FunctionOrder, HostOptions, Options};

use debug::DebugInfo;
use elf::{Image, Plan, Writer};
use goal::Goal;
use layout::{Addresses, Layout};
use profile::Binding;
use program::Program;
use report::Report;
use runtime::{Hugify, Runtime};
use unwind::Frames;

/// A rewritten image, and what the host must pass on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    pub image: Vec<u8>,
    pub warnings: Vec<String>,
    /// The files that were read, for `--dependency-file`.
    pub dependencies: Vec<PathBuf>,
}

/// Rewrites an ELF image that was linked with `-q`.
pub fn rewrite(image: &[u8], options: &Options) -> Result<Output> {
    on_own_threads(options, || run(image, options))
}

fn on_own_threads<T: Send>(options: &Options, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(options.threads.unwrap_or(0)).build();
    pool.map_err(|error| Error::Internal(error.to_string()))?.install(work)
}

/// The pipeline.
fn run(bytes: &[u8], options: &Options) -> Result<Output> {
    let mut report = Report::default();
    let mut warnings = Vec::new();
    let image = report.stage("read image", || Image::parse(bytes));
    let parts = image.and_then(|image| {
        let arch = arch::for_image(&image)?;
        image.check_rewritable()?;
        Ok((Plan::new(&image, options)?, image, arch))
    });
    // A bad profile is an error even if the image is declined.
    let (plan, image, arch) = parts.map_err(|error| profile::load(options, None).err().unwrap_or(error))?;
    let frames = report.stage("read unwind tables", || Frames::parse(&image, arch.facts()))?;
    // Each has stretches that use one core.
    let (program, profiles) = report.stage("find functions and read profiles", || {
        rayon::join(|| Program::new(&image, &*arch, &frames, &plan), || profile::load(options, Some(&image)))
    });
    let (profiles, program) = (profiles?, program?);

    let goal = match (options.shuffle, &options.instrument) {
        (Some(seed), _) => Goal::Shuffle(seed),
        (_, Some(folder)) => Goal::Instrument(Runtime::new(&program, folder, options)?.into()),
        _ if options.profile.is_empty() => Goal::Copy,
        _ => Goal::Optimize(
            report.stage("match profile", || Binding::new(profiles.profile, profiles.names, &program)).into(),
        ),
    };
    let debug = report.stage("read debug info", || DebugInfo::read(&image, &options.host, &mut warnings));
    let mut selection =
        report.stage("lift and arrange blocks", || select::select(&program, &goal, options, &debug));
    if let Goal::Optimize(binding) = &goal {
        warnings.extend(binding.fit(selection.staleness).judge(options)?);
    }
    let mut bodies = std::mem::take(&mut selection.bodies);
    debug.keep_cold_code_above_entries(&program, &mut bodies);
    let code_size = bodies.iter().map(|body| body.hot.size() + body.cold.size()).sum::<u64>();
    let order = || match goal {
        Goal::Optimize(_) => layout::order_functions(bodies, options.reorder_functions),
        Goal::Shuffle(seed) => layout::shuffle_functions(&program, bodies, seed),
        Goal::Instrument(_) | Goal::Copy => bodies,
    };
    // Ordering uses one core, so the image is copied meanwhile.
    let copy = || Writer::new(&image, &plan, &options.host, 3 * code_size);
    let (mut bodies, writer) = report.stage("order functions", || rayon::join(order, copy));
    let mut addresses = Addresses::new(&program);
    let instrumented = goal.runtime().map(|runtime| {
        runtime.complete(&program, &mut bodies, std::mem::take(&mut selection.ledgers), &mut addresses)
    });
    let hugify = Hugify::new(&program, options, &mut bodies, &mut addresses, &mut warnings)?;
    let mut layout = report.stage("assign addresses", || {
        let reclaimed = options.reclaims().then(|| layout::reclaim(&program, &mut bodies));
        Layout::new(&program, bodies, addresses, reclaimed.unwrap_or_default(), plan.code_address)
    })?;
    let debug = report.stage("update debug info", || debug.update(&program, &layout, &mut warnings))?;
    let output = report
        .stage("emit", || emit::emit(&program, writer, options, &mut layout, instrumented, hugify, debug))?;
    if options.verify {
        report.stage("verify", || verify::verify(bytes, &output))?;
    }

    report.conclude(&program, &layout, &goal, &selection, options)?;
    Ok(Output { image: output, warnings, dependencies: profiles.dependencies })
}
