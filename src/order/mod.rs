//! Orders for blocks and for functions. The algorithms see only weighted graphs.
//!
//! Each returns a permutation of the nodes. They use no floating-point operation beyond those that IEEE 754
//! rounds exactly, and break every tie by index, so the order is the same on every machine.

mod cdsort;
mod chains;
mod ext_tsp;
mod hfsort;
#[cfg(test)]
mod tests;

pub use cdsort::cdsort;
pub use ext_tsp::ext_tsp;
pub use hfsort::hfsort;

/// A block or a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    /// In bytes.
    pub size: u64,
    pub count: u64,
}

/// A jump or a call. Edges may repeat, and those with a count of zero still tell the graph's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub from: u32,
    pub to: u32,
    pub count: u64,
    /// Where the call is in `from`. Unused for blocks.
    pub offset: u32,
}

/// Makes the nodes fit for division: none is empty, and none is colder than an edge that touches it.
fn normalized(nodes: &[Node], edges: &[Edge]) -> Vec<Node> {
    let mut nodes: Vec<Node> = nodes.iter().map(|node| Node { size: node.size.max(1), ..*node }).collect();
    for edge in edges {
        for end in [edge.from, edge.to] {
            let node = &mut nodes[end as usize];
            node.count = node.count.max(edge.count);
        }
    }
    nodes
}

/// Drops self edges and sums parallel ones, whatever their offsets. The result is sorted by its ends.
fn distinct(edges: &[Edge]) -> Vec<Edge> {
    let mut edges: Vec<Edge> = edges.iter().filter(|edge| edge.from != edge.to).copied().collect();
    edges.sort_unstable_by_key(|edge| (edge.from, edge.to));
    edges.dedup_by(|next, kept| {
        let parallel = (next.from, next.to) == (kept.from, kept.to);
        if parallel {
            kept.count = kept.count.saturating_add(next.count);
        }
        parallel
    });
    edges
}

/// Lays groups of nodes end to end, densest first. A group that starts with `first` goes before all others.
fn densest_first(nodes: &[Node], groups: Vec<Vec<u32>>, first: Option<u32>) -> Vec<u32> {
    let density = |group: &[u32]| {
        let members = || group.iter().map(|&node| nodes[node as usize]);
        if group.first().copied() == first {
            return f64::INFINITY;
        }
        members().map(|node| node.count as f64).sum::<f64>()
            / members().map(|node| node.size as f64).sum::<f64>()
    };
    let mut groups: Vec<_> =
        groups.into_iter().filter(|group| !group.is_empty()).map(|group| (density(&group), group)).collect();
    groups.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1[0].cmp(&b.1[0])));
    groups.into_iter().flat_map(|(_, group)| group).collect()
}
