//! Moves every function that is understood, in random order and with random block order. It is for testing.

use rayon::prelude::*;

use super::{Moves, each};
use crate::base::Stopwatch;
use crate::base::stamp::Purpose;
use crate::ir::Graph;
use crate::layout::{self, Body};
use crate::lift::lift_unless_skipped;
use crate::passes::{Optimizer, Price, Unasked, arrange};
use crate::program::Program;
use crate::report::Account;
use crate::{Options, Result};

pub fn shuffle<'a>(
    program: &Program,
    options: &Options,
    seed: u64,
    clock: &mut Stopwatch,
) -> Result<Moves<'a>> {
    let load = |id| Some((lift_unless_skipped(program, options, id).ok()?, 0));
    let optimizer = Optimizer::new(program, &options.passes, Unasked::None(seed), Price::FREE, &load);
    let build = |mut graph: Graph| {
        optimizer.before_layout(&mut graph, 0);
        let mut arrangement = arrange::shuffled(program, &graph, seed);
        optimizer.after_layout(&mut graph, &mut arrangement);
        let most_padding = options.align_functions_max_bytes;
        Ok(Body { most_padding, ..layout::lower(program, graph, &arrangement)? })
    };
    let (bodies, left) = clock.stage("lift and arrange blocks", || {
        each::function(program, options, program.ids().collect(), build)
    });
    let bodies = clock.stage("order functions", || layout::shuffle_functions(program, bodies, seed));
    let account = Account { purpose: Purpose::Shuffled, left, profile: None };
    Moves { bodies, account, ..Moves::default() }.with_huge_pages(program, options)
}
