//! Any lines as options. Those that parse are applied, apart from the ones that name files or start threads.

#![no_main]

use clap::Parser;

libfuzzer_sys::fuzz_target!(|lines: &str| {
    let Ok(mut options) = hotlink::Options::try_parse_from(lines.lines()) else { return };
    (options.profile, options.profiled_binary) = (Vec::new(), None);
    (options.report, options.threads) = (None, Some(1));
    let outcome = hotlink::rewrite(&hotlink_fuzz::SAMPLES[0], &options);
    assert!(!matches!(outcome, Err(hotlink::Error::Internal(_))), "{outcome:?}");
});
