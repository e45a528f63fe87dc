//! A function as a flow graph in which what enters a node always leaves it.
//!
//! A call may never return, or return twice. So each call ends a node with an arc to the outside, and the next
//! node starts with an arc from there. So do entries, landing pads, and the jumps whose targets are traced.

use std::ops::Range;

use super::flow::Arc;
use crate::arch::{Flow, Insn};
use crate::ir::{BlockId, Destination, Exit, Graph};
use crate::profile::counts::Record;
use crate::program::Program;

/// Steps of one block that always run together.
pub struct Stretch {
    pub block: BlockId,
    pub steps: Range<usize>,
}

/// What an arc stands for.
#[derive(Clone, Copy)]
pub enum Meaning {
    /// That edge of a block's exit.
    Edge(BlockId, usize),
    /// The way from the only dispatch through a table to one of its cases.
    Case {
        dispatch: BlockId,
        table: usize,
        to: BlockId,
    },
    Entry(usize),
    Pad(usize),
    /// A call, or an indirect jump.
    Transfer(Insn),
    /// It only keeps flow conserved.
    Balance,
}

#[derive(Default)]
pub struct Model {
    pub stretches: Vec<Stretch>,
    pub arcs: Vec<Arc>,
    pub meanings: Vec<Meaning>,
    /// The blocks that jumps with traced targets can lead to.
    pub traced_landings: Vec<BlockId>,
    /// By block, its first stretch. Padding that nothing leads to has none.
    first: Vec<Option<u32>>,
    /// By stretch.
    ways_in: Vec<u32>,
}

impl Model {
    pub fn new(graph: &Graph) -> Model {
        let calls = graph.code.insns.iter().filter(|insn| insn.is_call()).count();
        let nodes = graph.blocks.len() + calls;
        let mut model = Model {
            stretches: Vec::with_capacity(nodes),
            arcs: Vec::with_capacity(2 * nodes),
            meanings: Vec::with_capacity(2 * nodes),
            first: Vec::with_capacity(graph.blocks.len()),
            ..Model::default()
        };
        let is_named = graph.named_blocks();
        for id in graph.ids() {
            let steps = &graph[id].steps;
            let is_padding = !is_named[id.index()] && steps.is_empty();
            model.first.push((!is_padding).then_some(model.stretches.len() as u32));
            let after_calls =
                (1..=steps.len()).filter(|&end| graph.insn(&steps[end - 1]).is_some_and(Insn::is_call));
            let mut start = 0;
            for end in after_calls.chain([steps.len()]).filter(|_| !is_padding) {
                model.stretches.push(Stretch { block: id, steps: std::mem::replace(&mut start, end)..end });
            }
        }

        model.ways_in = vec![0; model.stretches.len()];

        let mut dispatches = vec![0; graph.tables.len()];
        let mut has_pointer_jump = false;
        for block in &graph.blocks {
            match block.exit {
                Exit::Dispatch { table: Some(table), .. } => dispatches[table] += 1,
                Exit::Dispatch { table: None, .. } => has_pointer_jump = true,
                _ => {}
            }
        }
        let is_traced = |table: usize| has_pointer_jump || dispatches[table] != 1;
        let traced = (0..graph.tables.len())
            .filter(|&table| is_traced(table))
            .flat_map(|table| graph.tables[table].likely_targets());
        model.traced_landings = distinct(traced.chain(graph.labels.iter().map(|label| label.1)));

        let entries = graph.entries.iter().enumerate().map(|(index, &id)| (id, Meaning::Entry(index)));
        let pads = graph.pads.iter().enumerate().map(|(index, pad)| (pad.1, Meaning::Pad(index)));
        for (id, meaning) in entries
            .chain(pads)
            .chain(model.traced_landings.clone().into_iter().map(|id| (id, Meaning::Balance)))
        {
            model.add(None, model.first[id.index()], meaning);
        }
        for node in 0..model.stretches.len() as u32 {
            model.add_ways_out(graph, node, is_traced);
        }
        model
    }

    fn add(&mut self, from: Option<u32>, to: Option<u32>, meaning: Meaning) {
        // A return is counted too, or the way to it could not be a sum.
        self.arcs.push(Arc { from, to, is_wanted: from.is_some() || !matches!(meaning, Meaning::Balance) });
        self.meanings.push(meaning);
        to.inspect(|&node| self.ways_in[node as usize] += 1);
    }

