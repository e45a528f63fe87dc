//! Orders the hot parts of functions.

use foldhash::HashMap;

use super::Body;
use crate::FunctionOrder;
use crate::base::random;
use crate::order::{self, Edge, Node};
use crate::program::Program;

pub fn order_functions(bodies: Vec<Body>, algorithm: FunctionOrder) -> Vec<Body> {
    let sort = match algorithm {
        FunctionOrder::None => return bodies,
        FunctionOrder::Hfsort => order::hfsort,
        FunctionOrder::Cdsort => order::cdsort,
    };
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
