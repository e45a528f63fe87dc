//! What the fuzz targets share. Any error is a right answer to bad input; a panic, a hang or a huge
//! allocation is not.

use std::path::PathBuf;
use std::sync::LazyLock;

use clap::Parser;
use hotlink::{Error, Options};

/// Where `fuzz/run` puts the programs that it links.
pub static WORK: LazyLock<PathBuf> = LazyLock::new(|| PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("work"));

/// The sample program for each ISA.
pub static SAMPLES: LazyLock<[Vec<u8>; 3]> = LazyLock::new(|| {
    ["x86_64", "aarch64", "riscv64"]
        .map(|arch| std::fs::read(WORK.join(arch)).expect("start it with fuzz/run"))
});

pub fn rewrite(image: &[u8], words: &[&str]) {
    let options = Options::try_parse_from(["--threads=1"].iter().chain(words)).expect("valid options");
    if let Err(error @ Error::Internal(_)) = hotlink::rewrite(image, &options) {
        panic!("{error}");
    }
}
