//! Debug information and other tables of code addresses stay true.

mod build;
mod compare;
mod containers;
mod cover;
mod damage;
mod duplicates;
mod fast_paths;
mod formats;
mod gdb;
mod inlining;
mod packaging;
mod same_code;
#[path = "../support/mod.rs"]
mod support;
mod tables;
