//! Minimum-cost circulation by successive shortest paths.
//!
//! Arcs of negative cost start out full, which leaves some nodes with a surplus and others short. Each
//! surplus is then sent along the cheapest path to the nearest shortage. In a control-flow graph that is
//! mostly a few arcs away, so a search ends early and its cost does not follow the size of the function.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub const UNBOUNDED: i64 = i64::MAX / 4;

/// Arcs come in pairs: the one at `index ^ 1` takes back what the one at `index` carries.
struct Arc {
    to: usize,
    room: i64,
    cost: i64,
}

#[derive(Clone, Default)]
struct Node {
    arcs: Vec<usize>,
    surplus: i64,
    /// Added to costs so that none with room is negative, as Dijkstra's search needs.
    potential: i64,
    /// During a search: the distance, and the arc that led here.
    reached: Option<(i64, Option<usize>)>,
}

pub struct Network {
    nodes: Vec<Node>,
    arcs: Vec<Arc>,
}

impl Network {
    pub fn new(nodes: usize) -> Network {
        Network { nodes: vec![Node::default(); nodes], arcs: Vec::new() }
    }

    /// Arcs are numbered from zero. One with a negative cost must be bounded.
    pub fn add_arc(&mut self, from: usize, to: usize, capacity: i64, cost: i64) {
        let index = self.arcs.len();
        self.arcs.extend([Arc { to, room: capacity, cost }, Arc { to: from, room: 0, cost: -cost }]);
        self.nodes[from].arcs.push(index);
        self.nodes[to].arcs.push(index ^ 1);
        if cost < 0 {
            self.send(index, capacity);
        }
    }

    pub fn arc_count(&self) -> usize {
        self.arcs.len() / 2
    }

    /// Returns the flow on each arc. Once searches have visited `budget` nodes, it gives up on the surpluses
    /// that are left: those arcs then keep flows that do not balance.
    pub fn solve(mut self, mut budget: usize) -> Vec<i64> {
        for source in 0..self.nodes.len() {
            while self.nodes[source].surplus > 0 && budget > 0 {
                budget = budget.saturating_sub(self.relieve(source));
            }
        }
        self.arcs.iter().skip(1).step_by(2).map(|reverse| reverse.room).collect()
    }

    fn send(&mut self, arc: usize, amount: i64) {
        self.arcs[arc].room -= amount;
        self.arcs[arc ^ 1].room += amount;
        self.nodes[self.arcs[arc].to].surplus += amount;
        self.nodes[self.arcs[arc ^ 1].to].surplus -= amount;
    }

    /// Moves some of a node's surplus, and returns how many nodes the search visited.
    fn relieve(&mut self, source: usize) -> usize {
        let mut visited = Vec::new();
        let (sink, sink_distance) = self.nearest_shortage(source, &mut visited);
        let arc_into = |node: usize| self.nodes[node].reached.and_then(|(_, arc)| arc);
        let path: Vec<usize> =
            std::iter::successors(arc_into(sink), |&arc| arc_into(self.arcs[arc ^ 1].to)).collect();
        let wanted = self.nodes[source].surplus.min(-self.nodes[sink].surplus);
        let amount = path.iter().map(|&arc| self.arcs[arc].room).fold(wanted, i64::min);
        for arc in path {
            self.send(arc, amount);
        }
        for &node in &visited {
            let node = &mut self.nodes[node];
            node.potential +=
                node.reached.take().map_or(0, |(distance, _)| (distance - sink_distance).min(0));
        }
        visited.len()
    }

    fn nearest_shortage(&mut self, source: usize, visited: &mut Vec<usize>) -> (usize, i64) {
        // Equal distances are taken in the order of discovery, which keeps a search near its source.
        let mut queue = BinaryHeap::from([Reverse((0, 0, source))]);
        self.nodes[source].reached = Some((0, None));
        visited.push(source);
        while let Some(Reverse((distance, _, from))) = queue.pop() {
            if self.nodes[from].reached.is_some_and(|(best, _)| best < distance) {
                continue;
            }
            if self.nodes[from].surplus < 0 {
                return (from, distance);
            }
            for position in 0..self.nodes[from].arcs.len() {
                let index = self.nodes[from].arcs[position];
                let Arc { to, room, cost } = self.arcs[index];
                let further = distance + cost + self.nodes[from].potential - self.nodes[to].potential;
                if room > 0 && self.nodes[to].reached.is_none_or(|(best, _)| further < best) {
                    visited.push(to);
                    self.nodes[to].reached = Some((further, Some(index)));
                    queue.push(Reverse((further, visited.len(), to)));
                }
            }
        }
        unreachable!("a surplus can always go back the way it came")
    }
}
