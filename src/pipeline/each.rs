//! Lifts functions on all cores. Results keep the input's order, so the number of threads never shows.

use rayon::iter::Either;
use rayon::prelude::*;

use crate::Options;
use crate::base::Reason;
use crate::ir::Graph;
use crate::lift::lift_unless_skipped;
use crate::program::{FunctionId, Program};

/// What `build` makes of each function that is wanted, and the functions that must stay where they are.
pub(super) fn function<T: Send>(
    program: &Program,
    options: &Options,
    is_wanted: impl Fn(FunctionId) -> bool + Sync,
    build: impl Fn(Graph) -> Result<T, Reason> + Sync,
) -> (Vec<T>, Vec<(FunctionId, Reason)>) {
    let wanted: Vec<FunctionId> = program.ids().filter(|&id| is_wanted(id)).collect();
    // Costly functions may be neighbours, so no thread takes many at once.
    wanted.into_par_iter().with_max_len(64).partition_map(|id| {
        match lift_unless_skipped(program, options, id).and_then(&build) {
            Ok(built) => Either::Left(built),
            Err(reason) => Either::Right((id, reason)),
        }
    })
}
