//! Lifts functions on all cores. Results keep the order of the request, so the number of threads never shows.

use rayon::prelude::*;

use crate::Options;
use crate::base::Reason;
use crate::ir::Graph;
use crate::lift::lift_unless_skipped;
use crate::program::{FunctionId, Program};

/// What `build` makes of each of `wanted`, and the functions that must stay where they are.
pub(super) fn function<T: Send>(
    program: &Program,
    options: &Options,
    wanted: Vec<FunctionId>,
    build: impl Fn(Graph) -> Result<T, Reason> + Sync,
) -> (Vec<T>, Vec<(FunctionId, Reason)>) {
    // Costly functions may be neighbours, so no thread takes many at once.
    let results = wanted
        .par_iter()
        .with_max_len(64)
        .map(|&id| lift_unless_skipped(program, options, id).and_then(&build));
    // The results are large. All threads write them to one list, which is then sifted in place.
    let (results, mut ids, mut left): (Vec<_>, _, _) = (results.collect(), wanted.iter(), Vec::new());
    let sift = |result: Result<T, Reason>| {
        let id = *ids.next()?;
        result.map_err(|reason| left.push((id, reason))).ok()
    };
    (results.into_iter().filter_map(sift).collect(), left)
}
