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
}

impl Stopwatch {
    pub fn stage<T>(&mut self, name: &'static str, run: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = run();
        self.stages.push(Stage { name, seconds: start.elapsed().as_secs_f64() });
        result
    }
}
