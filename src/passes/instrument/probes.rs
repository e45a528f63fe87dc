//! Chooses where each piece of new code goes: counters, traces, ranks, and the code for forks.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::dead::Dead;
use super::detours::Detour;
use super::flow::Chain;
use super::guard::Guarded;
use super::model::{Meaning, Model, Stretch};
use crate::arch::micro::{CounterForm, Micro};
use crate::arch::{Flow, Insn, Registers};
use crate::ir::{BlockId, Destination, Graph, Inserted, NewCode, RuntimeSymbol};
use crate::profile::counts::RANK_SIZE;
use crate::program::Program;
use crate::runtime::{Frame, Runtime};

/// An instruction to put before the step at a position of a block.
pub type Insertion = (BlockId, u32, Inserted);

pub struct Probes<'g> {
    program: &'g Program<'g>,
    runtime: &'g Runtime<'g>,
    graph: &'g Graph,
    model: &'g Model,
    dead: Dead,
    /// The cost of a counter that finds everything dead.
    least_cost: (usize, usize),
    /// Those for one position are in order.
    pub insertions: Vec<Insertion>,
    pub detours: Vec<Detour>,
}

fn cost(form: CounterForm) -> (usize, usize) {
    (form.spilled.iter().count(), form.scratch.iter().count())
}

impl<'g> Probes<'g> {
    pub fn new(
        program: &'g Program,
        runtime: &'g Runtime,
        graph: &'g Graph,
        model: &'g Model,
        dead: Dead,
    ) -> Self {
        let least_cost = cost(program.arch.counter_form(Registers::ALL, runtime.is_atomic));
        let insertions = Vec::with_capacity(model.stretches.len());
        Probes { program, runtime, graph, model, dead, least_cost, insertions, detours: Vec::new() }
    }

    fn insert(&mut self, id: BlockId, position: usize, code: impl IntoIterator<Item = Inserted>) {
        self.insertions.extend(code.into_iter().map(|inserted| (id, position as u32, inserted)));
    }

    fn insn_at(&self, block: BlockId, position: usize) -> Option<&Insn> {
        self.graph.insn(self.graph[block].steps.get(position)?)
    }

    /// The input address before which code at a position runs.
    fn origin(&self, block: BlockId, position: usize) -> u64 {
        let previous = || Some(self.insn_at(block, position.checked_sub(1)?)?.end());
        previous().unwrap_or(self.graph[block].range.start)
    }

    fn is_in_atomic(&self, address: u64) -> bool {
        let atomics = &self.graph.code.atomics;
        atomics
            .get(atomics.partition_point(|atomic| atomic.end < address))
            .is_some_and(|atomic| atomic.start <= address)
    }

    /// Where code may go at the start of a stretch, if anywhere. That is after the no-ops that a callee may read,
    /// and after a landing mark.
    fn first_position(&self, stretch: &Stretch) -> Option<usize> {
        let (graph, id, Range { start, end }) = (self.graph, stretch.block, stretch.steps.clone());
        let is_tag =
            |&position: &usize| graph[id].steps[position].input().is_some_and(|at| graph.code.is_tag(at));
        let mut first = start + (start..end).take_while(is_tag).count();
        first +=
            usize::from(first < end && self.insn_at(id, first).is_some_and(|insn| insn.flow == Flow::Mark));
        let is_held = match first {
            // A label moves with the start of its block, so it stays right after the call.
            0 => {
                id.0 > 0 && graph[BlockId(id.0 - 1)].is_glued && !graph.is_named_return(graph[id].range.start)
            }
            _ => first == end && graph[id].is_glued,
        };
        Some(first).filter(|_| !is_held)
    }

    /// The positions in a stretch where code may go.
    fn positions(&self, stretch: &Stretch) -> impl Iterator<Item = usize> {
        let (id, Range { start, end }) = (stretch.block, stretch.steps.clone());
        // Elsewhere, only before a definition: that may free a register, and is never half of a fixed pair.
        let defines = move |&position: &usize| {
            self.graph[id].steps[position].input().is_some_and(|insn| self.dead.defines(insn))
        };
        self.first_position(stretch)
            .into_iter()
            .chain((start + 1..end).filter(defines))
            .filter(move |&position| !self.is_in_atomic(self.origin(id, position)))
    }

    fn count(&self, form: CounterForm, origin: u64, word: RuntimeSymbol) -> SmallVec<[Inserted; 1]> {
        let count = Micro::Count { scratch: form.scratch, is_atomic: self.runtime.is_atomic };
        self.with_spills(form, origin, NewCode::Micro(count, Some(word)))
    }

    fn with_spills(&self, form: CounterForm, origin: u64, code: NewCode) -> SmallVec<[Inserted; 1]> {
        if form.spilled.is_empty() {
            return smallvec![Inserted { code, origin, depth: 0 }];
        }
        let frame = Frame::new(self.program.arch, form.spilled);
        let plain = |micro| NewCode::Micro(micro, None);
        frame.around(origin, frame.save().map(plain).chain([code]).chain(frame.restore().map(plain))).into()
    }

    /// Adds one to a word at the cheapest position in some stretches, if they have any.
    fn count_in(&mut self, nodes: &[u32], word: RuntimeSymbol) -> bool {
        let Some((id, position, form)) = self.cheapest_position(nodes) else { return false };
        self.insert(id, position, self.count(form, self.origin(id, position), word));
        true
    }

