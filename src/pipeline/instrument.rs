//! Makes every function that is understood count its own branches.

use std::path::Path;

use rayon::prelude::*;

use super::{Moves, each};
use crate::base::Stopwatch;
use crate::base::stamp::Purpose;
use crate::ir::Graph;
use crate::layout::{self, Body};
use crate::passes::{self, arrange};
use crate::profile::counts::Ledger;
use crate::program::Program;
use crate::report::Account;
use crate::runtime::Runtime;
use crate::{Options, Result};

pub fn instrument<'a>(
    program: &Program<'a>,
    options: &'a Options,
    folder: &'a Path,
    clock: &mut Stopwatch,
) -> Result<Moves<'a>> {
    let runtime = Runtime::new(program, folder, options)?;
    let build = |mut graph: Graph| {
        let (ledger, order) = passes::instrument(program, &runtime, &mut graph)?;
        let (id, arrangement) = (graph.function, arrange::sorted(&graph, &order));
        let most_padding = options.align_functions_max_bytes;
        Ok((Body { most_padding, ..layout::lower(program, graph, &arrangement)? }, (id, ledger)))
    };
    let (functions, left) = clock.stage("lift and arrange blocks", || {
        each::function(program, options, program.ids().collect(), build)
    });
    let (mut ledgers, mut next) = (Vec::with_capacity(functions.len()), 0);
    let number = |(body, (id, ledger)): (Body, (_, Ledger))| {
        let first_counter = next;
        next += ledger.counters;
        ledgers.push((id, ledger));
        Body { first_counter, ..body }
    };
    let bodies = functions.into_iter().map(number).collect();
    let (startup, counters) = runtime.finish(program, ledgers)?;
    let account = Account { purpose: Purpose::Instrumented, left, profile: None };
    Ok(Moves { bodies, startup: Some(startup), counters: Some(counters), account, warnings: Vec::new() })
}
