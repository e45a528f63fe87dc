//! The scripts that attach a process to its profile, by mapping a slab of the file over the counters.
//!
//! Until then, and if that fails, the program counts into private memory.

mod failure;
mod file;
mod library;
mod path;
mod ranks;
mod slab;
mod state;

pub use state::{INPUTS, LONGEST_FILE_NAME, LONGEST_FOLDER, initial_state};

use super::assembler::Label;
use super::script::Value::{Stack, WordAt};
use super::script::{Script, Variable, syscall};
use crate::arch::Arch;
use crate::arch::micro::Micro::{Add, Multiply};
use crate::arch::micro::Relation::{Equal, Less, NotEqual};
use state::Places;

/// At the entry point, where the stack holds the count of arguments, the arguments, a null pointer and the variables.
pub fn at_entry_point(arch: &dyn Arch) -> Vec<u8> {
    assemble(arch, |script, at, _| {
        let list = script.variable(Stack);
        script.scope(|script| {
            let size = script.variable(WordAt(list, 0));
            script.step(size, 2);
            script.update(size, Multiply, 8);
            script.update(list, Add, size);
        });
        path::from_list(script, at, list);
        start(script, at, |script| failure::complain(script, at));
    })
}

pub fn in_constructor(arch: &dyn Arch, has_no_seccomp: bool) -> Vec<u8> {
    assemble(arch, |script, at, done| {
        // A library that was run as a program has started at its entry point.
        script.jump_if(at.word(state::OWNER), NotEqual, 0, done);
        let (is_late, late, has_path) = (script.variable(0), script.label(), script.label());
        script.scope(|script| {
            let list = library::environment_at_start(script, late);
            path::from_list(script, at, list);
            script.jump(has_path);
        });
        script.bind(late);
        script.set(is_late, 1);
        if !has_no_seccomp {
            library::check_filters(script, at, done);
        }
        path::from_proc(script, at, done);
        script.bind(has_path);
        start(script, at, |script| script.when(is_late, Equal, 0, |script| failure::complain(script, at)));
    })
}

/// In both processes. A child that gets no slab of its own goes on counting into its parent's.
pub fn after_fork(arch: &dyn Arch) -> Vec<u8> {
    assemble(arch, |script, at, done| {
        script.jump_if(at.word(state::MAY_BE_FILTERED), NotEqual, 0, done);
        script.jump_if(at.word(state::OWNER), Less, 1, done);
        let process = syscall!(script, Getpid);
        script.jump_if(process, Equal, at.word(state::OWNER), done);
        script.store_word(at.state, state::OWNER, process);
        attach(script, at, file::reopen, |_| {});
    })
}

/// `body` is also given the label of its end.
fn assemble(arch: &dyn Arch, body: impl FnOnce(&mut Script, Places, Label)) -> Vec<u8> {
    let (mut script, [state, header, slab]) = Script::new(arch);
    let done = script.label();
    body(&mut script, Places { state, header, slab }, done);
    script.bind(done);
    script.finish()
}

fn start(script: &mut Script, at: Places, on_failure: impl FnOnce(&mut Script)) {
    let process = syscall!(script, Getpid);
    script.store_word(at.state, state::OWNER, process);
    attach(script, at, file::open_or_create, |script| {
        script.store_word(at.state, state::OWNER, -1);
        on_failure(script);
    });
}

fn attach(
    script: &mut Script,
    at: Places,
    open: fn(&mut Script, Places, Variable, Label),
    on_failure: impl FnOnce(&mut Script),
) {
    let (file, failed, end) = (script.variable(-1), script.label(), script.label());
    failure::hold_signals(script, at);
    open(script, at, file, failed);
    ranks::carry_over(script, at, |script| slab::claim_and_map(script, at, file, failed));
    syscall!(script, Close, file);
    script.jump(end);

    script.bind(failed);
    syscall!(script, Close, file);
    on_failure(script);
    failure::discard_signals(script, at);
    script.bind(end);
    failure::release_signals(script, at);
}
