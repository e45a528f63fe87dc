//! Transformations from one graph to another.

mod instrument;
mod thread_jumps;

pub use instrument::instrument;
pub use thread_jumps::thread_jumps;