    fn cheapest_position(&self, nodes: &[u32]) -> Option<(BlockId, usize, CounterForm)> {
        let mut best: Option<(BlockId, usize, CounterForm)> = None;
        for stretch in nodes.iter().map(|&node| &self.model.stretches[node as usize]) {
            for position in self.positions(stretch) {
                let dead = self.dead.within(self.graph, stretch.block, position);
                let form = self.program.arch.counter_form(dead, self.runtime.is_atomic);
                if best.is_none_or(|(.., best)| cost(form) < cost(best)) {
                    best = Some((stretch.block, position, form));
                }
                if cost(form) == self.least_cost {
                    return best;
                }
            }
        }
        best
    }

    /// Puts a counter at the cheapest place that runs as often as a chain.
    pub fn place(&mut self, chain: &Chain, counter: u32) -> bool {
        let (arch, is_atomic, model) = (self.program.arch, self.runtime.is_atomic, self.model);
        let counter = RuntimeSymbol::Counter(counter);
        if self.count_in(chain.nodes, counter) {
            return true;
        }
        let detour = chain.arcs.iter().find_map(|&arc| {
            let meaning = model.meanings[arc as usize];
            let (to, origin) = self.end_of(meaning)?;
            Some((
                meaning,
                self.count(
                    arch.counter_form(self.dead.at(self.program, self.runtime, to), is_atomic),
                    origin,
                    counter,
                )
                .into_vec(),
            ))
        });
        detour.map(|detour| self.detours.push(detour)).is_some()
    }

    /// Where an arc leads and the address whose state it has, if a block can be put on it.
    fn end_of(&self, meaning: Meaning) -> Option<(Destination, u64)> {
        let graph = self.graph;
        let block = |id: BlockId| Some((Destination::Block(id), graph[id].range.start));
        match meaning {
            Meaning::Edge(id, index) => {
                let (to, last) =
                    (graph[id].exit.edges().nth(index)?.to, graph[id].terminator.map(|insn| insn.address));
                let Destination::Block(next) = to else { return Some((to, last?)) };
                let is_retry = last.is_some_and(|last| self.is_in_atomic(last))
                    && self.is_in_atomic(graph[next].range.start);
                let is_glued = graph[id].is_glued && next.0 == id.0 + 1;
                block(next).filter(|_| !is_retry && !is_glued)
            }
            Meaning::Case { to, .. } => block(to),
            Meaning::Entry(index) => block(graph.entries[index]),
            Meaning::Pad(index) => block(graph.pads[index].1),
            Meaning::Transfer(_) | Meaning::Balance => None,
        }
    }

    /// Has the function note how many others were entered before it. That must precede its first call. Returns the
    /// code if it can lie out of the way.
    pub fn rank_first_entry(&mut self) -> Option<Guarded> {
        let (graph, arch) = (self.graph, self.program.arch);
        let distance = self.runtime.rank_number(graph.function)? * RANK_SIZE;
        let at_clock = |micro| NewCode::Micro(micro, Some(RuntimeSymbol::Clock));
        let rank = |form: CounterForm, origin| {
            self.with_spills(form, origin, at_clock(Micro::Rank { scratch: form.scratch, distance }))
        };
        let origin = graph[graph.entries[0]].range.start;
        let dead = self.dead.at(self.program, self.runtime, Destination::Block(graph.entries[0]));
        // The program may look for a no-op there, to patch it.
        let starts_with_nop = self.insn_at(graph.entries[0], 0).is_some_and(|insn| insn.flow == Flow::Nop);
        if let Some(condition) = arch.unranked(dead).filter(|_| !starts_with_nop) {
            let test = Inserted { code: at_clock(Micro::TestRank { distance }), origin, depth: 0 };
            return Some(Guarded { test, condition, code: rank(arch.rank_form(dead), origin).into_vec() });
        }
        let stretch = &self.model.stretches[self.model.node_at(graph, origin)? as usize];
        let (id, last) = (stretch.block, stretch.steps.clone().skip(1).next_back());
        let before_return =
            last.filter(|&last| self.insn_at(id, last).is_some_and(|insn| insn.flow == Flow::Return));
        let with_form = |position| (position, arch.rank_form(self.dead.within(graph, id, position)));
        // As late as is cheap, because a signal handler may know a small function by where it faults.
        let places = self.positions(stretch).chain(before_return).map(with_form);
        let (position, form) = places.min_by_key(|&(position, form)| (cost(form), Reverse(position)))?;
        let code = rank(form, self.origin(id, position));
        self.insert(id, position, code);
        None
    }

    pub fn follow_forks(&mut self) {
        for call in self.runtime.forks.calls_in(&self.graph.code) {
            let Some(node) = self.model.node_at(self.graph, call.address) else { continue };
            let after = &self.model.stretches[node as usize + 1];
            let first = self.positions(after).next();
            if let Some(position) = first {
                let code = self.runtime.after_fork(self.origin(after.block, position));
                self.insert(after.block, position, code);
            }
        }
    }

    /// A stretch ends at any call, so the state's first word is set before the next `fork`.
    pub fn watch_for_filters(&mut self) {
        let (graph, model) = (self.graph, self.model);
        for hazard in self.runtime.forks.hazards_in(self.program, &graph.code) {
            let Some(node) = model.node_at(graph, hazard.address) else { continue };
            if !self.count_in(&[node], RuntimeSymbol::State) {
                for node in graph.entries.iter().filter_map(|&id| model.node_at(graph, graph[id].range.start))
                {
                    self.count_in(&[node], RuntimeSymbol::State);
                }
            }
        }
    }

    pub fn trace_targets(&mut self) {
        let model = self.model;
        for (arc, meaning) in model.arcs.iter().zip(&model.meanings) {
            if let (Some(node), Meaning::Transfer(insn)) = (arc.from, meaning)
                && !insn.is_direct()
                && let Some(code) = self.runtime.trace(self.program, insn)
            {
                let stretch = &model.stretches[node as usize];
                self.insert(stretch.block, stretch.steps.end - 1, code);
            }
        }
    }
}
