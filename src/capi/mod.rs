//! The C boundary. `include/hotlink.h` is generated from this file, comments included.

#![allow(non_camel_case_types)]

pub mod arguments;

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use crate::{BuildId, Error, Options};

/// How a call ended. Later releases may add failures.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum hotlink_status {
    HOTLINK_OK = 0,
    /// The image is sound, but hotlink cannot serve it. The linker should write its plain output.
    HOTLINK_DECLINED = 1,
    HOTLINK_NULL_ARGUMENT = 2,
    HOTLINK_BAD_OPTIONS = 3,
    HOTLINK_BAD_IMAGE = 4,
    HOTLINK_BAD_PROFILE = 5,
    /// A file cannot be read or written.
    HOTLINK_IO_ERROR = 6,
    /// The result fails `--hotlink-require` or `--hotlink-verify`.
    HOTLINK_REJECTED = 7,
    /// A fault in hotlink itself.
    HOTLINK_INTERNAL_ERROR = 8,
}

use hotlink_status::*;

/// Parsed options. Several threads may use them at once.
pub struct hotlink_options(Options);

/// A rewritten image, with its warnings and the names of the files that were read.
pub struct hotlink_output {
    image: Vec<u8>,
    warnings: Vec<CString>,
    dependencies: Vec<CString>,
}

/// Why a call failed.
pub struct hotlink_error {
    status: hotlink_status,
    message: CString,
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn hotlink_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Parses the arguments that the linker leaves to hotlink: every `--hotlink-NAME[=VALUE]`, and
/// `--strip-all`, `--strip-debug`, `--discard-all` and `--build-id=STYLE`, where STYLE is `none`,
/// `fast`, `md5`, `sha1`, `sha256` or `0xHEX`. `--output=FILE` says where the image will go; split
/// DWARF is written beside it. `--gathered` says that the linker follows `hotlink_symbol_order`.
/// Free the result with `hotlink_options_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_options_new(
    arguments: *const *const c_char,
    count: usize,
    options_out: *mut *mut hotlink_options,
    error_out: *mut *mut hotlink_error,
) -> hotlink_status {
    let parse = || {
        // SAFETY: the caller passes `count` pointers.
        let pointers = unsafe { array(arguments, count, "arguments") }?;
        if pointers.iter().any(|pointer| pointer.is_null()) {
            return Err(null("an argument"));
        }
        // SAFETY: each is a C string, and none is null.
        let words =
            pointers.iter().map(|&word| OsStr::from_bytes(unsafe { CStr::from_ptr(word) }.to_bytes()));
        Ok(hotlink_options(arguments::parse(words)?))
    };
    // SAFETY: each pointer is null or writable.
    unsafe { deliver(parse, options_out, error_out) }
}

/// How many zero bytes the linker must emit as the build ID; the surplus becomes program headers.
/// It is 0 if the options have no `--build-id`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_options_build_id_size(options: *const hotlink_options) -> usize {
    // SAFETY: the pointer is null or live.
    let options = unsafe { options.as_ref() };
    options.and_then(|options| options.0.host.build_id.as_ref()).map_or(0, BuildId::placeholder_len)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_options_free(options: *mut hotlink_options) {
    // SAFETY: the pointer is null or came from `deliver`.
    unsafe { free(options) }
}

/// Optional, before an x86-64 link: the symbols whose sections the linker should put side by side, so
/// that the file grows less. The output's bytes are their names, one on each line; it has none if
/// there is little to gain. Free it with `hotlink_output_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_symbol_order(
    options: *const hotlink_options,
    output_out: *mut *mut hotlink_output,
    error_out: *mut *mut hotlink_error,
) -> hotlink_status {
    let list = || {
        // SAFETY: the options are null or live.
        let options = &unsafe { options.as_ref() }.ok_or_else(|| null("options"))?.0;
        let image = crate::on_own_threads(options, || Ok(crate::profile::symbol_order(options)))?;
        Ok(hotlink_output { image, warnings: Vec::new(), dependencies: Vec::new() })
    };
    // SAFETY: each pointer is null or writable.
    unsafe { deliver(list, output_out, error_out) }
}

/// Rewrites an ELF image that was linked with `--emit-relocs`. The image is only read, and only
/// during the call. Free the result with `hotlink_output_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_rewrite(
    options: *const hotlink_options,
    image: *const u8,
    size: usize,
    output_out: *mut *mut hotlink_output,
    error_out: *mut *mut hotlink_error,
) -> hotlink_status {
    let rewrite = || {
        // SAFETY: the options are null or live, and the image has `size` bytes.
        let (options, image) = unsafe { (options.as_ref(), array(image, size, "image")?) };
        let output = crate::rewrite(image, &options.ok_or_else(|| null("options"))?.0)?;
        Ok(hotlink_output {
            image: output.image,
            warnings: output.warnings.iter().map(|warning| c_string(warning.as_bytes())).collect(),
            dependencies: output
                .dependencies
                .iter()
                .map(|path| c_string(path.as_os_str().as_bytes()))
                .collect(),
        })
    };
    // SAFETY: each pointer is null or writable.
    unsafe { deliver(rewrite, output_out, error_out) }
}

