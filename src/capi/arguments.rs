//! [`Options`] as a link line spells them.

use std::ffi::{OsStr, OsString};

use clap::{Arg, ArgAction, Command, CommandFactory, FromArgMatches};

use crate::{BuildId, Error, HostOptions, Options, Result};

pub const PREFIX: &str = "--hotlink-";

pub fn parse<'a>(words: impl Iterator<Item = &'a OsStr>) -> Result<Options> {
    let matches = command().try_get_matches_from(words.map(OsString::from)).map_err(explain)?;
    let mut options = Options::from_arg_matches(&matches).map_err(explain)?;
    options.host = HostOptions {
        strip_all: matches.get_flag("strip-all"),
        strip_debug: matches.get_flag("strip-debug"),
        discard_all: matches.get_flag("discard-all"),
        build_id: matches.get_one("build-id").cloned(),
        output: matches.get_one("output").cloned(),
        package: None,
    };
    options.is_gathered = matches.get_flag("gathered");
    Ok(options)
}

/// Whether `--hotlink-NAME`, written without `=`, takes the next word as its value.
pub fn takes_value(word: &str) -> bool {
    command().get_arguments().any(|option| {
        option.get_long() == word.strip_prefix("--")
            && option.get_action().takes_values()
            && !option.is_require_equals_set()
    })
}

fn command() -> Command {
    let prefixed = |option: Arg| {
        let name = format!("hotlink-{}", option.get_long().unwrap_or_default());
        option.long(name)
    };
    let flag = |name| Arg::new(name).long(name).action(ArgAction::SetTrue);
    Options::command()
        // The host acts on these; they are here so that a misspelling gets a suggestion.
        .args(["linker", "expect"].map(|name| Arg::new(name).long(name)))
        .mut_args(prefixed)
        .args(["strip-all", "strip-debug", "discard-all", "gathered"].map(flag))
        .arg(Arg::new("build-id").long("build-id").value_parser(build_id))
        .arg(Arg::new("output").long("output").value_parser(clap::value_parser!(std::path::PathBuf)))
        .disable_help_flag(true)
}

fn build_id(style: &str) -> Result<BuildId, &'static str> {
    Ok(match style {
        "none" => BuildId::None,
        "fast" => BuildId::Digest(8),
        "md5" | "uuid" => BuildId::Digest(16),
        "sha1" | "tree" => BuildId::Digest(20),
        "sha256" => BuildId::Digest(32),
        _ => BuildId::Fixed(hex(style).ok_or("expected none, fast, md5, sha1, sha256 or 0xHEX")?),
    })
}

fn hex(text: &str) -> Option<Vec<u8>> {
    // GNU ld lets a UUID keep its separators.
    let digits = text.to_ascii_lowercase().strip_prefix("0x")?.replace(['-', ':'], "");
    let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
    (0..digits.len().max(1)).step_by(2).map(byte).collect()
}

/// Keeps clap's complaint and its suggestion, on one line and without the usage.
fn explain(error: clap::Error) -> Error {
    let text = error.to_string();
    let lines = text.lines().take_while(|line| !line.starts_with("Usage:")).map(str::trim);
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    Error::Options(lines.join("; ").trim_start_matches("error: ").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Options> {
        super::parse(line.split(' ').map(OsStr::new))
    }

    #[test]
    fn reads_options_and_host_options() {
        let options =
            parse("--hotlink-profile=a --strip-all --hotlink-profile b --build-id=0xAB-01").unwrap();
        assert_eq!(options.profile, ["a", "b"].map(std::path::PathBuf::from));
        assert!(options.host.strip_all && !options.host.strip_debug);
        assert_eq!(options.host.build_id, Some(BuildId::Fixed(vec![0xab, 1])));
    }

    #[test]
    fn refuses_a_malformed_build_id() {
        for style in ["0x", "0x123", "0xzz", "sha3"] {
            assert!(parse(&format!("--build-id={style}")).is_err(), "{style}");
        }
    }

    #[test]
    fn suggests_the_option_that_was_meant() {
        for (typed, meant) in [("profiel", "profile"), ("linkr", "linker"), ("shufle", "shuffle")] {
            let message = parse(&format!("--hotlink-{typed}=1")).unwrap_err().to_string();
            assert!(message.contains(&format!("'--hotlink-{meant}'")), "{message}");
        }
    }
}
