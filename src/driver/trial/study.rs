//! What kind of command is this? One run that is watched through `/proc` tells how the others can be timed.

use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::Pid;

use super::kernel;

#[derive(Clone, Copy)]
pub struct Study {
    pub opens_the_file: bool,
    /// One thread is at work from start to end. So on an idle machine, its elapsed time would be its CPU time.
    pub is_serial: bool,
    /// It writes to nothing but standard output and error, so two runs at once can spoil no file.
    pub only_prints: bool,
    /// Of the largest process.
    pub peak_memory_bytes: u64,
}

pub(super) struct Observer {
    openings: OwnedFd,
    written_before: u64,
    /// How many looks found no thread at work, one, and several.
    looks: [u32; 3],
    peak_memory_bytes: u64,
}

impl Observer {
    pub fn new(file: &Path) -> Result<Self> {
        let openings = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .and_then(|events| inotify::add_watch(&events, file, WatchFlags::OPEN).map(|_| events))
            .context("cannot watch a file with inotify")?;
        Ok(Observer { openings, written_before: written_by_children(), looks: [0; 3], peak_memory_bytes: 0 })
    }

    /// Counts the threads that run or wait for a core. Unlike the ratio of CPU time to elapsed time, that does not
    /// depend on what else the machine is doing.
    pub fn look(&mut self, process: Pid) {
        let (mut threads, mut at_work) = (threads_of(&process.as_raw_pid().to_string()), 0);
        while let Some(thread) = threads.pop() {
            let status = read(thread.join("status"));
            at_work += usize::from(status.contains("\nState:\tR"));
            self.peak_memory_bytes = self.peak_memory_bytes.max(1024 * figure(&status, "VmHWM:"));
            threads.extend(read(thread.join("children")).split_whitespace().flat_map(threads_of));
        }
        self.looks[at_work.min(2)] += 1;
    }

    /// `printed` and `counted_peak` are in bytes.
    pub fn conclude(self, printed: u64, counted_peak: u64) -> Study {
        let [idle, one, several] = self.looks;
        let unprinted = written_by_children().checked_sub(self.written_before + printed);
        let for_namespace = kernel::user_namespace_files().iter().map(|(_, text)| text.len() as u64).sum();
        // The kernel's count is exact, but a child starts with our memory, which hides a smaller peak.
        let inherited = 1024 * figure(&read("/proc/self/status".into()), "VmHWM:");
        Study {
            opens_the_file: inotify::Reader::new(self.openings, &mut [MaybeUninit::uninit(); 512])
                .next()
                .is_ok(),
            // A look may fall on the moment in which a process ends.
            is_serial: one >= 5 && idle <= 1 + one / 100 && several <= 1 + one / 20,
            only_prints: unprinted == Some(0) || unprinted == Some(for_namespace),
            peak_memory_bytes: if counted_peak > inherited { counted_peak } else { self.peak_memory_bytes },
        }
    }
}

/// A process's count takes in those of the children that it has waited for.
fn written_by_children() -> u64 {
    let written = |folder: PathBuf| figure(&read(folder.join("io")), "wchar:");
    written("/proc/self".into()).saturating_sub(threads_of("self").into_iter().map(written).sum())
}

fn threads_of(process: &str) -> Vec<PathBuf> {
    let threads = fs::read_dir(Path::new("/proc").join(process).join("task"));
    threads.into_iter().flatten().flatten().map(|thread| thread.path()).collect()
}

/// The process may have ended meanwhile.
fn read(path: PathBuf) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

fn figure(text: &str, label: &str) -> u64 {
    let line = text.lines().find_map(|line| line.strip_prefix(label));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}
