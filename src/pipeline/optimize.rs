//! Makes the functions that a profile saw running faster, and puts them side by side.

use std::cmp::Reverse;

use foldhash::HashMap;
use rayon::prelude::*;

use super::{Moves, each};
use crate::base::stamp::Purpose;
use crate::base::{Reason, Stopwatch};
use crate::ir::Graph;
use crate::layout::{self, Body};
use crate::lift::lift_unless_skipped;
use crate::passes::{Optimizer, Price, Unasked, arrange, keep_whole};
use crate::profile::{Binding, Loaded, Staleness};
use crate::program::{FunctionId, Program};
use crate::report::{Account, ProfileAccount, Stats};
use crate::{Options, Result};

/// One function, ready for layout.
struct Optimized {
    body: Body,
    before: Stats,
    after: Stats,
    staleness: Staleness,
    /// Its callees, each with the calls that it no longer makes.
    inlined: Vec<(FunctionId, u64)>,
}

pub fn optimize<'a>(
    program: &Program,
    options: &Options,
    profiles: Loaded,
    clock: &mut Stopwatch,
) -> Result<Moves<'a>> {
    let binding = clock.stage("match profile", || Binding::new(profiles.profile, profiles.names, program));
    let price = Price::for_profile(program, binding.weight());
    let load = |id| {
        let mut graph = lift_unless_skipped(program, options, id).ok()?;
        let (entered, _) = binding.annotate(program, &mut graph);
        Some((graph, entered))
    };
    let optimizer = Optimizer::new(program, &options.passes, Unasked::All, price, &load);
    let (mut functions, mut left) = clock.stage("lift and arrange blocks", || {
        let build = |graph| optimize_function(program, options, &binding, &optimizer, graph);
        let mut wanted: Vec<_> = program.ids().filter(|&id| binding.weight_of(id) > 0).collect();
        // Most callees then have their turn before their callers ask for them.
        wanted.sort_by_cached_key(|&id| Reverse(binding.calls_to(id)));
        each::function(program, options, wanted, build)
    });
    functions.sort_by_cached_key(|function| function.body.function);
    left.sort_by_key(|&(id, _)| id);
    discount_inlined_calls(&mut functions);

    let profile = account_for(program, &binding, &functions);
    let warnings = profile.fit.judge(options)?.into_iter().collect();
    let bodies = functions.into_iter().map(|function| function.body).collect();
    let rank_of = |id| binding.rank_of(id);
    let (bodies, start_up) = clock
        .stage("order functions", || layout::order_functions(bodies, options.reorder_functions, rank_of));
    let account =
        Account { purpose: Purpose::Optimized, left, profile: Some(ProfileAccount { start_up, ..profile }) };
    Moves { bodies, account, warnings, ..Moves::default() }.with_huge_pages(program, options)
}

fn optimize_function(
    program: &Program,
    options: &Options,
    binding: &Binding,
    optimizer: &Optimizer,
    mut graph: Graph,
) -> Result<Optimized, Reason> {
    let wants_stats = options.report.is_some();
    let (count, staleness) = binding.annotate(program, &mut graph);
    let before = if wants_stats { Stats::of_input(program, &graph) } else { Stats::default() };
    let inlined = optimizer.before_layout(&mut graph, count);
    let mut arrangement = arrange::by_profile(program, &graph, options);
    optimizer.after_layout(&mut graph, &mut arrangement);
    let after = if wants_stats { Stats::of_blocks(program, &graph) } else { Stats::default() };
    keep_whole::run(program, binding.hot_size, &graph, &mut arrangement);
    let most_padding = optimizer.price.bytes_for(count as f64).min(options.align_functions_max_bytes);
    let body = Body { count, most_padding, ..layout::lower(program, graph, &arrangement)? };
    Ok(Optimized { body, before, after, staleness, inlined })
}

/// A function runs less often once its callers have copies of it.
fn discount_inlined_calls(functions: &mut [Optimized]) {
    let mut inlined = HashMap::<FunctionId, f64>::default();
    for &(callee, calls) in functions.iter().flat_map(|function| &function.inlined) {
        *inlined.entry(callee).or_default() += calls as f64;
    }
    for Optimized { body, after, .. } in functions {
        if let Some(calls) = body.function.and_then(|id| inlined.get(&id)) {
            let share = (1.0 - calls / body.count.max(1) as f64).max(0.0);
            body.scale_counts(share);
            *after = after.times(share);
        }
    }
}

fn account_for(program: &Program, binding: &Binding, functions: &[Optimized]) -> ProfileAccount {
    let staleness = functions.iter().fold(Staleness::default(), |sum, function| sum + function.staleness);
    ProfileAccount {
        weights: program.ids().map(|id| binding.weight_of(id)).collect(),
        homeless_weight: binding.homeless_weight,
        lost_weight: staleness.lost,
        fit: binding.fit(staleness),
        start_up: Vec::new(),
        before: functions.iter().map(|function| function.before).fold(Stats::default(), Stats::plus),
        after: functions.iter().map(|function| function.after).fold(Stats::default(), Stats::plus),
    }
}
