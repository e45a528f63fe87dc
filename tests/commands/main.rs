//! The commands that measure, tune and describe a file.

mod compare;
mod folder;
mod info;
mod report;
mod start;
#[path = "../support/mod.rs"]
mod support;
mod tune;
