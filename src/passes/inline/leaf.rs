//! Finds the functions that can run in their caller's frame.
//!
//! Such a leaf never looks at the stack pointer or the return address, so it cannot tell whether it was called.
//! It calls nothing, though it may end in a tail call.

use std::sync::OnceLock;

use crate::arch::{Flow, Insn, Operand};
use crate::ir::{BlockId, Destination, Exit, Graph};
use crate::passes::{Load, thread_jumps};
use crate::program::{FunctionId, Program};

const LARGEST: u64 = 512;
/// A leaf that runs more code than this spends little of its time on the call.
const LARGEST_HOT_SIZE: u64 = 160;
/// Likewise for one that loops through more bytes than this in an average call. A copy would only hide it from profilers.
const LARGEST_RUN: f64 = 1024.0;

pub struct Leaf {
    pub graph: Graph,
    /// Those that its entry leads to, which comes first.
    pub blocks: Vec<BlockId>,
    pub entered: u64,
    pub size: u64,
    /// Of the blocks that ran.
    pub hot_size: u64,
}

pub struct Leaves<'a> {
    program: &'a Program<'a>,
    load: Load<'a>,
    /// By function. Only those that some call asks about are lifted.
    known: Vec<OnceLock<Option<Box<Leaf>>>>,
}

impl<'a> Leaves<'a> {
    pub fn new(program: &'a Program, load: Load<'a>) -> Self {
        Leaves { program, load, known: program.functions.iter().map(|_| OnceLock::new()).collect() }
    }

    pub fn at(&self, address: u64) -> Option<&Leaf> {
        let id = self.program.entry_at(address)?.function;
        self.known[id.index()].get_or_init(|| self.read(id).map(Box::new)).as_deref()
    }

    fn read(&self, id: FunctionId) -> Option<Leaf> {
        let (program, function) = (self.program, self.program.function(id));
        // A tracer would not see a marker in the copies.
        let is_watched = !function.markers.is_empty();
        if is_watched || function.size() > LARGEST || function.entries.len() > 1 || program.makes_calls(id) {
            return None;
        }
        // A program that knows an address in it may compare a fault with that, or patch the code there.
        let symbols = program.function_symbols_in(&function.fragments[0]);
        let entry = &function.entries[0];
        let may_be_known = entry.is_address_known || (entry.keeps_address && program.knows_references());
        if may_be_known || symbols.iter().any(|symbol| symbol.size == 0) {
            return None;
        }
        let (mut graph, entered) = (self.load)(id)?;
        if graph.unwind.as_ref().is_some_and(|unwind| !unwind.is_trivial())
            || graph.landings().count() > 1
            || !graph.code.atomics.is_empty()
            || graph.code.has_pairs()
        {
            return None;
        }
        thread_jumps::run(&mut graph);

        let (mut blocks, mut next) = (vec![graph.entries[0]], 0);
        while let Some(&id) = blocks.get(next) {
            next += 1;
            self.can_copy(&graph, id).then_some(())?;
            for to in graph[id].exit.edges().filter_map(|edge| edge.to.block()) {
                blocks.extend(Some(to).filter(|to| !blocks.contains(to)));
            }
        }
        let sizes = || blocks.iter().map(|&id| (graph[id].count, graph.size_of(&graph[id])));
        let size = sizes().map(|(_, size)| size).sum();
        let hot_size = sizes().filter(|&(count, _)| count > 0 || entered == 0).map(|(_, size)| size).sum();
        let run =
            sizes().map(|(count, size)| count as f64 * size as f64).sum::<f64>() / entered.max(1) as f64;
        (hot_size <= LARGEST_HOT_SIZE && run <= LARGEST_RUN && !returns_at_once(program, function.address()))
            .then_some(Leaf { graph, blocks, entered, size, hot_size })
    }

    fn can_copy(&self, graph: &Graph, id: BlockId) -> bool {
        let (program, block) = (self.program, &graph[id]);
        let can_leave = |to| !matches!(to, Destination::Outside(callee) if returns_at_once(program, callee));
        let mut insns =
            graph.insns(block).chain(block.terminator.as_ref().filter(|insn| insn.flow == Flow::Branch));
        !matches!(block.exit, Exit::Unreachable | Exit::Dispatch { .. })
            && !block.is_glued
            && block.exit.edges().all(|edge| can_leave(edge.to))
            && insns.all(|insn| {
                can_borrow(program, insn, &graph.code.operands[graph.code.operands_of(insn.address)])
            })
    }
}

/// Whether an instruction does the same in its caller. The caller jumps for a return and calls for a tail call.
pub fn can_borrow(program: &Program, insn: &Insn, operands: &[Operand]) -> bool {
    let (facts, bytes) = (program.arch.facts(), program.image.bytes_in(insn.range()));
    let (_, effects) = program.arch.describe(bytes, insn.address);
    let can_move = matches!(operands, [] | [Operand { is_short: false, .. }])
        && !operands.iter().any(Operand::is_paired);
    let is_unaware = can_move && ((effects.reads | effects.clobbers) & facts.call_registers).is_empty();
    match insn.flow {
        Flow::Return => facts.plain_returns.contains(&bytes),
        Flow::IndirectJump => is_unaware && program.arch.call_instead(bytes).is_some(),
        Flow::Next | Flow::Nop | Flow::Mark | Flow::Branch => is_unaware,
        Flow::Jump | Flow::Trap | Flow::Call | Flow::IndirectCall => false,
    }
}

/// Such a function exists to be called: debuggers and tracers hook it.
fn returns_at_once(program: &Program, address: u64) -> bool {
    const MOST_STEPS: usize = 64;
    let decode = |address| program.arch.describe(program.image.bytes_from(address), address).0;
    let next = |insn: &Insn| match insn.flow {
        Flow::Nop | Flow::Mark => Some(decode(insn.end())),
        Flow::Jump => Some(decode(insn.target)),
        _ => None,
    };
    std::iter::successors(Some(decode(address)), next).take(MOST_STEPS).any(|insn| insn.flow == Flow::Return)
}
