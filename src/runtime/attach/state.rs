//! The runtime's private data, which the output holds in `.hotlink.state`. The numbers are offsets in it.

use crate::ir::RuntimeSymbol;
use crate::runtime::linux::{PATH_MAX, SIGPIPE, SIGTTOU, SIGXFSZ};
use crate::runtime::script::{Value, Variable};

/// Not 0 once the program may have a seccomp filter of its own. It is first, where a counter can name it.
pub const MAY_BE_FILTERED: u8 = 0;
/// The process that last looked for a slab: 0 before start-up, and -1 if that failed.
pub const OWNER: u8 = 8;
/// The signals that a write can raise, and the mask that the program had.
pub const SIGNALS: u8 = 16;
pub const OLD_MASK: u8 = 24;
/// A `struct timespec` of zeros.
pub const NO_TIME: u8 = 32;
/// A `struct flock`.
pub const LOCK: u8 = 48;
pub const LOCK_START: u8 = LOCK + 8;
const LOCK_LENGTH: u8 = LOCK + 16;
pub const PATH_END: u8 = 80;
/// For what a system call returns, of which a `struct stat` is the largest.
pub const BUFFER: u8 = 88;

pub const VARIABLE: i32 = 256;
pub const ENVIRON: i32 = VARIABLE + 32;
pub const OWN_STATUS: i32 = ENVIRON + 32;
pub const INIT_STATUS: i32 = OWN_STATUS + 32;
pub const SECCOMP: i32 = INIT_STATUS + 32;
pub const DEV_ZERO: i32 = SECCOMP + 32;
pub const COMPLAINT_END: i32 = DEV_ZERO + 32;
pub const FILE_NAME: i32 = COMPLAINT_END + 32;
/// The path follows the start of the complaint, so that one write prints both.
pub const COMPLAINT: i32 = FILE_NAME + LONGEST_FILE_NAME as i32 + 2;
pub const PATH: i32 = COMPLAINT + COMPLAINT_TEXT.len() as i32;
pub const PATH_LIMIT: i32 = PATH + PATH_MAX;
pub const COMPLAINT_LIMIT: i32 = PATH_LIMIT + 32;
pub const FOLDER: i32 = COMPLAINT_LIMIT + 1;

const COMPLAINT_TEXT: &[u8] = b"hotlink: cannot write the profile ";
pub const LONGEST_FOLDER: usize = PATH_MAX as usize - 1;
pub const LONGEST_FILE_NAME: usize = 255;

/// What [`Places`] are made from.
pub const INPUTS: [RuntimeSymbol; 3] = [RuntimeSymbol::State, RuntimeSymbol::Header, RuntimeSymbol::Slab];

/// Variables that hold the addresses of the state, of the head of the profile's file, and of the counters.
#[derive(Clone, Copy)]
pub struct Places {
    pub state: Variable,
    pub header: Variable,
    pub slab: Variable,
}

impl Places {
    /// Of a part of the state.
    pub fn address(self, offset: impl Into<i32>) -> Value {
        Value::Plus(self.state, offset.into())
    }

    pub fn word(self, offset: u8) -> Value {
        Value::WordAt(self.state, offset)
    }

    /// One of [`crate::profile::counts::Header`].
    pub fn field(self, offset: u8) -> Value {
        Value::WordAt(self.header, offset)
    }
}

pub fn initial_state(folder: &[u8], file_name: &[u8], may_be_filtered: bool) -> Vec<u8> {
    let signals: u64 = [SIGPIPE, SIGTTOU, SIGXFSZ].iter().map(|signal| 1 << (signal - 1)).sum();
    let contents: [(i32, &[u8]); _] = [
        (MAY_BE_FILTERED.into(), &[may_be_filtered.into()]),
        (SIGNALS.into(), &signals.to_le_bytes()),
        (LOCK_LENGTH.into(), &[1]),
        (VARIABLE, b"HOTLINK_PROFILE_DIR="),
        (ENVIRON, b"/proc/self/environ"),
        (OWN_STATUS, b"/proc/thread-self/status"),
        (INIT_STATUS, b"/proc/1/status"),
        (SECCOMP, b"\nSeccomp"),
        (DEV_ZERO, b"/dev/zero"),
        (COMPLAINT_END, b"; running without it\n"),
        (FILE_NAME, &[b"/", file_name].concat()),
        (COMPLAINT, COMPLAINT_TEXT),
        (FOLDER, folder),
    ];
    let mut bytes = vec![0; FOLDER as usize + folder.len() + 1];
    for (offset, content) in contents {
        bytes[offset as usize..][..content.len()].copy_from_slice(content);
    }
    bytes
}
