//! Builds the path of the profile's file, from the environment or from the folder that the link named.

use super::state::{self, Places};
use crate::arch::micro::Micro::Add;
use crate::arch::micro::Relation::{Equal, Less, NotEqual, NotLess};
use crate::runtime::assembler::Label;
use crate::runtime::linux::{AT_FDCWD, MAP_PRIVATE_ANONYMOUS, O_CLOEXEC, PATH_MAX, PROT_READ_WRITE};
use crate::runtime::script::Value::{ByteAt, WordAt};
use crate::runtime::script::{Script, Value, Variable, syscall};

/// More than the kernel lets an environment hold by default.
const ENVIRONMENT_SIZE: i32 = 8 << 20;
pub const SLASH: i32 = b'/' as i32;

/// `list` is the address of the environment's pointers, and is changed.
pub fn from_list(script: &mut Script, at: Places, list: Variable) {
    script.scope(|script| {
        let folder = script.variable(at.address(state::FOLDER));
        script.repeat_while(WordAt(list, 0), NotEqual, 0, |script| {
            let text = script.variable(WordAt(list, 0));
            match_variable(script, at, text, folder);
            script.step(list, 8);
        });
        build(script, at, folder);
    });
}

/// For a library whose loader does not pass the environment on.
pub fn from_proc(script: &mut Script, at: Places, failed: Label) {
    script.scope(|script| {
        let mapped =
            syscall!(script, Mmap, 0, ENVIRONMENT_SIZE, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0);
        script.jump_if(mapped, Less, 0, failed);
        let buffer = script.variable(mapped);
        read_file(script, at.address(state::ENVIRON), buffer, ENVIRONMENT_SIZE - 2);
        let (folder, text) = (script.variable(at.address(state::FOLDER)), script.variable(buffer));
        script.repeat_while(ByteAt(text), NotEqual, 0, |script| {
            match_variable(script, at, text, folder);
            script.repeat_while(ByteAt(text), NotEqual, 0, |script| script.step(text, 1));
            script.step(text, 1);
        });
        build(script, at, folder);
        syscall!(script, Munmap, buffer, ENVIRONMENT_SIZE);
    });
}

/// Reads up to `size` bytes of a file in `/proc`, and puts a zero after them. A file that cannot be read is empty.
pub fn read_file(script: &mut Script, path: Value, buffer: Variable, size: i32) {
    script.scope(|script| {
        let end = script.variable(buffer);
        let opened = syscall!(script, Openat, AT_FDCWD, path, O_CLOEXEC);
        script.when(opened, NotLess, 0, |script| {
            let file = script.variable(opened);
            let length = syscall!(script, Read, file, buffer, size);
            script.when(length, NotLess, 0, |script| script.update(end, Add, length));
            syscall!(script, Close, file);
        });
        script.store_byte(end, 0);
    });
}

/// Points `folder` at the value of the variable at `text`, if it is the right one and not empty.
fn match_variable(script: &mut Script, at: Places, text: Variable, folder: Variable) {
    let end = script.label();
    script.skip_prefix(text, at.address(state::VARIABLE), end);
    script.jump_if(ByteAt(text), Equal, 0, end);
    script.set(folder, text);
    script.bind(end);
}

/// The path is made absolute, because a child may be forked after a `chdir`.
fn build(script: &mut Script, at: Places, folder: Variable) {
    let end = script.variable(at.address(state::PATH));
    script.when(ByteAt(folder), NotEqual, SLASH, |script| {
        let size = syscall!(script, Getcwd, end, PATH_MAX);
        script.when(size, NotLess, 1, |script| {
            script.update(end, Add, size);
            script.step(end, -1);
            script.store_byte(end, SLASH);
            script.step(end, 1);
        });
    });
    append(script, end, folder.into(), at.address(state::PATH_LIMIT));
    append(script, end, at.address(state::FILE_NAME), at.address(state::PATH_LIMIT));
    script.store_word(at.state, state::PATH_END, end);
}

/// Copies a string to `end`, and advances that. A path that is cut at its limit is too long to open.
pub fn append(script: &mut Script, end: Variable, text: Value, limit: Value) {
    script.scope(|script| {
        let (text, copied) = (script.variable(text), script.label());
        script.repeat_while(end, Less, limit, |script| {
            script.store_byte(end, ByteAt(text));
            script.jump_if(ByteAt(text), Equal, 0, copied);
            script.step(text, 1);
            script.step(end, 1);
        });
        script.bind(copied);
    });
}
