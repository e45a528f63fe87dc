//! Makes entries and line rows describe the output's code. All of it works on values, and none on bytes.

mod calls;
mod displaced;
pub mod entries;
pub mod files;
pub mod inlined;
pub mod lines;
pub mod moves;
