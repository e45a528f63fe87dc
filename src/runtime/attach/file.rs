//! Opens the profile's file, and writes its head on the first run.

use super::path::SLASH;
use super::state::{self, Places};
use crate::arch::micro::Micro::{Add, Subtract};
use crate::arch::micro::Relation::{Equal, Less, NotEqual};
use crate::profile::counts::Header;
use crate::runtime::assembler::Label;
use crate::runtime::linux::{AT_FDCWD, O_CLOEXEC, O_CREAT, O_RDWR};
use crate::runtime::script::Value::ByteAt;
use crate::runtime::script::{Script, Value, Variable, syscall};

const HEADER_SIZE: i32 = Header::SIZE as i32;

/// Leaves the descriptor in `file`, also if it fails.
pub fn open_or_create(script: &mut Script, at: Places, file: Variable, failed: Label) {
    open(script, at, file, O_CREAT);
    script.when(file, Less, 0, |script| {
        make_folders(script, at);
        open(script, at, file, O_CREAT);
    });
    let id = read_id(script, at, file);
    script.when(id, NotEqual, at.field(Header::ID), |script| {
        // The name was chosen by hand, and the file is another build's.
        script.when(id, NotEqual, 0, |script| {
            syscall!(script, Close, file);
            syscall!(script, Unlinkat, AT_FDCWD, at.address(state::PATH), 0);
            open(script, at, file, O_CREAT);
        });
        write_head(script, at, file, failed);
    });
}

/// For a child, which creates nothing: after a `chroot`, the path leads somewhere else.
pub fn reopen(script: &mut Script, at: Places, file: Variable, failed: Label) {
    open(script, at, file, 0);
    let id = read_id(script, at, file);
    script.jump_if(id, NotEqual, at.field(Header::ID), failed);
}

fn open(script: &mut Script, at: Places, file: Variable, flags: i32) {
    let opened =
        syscall!(script, Openat, AT_FDCWD, at.address(state::PATH), O_RDWR | O_CLOEXEC | flags, 0o666);
    script.set(file, opened);
}

fn make_folders(script: &mut Script, at: Places) {
    let cursor = script.variable(at.address(state::PATH + 1));
    script.repeat_while(ByteAt(cursor), NotEqual, 0, |script| {
        script.when(ByteAt(cursor), Equal, SLASH, |script| {
            script.store_byte(cursor, 0);
            syscall!(script, Mkdirat, AT_FDCWD, at.address(state::PATH), 0o777);
            script.store_byte(cursor, SLASH);
        });
        script.step(cursor, 1);
    });
}

/// 0 if the file has none.
fn read_id(script: &mut Script, at: Places, file: Variable) -> Value {
    script.store_word(at.state, state::BUFFER, 0);
    syscall!(script, Pread, file, at.address(state::BUFFER), 8, i32::from(Header::ID));
    at.word(state::BUFFER)
}

/// Processes that race here write the same bytes. The header goes last, so a kill leaves work for the next run and
/// no damage.
fn write_head(script: &mut Script, at: Places, file: Variable, failed: Label) {
    let (offset, end) = (script.variable(HEADER_SIZE), at.field(Header::DESCRIPTION_END));
    script.repeat_while(offset, Less, end, |script| {
        let (source, length) = (script.variable(at.header), script.variable(end));
        script.update(source, Add, offset);
        script.update(length, Subtract, offset);
        let written = syscall!(script, Pwrite, file, source, length, offset);
        script.jump_if(written, Less, 1, failed);
        script.update(offset, Add, written);
    });
    let written = syscall!(script, Pwrite, file, at.header, HEADER_SIZE, 0);
    script.jump_if(written, NotEqual, HEADER_SIZE, failed);
}
