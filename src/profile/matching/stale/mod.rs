//! Finding a profile's functions and blocks in a program whose source has changed since (Ayupov, Panchenko and
//! Pupyrev, *Stale Profile Matching*, 2024). Inference then fills in what could not be found.

pub mod blocks;
pub mod functions;
