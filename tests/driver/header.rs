use std::path::Path;
use std::{env, fs};

use anyhow::{Result, anyhow};

use crate::support::PROJECT;

#[test]
fn the_committed_header_matches_the_code() -> Result<()> {
    let project = Path::new(PROJECT);
    let config =
        cbindgen::Config::from_file(project.join("ffi/cbindgen.toml")).map_err(|error| anyhow!(error))?;
    let mut generated = Vec::new();
    let source = project.join("src/capi/mod.rs");
    cbindgen::Builder::new().with_config(config).with_src(source).generate()?.write(&mut generated);
    let path = project.join("include/hotlink.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &generated)?;
    }
    assert!(fs::read(path)? == generated, "the header is out of date; run this test with UPDATE_HEADER=1");
    Ok(())
}
