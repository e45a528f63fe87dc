//! Builds the output file: the input's loaded bytes with patches, the new segments, then the rest.
//!
//! Every new byte is covered by a section, because GNU `strip` rebuilds a file from its sections.

mod append;
mod finish;
mod headers;
mod new_id;
mod numbering;
mod output;
mod patchwork;
mod symtab;
mod writer;

pub use headers::DYNAMIC_COPY_SECTION;
pub use output::{Blueprint, OutputFile};
pub use symtab::{NewSymbol, SymbolEdits};
pub use writer::{NewCode, Patches, Writer};
