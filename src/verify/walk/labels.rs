//! What a walk remembers in order to read the jump tables of its function.

use foldhash::{HashMap, HashSet};

use crate::verify::both::Both;
use crate::verify::claim::PointerPair;
use crate::verify::isa::Insn;
use crate::verify::mismatch::Mismatch;

#[derive(Clone, Default)]
pub struct Labels {
    /// Whether the function has an indirect jump. If not, nothing needs to be remembered.
    pub keeps_edges: bool,
    /// The old code's control flow, as pairs of an instruction and one that runs before it.
    pub edges: Vec<(u64, u64)>,
    /// Indirect jumps, each with its new address.
    pub jumps: Vec<(Insn, u64)>,
    pub addresses: HashMap<u64, Both<u64>>,
    pub edits: HashMap<u64, u64>,
    /// Those whose old address is not known yet.
    pub rebuilt: Vec<Rebuilt>,
    /// The pointers to copied tables.
    pub copies: Vec<PointerPair>,
    /// The tables that have been followed, each with the old address of its addition.
    pub followed: HashSet<(Both<u64>, u64)>,
    /// The instructions of their dispatches.
    pub dispatching: HashSet<u64>,
    /// The labels that their entries are distances from.
    pub bases: Vec<Both<u64>>,
    /// The old addresses that they lead to.
    pub cases: Vec<u64>,
    /// The changed objects that it has accounted for.
    pub objects: Vec<u64>,
}

/// The lower half of an address, in whose place the new code computes a whole one.
#[derive(Clone, Copy)]
pub struct Rebuilt {
    pub low: Insn,
    pub site: u64,
    pub value: u64,
}

impl Labels {
    pub fn new(keeps_edges: bool) -> Self {
        Labels { keeps_edges, ..Labels::default() }
    }

    pub fn add_edge(&mut self, from: u64, to: u64) {
        if self.keeps_edges {
            self.edges.push((to, from));
        }
    }

    pub fn add_jump(&mut self, old: Insn, new: u64) {
        self.jumps.push((old, new));
    }

    pub fn add_edit(&mut self, at: Both<u64>) {
        self.edits.insert(at.old, at.new);
    }

    /// The instructions that may run just before one. The edges must be sorted.
    pub fn predecessors(&self, address: u64) -> Vec<u64> {
        let rest = &self.edges[self.edges.partition_point(|&(to, _)| to < address)..];
        rest.iter().take_while(|&&(to, _)| to == address).map(|&(_, from)| from).collect()
    }

    pub fn finish(&self) -> Result<(), Mismatch> {
        let tables: HashSet<_> = self.followed.iter().map(|&(table, _)| table).collect();
        let unused = self.copies.iter().filter(|copy| !tables.contains(&copy.value));
        let edits = self.edits.iter().filter(|(old, _)| !self.dispatching.contains(old));
        let mismatches = (unused.map(|copy| Mismatch::at(copy.site, "an address of data has changed")))
            .chain(edits.map(|(&old, &new)| Mismatch::at(Both { old, new }, "the instructions differ")));
        mismatches.min().map_or(Ok(()), Err)
    }
}
