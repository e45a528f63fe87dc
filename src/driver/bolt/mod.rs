//! hotlink as `llvm-bolt`, `perf2bolt` and `merge-fdata`.

mod flags;
mod profiles;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Parser;
use regex::bytes::Regex;

use self::flags::{Flags, HONOURED, NEEDLESS, TUNING};
pub use self::profiles::merge_fdata;
use self::profiles::profile_paths;
use super::messages::{note, say};
use super::{files, rewrite};
use crate::base::Passes;
use crate::profile::is_recording;
use crate::{BlockOrder, FunctionOrder, Options};

pub fn llvm_bolt(words: &[OsString]) -> Result<()> {
    let (flags, input, output) = parse("llvm-bolt", words)?;
    if flags.is_on("aggregate-only") {
        return profiles::aggregate(&flags, &input, &output);
    }
    let ignored: Vec<_> = flags::names(TUNING).filter(|name| flags.is_on(name)).collect();
    if !ignored.is_empty() {
        note(&format!("hotlink has no counterpart of -{}; going on without", ignored.join(", -")));
    }
    let options = rewrite::with_files(&options(&flags, &input)?, &input, &output);
    let yaml_copy = flags.last("w").map(Path::new);
    rewrite::check(&input, yaml_copy.as_slice(), &options)?;
    let written = [yaml_copy.as_slice(), &[&output]].concat();
    files::refuse_overwriting(&written, &flags.values("skip-funcs-file").collect::<Vec<_>>())?;
    profiles::write_yaml_copy(&flags, &input)?;

    let image = files::map(&input)?;
    if !flags.is_on("dyno-stats") {
        return rewrite::save(&input, &output, &rewrite::in_memory(&input, &image, &options)?);
    }
    let (rewritten, report) = rewrite::with_report(&input, &image, &options)?;
    print_statistics(&report["stats"])?;
    rewrite::save(&input, &output, &rewritten)
}

pub fn perf2bolt(words: &[OsString]) -> Result<()> {
    let (flags, input, output) = parse("perf2bolt", words)?;
    profiles::aggregate(&flags, &input, &output)
}

fn parse(tool: &'static str, words: &[OsString]) -> Result<(Flags, PathBuf, PathBuf)> {
    let flags = Flags::parse(tool, &[HONOURED, NEEDLESS, TUNING], words)?;
    let [input] = flags.values("files").collect::<Vec<_>>()[..] else { bail!("name exactly one executable") };
    let (input, output) = (input.into(), flags.last("o").context("name the output with -o FILE")?.into());
    Ok((flags, input, output))
}