    fn add_ways_out(&mut self, graph: &Graph, node: u32, is_traced: impl Fn(usize) -> bool) {
        let Stretch { block: id, ref steps } = self.stretches[node as usize];
        let (block, from) = (&graph[id], Some(node));
        let last = block.steps[steps.clone()].last().and_then(|step| graph.insn(step)).copied();
        if let Some(call) = last.filter(Insn::is_call) {
            self.add(from, None, Meaning::Transfer(call));
            return self.add(None, Some(node + 1), Meaning::Balance);
        }
        match (&block.exit, last) {
            (&Exit::Dispatch { table: Some(table), .. }, _) if !is_traced(table) => {
                for to in distinct(graph.tables[table].likely_targets()) {
                    self.add(from, self.first[to.index()], Meaning::Case { dispatch: id, table, to });
                }
            }
            (Exit::Goto(_) | Exit::Branch { .. }, _) => {
                for (index, edge) in block.exit.edges().enumerate() {
                    self.add(
                        from,
                        edge.to.block().and_then(|to| self.first[to.index()]),
                        Meaning::Edge(id, index),
                    );
                }
            }
            (_, Some(jump)) if jump.flow == Flow::IndirectJump => {
                self.add(from, None, Meaning::Transfer(jump))
            }
            (_, Some(_)) => self.add(from, None, Meaning::Balance),
            (_, None) => {}
        }
    }
}

impl Model {
    /// The stretch that holds the instruction at an address.
    pub fn node_at(&self, graph: &Graph, address: u64) -> Option<u32> {
        let id = graph.block_at(address)?;
        let calls_before = graph.insns(&graph[id]).filter(|insn| insn.address < address && insn.is_call());
        Some(self.first[id.index()]? + calls_before.count() as u32)
    }

    /// How a profile records an arc, if it does. Indirect transfers are recorded by their traces.
    pub fn record(&self, program: &Program, graph: &Graph, meaning: Meaning) -> Option<Record> {
        let relative = |address: u64| address.wrapping_sub(program.function(graph.function).address()) as i32;
        let start = |id: BlockId| relative(graph[id].range.start);
        let site = |insn: &Insn| relative(profile_address(program, insn));
        let last = |id: BlockId| {
            graph[id].terminator.as_ref().or(graph.insns(&graph[id]).next_back()).map_or(start(id), site)
        };
        Some(match meaning {
            Meaning::Edge(id, index) => match graph[id].exit.edges().nth(index)?.to {
                Destination::Outside(address) => Record::Call { from: last(id), to: relative(address) },
                Destination::Block(to) if self.is_one_block(graph, id, to) => return None,
                Destination::Block(to) => Record::Jump { from: last(id), to: start(to) },
            },
            Meaning::Case { dispatch, to, .. } => Record::Jump { from: last(dispatch), to: start(to) },
            Meaning::Entry(index) => Record::Arrival { at: start(graph.entries[index]) },
            Meaning::Pad(index) => Record::Arrival { at: start(graph.pads[index].1) },
            Meaning::Transfer(insn) if insn.is_direct() => {
                Record::Call { from: site(&insn), to: relative(insn.target) }
            }
            Meaning::Transfer(_) | Meaning::Balance => return None,
        })
    }

    /// Whether BOLT has one block where the graph has these two, and would reject a record between them. It
    /// joins a conditional branch with the local jump after it.
    fn is_one_block(&self, graph: &Graph, id: BlockId, next: BlockId) -> bool {
        let has_one_way_in = self.first[next.index()].is_some_and(|node| self.ways_in[node as usize] == 1);
        let only_jumps = graph[next].steps.is_empty()
            && graph[next]
                .terminator
                .is_some_and(|insn| insn.flow == Flow::Jump && graph.block_at(insn.target).is_some());
        let is_branch = matches!(graph[id].exit, Exit::Branch { .. });
        next.0 == id.0 + 1 && has_one_way_in && is_branch && only_jumps
    }
}

/// Profiles name the last instruction of a pair such as `auipc; jalr`.
fn profile_address(program: &Program, insn: &Insn) -> u64 {
    insn.end() - u64::from(insn.len.min(program.arch.facts().longest_instruction))
}

fn distinct(blocks: impl Iterator<Item = BlockId>) -> Vec<BlockId> {
    let mut blocks: Vec<BlockId> = blocks.collect();
    blocks.sort_unstable();
    blocks.dedup();
    blocks
}
