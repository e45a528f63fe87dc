//! The kernel's constants. All three ISAs share them.

pub const AT_FDCWD: i32 = -100;
pub const O_RDWR: i32 = 0o2;
pub const O_CREAT: i32 = 0o100;
pub const O_CLOEXEC: i32 = 0o2000000;
pub const PATH_MAX: i32 = 4096;

pub const F_GETFD: i32 = 1;
pub const F_OFD_SETLK: i32 = 37;
pub const F_WRLCK: i32 = 1;
pub const F_UNLCK: i32 = 2;

pub const PROT_READ_WRITE: i32 = 3;
pub const PROT_READ_EXEC: i32 = 5;
pub const PROT_BTI: i32 = 0x10;
pub const MAP_SHARED: i32 = 0x1;
pub const MAP_PRIVATE: i32 = 0x2;
pub const MAP_FIXED: i32 = 0x10;
pub const MAP_PRIVATE_ANONYMOUS: i32 = 0x22;
pub const MADV_HUGEPAGE: i32 = 14;
pub const MADV_COLLAPSE: i32 = 25;
pub const MREMAP_MAYMOVE_FIXED: i32 = 3;

pub const SIG_BLOCK: i32 = 0;
pub const SIG_SETMASK: i32 = 2;
pub const SIGSET_SIZE: i32 = 8;
pub const SIGPIPE: u8 = 13;
pub const SIGTTOU: u8 = 22;
pub const SIGXFSZ: u8 = 25;

pub const EAGAIN: i32 = 11;
pub const EINVAL: i32 = 22;
pub const EOPNOTSUPP: i32 = 95;
