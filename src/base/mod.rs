//! What every stage uses. Nothing here knows about programs or their formats.

pub mod error;
mod mapping;
pub mod options;
mod pass_options;
mod random;
mod reason;
mod side_file;
pub mod sorted;
pub mod spare;
pub mod stamp;
mod stopwatch;

pub use mapping::map_file;
pub use pass_options::Passes;
pub use random::random;
pub use reason::Reason;
pub use side_file::SideFile;
pub use stopwatch::{Stage, Stopwatch};
