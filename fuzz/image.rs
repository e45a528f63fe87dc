//! Any bytes as the image, through the rewriter and the verifier.

#![no_main]

libfuzzer_sys::fuzz_target!(|image: &[u8]| hotlink_fuzz::rewrite(image, &["--shuffle=1", "--verify"]));
