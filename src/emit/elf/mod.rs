//! Builds the output file: the input's loaded bytes with patches, the new segments, then the rest.
//!
//! Every new byte is covered by a section, because GNU `strip` rebuilds a file from its sections.

mod append;
mod buffer;
mod finish;
mod headers;
mod new_id;
mod numbering;
mod symtab;
mod writer;

pub use headers::DYNAMIC_COPY_SECTION;
pub use symtab::{NewSymbol, SymbolEdits};
pub use writer::{NewCode, Writer};
