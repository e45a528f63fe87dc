//! The commands that measure, tune and describe a file.

mod compare;
mod folder;
#[path = "../support/mod.rs"]
mod support;
mod tune;
