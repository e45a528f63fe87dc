//! One run of the user's command: how it ended, what it printed and what it cost.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use rustix::fs::inotify;
use rustix::process::Pid;
use serde::Serialize;

use super::kernel;
use super::stage::{Stage, kill_group};
use crate::driver::files;

const PLACEHOLDER: &str = "{}";
pub(super) const OUR_INPUT: &str = "/proc/self/fd/0";
const MOST_OUTPUT: u64 = 1 << 30;

/// A wrong rewrite often hangs. This is how long to wait for one, if the original took `usual` seconds.
pub fn time_limit_after(usual: f64) -> Duration {
    Duration::from_secs_f64(20.0 * usual + 5.0)
}

/// A command that can be run with any version of the stage's file.
pub struct Trial<'a> {
    stage: &'a Stage,
    words: Vec<OsString>,
    is_shell_line: bool,
}

pub struct Run {
    /// None if the time limit ended it.
    pub status: Option<ExitStatus>,
    pub output: Mmap,
    errors: Mmap,
    pub cost: Cost,
    /// Whether exactly one thread was at work nearly all the time. Only [`Trial::study`] looks.
    pub is_serial: bool,
}

#[derive(Clone, Copy, Serialize)]
pub struct Cost {
    pub elapsed_seconds: f64,
    pub cpu_seconds: f64,
    /// Of the largest process.
    pub peak_memory_bytes: u64,
    pub page_faults: u64,
}

struct Running {
    group: Pid,
    start: Instant,
    output: File,
    errors: File,
}

/// What was seen from outside during a run.
#[derive(Default)]
struct Watch {
    is_late: bool,
    is_flooding: bool,
    looks: u32,
    serial_looks: u32,
}

impl<'a> Trial<'a> {
    pub fn new(stage: &'a Stage, words: &[OsString]) -> Self {
        Trial { stage, words: words.into(), is_shell_line: false }
    }

    pub fn in_shell(stage: &'a Stage, line: &OsStr) -> Self {
        Trial { stage, words: vec!["sh".into(), "-c".into(), line.into()], is_shell_line: true }
    }

    /// Gives the file as a last argument, unless a word stands for it already.
    pub fn naming_the_file(mut self) -> Self {
        let has_placeholder = |word: &OsStr| word.to_string_lossy().contains(PLACEHOLDER);
        if !self.words.iter().any(|word| has_placeholder(word) || self.stage.is_original(word.as_ref())) {
            self.words.push(PLACEHOLDER.into());
        }
        self
    }

    pub fn run(&self, contents: &[u8], limit: Duration) -> Result<Run> {
        self.run_in(0, contents, limit)
    }

    pub(super) fn run_in(&self, slot: usize, contents: &[u8], limit: Duration) -> Result<Run> {
        let mut command = self.command(slot)?;
        self.stage.set(slot, contents, &mut command)?;
        self.finish(self.start(&mut command)?, limit, false)
    }

