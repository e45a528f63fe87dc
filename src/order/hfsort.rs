//! Function order by call-chain clustering (Ottoni and Maher, *Optimizing Function Placement for Large-Scale
//! Data-Center Applications*, 2017): each function's cluster is appended to that of its heaviest caller.

use std::mem::take;

use super::{Edge, Node, densest_first, distinct, normalized};

const MOST_CLUSTER_BYTES: u64 = 1 << 20;
/// A caller must bring at least this share of a function's calls.
const LEAST_CALLER_SHARE: f64 = 0.1;
/// A merge may thin out the caller's cluster by at most this factor.
const MOST_DILUTION: f64 = 8.0;

#[derive(Default)]
struct Cluster {
    functions: Vec<u32>,
    size: u64,
    count: f64,
}

/// Orders functions, given the calls between them.
pub fn hfsort(nodes: &[Node], edges: &[Edge]) -> Vec<u32> {
    let edges = distinct(edges);
    let nodes = normalized(nodes, &edges);
    let mut heaviest_call: Vec<Option<&Edge>> = vec![None; nodes.len()];
    let mut calls = vec![0.0; nodes.len()];
    for edge in &edges {
        calls[edge.to as usize] += edge.count as f64;
        let heaviest = &mut heaviest_call[edge.to as usize];
        if edge.count > heaviest.map_or(0, |call| call.count) {
            *heaviest = Some(edge);
        }
    }

    let singleton = |(function, node): (u32, &Node)| Cluster {
        functions: vec![function],
        size: node.size,
        count: node.count as f64,
    };
    let mut clusters: Vec<Cluster> = (0..).zip(&nodes).map(singleton).collect();
    let mut merged_into: Vec<usize> = (0..nodes.len()).collect();
    let by_density =
        densest_first(&nodes, clusters.iter().map(|cluster| cluster.functions.clone()).collect(), None);
    for call in by_density.into_iter().filter_map(|function| heaviest_call[function as usize]) {
        // A function heads its own cluster until its turn comes.
        let (caller, callee) = (root(&mut merged_into, call.from as usize), call.to as usize);
        let size = clusters[caller].size + clusters[callee].size;
        let count = clusters[caller].count + clusters[callee].count;
        if caller == callee
            || (call.count as f64) < LEAST_CALLER_SHARE * calls[callee]
            || size > MOST_CLUSTER_BYTES
            || clusters[caller].count / clusters[caller].size as f64 > MOST_DILUTION * count / size as f64
        {
            continue;
        }
        let appended = take(&mut clusters[callee]).functions;
        let cluster = &mut clusters[caller];
        cluster.functions.extend(appended);
        (cluster.size, cluster.count) = (size, count);
        merged_into[callee] = caller;
    }
    densest_first(&nodes, clusters.into_iter().map(|cluster| cluster.functions).collect(), None)
}

fn root(parents: &mut [usize], mut item: usize) -> usize {
    while parents[item] != item {
        parents[item] = parents[parents[item]];
        item = parents[item];
    }
    item
}
