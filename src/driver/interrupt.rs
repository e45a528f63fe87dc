//! Leaving nothing behind after SIGINT, SIGTERM or SIGHUP.
//!
//! A signal runs no destructors. So every temporary file is also listed here, and a thread waits for those
//! signals. It ends the child processes, removes what is listed, and then lets the signal take its course.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, getpid, kill_process, set_child_subreaper};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// How long a child has for its own tidying, before it is killed.
const GRACE: Duration = Duration::from_secs(2);

/// Each temporary path, with the file that is to get that name back.
type Listed = BTreeMap<PathBuf, Option<PathBuf>>;

static LISTED: Mutex<Listed> = Mutex::new(BTreeMap::new());
static IS_INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(watch);

/// A file or folder that is removed when this is dropped, or when the program is interrupted.
pub struct Temporary(PathBuf);

impl Temporary {
    /// `create` makes the file and returns its path.
    pub fn new(create: impl FnOnce() -> io::Result<PathBuf>) -> io::Result<Self> {
        let mut listed = listed();
        let path = create()?;
        listed.insert(path.clone(), None);
        Ok(Self(path))
    }

    /// An empty folder in `TMPDIR`.
    pub fn folder() -> Result<Self> {
        Self::new(|| Ok(tempfile::TempDir::with_prefix("hotlink-")?.keep()))
            .context("cannot make a temporary folder; check TMPDIR")
    }

    /// Frees the name `path` for a while. A file that had the name gets it back afterwards.
    pub fn in_place_of(path: &Path) -> io::Result<Self> {
        let mut listed = listed();
        let mut owner = None;
        if path.symlink_metadata().is_ok() {
            let aside = tempfile::NamedTempFile::with_prefix_in(".hotlink", path.parent().unwrap_or(path))?;
            let aside = aside.into_temp_path().keep()?;
            fs::rename(path, &aside).inspect_err(|_| remove(&aside, None))?;
            owner = Some(aside);
        }
        listed.insert(path.into(), owner);
        Ok(Self(path.into()))
    }
}

impl Deref for Temporary {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let mut listed = listed();
        remove(&self.0, listed.remove(&self.0).flatten().as_deref());
    }
}

/// Runs `work`, which must not make or drop a [`Temporary`], to its end before any signal is acted on.
pub fn defer<T>(work: impl FnOnce() -> T) -> T {
    let _listed = listed();
    work()
}

/// Runs a child to its end, and collects those of its streams that are piped.
pub fn run(command: &mut Command) -> io::Result<Output> {
    let ended = defer(|| command.spawn())?.wait_with_output();
    // If a signal has ended the child, the caller must not go on to report that.
    defer(|| ended)
}

/// Never returns once a signal has come.
fn listed() -> MutexGuard<'static, Listed> {
    while IS_INTERRUPTED.load(Ordering::SeqCst) {
        thread::park();
    }
    LISTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What cannot be removed stays: the program's result does not depend on it.
fn remove(path: &Path, owner: Option<&Path>) {
    let _ = match owner {
        Some(owner) => fs::rename(owner, path),
        None => fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)),
    };
}

fn watch() -> Arc<AtomicBool> {
    const CANNOT_FAIL: &str = "these signals can be caught";
    let caught: Vec<_> =
        [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| !is_ignored(signal)).collect();
    let mut signals = Signals::new(&caught).expect(CANNOT_FAIL);
    let is_interrupted = Arc::default();
    for &signal in &caught {
        signal_hook::flag::register(signal, Arc::clone(&is_interrupted)).expect(CANNOT_FAIL);
    }
    thread::spawn(move || {
        let Some(signal) = signals.forever().next() else { return };
        let listed = LISTED.lock().unwrap_or_else(PoisonError::into_inner);
        end_children();
        listed.iter().for_each(|(path, owner)| remove(path, owner.as_deref()));
        signal_hook::low_level::emulate_default_handler(signal).expect(CANNOT_FAIL);
    });
    is_interrupted
}

/// As SIGHUP is under `nohup`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// A linker has children of its own, as for LTO. They become ours when it ends, and are ended in turn.
fn end_children() {
    let _ = set_child_subreaper(Some(getpid()));
    let (start, mut asked) = (Instant::now(), BTreeSet::new());
    while start.elapsed() < 2 * GRACE {
        // A second look finds the orphans of a child that ended during the first.
        let children = [living_children(), living_children()].concat();
        if children.is_empty() {
            return;
        }
        for child in children {
            let is_late = start.elapsed() > GRACE;
            if asked.insert(child.as_raw_nonzero()) || is_late {
                let _ = kill_process(child, if is_late { Signal::KILL } else { Signal::TERM });
            }
        }
        thread::sleep(Duration::from_millis(5));
    }
}

fn living_children() -> Vec<Pid> {
    let child = |folder: fs::DirEntry| {
        let pid = Pid::from_raw(folder.file_name().to_str()?.parse().ok()?)?;
        let status = fs::read_to_string(folder.path().join("stat")).ok()?;
        let mut fields = status.rsplit_once(") ")?.1.split(' ');
        (fields.next()? != "Z" && fields.next()?.parse() == Ok(std::process::id())).then_some(pid)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
