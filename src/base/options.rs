//! The one set of options, shared by `hotlink rewrite`, link lines and the C ABI.

use std::path::PathBuf;

use clap::{ArgAction, Parser, ValueEnum};

use super::Passes;

/// What to do to an image. Build it with [`clap::Parser::try_parse_from`].
#[derive(Clone, Debug, Parser)]
#[command(no_binary_name = true, args_override_self = true)]
#[non_exhaustive]
pub struct Options {
    /// Optimize with this profile; repeatable
    #[arg(long, value_name = "PATH")]
    pub profile: Vec<PathBuf>,

    /// The sampled program, an unstripped copy of it, or its debug file
    #[arg(long, value_name = "FILE")]
    pub profiled_binary: Option<PathBuf>,

    /// Decline a program that the profile is not about. HOTLINK_FLAGS implies this
    #[arg(long)]
    pub if_profiled: bool,

    /// Record where moved code came from, so that the optimized program can itself be profiled
    #[arg(long)]
    pub bat: bool,

    /// Put hot code on huge pages at start-up
    #[arg(long)]
    pub hugify: bool,

    /// Put new code where moved functions were, without stubs [default: in a link with a profile]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub use_old_text: Option<bool>,

    /// Whether the linker was given [`crate::profile::symbol_order`].
    #[arg(skip)]
    pub(crate) is_gathered: bool,

    /// Make the output count its own branches into this folder
    #[arg(long, value_name = "DIR", conflicts_with_all = ["profile", "shuffle"])]
    pub instrument: Option<PathBuf>,

    /// With instrument: count with atomic instructions, which is exact under threads
    #[arg(long)]
    pub instrument_atomic: bool,

    /// With instrument: promise that the process installs no seccomp filter, so that every forked child can have its own counters
    #[arg(long)]
    pub instrument_no_seccomp: bool,

    /// With instrument: the name of the file in that folder. By default it is unique to the program.
    #[arg(skip)]
    pub instrument_file_name: Option<std::ffi::OsString>,

    /// Move every function that is understood, in random order, with random block order and splits
    #[arg(long, value_name = "SEED", conflicts_with = "profile")]
    pub shuffle: Option<u64>,

    /// Leave functions whose symbol matches where they are; repeatable
    #[arg(long, value_name = "REGEX")]
    pub skip: Vec<regex::bytes::Regex>,

    /// Fail if less of the profile's weight was optimized
    #[arg(long, value_name = "PERCENT")]
    pub require: Option<f64>,

    /// Write what moved, what was left and why; a % in the name stands for the output
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,

    /// Check the output against the input, and fail if they do not behave alike
    #[arg(long)]
    pub verify: bool,

    /// How to order the blocks of a function
    #[arg(long, value_name = "ALGORITHM", default_value = "ext-tsp")]
    pub reorder_blocks: BlockOrder,

    /// How to order functions
    #[arg(long, value_name = "ALGORITHM", default_value = "cdsort")]
    pub reorder_functions: FunctionOrder,

    /// In a link: put the data that executed code refers to side by side
    #[arg(long, value_name = "BOOL", default_value = "true", action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) reorder_data: bool,

    /// In a link: pack relative relocations, if the program already needs a glibc that reads them
    #[arg(long, value_name = "BOOL", default_value = "true", action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) pack_relocations: bool,

    /// What the host did for `reorder_data`.
    #[arg(skip)]
    pub(crate) data_order: Option<DataOrder>,

    /// Whether it packed relocations for `pack_relocations`.
    #[arg(skip)]
    pub(crate) has_packed_relocations: bool,

    /// Separate cold blocks from hot ones
    #[arg(long, value_name = "BOOL", default_value = "true", action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub split_functions: bool,

    /// Let landing pads go cold
    #[arg(long, value_name = "BOOL", default_value = "true", action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub split_eh: bool,

    /// Start a function on a cache line if that takes no more padding than this
    #[arg(long, value_name = "BYTES", default_value = "32")]
    pub align_functions_max_bytes: u64,

    #[command(flatten)]
    pub(crate) passes: Passes,

    /// How many threads to use [default: one per core]
    #[arg(long, value_name = "COUNT")]
    pub threads: Option<usize>,

    /// The file that the image was read from, if it was linked earlier.
    #[arg(skip)]
    pub(crate) input: Option<PathBuf>,

    /// What the linker leaves to the library. Hosts set it; it is not parsed.
    #[arg(skip)]
    pub host: HostOptions,
}

impl Options {
    /// One setting may cover a build's instrumented and optimized links, so `hugify` alone is no error.
    pub(crate) fn wants_huge_pages(&self) -> bool {
        self.hugify && (self.shuffle.is_some() || !self.profile.is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum BlockOrder {
    None,
    ExtTsp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum FunctionOrder {
    None,
    Hfsort,
    Cdsort,
}

/// The image does not show where its data would have been, so the host tells the report.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DataOrder {
    pub objects: usize,
    /// That hold those of them which executed code names.
    pub pages_before: u64,
    pub pages_after: u64,
    /// Of the sections that it refers to and that hold all of a file's data.
    pub shared_bytes: u64,
}

/// The linker options that a host takes off the link line, because they would hide what the rewrite needs.
#[derive(Clone, Debug, Default)]
pub struct HostOptions {
    /// `-s`: drop the symbol table and debug sections.
    pub strip_all: bool,
    /// `-S`: drop debug sections.
    pub strip_debug: bool,
    /// `-x`: drop local symbols.
    pub discard_all: bool,
    /// The build ID that the user asked for. When it is set, the image's own ID is
    /// [`BuildId::placeholder_len`] zero bytes, and the surplus becomes program headers.
    pub build_id: Option<BuildId>,
    /// Where the output goes. Split DWARF that changes is written beside it.
    pub output: Option<PathBuf>,
    /// The `.dwp` file of an image that was linked earlier.
    pub package: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BuildId {
    None,
    /// A digest of the output, of this many bytes.
    Digest(usize),
    Fixed(Vec<u8>),
}

impl BuildId {
    /// Room for six program headers.
    pub(crate) const HEADER_ROOM: usize = 6 * 56;

    /// The length of the ID that the linker must be told to emit.
    pub fn placeholder_len(&self) -> usize {
        // The 16 bytes before the ID are the note's header, which goes too if no ID is wanted.
        match self {
            BuildId::None => Self::HEADER_ROOM - 16,
            BuildId::Digest(len) => Self::HEADER_ROOM + len,
            BuildId::Fixed(id) => Self::HEADER_ROOM + id.len(),
        }
    }
}
