//! The three things that a rewrite can be for. Each chooses functions, and takes them from input bytes to bodies.

mod each;
mod instrument;
mod optimize;
mod shuffle;

pub use instrument::instrument;
pub use optimize::optimize;
pub use shuffle::shuffle;

use crate::layout::Body;
use crate::program::Program;
use crate::report::Account;
use crate::runtime::{self, Counters, Startup};
use crate::{Options, Result};

/// The output's new code, before it has addresses. By default, nothing moves.
#[derive(Default)]
pub struct Moves<'a> {
    /// In the order of their hot parts.
    pub bodies: Vec<Body>,
    pub startup: Option<Startup>,
    pub counters: Option<Counters<'a>>,
    pub account: Account,
    pub warnings: Vec<String>,
}

impl Moves<'_> {
    /// Adds the start-up code that `hugify` asks for.
    fn with_huge_pages(mut self, program: &Program, options: &Options) -> Result<Self> {
        if options.hugify {
            self.startup = Some(runtime::hugify(program)?);
        }
        Ok(self)
    }
}
