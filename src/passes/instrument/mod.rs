//! Makes a function count its own branches, calls and landings.

mod dead;
mod flow;
mod model;

use std::ops::Range;

use foldhash::HashMap;

use crate::arch::micro::{CounterForm, Micro};
use crate::arch::{Flow, Insn, Registers};
use crate::base::Reason;
use crate::ir::{Block, BlockId, Destination, Edge, Exit, Graph, Inserted, NewCode, RuntimeSymbol, Steps};
use crate::profile::counts::{Account, Ledger};
use crate::profile::sketch::Sketch;
use crate::program::Program;
use crate::runtime::{Frame, Runtime};
use dead::Dead;
use flow::{Chain, Solution, Source};
use model::{Meaning, Model, Stretch};

/// Calls after which there may be two processes.
const FORKS: [&[u8]; 6] = [b"fork", b"__fork", b"_Fork", b"__libc_fork", b"daemon", b"forkpty"];

/// Where each block goes, as a key to sort by: input order, with added blocks where they cost least.
pub type Order = Vec<(u32, u8)>;

struct Instrumenter<'g> {
    program: &'g Program<'g>,
    runtime: &'g Runtime<'g>,
    graph: &'g Graph,
    model: &'g Model,
    dead: Dead,
    /// [`Dead::within`] each block that has been asked about.
    dead_within: Vec<Vec<Registers>>,
    /// Code to put before a step of a block, in order.
    insertions: Vec<(BlockId, usize, Vec<Inserted>)>,
    /// Code for arcs that have no node to themselves.
    detours: Vec<(Meaning, Vec<Inserted>)>,
}

pub fn instrument(
    program: &Program,
    runtime: &Runtime,
    graph: &mut Graph,
) -> Result<(Ledger, Order), Reason> {
    // Without its store in sight, nothing says which blocks lie within such a sequence.
    if graph
        .code
        .atomics
        .iter()
        .any(|atomic| atomic.end - atomic.start <= program.arch.facts().longest_instruction.into())
    {
        return Err(Reason::AtomicSequence);
    }
    let model = Model::new(graph);
    let (dead, dead_within) = (Dead::new(program, runtime, graph), vec![Vec::new(); graph.blocks.len()]);
    let mut this = Instrumenter {
        program,
        runtime,
        graph,
        model: &model,
        dead,
        dead_within,
        insertions: Vec::new(),
        detours: Vec::new(),
    };
    this.follow_forks();
    let solution =
        flow::solve(model.stretches.len(), &model.arcs, |chain, counter| this.place(chain, counter));
    this.trace_targets();
    let ledger = this.ledger(&solution);

    let Instrumenter { mut insertions, detours, .. } = this;
    insertions.sort_by_key(|&(block, position, _)| (block, position));
    for group in insertions.chunk_by(|a, b| a.0 == b.0) {
        let old = std::mem::take(&mut graph[group[0].0].steps);
        let len = old.len() + group.iter().map(|(.., code)| code.len()).sum::<usize>();
        let (mut steps, mut copied) = (Steps::with_capacity(len), 0);
        for &(_, position, ref code) in group {
            steps.extend_from_slice(&old[std::mem::replace(&mut copied, position)..position]);
            steps.extend(code.iter().map(|&inserted| graph.insert(inserted)));
        }
        steps.extend_from_slice(&old[copied..]);
        graph[group[0].0].steps = steps;
    }
    Ok((ledger, add_detours(program, graph, detours)))
}

