//! Profiles from production: samples, branch stacks, BOLT's formats, optimized binaries and old releases.

mod app;
mod bolt;
mod commands;
mod neighbours;
mod production;
mod sampled;
mod stale;
#[path = "../support/mod.rs"]
mod support;
mod traced;
mod tracer;