/// The file to write. It has `hotlink_output_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_output_image(output: *const hotlink_output) -> *const u8 {
    // SAFETY: the pointer is null or live.
    unsafe { output.as_ref() }.map_or(ptr::null(), |output| output.image.as_ptr())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_output_size(output: *const hotlink_output) -> usize {
    // SAFETY: the pointer is null or live.
    unsafe { output.as_ref() }.map_or(0, |output| output.image.len())
}

/// A warning to print, or NULL if `index` is past the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_output_warning(
    output: *const hotlink_output,
    index: usize,
) -> *const c_char {
    // SAFETY: the pointer is null or live.
    text(unsafe { output.as_ref() }.and_then(|output| output.warnings.get(index)))
}

/// A path to add to `--dependency-file`, or NULL if `index` is past the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_output_dependency(
    output: *const hotlink_output,
    index: usize,
) -> *const c_char {
    // SAFETY: the pointer is null or live.
    text(unsafe { output.as_ref() }.and_then(|output| output.dependencies.get(index)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_output_free(output: *mut hotlink_output) {
    // SAFETY: the pointer is null or came from `deliver`.
    unsafe { free(output) }
}

/// The cause, in words for the person who ran the link.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_error_message(error: *const hotlink_error) -> *const c_char {
    // SAFETY: the pointer is null or live.
    text(unsafe { error.as_ref() }.map(|error| &error.message))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotlink_error_free(error: *mut hotlink_error) {
    // SAFETY: the pointer is null or came from `deliver`.
    unsafe { free(error) }
}

impl From<Error> for hotlink_error {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Declined(_) => HOTLINK_DECLINED,
            Error::Options(_) => HOTLINK_BAD_OPTIONS,
            Error::Image(_) => HOTLINK_BAD_IMAGE,
            Error::Profile { .. } => HOTLINK_BAD_PROFILE,
            Error::Io { .. } => HOTLINK_IO_ERROR,
            Error::Rejected(_) => HOTLINK_REJECTED,
            Error::Internal(_) => HOTLINK_INTERNAL_ERROR,
        };
        Self { status, message: c_string(error.to_string().as_bytes()) }
    }
}

/// Turns a panic into an error that asks for a report.
pub fn stop_panic<T, E: From<Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Error::Internal(message.unwrap_or("a panic").into()).into())
    })
}

/// Runs `work`, stops any panic, and hands the value or the error to the caller.
unsafe fn deliver<T>(
    work: impl FnOnce() -> Result<T, hotlink_error>,
    value_out: *mut *mut T,
    error_out: *mut *mut hotlink_error,
) -> hotlink_status {
    let checked = || if value_out.is_null() { Err(null("the result pointer")) } else { work() };
    match stop_panic(checked) {
        Ok(value) => {
            // SAFETY: it is not null, so the caller made it writable.
            unsafe { value_out.write(Box::into_raw(Box::new(value))) };
            HOTLINK_OK
        }
        Err(error) => {
            let status = error.status;
            if !error_out.is_null() {
                // SAFETY: as above.
                unsafe { error_out.write(Box::into_raw(Box::new(error))) };
            }
            status
        }
    }
}

unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T], hotlink_error> {
    match (start.is_null(), count) {
        (_, 0) => Ok(&[]),
        (true, _) => Err(null(name)),
        // SAFETY: the caller vouches for `count` elements.
        (false, _) => Ok(unsafe { slice::from_raw_parts(start, count) }),
    }
}

unsafe fn free<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: the caller gives up a box that `deliver` made.
        drop(unsafe { Box::from_raw(handle) });
    }
}

fn null(name: &str) -> hotlink_error {
    hotlink_error { status: HOTLINK_NULL_ARGUMENT, message: c_string(format!("{name} is NULL").as_bytes()) }
}

fn text(string: Option<&CString>) -> *const c_char {
    string.map_or(ptr::null(), |string| string.as_ptr())
}

/// A message may quote a malformed file, NUL bytes and all.
fn c_string(bytes: &[u8]) -> CString {
    CString::new(bytes.iter().copied().filter(|&byte| byte != 0).collect::<Vec<_>>()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        let (mut value, mut error) = (ptr::null_mut::<u8>(), ptr::null_mut());
        // SAFETY: both pointers are writable, and the error is read before it is freed.
        unsafe {
            assert_eq!(deliver(|| panic!("lost a block"), &mut value, &mut error), HOTLINK_INTERNAL_ERROR);
            assert!(CStr::from_ptr(hotlink_error_message(error)).to_string_lossy().contains("lost a block"));
            hotlink_error_free(error);
        }
        assert!(value.is_null());
    }
}
