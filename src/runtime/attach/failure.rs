//! Fails without harm: the program gets no signal, and none of its files gets the complaint.

use super::path::append;
use super::state::{self, Places};
use crate::arch::micro::Micro::Subtract;
use crate::arch::micro::Relation::{Equal, NotLess};
use crate::runtime::linux::{F_GETFD, SIG_BLOCK, SIG_SETMASK, SIGSET_SIZE};
use crate::runtime::script::{Script, syscall};

const STANDARD_ERROR: i32 = 2;

/// A write raises a signal past the limit on a file's size, on a pipe with no reader, and in a background job.
pub fn hold_signals(script: &mut Script, at: Places) {
    syscall!(
        script,
        Sigprocmask,
        SIG_BLOCK,
        at.address(state::SIGNALS),
        at.address(state::OLD_MASK),
        SIGSET_SIZE
    );
}

pub fn discard_signals(script: &mut Script, at: Places) {
    let again = script.label();
    let signal = syscall!(
        script,
        Sigtimedwait,
        at.address(state::SIGNALS),
        0,
        at.address(state::NO_TIME),
        SIGSET_SIZE
    );
    script.jump_if(signal, NotLess, 1, again);
}

pub fn release_signals(script: &mut Script, at: Places) {
    syscall!(script, Sigprocmask, SIG_SETMASK, at.address(state::OLD_MASK), 0, SIGSET_SIZE);
}

/// Only for a process that is starting. Later on, descriptor 2 may be any file of the program's.
pub fn complain(script: &mut Script, at: Places) {
    // One that closes on `exec` was not inherited: some library's constructor has opened it.
    let flags = syscall!(script, Fcntl, STANDARD_ERROR, F_GETFD);
    script.when(flags, Equal, 0, |script| {
        let length = script.variable(at.word(state::PATH_END));
        append(script, length, at.address(state::COMPLAINT_END), at.address(state::COMPLAINT_LIMIT));
        script.update(length, Subtract, at.address(state::COMPLAINT));
        syscall!(script, Write, STANDARD_ERROR, at.address(state::COMPLAINT), length);
    });
}
