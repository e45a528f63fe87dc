//! Runs the user's command with one version or another of a file: what `compare`, `tune` and `bisect` share.

mod expected;
mod kernel;
mod run;
mod stage;
mod study;

pub use expected::{Difference, Expected};
pub use run::{Cost, Run, Trial, time_limit_after};
pub use stage::Stage;
pub use study::Study;
