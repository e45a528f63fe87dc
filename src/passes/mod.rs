//! Transformations from one graph to another.

mod thread_jumps;

pub use thread_jumps::thread_jumps;
