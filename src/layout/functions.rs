//! Orders the hot parts of functions.
//!
//! Code that runs again and again is ordered for the processor's caches. Most of the code that runs does so only a few
//! times, above all at start-up, and its cost is that of faulting its pages in. That follows, in the order in which it was
//! first entered, so that a run reads it from front to back and a short run stops early.

use foldhash::HashMap;

use super::Body;
use crate::FunctionOrder;
use crate::base::random;
use crate::order::{self, Edge, Node};
use crate::program::{FunctionId, Program};

/// The functions that give up their place for the caches together run at most one in this many of the transfers.
const SELDOM_SHARE: u64 = 1024;

/// How many bytes of cold parts lie together. More would mean moving more bystanders, for parts that hardly ever run.
const DOUBTFUL_SIZE: u64 = 1 << 20;

/// `rank_of` says when a function was first entered. Also returns those that are in that order.
pub fn order_functions(
    bodies: Vec<Body>,
    algorithm: FunctionOrder,
    rank_of: impl Fn(FunctionId) -> Option<u32>,
) -> (Vec<Body>, Vec<FunctionId>) {
    let sort = match algorithm {
        FunctionOrder::None => return (bodies, Vec::new()),
        FunctionOrder::Hfsort => order::hfsort,
        FunctionOrder::Cdsort => order::cdsort,
    };
    let rank = |body: &Body| rank_of(body.function?);
    // Each run enters its first function once.
    let runs =
        bodies.iter().filter_map(|body| Some((rank(body)?, body.count))).min().map_or(0, |first| first.1);
    // In a short training, start-up is much of the whole. Code with fewer transfers in a run than bytes is part of it.
    let limit = least_busy_density(&bodies).max(runs as f64);
    let (mut seldom, busy): (Vec<_>, Vec<_>) =
        bodies.into_iter().partition(|body| rank(body).is_some() && density(body) < limit);
    seldom.sort_by_cached_key(rank);
    let ids = seldom.iter().filter_map(|body| body.function).collect();
    let mut bodies: Vec<_> = by_calls(busy, sort).into_iter().chain(seldom).collect();
    doubt_cold_parts(bodies.iter_mut().filter(|body| rank(body).is_some()).collect());
    (bodies, ids)
}

/// The fewer entries a function had, the fewer of its paths it has shown. When clang compiles another file than it was
/// trained on, three in four of the cold parts that run are those of functions with a handful of entries.
fn doubt_cold_parts(mut bodies: Vec<&mut Body>) {
    bodies.sort_by_cached_key(|body| body.count);
    let mut size = 0;
    for body in bodies {
        size += body.cold.size();
        body.may_run_cold = size <= DOUBTFUL_SIZE;
    }
}

fn density(body: &Body) -> f64 {
    body.heat() as f64 / body.hot.size().max(1) as f64
}

/// The functions below it are within [`SELDOM_SHARE`].
fn least_busy_density(bodies: &[Body]) -> f64 {
    let mut heats: Vec<_> = bodies.iter().map(|body| (density(body), body.heat())).collect();
    heats.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let mut allowance = heats.iter().map(|&(_, heat)| heat).fold(0, u64::saturating_add) / SELDOM_SHARE;
    for (density, heat) in heats {
        let Some(rest) = allowance.checked_sub(heat) else { return density };
        allowance = rest;
    }
    f64::INFINITY
}

fn by_calls(bodies: Vec<Body>, sort: fn(&[Node], &[Edge]) -> Vec<u32>) -> Vec<Body> {
    let node_of: HashMap<_, u32> = bodies.iter().map(|body| body.function).zip(0..).collect();
    let nodes: Vec<Node> =
        bodies.iter().map(|body| Node { size: body.hot.size().max(1), count: body.count.max(1) }).collect();
    let mut edges = Vec::new();
    for (from, body) in (0..).zip(&bodies) {
        edges.extend(body.calls.iter().filter_map(|call| {
            let position = body.positions[call.from.0 as usize];
            let offset = if position.is_cold { 0 } else { body.item_at(position).offset };
            Some(Edge { from, to: *node_of.get(&Some(call.callee))?, count: call.count, offset })
        }));
    }
    let mut bodies: Vec<Option<Body>> = bodies.into_iter().map(Some).collect();
    sort(&nodes, &edges).into_iter().filter_map(|node| bodies[node as usize].take()).collect()
}

pub fn shuffle_functions(program: &Program, mut bodies: Vec<Body>, seed: u64) -> Vec<Body> {
    bodies.sort_by_cached_key(|body| body.function.map(|id| random(seed, program.function(id).address(), 3)));
    bodies
}