/// As in BOLT, a pass is off unless a flag asks for it.
fn options(flags: &Flags, input: &Path) -> Result<Options> {
    let mut options = Options::try_parse_from::<_, &str>([])?;
    if flags.is_on("instrument") {
        instrument(flags, &mut options)?;
    } else {
        options.profile = profile_paths(flags);
        // Addresses refer to the input; counts by name may come from an older build.
        let has_addresses = ["p", "perfdata", "pa"].iter().any(|name| flags.last(name).is_some())
            || options.profile.iter().any(|path| is_recording(path));
        options.profiled_binary = has_addresses.then(|| input.into());
    }
    options.reorder_blocks = match flags.text("reorder-blocks").unwrap_or("none") {
        "none" => BlockOrder::None,
        "ext-tsp" | "cache+" => BlockOrder::ExtTsp,
        "normal" | "cache" | "branch-predictor" => instead("reorder-blocks=ext-tsp", BlockOrder::ExtTsp),
        other => bail!("-reorder-blocks={other} is not supported; use ext-tsp"),
    };
    options.reorder_functions = match flags.text("reorder-functions").unwrap_or("none") {
        "none" => FunctionOrder::None,
        "hfsort" => FunctionOrder::Hfsort,
        "cdsort" | "hfsort+" | "cds" => FunctionOrder::Cdsort,
        "exec-count" | "pettis-hansen" | "user" => instead("reorder-functions=cdsort", FunctionOrder::Cdsort),
        other => bail!("-reorder-functions={other} is not supported; use cdsort"),
    };
    options.split_functions = flags.is_on("split-functions");
    options.split_eh = flags.is_on("split-eh");
    options.hugify = flags.is_on("hugify");
    let inlines =
        (flags.is_on("inline-small-functions") || flags.is_on("inline-all")) && !flags.is_on("no-inline");
    const TAIL_CALLS: &str = "simplify-conditional-tail-calls";
    options.passes = Passes {
        inline_small_functions: Some(inlines),
        inline_fast_paths: Some(inlines),
        shrink_wrap: Some(flags.is_on("frame-opt")),
        plt: Some(flags.is_on("plt")),
        tail_duplication: Some(flags.is_on("tail-duplication")),
        simplify_conditional_tail_calls: flags.last(TAIL_CALLS).map(|_| flags.is_on(TAIL_CALLS)),
        align_blocks: Some(flags.is_on("align-blocks")),
        keep_nops: Some(flags.is_on("keep-nops")),
    };
    options.bat = flags.is_on("enable-bat");
    if let Some(bytes) = flags.text("align-functions-max-bytes") {
        options.align_functions_max_bytes = bytes.parse().context("-align-functions-max-bytes")?;
    }
    options.skip = skip_patterns(flags)?;
    options.host.strip_all = flags.is_on("remove-symtab");
    let threads = if flags.is_on("no-threads") { Some("1") } else { flags.text("thread-count") };
    options.threads = threads.map(str::parse).transpose().context("-thread-count")?;
    Ok(options)
}

fn instead<T>(flag: &str, choice: T) -> T {
    note(&format!("hotlink lacks the order that was asked for, and uses -{flag}"));
    choice
}

fn instrument(flags: &Flags, options: &mut Options) -> Result<()> {
    let mut file = flags.last("instrumentation-file").cloned().unwrap_or("/tmp/prof.fdata".into());
    // Every process adds to one profile, under a name that a script's pattern for BOLT's files matches.
    if flags.is_on("instrumentation-file-append-pid") {
        file.push(".0.fdata");
    }
    let file = Path::new(&file);
    options.instrument = Some(files::folder_of(file).into());
    options.instrument_file_name =
        Some(file.file_name().context("-instrumentation-file names no file")?.into());
    options.instrument_atomic = flags.is_on("conservative-instrumentation");
    Ok(())
}

fn skip_patterns(flags: &Flags) -> Result<Vec<Regex>> {
    let lists = flags.values("skip-funcs").map(|list| list.to_string_lossy().replace(',', "\n"));
    let mut lists: Vec<_> = lists.collect();
    for path in flags.values("skip-funcs-file") {
        lists.push(std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?);
    }
    let anchored = |pattern: &str| Regex::new(&format!("^(?:{pattern})$"));
    let mut patterns = Vec::new();
    for pattern in lists.iter().flat_map(|list| list.trim_start_matches('\u{feff}').split_whitespace()) {
        // BOLT calls a local function NAME/N or NAME/FILE/N. Its symbol is just NAME.
        let symbol = pattern.split_once('/').and_then(|(name, _)| anchored(name).ok());
        patterns.extend(symbol);
        patterns.push(anchored(pattern).with_context(|| format!("-skip-funcs={pattern}"))?);
    }
    Ok(patterns)
}

fn print_statistics(statistics: &serde_json::Value) -> Result<()> {
    say(format!("{:>16} {:>16} {:>8}", "before", "after", "change"))?;
    for (name, before) in statistics["before"].as_object().into_iter().flatten() {
        let (Some(before), Some(after)) = (before.as_u64(), statistics["after"][name].as_u64()) else {
            continue;
        };
        let change = (after as f64 - before as f64) * 100.0 / before.max(1) as f64;
        say(format!("{before:>16} {after:>16} {change:>+7.1}%  {}", name.replace('_', " ")))?;
    }
    Ok(())
}
