//! The greedy search that ext-TSP and cdsort share: start with short chains of nodes, and keep merging the
//! two linked chains that gain most. Only what counts as a gain differs, and that is the [`Objective`].

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::hash_map::Entry;
use std::mem::take;

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use super::{Edge, Node};

/// After a merge, a chain's links are weighed again. A hub (a dispatcher, `malloc`) can have tens of
/// thousands, so past this many they wait until they reach the top of the queue with their old gain.
const MOST_LINKS_WEIGHED_EAGERLY: usize = 32;

/// Gains below this are rounding noise.
const LEAST_GAIN: f64 = 1e-8;

pub trait Objective {
    /// The best way to merge chains `a` and `b`, between which `edges` run.
    fn best_merge(&self, chains: &Chains, a: u32, b: u32, edges: &[u32]) -> Option<Merge>;

    /// Tells that a chain is new or has changed.
    fn chain_changed(&mut self, _chains: &Chains, _chain: u32) {}
}

/// Cuts `host` before its node number `cut` into a head and a tail, and arranges them with `guest`.
#[derive(Clone, Copy, Debug)]
pub struct Merge {
    pub gain: f64,
    pub host: u32,
    pub guest: u32,
    pub cut: usize,
    pub arrangement: Splicing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Splicing {
    HeadGuestTail,
    GuestTailHead,
    TailHeadGuest,
}

#[derive(Default)]
pub struct Chain {
    /// Empty once the chain has been merged into another.
    pub nodes: Vec<u32>,
    pub size: u64,
    pub count: f64,
    /// The edges with both ends in this chain.
    pub inner_edges: Vec<u32>,
    /// For each neighbouring chain, an index into [`Chains::links`].
    links: HashMap<u32, u32>,
    changed_at: u32,
}

impl Chain {
    pub fn neighbours(&self) -> usize {
        self.links.len()
    }

    pub fn density(&self) -> f64 {
        self.count / self.size as f64
    }
}

/// Where a node is.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub chain: u32,
    pub index: u32,
    /// In bytes from the start of the chain.
    pub offset: u64,
}

/// All edges between two chains.
struct Link {
    /// Those that its first edge runs between. In a large graph, looking them up there would miss the cache four times.
    ends: (u32, u32),
    edges: SmallVec<[u32; 4]>,
    best: Option<Merge>,
    weighed_at: u32,
}

impl Link {
    /// Its merge, unless it has been weighed since.
    fn queued_at(&self, time: u32) -> Option<Merge> {
        self.best.filter(|_| self.weighed_at == time)
    }
}

pub struct Chains<'a> {
    pub nodes: &'a [Node],
    pub edges: &'a [Edge],
    chains: Vec<Chain>,
    places: Vec<Place>,
    links: Vec<Link>,
    /// The gain's bits, which order as positive floats do, then the link and when it was weighed.
    queue: BinaryHeap<(u64, Reverse<u32>, u32)>,
    /// How many merges there have been.
    clock: u32,
}

impl<'a> Chains<'a> {
    /// `initial` must hold every node once.
    pub fn new(nodes: &'a [Node], edges: &'a [Edge], initial: Vec<Vec<u32>>) -> Self {
        let mut this = Chains {
            nodes,
            edges,
            chains: initial.into_iter().map(|nodes| Chain { nodes, ..Chain::default() }).collect(),
            places: vec![Place::default(); nodes.len()],
            links: Vec::new(),
            queue: BinaryHeap::new(),
            clock: 0,
        };
        for chain in 0..this.chains.len() as u32 {
            this.place_nodes(chain);
        }
        for (index, edge) in (0..).zip(edges).filter(|(_, edge)| edge.count > 0) {
            let (a, b) = this.ends(edge);
            if a == b {
                this.chains[a as usize].inner_edges.push(index);
            } else if let Some(&link) = this.chain(a).links.get(&b) {
                this.links[link as usize].edges.push(index);
            } else {
                this.chains[a as usize].links.insert(b, this.links.len() as u32);
                this.chains[b as usize].links.insert(a, this.links.len() as u32);
                this.links.push(Link { ends: (a, b), edges: smallvec![index], best: None, weighed_at: 0 });
            }
        }
        this
    }

    pub fn chain(&self, chain: u32) -> &Chain {
        &self.chains[chain as usize]
    }

    pub fn place(&self, node: u32) -> Place {
        self.places[node as usize]
    }

