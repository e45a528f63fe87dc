//! Profiles: from a file of counts or samples to the counts on a function's graph.
//!
//! | Step | Job |
//! |---|---|
//! | `model` | The one form of a profile, and how it names functions and recognises blocks |
//! | `counts`, `format` | Files: what instrumented programs write, and all others |
//! | `load` | From any files to one profile. Addresses get their names from the binary that ran |
//! | `matching` | From that profile to the program that is being linked, which may have changed since |

mod fault;
pub mod model;

pub mod counts;
pub mod format;

mod gather;
mod load;

mod matching;

pub use format::{Format, is_recording};
pub use gather::symbol_order;
pub use load::{Binary, BinaryFile, Loaded, Loader, is_library, load};
pub use matching::{Binding, Fit, Staleness};
pub use model::{names, sketch};
