//! Reads one ELF file: its memory, its unwind tables, and the extents of its functions.

mod dynamic;
mod file;
mod frames;
mod lsda;
mod numbers;
mod sframe;
mod tiles;

pub use dynamic::{DynamicArray, RELOCATION_SIZE, relocation_records};
pub use file::{ElfFile, Relocation, Section, Segment, within};
pub use frames::{EhFrameBytes, Frames, Rules, SavedRegisters, Unwinder};
pub use numbers::{digest, little_endian, sign_extend};
pub use sframe::{StackTraceTable, TraceRule};
pub use tiles::{Tile, Tiles};
