//! The commands that measure, tune and describe a file.

mod compare;
mod folder;
mod info;
mod report;
#[path = "../support/mod.rs"]
mod support;
mod tune;
