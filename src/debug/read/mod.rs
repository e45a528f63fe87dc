//! Reads DWARF. Unlike `gimli`'s readers, these tell where each value lies and which bytes each list took up.

pub mod abbreviations;
pub mod addresses;
pub mod callee;
pub mod calls;
pub mod entries;
pub mod form;
pub mod input;
pub mod lines;
pub mod lists;
pub mod references;
pub mod split;
pub mod unit;
