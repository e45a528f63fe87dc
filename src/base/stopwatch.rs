//! How long each stage of a rewrite took.

use std::time::Instant;

use serde::Serialize;

#[derive(Default)]
pub struct Stopwatch {
    pub stages: Vec<Stage>,
}

#[derive(Serialize)]
pub struct Stage {
    name: &'static str,
    seconds: f64,
    /// Of all threads of the process.
    cpu_seconds: f64,
}

/// Through the C library, since rustix looks for the vDSO itself, which crashes under valgrind.
fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is valid for the one write that the call makes.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

impl Stopwatch {
    pub fn stage<T>(&mut self, name: &'static str, run: impl FnOnce() -> T) -> T {
        let (start, cpu_start) = (Instant::now(), cpu_seconds());
        let result = run();
        self.stages.push(Stage {
            name,
            seconds: start.elapsed().as_secs_f64(),
            cpu_seconds: cpu_seconds() - cpu_start,
        });
        result
    }
}
