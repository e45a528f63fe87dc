//! One run of the user's command: how it ended, what it printed and what it cost.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use rustix::process::{Pid, Signal, kill_process_group};

use super::kernel;
use super::stage::Stage;
use super::study::{Observer, Study};
use crate::driver::{files, interrupt};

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
    counted_peak_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct Cost {
    pub elapsed_seconds: f64,
    pub cpu_seconds: f64,
    pub page_faults: u64,
}

struct Running {
    group: Pid,
    start: Instant,
    output: File,
    errors: File,
}

/// Why a command was ended early.
#[derive(PartialEq)]
enum Excess {
    Time,
    Output,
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
        self.finish(self.start(&mut command)?, limit, None)
    }

    /// A run that is watched too closely to be timed.
    pub fn study(&self, contents: &[u8], limit: Duration) -> Result<(Run, Study)> {
        let mut command = self.command(0)?;
        let mut observer = Observer::new(self.stage.set(0, contents, &mut command)?)?;
        let run = self.finish(self.start(&mut command)?, limit, Some(&mut observer))?;
        let study = observer.conclude((run.output.len() + run.errors.len()) as u64, run.counted_peak_bytes);
        Ok((run, study))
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
            [first, second].map(|running| self.finish(running?, limit.saturating_mul(2), None));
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
        let (output, errors) = (file()?, file()?);
        command.stdout(output.try_clone()?).stderr(errors.try_clone()?);
        let start = Instant::now();
        let child = interrupt::defer(|| command.spawn())
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Running { group: Pid::from_child(&child), start, output, errors })
    }

    fn finish(&self, running: Running, limit: Duration, observer: Option<&mut Observer>) -> Result<Run> {
        let (is_running, has_ended) = mpsc::channel();
        let (ended, elapsed, excess) = thread::scope(|scope| {
            let watcher = scope.spawn(|| running.watch(has_ended, limit, observer));
            let (ended, elapsed) = (kernel::wait(running.group), running.start.elapsed());
            drop(is_running);
            (ended, elapsed, watcher.join().unwrap_or_default())
        });
        // What it left in the background would disturb the next run.
        running.kill();
        // If a signal has ended it, that is not for us to report.
        let (status, usage) = interrupt::defer(|| ended)?;
        ensure!(
            excess != Some(Excess::Output),
            "the command prints more than 1 GiB; pipe its output through a checksum"
        );
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        Ok(Run {
            status: Some(status).filter(|_| excess.is_none()),
            output: files::map_file(&running.output)?,
            errors: files::map_file(&running.errors)?,
            cost: Cost {
                elapsed_seconds: elapsed.as_secs_f64(),
                cpu_seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime),
                page_faults: (usage.ru_minflt + usage.ru_majflt) as u64,
            },
            counted_peak_bytes: usage.ru_maxrss as u64 * 1024,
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
    fn kill(&self) {
        // All of its processes may have ended already.
        let _ = kill_process_group(self.group, Signal::KILL);
    }

    fn watch(
        &self,
        has_ended: Receiver<()>,
        limit: Duration,
        mut observer: Option<&mut Observer>,
    ) -> Option<Excess> {
        let pause = Duration::from_millis(if observer.is_some() { 2 } else { 200 });
        let is_large = |file: &File| file.metadata().is_ok_and(|file| file.len() > MOST_OUTPUT);
        loop {
            observer.iter_mut().for_each(|observer| observer.look(self.group));
            if has_ended.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return None;
            }
            let is_flooding = is_large(&self.output) || is_large(&self.errors);
            if is_flooding || self.start.elapsed() > limit {
                self.kill();
                return Some(if is_flooding { Excess::Output } else { Excess::Time });
            }
        }
    }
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
