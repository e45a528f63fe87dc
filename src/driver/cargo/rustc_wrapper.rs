//! Stands between Cargo and rustc, to do for the last link what a host does: keep relocations, make
//! room in the build ID, and leave stripping until after the rewrite. Only here is it known how the
//! profile, the environment and `RUSTFLAGS` together ask to strip. Cargo rebuilds nothing for a wrapper.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use object::Object;

use crate::{BuildId, HostOptions};

/// Picks out the one rustc run to change, and gives it a fingerprint of its own.
const MARK: &str = "--cfg=cargo_hotlink";
/// Set while we are the wrapper. It names the user's own wrapper, or is empty.
const INNER_WRAPPER: &str = "CARGO_HOTLINK_INNER_WRAPPER";
/// The image carries the wish to strip as a symbol, since a later step may find it up to date.
const STRIP_SYMBOL: &str = "hotlink_strip_";
const BUILD_ID: BuildId = BuildId::Digest(20);

/// Completes a `cargo rustc` command.
pub fn install(cargo: &mut Command, users_wrapper: Option<&Path>) -> Result<()> {
    cargo
        .env("RUSTC_WRAPPER", env::current_exe()?)
        .env(INNER_WRAPPER, users_wrapper.unwrap_or(Path::new("")));
    cargo.args(["--", MARK]);
    Ok(())
}

/// The command to become, if Cargo has started this program as its wrapper.
pub fn command(words: &[OsString]) -> Option<Command> {
    let inner = Some(env::var_os(INNER_WRAPPER)?).filter(|wrapper| !wrapper.is_empty());
    let words = if words.iter().any(|word| word == MARK) { for_rewrite(words) } else { words.into() };
    let mut words = inner.into_iter().chain(words);
    let mut command = Command::new(words.next()?);
    command.args(words);
    Some(command)
}

pub fn host_options(image: &[u8]) -> Result<HostOptions> {
    let file = object::read::elf::ElfFile64::<object::LittleEndian>::parse(image)?;
    let asks = |level| file.symbol_by_name(&format!("{STRIP_SYMBOL}{level}")).is_some();
    let (strip_all, strip_debug) = (asks("symbols"), asks("debuginfo"));
    Ok(HostOptions { strip_all, strip_debug, build_id: Some(BUILD_ID), ..HostOptions::default() })
}

fn for_rewrite(words: &[OsString]) -> Vec<OsString> {
    let (mut kept, mut strip) = (Vec::<OsString>::new(), "none");
    for word in words.iter().filter(|word| *word != MARK) {
        let follows_flag = kept.last().is_some_and(|last| last == "-C");
        let setting =
            word.to_str().and_then(|word| if follows_flag { Some(word) } else { word.strip_prefix("-C") });
        match setting.and_then(|setting| setting.split_once('=')) {
            Some(("strip", level)) => strip = level,
            Some(("link-arg" | "link-args", "-s" | "-Wl,-s" | "-Wl,--strip-all")) => strip = "symbols",
            _ => {
                kept.push(word.clone());
                continue;
            }
        }
        kept.truncate(kept.len() - usize::from(follows_flag));
    }
    kept.push(
        format!("-Clink-arg=-Wl,--emit-relocs,--build-id=0x{}", "00".repeat(BUILD_ID.placeholder_len()))
            .into(),
    );
    if strip != "none" {
        kept.push(format!("-Clink-arg=-Wl,--defsym={STRIP_SYMBOL}{strip}=0").into());
    }
    kept
}
