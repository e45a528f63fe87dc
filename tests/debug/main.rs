//! Debug information and other tables of code addresses stay true.

mod build;
mod compare;
mod containers;
mod damage;
mod duplicates;
mod formats;
mod gdb;
#[path = "../support/mod.rs"]
mod support;
mod tables;
