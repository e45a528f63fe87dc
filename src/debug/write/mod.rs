//! Encodes the units that have moved code afresh, and puts the sections together again.

mod abbreviations;
mod addresses;
mod buffer;
mod entries;
mod expression;
pub mod frames;
mod indexes;
mod lines;
mod lists;
mod names;
pub mod object;
mod offsets;
mod places;
pub mod sections;
mod splice;
mod split;
mod strings;
mod unit;
