//! Claims a slab of the profile's file, and maps it over the counters.
//!
//! A claim is a lock on an open file. A mapping keeps that file open, so the lock lasts exactly as long as the process
//! counts there, however it ends, and no descriptor stays behind.
//!
//! On overlayfs a mapping keeps only the file of the layer below, and the lock would end with the descriptor. So a
//! claim also locks a byte of `/dev/zero` that stands for the slab, and maps that into the page after the counters.
//! Neither lock will do alone: containers that share a volume each have their own `/dev/zero`.

use super::state::{self, Places};
use crate::arch::micro::Micro::{Add, Multiply};
use crate::arch::micro::Relation::{Equal, Less, NotEqual};
use crate::profile::counts::{Header, MOST_SLABS};
use crate::runtime::assembler::Label;
use crate::runtime::linux::{
    AT_FDCWD, EAGAIN, EOPNOTSUPP, F_OFD_SETLK, F_UNLCK, F_WRLCK, MAP_FIXED, MAP_PRIVATE,
    MAP_PRIVATE_ANONYMOUS, MAP_SHARED, O_CLOEXEC, O_RDWR, PROT_READ_WRITE,
};
use crate::runtime::script::{Script, Variable, syscall};

const SLAB_BITS: u8 = MOST_SLABS.ilog2() as u8;

pub fn claim_and_map(script: &mut Script, at: Places, file: Variable, failed: Label) {
    script.scope(|script| {
        let offset = script.variable(0);
        script.scope(|script| claim(script, at, file, offset));
        script.update(offset, Multiply, at.field(Header::SLAB_SIZE));
        script.update(offset, Add, at.field(Header::FIRST_SLAB));
        allocate(script, at, file, offset, failed);

        let size = at.field(Header::SLAB_SIZE);
        let mapped =
            syscall!(script, Mmap, at.slab, size, PROT_READ_WRITE, MAP_SHARED | MAP_FIXED, file, offset);
        // A mapping that fails may have removed the one before it.
        script.when(mapped, NotEqual, at.slab, |script| {
            syscall!(script, Mmap, at.slab, size, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS | MAP_FIXED, -1, 0);
            script.jump(failed);
        });
    });
}

/// Counts `number` up to a slab that is free. If all are taken, the process shares one.
fn claim(script: &mut Script, at: Places, file: Variable, number: Variable) {
    let zero = syscall!(script, Openat, AT_FDCWD, at.address(state::DEV_ZERO), O_RDWR | O_CLOEXEC);
    let (zero, byte, claimed) = (script.variable(zero), first_byte(script, at, file), script.label());
    script.repeat_while(number, Less, MOST_SLABS as i32, |script| {
        let outcome = lock(script, at, zero, F_WRLCK, byte);
        script.when(outcome, NotEqual, -EAGAIN, |script| {
            let outcome = lock(script, at, file, F_WRLCK, number);
            script.jump_if(outcome, Equal, 0, claimed);
            lock(script, at, zero, F_UNLCK, byte);
        });
        script.step(number, 1);
        script.step(byte, 1);
    });
    let process = syscall!(script, Getpid);
    script.set(number, process);
    script.shift(number, 64 - SLAB_BITS, 64 - SLAB_BITS);

    script.bind(claimed);
    let page = script.variable(at.slab);
    script.update(page, Add, at.field(Header::SLAB_SIZE));
    syscall!(script, Mmap, page, 1, PROT_READ_WRITE, MAP_PRIVATE | MAP_FIXED, zero, 0);
    syscall!(script, Close, zero);
}

/// The offset in `/dev/zero` that stands for the file's first slab: a hash of its device and inode.
fn first_byte(script: &mut Script, at: Places, file: Variable) -> Variable {
    syscall!(script, Fstat, file, at.address(state::BUFFER));
    let byte = script.variable(at.word(state::BUFFER));
    script.update(byte, Multiply, i32::MAX);
    script.update(byte, Add, at.word(state::BUFFER + 8));
    // Offsets are signed.
    script.shift(byte, SLAB_BITS + 1, 1);
    byte
}

fn lock(script: &mut Script, at: Places, file: Variable, kind: i32, byte: Variable) -> Variable {
    script.store_word(at.state, state::LOCK, kind);
    script.store_word(at.state, state::LOCK_START, byte);
    syscall!(script, Fcntl, file, F_OFD_SETLK, at.address(state::LOCK))
}

/// On a full disk, a write to a sparse mapping would kill the program.
fn allocate(script: &mut Script, at: Places, file: Variable, offset: Variable, failed: Label) {
    let outcome = syscall!(script, Fallocate, file, 0, offset, at.field(Header::SLAB_SIZE));
    script.when(outcome, NotEqual, 0, |script| {
        script.jump_if(outcome, NotEqual, -EOPNOTSUPP, failed);
        // The slab's last byte is spare.
        let last = script.variable(offset);
        script.update(last, Add, at.field(Header::SLAB_SIZE));
        script.step(last, -1);
        let written = syscall!(script, Pwrite, file, at.address(state::NO_TIME), 1, last);
        script.jump_if(written, NotEqual, 1, failed);
    });
}
