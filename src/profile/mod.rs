//! Profiles: one model, readers and writers around it, and the way from its counts to a function's graph.
//!
//! ```text
//! file ─▶ format ─▶ model ─▶ bind ─▶ annotate ─▶ counts on a graph
//!           ▼         ▲       stale    infer
//!         trace ─▶ symbolize
//! ```

mod annotate;
pub mod bat;
pub mod binary;
mod bind;
pub mod counts;
mod format;
mod gather;
mod infer;
mod load;
pub mod model;
pub mod names;
pub mod sketch;
mod stale;
mod symbolize;
mod trace;

pub use annotate::Staleness;
pub use bind::{Binding, Fit};
pub use format::{Format, is_recording};
pub use gather::symbol_order;
pub use load::{Loaded, Loader, load};
