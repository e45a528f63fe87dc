//! The verifier, and random programs that stress the rewriter. docs/verification.md describes both.

mod generated;
mod generator;
mod limits;
mod listing;
mod mutations;
mod stepping;
#[path = "../support/mod.rs"]
mod support;
mod twins;