    /// A run that is watched too closely to be timed. Also says whether the command opened the file.
    pub fn study(&self, contents: &[u8], limit: Duration) -> Result<(Run, bool)> {
        let mut command = self.command(0)?;
        let copy = self.stage.set(0, contents, &mut command)?;
        let events = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)
            .and_then(|events| inotify::add_watch(&events, copy, inotify::WatchFlags::OPEN).map(|_| events))
            .context("cannot watch a file with inotify")?;
        let run = self.finish(self.start(&mut command)?, limit, true)?;
        let was_opened = inotify::Reader::new(events, &mut [MaybeUninit::uninit(); 512]).next().is_ok();
        Ok((run, was_opened))
    }

    /// Runs both at once on one core. They take turns every few milliseconds, and so meet the same noise.
    pub fn race(&self, contents: [&[u8]; 2], limit: Duration) -> Result<[Run; 2]> {
        let mut commands = [self.command(0)?, self.command(1)?];
        for (slot, command) in commands.iter_mut().enumerate() {
            self.stage.set(slot, contents[slot], command)?;
        }
        kernel::share_one_core(&mut commands)?;
        let [first, second] = commands.each_mut().map(|command| self.start(command));
        let [first, second] =
            [first, second].map(|running| self.finish(running?, limit.saturating_mul(2), false));
        Ok([first?, second?])
    }

    fn command(&self, slot: usize) -> Result<Command> {
        let path = self.stage.path_for(slot, None)?.into_os_string().into_vec();
        let path = if self.is_shell_line { shlex::bytes::try_quote(&path)?.into() } else { path };
        let substitute = |word: &OsString| match self.stage.is_original(word.as_ref()) {
            true => self.stage.path_for(slot, Some(word.as_ref())).map(OsString::from),
            false => Ok(fill_in(word, &path)),
        };
        let words = self.words.iter().map(substitute).collect::<io::Result<Vec<_>>>()?;
        let mut command = Command::new(&words[0]);
        // That variable would send a training run's counts elsewhere.
        command.args(&words[1..]).env_remove("HOTLINK_PROFILE_DIR").stdin(input()?).process_group(0);
        kernel::tie_to_parent(&mut command);
        Ok(command)
    }

    fn start(&self, command: &mut Command) -> Result<Running> {
        // With a pipe, the command would wait for us to read.
        let file = || tempfile::tempfile_in(self.stage.scratch());
        let mut groups = self.stage.groups();
        let (output, errors) = (file()?, file()?);
        command.stdout(output.try_clone()?).stderr(errors.try_clone()?);
        let start = Instant::now();
        let child =
            command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let group = Pid::from_child(&child);
        groups.push(group);
        Ok(Running { group, start, output, errors })
    }

    fn finish(&self, running: Running, limit: Duration, is_studied: bool) -> Result<Run> {
        let (is_running, has_ended) = mpsc::channel();
        let (ended, elapsed, watch) = thread::scope(|scope| {
            let watcher = scope.spawn(|| running.watch(has_ended, limit, is_studied));
            let (ended, elapsed) = (kernel::wait(running.group), running.start.elapsed());
            drop(is_running);
            (ended, elapsed, watcher.join().unwrap_or_default())
        });
        // What it left in the background would disturb the next run.
        kill_group(running.group);
        self.stage.groups().retain(|&group| group != running.group);
        let (status, usage) = ended?;
        ensure!(!watch.is_flooding, "the command prints more than 1 GiB; pipe its output through a checksum");
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        Ok(Run {
            status: Some(status).filter(|_| !watch.is_late),
            output: files::map_file(&running.output)?,
            errors: files::map_file(&running.errors)?,
            cost: Cost {
                elapsed_seconds: elapsed.as_secs_f64(),
                cpu_seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime),
                peak_memory_bytes: usage.ru_maxrss as u64 * 1024,
                page_faults: (usage.ru_minflt + usage.ru_majflt) as u64,
            },
            is_serial: watch.looks >= 5 && watch.serial_looks >= watch.looks * 9 / 10,
        })
    }
}

impl Run {
    pub fn has_succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    /// The last lines of its standard error, to follow a message.
    pub fn last_words(&self) -> String {
        let text = String::from_utf8_lossy(&self.errors[self.errors.len().saturating_sub(1000)..]);
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(5)..].iter().map(|line| format!("\n  | {line}")).collect()
    }
}

impl Running {
    fn watch(&self, has_ended: Receiver<()>, limit: Duration, is_studied: bool) -> Watch {
        let mut watch = Watch::default();
        let pause = Duration::from_millis(if is_studied { 2 } else { 200 });
        while has_ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            if is_studied {
                watch.looks += 1;
                watch.serial_looks += u32::from(threads_at_work(&self.group.as_raw_pid().to_string()) == 1);
            }
            let is_large = |file: &File| file.metadata().is_ok_and(|file| file.len() > MOST_OUTPUT);
            watch.is_flooding = is_large(&self.output) || is_large(&self.errors);
            watch.is_late = self.start.elapsed() > limit;
            if watch.is_late || watch.is_flooding {
                kill_group(self.group);
                break;
            }
        }
        watch
    }
}

/// How many threads of a process and its descendants are running or waiting for a core. Unlike the ratio of CPU
/// time to elapsed time, this does not depend on what else the machine is doing.
fn threads_at_work(process: &str) -> usize {
    let threads = fs::read_dir(Path::new("/proc").join(process).join("task")).into_iter().flatten().flatten();
    let count = |thread: fs::DirEntry| {
        let read = |name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        let is_at_work = read("stat").rsplit_once(") ").is_some_and(|(_, state)| state.starts_with('R'));
        usize::from(is_at_work) + read("children").split_whitespace().map(threads_at_work).sum::<usize>()
    };
    threads.map(count).sum()
}

/// A file on our standard input is read anew by every run. A pipe or a terminal could serve only the first.
fn input() -> io::Result<Stdio> {
    let ours = Path::new(OUR_INPUT);
    if ours.is_file() { File::open(ours).map(Stdio::from) } else { Ok(Stdio::null()) }
}

fn fill_in(word: &OsStr, path: &[u8]) -> OsString {
    let (word, mut filled, mut end) = (word.as_bytes(), Vec::new(), 0);
    for start in memchr::memmem::find_iter(word, PLACEHOLDER) {
        filled.extend([&word[end..start], path].concat());
        end = start + PLACEHOLDER.len();
    }
    OsString::from_vec([&filled, &word[end..]].concat())
}
