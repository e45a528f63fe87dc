//! BOLT's flags, by what hotlink does about them, and LLVM's way of spelling them.
//!
//! In the lists, a name that ends in `=` needs a value; any other may have one after `=`.

use std::ffi::OsString;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use crate::driver::link::response_file;

/// Flags that hotlink acts on.
pub const HONOURED: &str = "\
    o= w= data= data2= b= p= perfdata= nl ba basic-events aggregate-only profile-format= \
    instrument instrumentation-file= instrumentation-file-append-pid conservative-instrumentation \
    reorder-blocks= reorder-functions= split-functions split-eh skip-funcs= skip-funcs-file= \
    align-blocks hugify inline-small-functions inline-all no-inline keep-nops plt= tail-duplication= \
    frame-opt= simplify-conditional-tail-calls align-functions-max-bytes= enable-bat remove-symtab dyno-stats thread-count= no-threads";

/// Flags that ask for what hotlink does anyway, or that only concern BOLT's own workings.
pub const NEEDLESS: &str = "\
    v= relocs lite strict relax-exp relax-plt compact-code-model split-all-cold update-debug-sections \
    infer-stale-profile infer-fall-throughs use-gnu-stack use-old-text no-huge-pages bolt-info \
    eliminate-unreachable shorten-instructions reorder-functions-use-hot-size use-edge-counts assume-abi \
    update-branch-protection profile-ignore-hash profile-use-dfs pa ignore-build-id \
    instrument-calls instrument-hot-only instrumentation-binpath= instrumentation-sleep-time= \
    instrumentation-no-counters-clear instrumentation-wait-forks instrumentation-max-size= no-lse-atomics \
    runtime-instrumentation-lib= runtime-hugify-lib= runtime-lib-init-hook= \
    tasks-per-thread= debug-thread-count= cu-processing-batch-size=";

/// Flags that tune a pass or a printout that hotlink does not have. The output is right without them.
pub const TUNING: &str = "\
    align-blocks-min-size= align-blocks-threshold= align-functions= \
    align-macro-fusion= align-text= block-alignment= preserve-blocks-alignment use-compact-aligner \
    cg-from-perf-data cg-use-split-hot-size cold-threshold= execution-count-threshold= function-order= \
    lite-threshold-count= lite-threshold-pct= min-branch-clusters group-stubs hot-text hot-data \
    hot-functions-at-end split-strategy= split-threshold= split-align-threshold= stale-threshold= \
    equalize-bb-counts fix-block-counts fix-func-counts iterative-guess match-profile-with-function-hash \
    frame-opt-rm-stores shrink-wrapping-threshold= reg-reassign use-aggr-reg-reassign \
    icf icp= icp-eliminate-loads icp-inline indirect-call-promotion= indirect-call-promotion-topn= \
    indirect-call-promotion-calls-topn= indirect-call-promotion-jump-tables-topn= \
    indirect-call-promotion-use-mispredicts inline-ap inline-memcpy \
    inline-small-functions-bytes= jump-tables= jt-footprint-reduction peepholes= \
    reorder-data= reorder-data-algo= sctc-mode= simplify-rodata-loads \
    strip-rep-ret x86-strip-redundant-address-size trap-old-code \
    dyno-stats-all print-cache-metrics print-profile-stats report-stale time-opts time-rewrite";

pub fn names(list: &'static str) -> impl Iterator<Item = &'static str> {
    list.split_whitespace().map(|flag| flag.trim_end_matches('='))
}

pub struct Flags(ArgMatches);

impl Flags {
    /// Exits with a suggestion at an unknown flag.
    pub fn parse(tool: &'static str, lists: &[&'static str], words: &[OsString]) -> Result<Self> {
        let command = Command::new(tool)
            .about("hotlink, taking a command line of BOLT's; docs/from-bolt.md explains the flags")
            .version(concat!("(hotlink) ", env!("CARGO_PKG_VERSION")))
            .no_binary_name(true)
            .arg(Arg::new("files").num_args(1..).action(ArgAction::Append).required(true).value_name("FILE"))
            .args(
                lists.iter().flat_map(|list| {
                    list.split_whitespace().map(|flag| option(flag).hide(*list != lists[0]))
                }),
            )
            .mut_args(|option| option.value_parser(value_parser!(OsString)));
        // clang's build passes an empty word in place of a flag that it does not want.
        let words = response_file::expand(words)?.into_iter().filter(|word| !word.is_empty());
        Ok(Self(command.get_matches_from(words.map(with_two_dashes))))
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &OsString> + use<'_> {
        self.0.get_many(name).into_iter().flatten()
    }

    pub fn last(&self, name: &str) -> Option<&OsString> {
        self.values(name).last()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.last(name)?.to_str()
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.text(name).is_some_and(|value| !["0", "false", "none"].contains(&&*value.to_ascii_lowercase()))
    }
}

fn option(flag: &'static str) -> Arg {
    let name = flag.trim_end_matches('=');
    let option = Arg::new(name).long(name).action(ArgAction::Append).value_name("VALUE");
    if flag == name {
        option.num_args(0..=1).require_equals(true).default_missing_value("true")
    } else {
        option
    }
}

fn with_two_dashes(word: OsString) -> OsString {
    match word.as_encoded_bytes() {
        [b'-', second, ..] if *second != b'-' && word != "-h" => {
            ["-".as_ref(), word.as_os_str()].into_iter().collect()
        }
        _ => word,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_flag() {
        let manual = include_str!("../../../docs/from-bolt.md");
        let missing: Vec<_> = [HONOURED, NEEDLESS, TUNING]
            .into_iter()
            .flat_map(names)
            .filter(|name| !manual.contains(&format!("`-{name}`")))
            .collect();
        assert!(missing.is_empty(), "{missing:?}");
    }
}
