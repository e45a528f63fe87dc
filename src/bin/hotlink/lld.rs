//! The Rust side of `ffi/lld_shim.cpp`. It is here so that the library links without LLVM.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

use hotlink::driver::BuiltInLld;

include!(concat!(env!("OUT_DIR"), "/lld_shim.rs"));

pub const BUILT_IN: BuiltInLld = BuiltInLld { version: env!("BUILT_IN_LLD_VERSION"), link };

fn link(arguments: &[OsString], image: Option<&File>) -> u8 {
    let words: Vec<_> =
        arguments.iter().map(|word| CString::new(word.as_bytes()).unwrap_or_default()).collect();
    let pointers: Vec<_> =
        [c"ld.lld".as_ptr()].into_iter().chain(words.iter().map(|word| word.as_ptr())).collect();
    // SAFETY: the strings and the file outlive the call.
    unsafe {
        hotlink_lld_link(pointers.len() as _, pointers.as_ptr(), image.map_or(-1, File::as_raw_fd)) as u8
    }
}
