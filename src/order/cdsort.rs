//! Function order by cache-directed sort, the objective that LLVM uses: calls should be short, and dense
//! code should share pages with dense code, so that a small TLB holds what runs most.

use super::chains::{Chains, Merge, Objective, Splicing};
use super::{Edge, Node, densest_first, normalized};

const MOST_FUNCTIONS_IN_CHAIN: usize = 128;
const PAGE_SIZE: f64 = 2048.0;
/// The modelled cache holds 16 pages.
const CACHE_PAGES_LOG2: u32 = 4;
/// What a saved miss is worth against the closeness of calls.
const MISS_WEIGHT: f64 = 0.25;

/// Orders functions, given the calls between them.
pub fn cdsort(nodes: &[Node], edges: &[Edge]) -> Vec<u32> {
    let edges: Vec<Edge> = edges.iter().filter(|edge| edge.from != edge.to).copied().collect();
    let nodes = normalized(nodes, &edges);
    let hot = || nodes.iter().filter(|node| node.count > 0);
    let mut locality = Locality {
        total_count: hot().map(|node| node.count as f64).sum(),
        unplaced_closeness: closeness(hot().map(|node| node.size).sum()),
    };
    let singletons = (0..nodes.len() as u32).map(|node| vec![node]).collect();
    densest_first(&nodes, Chains::new(&nodes, &edges, singletons).merge_greedily(&mut locality), None)
}

/// The distance to the power of -1/4.
fn closeness(distance: u64) -> f64 {
    1.0 / (distance as f64).max(0.1).sqrt().sqrt()
}

struct Locality {
    total_count: f64,
    /// A call between chains is taken to span all hot code.
    unplaced_closeness: f64,
}

impl Locality {
    /// How often a chain finds its page evicted, if pages are touched at random in proportion to their counts.
    fn misses(&self, count: f64, size: u64) -> f64 {
        let other_page = (1.0 - count / size as f64 * PAGE_SIZE / self.total_count).max(0.0);
        count * (0..CACHE_PAGES_LOG2).fold(other_page, |chance, _| chance * chance)
    }
}

impl Objective for Locality {
    fn best_merge(&self, chains: &Chains, a: u32, b: u32, edges: &[u32]) -> Option<Merge> {
        let (one, other) = (chains.chain(a), chains.chain(b));
        if one.nodes.len() + other.nodes.len() > MOST_FUNCTIONS_IN_CHAIN {
            return None;
        }
        let saved_misses = self.misses(one.count, one.size) + self.misses(other.count, other.size)
            - self.misses(one.count + other.count, one.size + other.size);
        let concatenation = |host: u32, guest: u32| {
            let address = |node| {
                let place = chains.place(node);
                place.offset + if place.chain == guest { chains.chain(host).size } else { 0 }
            };
            let calls = edges.iter().map(|&edge| &chains.edges[edge as usize]).map(|call| {
                let site = address(call.from) + chains.nodes[call.from as usize].size.min(call.offset.into());
                call.count as f64 * (closeness(site.abs_diff(address(call.to))) - self.unplaced_closeness)
            });
            // Dividing by the size lets small functions choose their neighbours first.
            let gain = (calls.sum::<f64>() + MISS_WEIGHT * saved_misses) / one.size.min(other.size) as f64;
            Merge {
                gain,
                host,
                guest,
                cut: chains.chain(host).nodes.len(),
                arrangement: Splicing::HeadGuestTail,
            }
        };
        let (a, b) = if one.nodes[0] < other.nodes[0] { (a, b) } else { (b, a) };
        let (in_order, swapped) = (concatenation(a, b), concatenation(b, a));
        Some(if swapped.gain > in_order.gain { swapped } else { in_order })
    }
}