    /// Merges until nothing gains, and returns the chains that are left.
    pub fn merge_greedily(mut self, objective: &mut impl Objective) -> Vec<Vec<u32>> {
        for chain in 0..self.chains.len() as u32 {
            objective.chain_changed(&self, chain);
        }
        for link in 0..self.links.len() as u32 {
            self.weigh(link, objective);
        }
        while let Some((_, Reverse(index), queued_at)) = self.queue.pop() {
            let Some(merge) = self.confirm(index, queued_at, objective) else { continue };
            let (merged, mut changed_links) = self.apply(merge);
            objective.chain_changed(&self, merged);
            let links = &self.chain(merged).links;
            if links.len() <= MOST_LINKS_WEIGHED_EAGERLY {
                changed_links.clear();
                changed_links.extend(links.values());
            }
            for link in changed_links {
                self.weigh(link, objective);
            }
            // Most entries are soon overtaken, and one sweep is cheaper than popping each.
            if self.queue.len() > 2 * self.links.len() {
                self.queue
                    .retain(|&(_, Reverse(link), at)| self.links[link as usize].queued_at(at).is_some());
            }
        }
        self.chains.into_iter().map(|chain| chain.nodes).filter(|nodes| !nodes.is_empty()).collect()
    }

    /// The merge that a queue entry stands for, unless the entry has been overtaken.
    fn confirm(&mut self, index: u32, queued_at: u32, objective: &impl Objective) -> Option<Merge> {
        let queued = self.links[index as usize].queued_at(queued_at)?;
        if [queued.host, queued.guest].iter().all(|&chain| self.chain(chain).changed_at <= queued_at) {
            return Some(queued);
        }
        // A hub's link goes back in the queue only if its gain has halved, which cannot happen often.
        self.weigh(index, objective);
        self.links[index as usize].best.filter(|fresh| fresh.gain >= queued.gain / 2.0)
    }

    fn ends(&self, edge: &Edge) -> (u32, u32) {
        (self.place(edge.from).chain, self.place(edge.to).chain)
    }

    fn weigh(&mut self, index: u32, objective: &impl Objective) {
        let Link { ends: (a, b), ref edges, .. } = self.links[index as usize];
        let best = objective.best_merge(self, a, b, edges).filter(|merge| merge.gain > LEAST_GAIN);
        let link = &mut self.links[index as usize];
        (link.best, link.weighed_at) = (best, self.clock);
        self.queue.extend(best.map(|merge| (merge.gain.to_bits(), Reverse(index), self.clock)));
    }

    /// Returns the merged chain, and those of its links that came from the chain that is gone.
    fn apply(&mut self, merge: Merge) -> (u32, Vec<u32>) {
        let (host, guest) = (self.chain(merge.host), self.chain(merge.guest));
        let (head, tail) = host.nodes.split_at(merge.cut);
        let nodes = match merge.arrangement {
            Splicing::HeadGuestTail => [head, &guest.nodes, tail].concat(),
            Splicing::GuestTailHead => [&guest.nodes, tail, head].concat(),
            Splicing::TailHeadGuest => [tail, head, &guest.nodes].concat(),
        };
        // The chain with more links keeps its number, so that fewer neighbours have to be told.
        let (kept, gone) = if host.links.len() >= guest.links.len() {
            (merge.host, merge.guest)
        } else {
            (merge.guest, merge.host)
        };
        let changed_links = self.move_edges(gone, kept);
        self.clock += 1;
        let chain = &mut self.chains[kept as usize];
        (chain.nodes, chain.changed_at) = (nodes, self.clock);
        self.place_nodes(kept);
        (kept, changed_links)
    }

    fn move_edges(&mut self, gone: u32, kept: u32) -> Vec<u32> {
        let Chain { inner_edges, links, .. } = take(&mut self.chains[gone as usize]);
        self.chains[kept as usize].inner_edges.extend(inner_edges);
        let mut changed = Vec::new();
        for (neighbour, link) in links {
            self.links[link as usize].best = None;
            self.chains[neighbour as usize].links.remove(&gone);
            let edges = take(&mut self.links[link as usize].edges);
            if neighbour == kept {
                self.chains[kept as usize].inner_edges.extend(edges);
                continue;
            }
            let joint = match self.chains[kept as usize].links.entry(neighbour) {
                Entry::Occupied(existing) => *existing.get(),
                Entry::Vacant(vacant) => {
                    vacant.insert(link);
                    let ends = &mut self.links[link as usize].ends;
                    *ends = if ends.0 == gone { (kept, neighbour) } else { (neighbour, kept) };
                    self.chains[neighbour as usize].links.insert(kept, link);
                    link
                }
            };
            self.links[joint as usize].edges.extend(edges);
            changed.push(joint);
        }
        changed
    }

    fn place_nodes(&mut self, id: u32) {
        let chain = &mut self.chains[id as usize];
        (chain.size, chain.count) = (0, 0.0);
        for (index, &node) in (0..).zip(&chain.nodes) {
            self.places[node as usize] = Place { chain: id, index, offset: chain.size };
            chain.size += self.nodes[node as usize].size;
            chain.count += self.nodes[node as usize].count as f64;
        }
    }
}
