//! The system calls for trials that the standard library lacks.

use std::ffi::{CStr, CString, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::ptr::null;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, getegid, geteuid, set_parent_process_death_signal};

/// Makes `command` and its children see `copy` at the path `original`. The mount lies in a namespace that only
/// they are in, so no other process sees it, and it ends with them.
pub fn cover(command: &mut Command, original: &Path, copy: &Path) -> io::Result<()> {
    let original = CString::new(original.as_os_str().as_bytes())?;
    let copy = CString::new(copy.as_os_str().as_bytes())?;
    let files = user_namespace_files();
    let enter = move || {
        if unshare(libc::CLONE_NEWNS).is_err() {
            // An ordinary user may mount only in a user namespace.
            unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS)?;
            files.iter().try_for_each(|(path, text)| write(path, text))?;
        }
        // Otherwise the next mount would spread to the namespace that this one was copied from.
        mount(c"none", c"/", libc::MS_REC | libc::MS_SLAVE)?;
        mount(&copy, &original, libc::MS_BIND)
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

/// What a process writes to keep its user and group in a new user namespace.
pub fn user_namespace_files() -> [(&'static CStr, String); 3] {
    let [user, group] = [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1"));
    [(c"/proc/self/setgroups", "deny".into()), (c"/proc/self/uid_map", user), (c"/proc/self/gid_map", group)]
}

/// Kills `command` if hotlink is killed.
pub fn tie_to_parent(command: &mut Command) {
    // SAFETY: the closure is one system call.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// Confines all `commands` to the core that this thread is on.
pub fn share_one_core(commands: &mut [Command]) -> io::Result<()> {
    // SAFETY: zeros are an empty set, and `CPU_SET` checks its index. The closure is one system call, which
    // reads a set of the given size.
    unsafe {
        let mut cores: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(checked(libc::sched_getcpu())? as usize, &mut cores);
        for command in commands {
            command
                .pre_exec(move || checked(libc::sched_setaffinity(0, size_of_val(&cores), &cores)).map(drop));
        }
    }
    Ok(())
}

/// Waits for a child. The usage includes that of the descendants that were waited for.
pub fn wait(child: Pid) -> io::Result<(ExitStatus, libc::rusage)> {
    // SAFETY: `rusage` holds only integers, and both pointers are to locals.
    unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed());
        checked(libc::wait4(child.as_raw_pid(), &mut status, 0, &mut usage))?;
        Ok((ExitStatus::from_raw(status), usage))
    }
}

fn unshare(flags: c_int) -> io::Result<()> {
    // SAFETY: a new namespace changes no memory and no descriptor.
    checked(unsafe { libc::unshare(flags) }).map(drop)
}

fn mount(source: &CStr, target: &CStr, flags: libc::c_ulong) -> io::Result<()> {
    // SAFETY: the strings outlive the call, and these mounts take no type and no data.
    checked(unsafe { libc::mount(source.as_ptr(), target.as_ptr(), null(), flags, null()) }).map(drop)
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    let file = rustix::fs::open(path, OFlags::WRONLY, Mode::empty())?;
    Ok(rustix::io::write(file, text.as_bytes()).map(drop)?)
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
