//! The programs and the C ABI, as their users meet them.

mod header;
mod links;
mod plain_links;
mod project;
#[path = "../support/mod.rs"]
mod support;