impl Instrumenter<'_> {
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

    /// The positions in a stretch where code may go.
    fn positions(&self, stretch: &Stretch) -> impl Iterator<Item = usize> {
        let (id, Range { start, end }) = (stretch.block, stretch.steps.clone());
        let is_glued = id.0 > 0 && self.graph[BlockId(id.0 - 1)].is_glued && start == 0;
        let is_marked = start < end && self.insn_at(id, start).is_some_and(|insn| insn.flow == Flow::Mark);
        // Elsewhere, only before a definition: that may free a register, and is never half of a fixed pair.
        let first = Some(start + usize::from(is_marked)).filter(|_| is_marked || !is_glued);
        let defines = move |&position: &usize| {
            self.graph[id].steps[position].input().is_some_and(|insn| self.dead.defines(insn))
        };
        first
            .into_iter()
            .chain((start + 1..end).filter(defines))
            .filter(move |&position| !self.is_in_atomic(self.origin(id, position)))
    }

    fn count(&self, form: CounterForm, origin: u64, counter: u32) -> Vec<Inserted> {
        let count = Micro::Count { scratch: form.scratch, is_atomic: self.runtime.is_atomic };
        let count = NewCode::Micro(count, Some(RuntimeSymbol::Counter(counter)));
        if form.spilled.is_empty() {
            return vec![Inserted { code: count, origin, depth: 0 }];
        }
        let frame = Frame::new(self.program.arch, form.spilled);
        let plain = |micro| NewCode::Micro(micro, None);
        frame.around(origin, frame.save().map(plain).chain([count]).chain(frame.restore().map(plain)))
    }

    /// Puts a counter at the cheapest place that runs as often as a chain.
    fn place(&mut self, chain: &Chain, counter: u32) -> bool {
        let (arch, is_atomic, model) = (self.program.arch, self.runtime.is_atomic, self.model);
        let stretches = || chain.nodes.iter().map(|&node| &model.stretches[node as usize]);
        for id in stretches().map(|stretch| stretch.block) {
            if self.dead_within[id.index()].is_empty() {
                self.dead_within[id.index()] = self.dead.within(self.graph, id);
            }
        }
        let places =
            stretches().flat_map(|stretch| self.positions(stretch).map(|position| (stretch.block, position)));
        let forms = places.map(|(id, position)| {
            (id, position, arch.counter_form(self.dead_within[id.index()][position], is_atomic))
        });
        if let Some((id, position, form)) =
            forms.min_by_key(|(.., form)| (form.spilled.iter().count(), form.scratch.iter().count()))
        {
            self.insertions.push((id, position, self.count(form, self.origin(id, position), counter)));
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
                ),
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

    /// The stretches that end in a call or an indirect jump, each with that instruction.
    fn transfers(&self) -> impl Iterator<Item = (usize, Insn)> + use<'_> {
        self.model.arcs.iter().zip(&self.model.meanings).filter_map(|(arc, meaning)| match meaning {
            Meaning::Transfer(insn) => Some((arc.from? as usize, *insn)),
            _ => None,
        })
    }

    fn follow_forks(&mut self) {
        let image = self.program.image;
        let forks = |call: &Insn| {
            image
                .relocations_in(call.range())
                .any(|relocation| FORKS.contains(&image.symbols.unversioned_name(&relocation.symbol)))
        };
        let calls: Vec<_> = self.transfers().filter(|(_, insn)| insn.is_call() && forks(insn)).collect();
        for (node, call) in calls {
            let after = &self.model.stretches[node + 1];
            let first = self.positions(after).next();
            if let Some(position) = first {
                self.insertions.push((after.block, position, self.runtime.after_fork(call.end())));
            }
        }
    }

    fn trace_targets(&mut self) {
        let traces: Vec<_> = (self.transfers().filter(|(_, insn)| !insn.is_direct()))
            .filter_map(|(node, insn)| {
                let stretch = &self.model.stretches[node];
                Some((stretch.block, stretch.steps.end - 1, self.runtime.trace(self.program, &insn)?))
            })
            .collect();
        self.insertions.extend(traces);
    }

    fn ledger(&self, solution: &Solution) -> Ledger {
        let (graph, names) = (self.graph, &self.runtime.names);
        let function = self.program.function(graph.function);
        let number = |source: &Source| match *source {
            Source::Counter(index) => index,
            Source::Sum(index) => solution.counters + index,
        };
        let relative = |address: u64| address.wrapping_sub(function.address()) as i32;
        let records = self.model.meanings.iter().zip(&solution.sources).filter_map(|(meaning, source)| {
            Some((self.model.record(self.program, graph, *meaning)?, number(source.as_ref()?)))
        });
        let routines = function.fragments.iter().flat_map(|range| names.routines_in(range));
        let account = Account {
            address: (function.address() - self.runtime.image_start) as u32,
            shapes: routines
                .map(|routine| {
                    (
                        relative(routine.range.start),
                        Sketch::of_graph(self.program, graph, routine.range.clone()).shape,
                    )
                })
                .collect(),
            sums: solution.sums.iter().map(|terms| terms.iter().map(number).collect()).collect(),
            records: records.collect(),
        };
        let traced_landings =
            self.model.traced_landings.iter().map(|&id| (graph[id].range.start, id.0)).collect();
        Ledger::new(&account, solution.counters, traced_landings)
    }
}

/// Gives arcs blocks of their own.
fn add_detours(program: &Program, graph: &mut Graph, detours: Vec<(Meaning, Vec<Inserted>)>) -> Order {
    const BEFORE: u8 = 0;
    const ITSELF: u8 = 1;
    const AFTER_BRANCH: u8 = 2;
    const AFTER_FALL: u8 = 3;
    const AT_END: (u32, u8) = (u32::MAX, 0);
    let mut order: Order = graph.ids().map(|id| (id.0, ITSELF)).collect();
    let mut cases: HashMap<(usize, BlockId), BlockId> = HashMap::default();
    for (meaning, code) in detours {
        let (new, origin) = (BlockId(graph.blocks.len() as u32), code[0].origin);
        let take_over = |id: &mut BlockId| Destination::Block(std::mem::replace(id, new));
        let (to, key) = match meaning {
            Meaning::Edge(id, index) => {
                let is_glued = graph[id].is_glued;
                let edge = graph[id].exit.edges_mut().nth(index).expect("arcs stand for edges");
                let to = std::mem::replace(&mut edge.to, Destination::Block(new));
                // A loop's way back stays in line. Other taken branches are guessed to be rare.
                match to.block().filter(|_| !is_glued) {
                    Some(next) if next.0 == id.0 + 1 => (to, (id.0, AFTER_FALL)),
                    Some(head) if head <= id => (to, (id.0, AFTER_BRANCH)),
                    _ => (to, AT_END),
                }
            }
            Meaning::Case { table, to, .. } => {
                cases.insert((table, to), new);
                (Destination::Block(to), AT_END)
            }
            Meaning::Entry(index) => {
                let key = (graph.entries[index].0, BEFORE);
                (take_over(&mut graph.entries[index]), key)
            }
            Meaning::Pad(index) => (take_over(&mut graph.pads[index].1), AT_END),
            Meaning::Transfer(_) | Meaning::Balance => unreachable!("these have no end to put a block at"),
        };
        let mark = if matches!(meaning, Meaning::Edge(..)) {
            &[]
        } else {
            program.arch.landing_mark(program.image.bytes_from(origin))
        };
        let mark = (!mark.is_empty()).then_some(Inserted { code: NewCode::Literal(mark), origin, depth: 0 });
        let steps = mark.into_iter().chain(code).map(|inserted| graph.insert(inserted)).collect();
        graph.add_block(Block::new(origin..origin, steps, Exit::Goto(Edge { to, count: 0 })));
        order.push(key);
    }
    for (index, table) in graph.tables.iter_mut().enumerate() {
        table
            .targets
            .iter_mut()
            .flatten()
            .for_each(|to| *to = cases.get(&(index, *to)).copied().unwrap_or(*to));
    }
    order
}
