//! Tells a library's constructor what the program may have done before it.
//!
//! A library that is loaded with its program starts as the program would. One that `dlopen` loads later may find a
//! seccomp filter, which kills the process for a system call that it does not expect. The loader has just opened, read
//! and closed a file, so only those calls are used to find out.

use super::path::read_file;
use super::state::{self, Places};
use crate::arch::micro::Micro::{Add, Multiply, Subtract};
use crate::arch::micro::Relation::{Equal, Less, NotEqual, NotLess};
use crate::runtime::assembler::Label;
use crate::runtime::script::Value::{ByteAt, Plus, Stack};
use crate::runtime::script::{Script, Value, Variable};

/// glibc's loader holds about 150 bytes of stack when it starts a program's libraries. Under `dlopen`, 1,800 or more.
const LOADER_STACK: i32 = 640;
/// Less than any slab, and more than any process's status.
const STATUS_SIZE: i32 = 128 << 10;

/// Returns the environment that the constructor was given, or jumps if the program may already be running.
/// musl passes nothing, so that cannot be ruled out there.
pub fn environment_at_start(script: &mut Script, otherwise: Label) -> Variable {
    let [count, arguments, environment] = script.parameters();
    script.scope(|script| {
        let depth = script.variable(arguments);
        script.update(depth, Subtract, Stack);
        script.jump_if(depth, Less, 0, otherwise);
        script.jump_if(depth, NotLess, LOADER_STACK, otherwise);
    });
    let list = script.variable(Plus(count, 1));
    script.update(list, Multiply, 8);
    script.update(list, Add, arguments);
    script.jump_if(list, NotEqual, environment, otherwise);
    list
}

/// Jumps unless the thread is seen to have no more filters than process 1. Those are a container's, and apply to
/// every program in it.
pub fn check_filters(script: &mut Script, at: Places, filtered: Label) {
    script.scope(|script| {
        let own = filters(script, at, at.address(state::OWN_STATUS));
        script.jump_if(ByteAt(at.slab), Equal, 0, filtered);
        script.when(own, NotEqual, 0, |script| {
            let inherited = filters(script, at, at.address(state::INIT_STATUS));
            script.jump_if(inherited, Less, own, filtered);
        });
    });
}

/// The digits of the lines `Seccomp` and `Seccomp_filters` as one number, which grows with each filter. The text
/// goes into the counters, which are not mapped to the profile yet.
fn filters(script: &mut Script, at: Places, status: Value) -> Variable {
    let number = script.variable(0);
    read_file(script, status, at.slab, STATUS_SIZE);
    script.scope(|script| {
        let cursor = script.variable(at.slab);
        script.repeat_while(ByteAt(cursor), NotEqual, 0, |script| {
            let (text, next) = (script.variable(cursor), script.label());
            script.skip_prefix(text, at.address(state::SECCOMP), next);
            add_digits(script, text, number);
            script.bind(next);
            script.step(cursor, 1);
        });
    });
    number
}

/// Those after the tab that ends the name of the line.
fn add_digits(script: &mut Script, text: Variable, number: Variable) {
    script.repeat_while(ByteAt(text), NotLess, i32::from(b'0'), |script| script.step(text, 1));
    script.step(text, 1);
    script.repeat_while(ByteAt(text), NotLess, i32::from(b'0'), |script| {
        script.update(number, Multiply, 10);
        script.update(number, Add, ByteAt(text));
        script.step(number, -i32::from(b'0'));
        script.step(text, 1);
    });
}
