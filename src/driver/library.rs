//! The C ABI behind safe types. Our hosts use it just as any other linker would.

use std::ffi::{CStr, CString, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{ptr, slice};

use crate::capi::*;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub status: hotlink_status,
    pub message: String,
}

pub struct Options(*mut hotlink_options);

pub struct Output(*mut hotlink_output);

impl Options {
    pub fn new(arguments: &[OsString]) -> anyhow::Result<Self> {
        let words =
            arguments.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
        // SAFETY: the strings outlive the call.
        let new =
            |options, error| unsafe { hotlink_options_new(pointers.as_ptr(), words.len(), options, error) };
        Ok(Self(call(new)?))
    }

    pub fn build_id_size(&self) -> usize {
        // SAFETY: the handle lives until `drop`.
        unsafe { hotlink_options_build_id_size(self.0) }
    }

    pub fn symbol_order(&self) -> Result<Vec<u8>, Failure> {
        // SAFETY: the handle outlives the call.
        let output = call(|output, error| unsafe { hotlink_symbol_order(self.0, output, error) });
        Ok(Output(output?).image().to_vec())
    }

    pub fn rewrite(&self, image: &[u8]) -> Result<Output, Failure> {
        // SAFETY: the handle and the image outlive the call.
        call(|output, error| unsafe { hotlink_rewrite(self.0, image.as_ptr(), image.len(), output, error) })
            .map(Output)
    }
}

impl Output {
    pub fn image(&self) -> &[u8] {
        // SAFETY: the bytes live as long as the handle.
        unsafe { slice::from_raw_parts(hotlink_output_image(self.0), hotlink_output_size(self.0)) }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.strings(hotlink_output_warning).map(|warning| warning.to_string_lossy().into_owned())
    }

    pub fn dependencies(&self) -> Vec<PathBuf> {
        self.strings(hotlink_output_dependency)
            .map(|path| OsStr::from_bytes(path.to_bytes()).into())
            .collect()
    }

    fn strings(
        &self,
        get: unsafe extern "C" fn(*const hotlink_output, usize) -> *const c_char,
    ) -> impl Iterator<Item = &CStr> {
        // SAFETY: `get` returns null, or a string that lives as long as the handle.
        (0..).map_while(move |index| unsafe {
            let string = get(self.0, index);
            (!string.is_null()).then(|| CStr::from_ptr(string))
        })
    }
}

impl Drop for Options {
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        unsafe { hotlink_options_free(self.0) }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        unsafe { hotlink_output_free(self.0) }
    }
}

fn call<T>(
    function: impl FnOnce(*mut *mut T, *mut *mut hotlink_error) -> hotlink_status,
) -> Result<*mut T, Failure> {
    let (mut handle, mut error) = (ptr::null_mut(), ptr::null_mut());
    match function(&mut handle, &mut error) {
        hotlink_status::HOTLINK_OK => Ok(handle),
        // SAFETY: a failed call stored an error, whose message is copied before it is freed.
        status => unsafe {
            let message = CStr::from_ptr(hotlink_error_message(error)).to_string_lossy().into_owned();
            hotlink_error_free(error);
            Err(Failure { status, message })
        },
    }
}
