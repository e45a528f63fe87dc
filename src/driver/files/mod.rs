//! Reading files without copying them, and replacing files so that nothing is lost.

mod batch;
pub mod extent;
mod inspect;

pub use batch::{Batch, Contents, DATA, EXECUTABLE, replace};
pub use inspect::{
    STANDARD_OUTPUT, folder_of, is_compiled, is_same, is_special, map, map_file, refuse_overwriting,
};
