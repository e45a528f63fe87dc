//! Finds the code of a function that can run in its caller's frame.
//!
//! Such a *leaf* never looks at the stack pointer or the return address, so it cannot tell whether it was called. It calls
//! nothing, though it may end in a tail call. It is a whole function, or else a fast path that has no frame.

use std::sync::OnceLock;

use crate::arch::{Flow, Insn, Operand};
use crate::ir::{BlockId, Destination, Exit, Graph, Step};
use crate::passes::shrink_wrap::{FastPath, NewBlock, Offer, Planner};
use crate::passes::{Load, thread_jumps};
use crate::program::{FunctionId, Program};

const LARGEST: u64 = 512;
/// A leaf that runs more code than this spends little of its time on the call.
const LARGEST_HOT_SIZE: u64 = 160;
/// Likewise for one that loops through more bytes than this in an average call. A copy would only hide it from profilers.
const LARGEST_RUN: f64 = 1024.0;
/// Each caller lifts a function again to find its fast path, and few of the larger ones have one.
const LARGEST_WITH_FAST_PATH: u64 = 4096;
/// A copy that leaves by a side exit more often than this gains nothing.
const MOST_SIDE_EXITS: f64 = 0.5;

pub struct Leaf {
    pub graph: Graph,
    /// Those that its entry leads to, which comes first. A side entry is not among them.
    pub blocks: Vec<BlockId>,
    pub entered: u64,
    /// The share of the calls that get to the end of the leaf.
    pub finishes: f64,
    pub size: u64,
    /// Of the blocks that ran.
    pub hot_size: u64,
}

/// What may be inlined.
#[derive(Clone, Copy)]
pub struct Wanted<'w> {
    pub leaves: bool,
    pub fast_paths: Option<&'w Planner<'w>>,
}

pub struct Leaves<'a> {
    program: &'a Program<'a>,
    load: Load<'a>,
    /// By function. One that a call asks about before its own turn is lifted for that.
    known: Vec<OnceLock<Option<Box<Leaf>>>>,
}

/// The fast path that callers may copy. A function that is a leaf as it stands has none.
pub fn fast_path_for_callers(planner: &Planner, graph: &Graph, entered: u64) -> Option<FastPath> {
    let (program, id) = (planner.program, graph.function);
    let is_candidate = is_anonymous(program, id) && program.function(id).size() <= LARGEST_WITH_FAST_PATH;
    (is_candidate && !is_whole_leaf(program, graph)).then_some(())?;
    let path = planner.plan(graph, entered).filter(|path| path.has_no_frame)?;

    let blocks = || path.copies.iter().map(|copy| &copy.block);
    // The tables and labels of a function have addresses that only it knows.
    let is_own = |operand: &Operand| {
        program.function(id).contains(operand.target) && operand.target != program.function(id).address()
            || graph.tables.iter().any(|table| table.address == operand.target)
    };
    let names_own = |step: &Step| graph.operands(step).iter().any(is_own);
    // A call that only builds a frame and takes it down again could not be told from the caller's next call.
    let does_work =
        |exit: &NewBlock| first_work(program, graph, exit.old).is_some_and(|insn| insn.flow != Flow::Return);
    path.side_exits.iter().all(does_work).then_some(())?;
    let size: u64 = blocks().map(|block| block.size(graph)).sum();
    let leaving: f64 = path.side_exits.iter().map(|exit| exit.runs).sum();
    let is_small = size <= LARGEST_HOT_SIZE && path.side_exits.len() <= u8::MAX.into();
    let is_useful =
        leaving <= MOST_SIDE_EXITS * entered as f64 && (!path.changes_frame || planner.pays(&path));
    (is_small && is_useful && !blocks().any(|block| graph[block.old].steps.iter().any(names_own)))
        .then_some(path)
}

/// The first instruction from a block on that does more than copy registers and change the frame. `None` for a tail call.
pub fn first_work(program: &Program, graph: &Graph, id: BlockId) -> Option<Insn> {
    const MOST_BLOCKS: usize = 8;
    let works = |step: &Step| {
        let insn = graph.insn(step).filter(|insn| !matches!(insn.flow, Flow::Nop | Flow::Mark))?;
        program.arch.frame_op(graph.bytes(program, step)).is_none().then_some(*insn)
    };
    let next = |&id: &BlockId| graph[id].exit.direct_edges().next()?.to.block();
    let mut blocks = std::iter::successors(Some(id), next).take(MOST_BLOCKS).map(|id| &graph[id]);
    blocks.find_map(|block| {
        block.steps.iter().find_map(works).or(block.terminator.filter(|insn| insn.flow == Flow::Branch))
    })
}

/// Whether nothing could tell a copy from the function.
fn is_anonymous(program: &Program, id: FunctionId) -> bool {
    let function = program.function(id);
    // A program that knows an address in it may compare a fault with that, or patch the code there.
    let entry = &function.entries[0];
    let may_be_known = entry.is_address_known || (entry.keeps_address && program.knows_references());
    // A tracer would not see a marker in the copies.
    let is_watched = !function.markers.is_empty() || returns_at_once(program, function.address());
    let symbols = program.function_symbols_in(&function.fragments[0]);
    !may_be_known
        && !is_watched
        && function.entries.len() == 1
        && symbols.iter().all(|symbol| symbol.size > 0)
}

fn may_be_whole_leaf(program: &Program, id: FunctionId) -> bool {
    program.function(id).size() <= LARGEST && !program.makes_calls(id)
}

fn is_whole_leaf(program: &Program, graph: &Graph) -> bool {
    may_be_whole_leaf(program, graph.function)
        && graph.unwind.as_ref().is_none_or(|unwind| unwind.is_trivial())
        && graph.landings().count() == 1
        && graph.code.atomics.is_empty()
        && !graph.code.has_pairs()
}

impl Leaf {
    /// The input's address from which it has all instructions but marks and padding, up to its first real one.
    pub fn start(&self) -> u64 {
        let entry = &self.graph[self.blocks[0]];
        let real = entry
            .steps
            .iter()
            .filter(|step| self.graph.insn(step).is_some_and(|insn| insn.flow != Flow::Mark));
        let first = real.map(|step| self.graph.origin(step)).find(|origin| !origin.is_new());
        if self.graph.alterations.is_empty() {
            entry.range.start
        } else {
            first.unwrap_or(entry.exit_origin).address
        }
    }
}

impl<'a> Leaves<'a> {
    pub fn new(program: &'a Program, load: Load<'a>) -> Self {
        Leaves { program, load, known: program.functions.iter().map(|_| OnceLock::new()).collect() }
    }

    pub fn at(&self, address: u64, wanted: Wanted) -> Option<&Leaf> {
        let id = self.program.entry_at(address)?.function;
        self.known[id.index()].get_or_init(|| self.read(id, wanted)).as_deref()
    }

    /// Spares callers the work of lifting a function again, and of planning the same `path`.
    pub fn note(&self, graph: &Graph, entered: u64, wanted: Wanted, path: Option<&FastPath>) {
        self.known[graph.function.index()].get_or_init(|| {
            let is_leaf = path.is_some() || self.is_wanted_whole(graph, wanted);
            is_leaf.then(|| self.cut_out(graph.clone(), entered, path))?
        });
    }

    fn read(&self, id: FunctionId, wanted: Wanted) -> Option<Box<Leaf>> {
        let program = self.program;
        let may_have_path =
            wanted.fast_paths.is_some() && program.function(id).size() <= LARGEST_WITH_FAST_PATH;
        ((may_have_path || wanted.leaves && may_be_whole_leaf(program, id)) && is_anonymous(program, id))
            .then_some(())?;
        let (graph, entered) = (self.load)(id)?;
        let path = match self.is_wanted_whole(&graph, wanted) {
            true => None,
            false => Some(fast_path_for_callers(wanted.fast_paths?, &graph, entered)?),
        };
        self.cut_out(graph, entered, path.as_ref())
    }

    fn is_wanted_whole(&self, graph: &Graph, wanted: Wanted) -> bool {
        wanted.leaves && is_whole_leaf(self.program, graph) && is_anonymous(self.program, graph.function)
    }

    /// The leaf that is `path`, or else the whole function.
    fn cut_out(&self, mut graph: Graph, entered: u64, path: Option<&FastPath>) -> Option<Box<Leaf>> {
        path.inspect(|path| path.apply(self.program, &mut graph, Offer::SideEntries));
        thread_jumps::run(&mut graph);
        graph.side_entries = graph.side_entries.iter().map(|&id| graph.live(id)).collect();

        let (mut blocks, mut next, mut leaving) = (vec![graph.entries[0]], 0, 0);
        while let Some(&id) = blocks.get(next) {
            next += 1;
            self.can_copy(&graph, id).then_some(())?;
            for (to, count) in graph[id].exit.edges().filter_map(|edge| Some((edge.to.block()?, edge.count)))
            {
                match graph.side_entries.contains(&to) {
                    true => leaving = count.saturating_add(leaving),
                    false => blocks.extend(Some(to).filter(|to| !blocks.contains(to))),
                }
            }
        }
        let sizes = || blocks.iter().map(|&id| (graph[id].count, graph.size_of(&graph[id])));
        // Each side exit takes a call and a jump back.
        let size = sizes().map(|(_, size)| size).sum::<u64>() + 8 * graph.side_entries.len() as u64;
        let hot_size = sizes().filter(|&(count, _)| count > 0 || entered == 0).map(|(_, size)| size).sum();
        let run =
            sizes().map(|(count, size)| count as f64 * size as f64).sum::<f64>() / entered.max(1) as f64;
        let finishes = (1.0 - leaving as f64 / entered.max(1) as f64).max(0.0);
        (hot_size <= LARGEST_HOT_SIZE && run <= LARGEST_RUN)
            .then(|| Box::new(Leaf { graph, blocks, entered, finishes, size, hot_size }))
    }

    fn can_copy(&self, graph: &Graph, id: BlockId) -> bool {
        let (program, block) = (self.program, &graph[id]);
        let can_leave = |to| !matches!(to, Destination::Outside(callee) if returns_at_once(program, callee));
        let can_borrow = |step: &Step| {
            let bytes = graph.bytes(program, step);
            graph.insn(step).is_some_and(|insn| can_borrow(program, insn, bytes, graph.operands(step)))
        };
        let can_exit = match block.exit {
            Exit::Branch { condition, .. } => {
                !program.arch.tested(condition).overlaps(program.arch.facts().call_registers)
            }
            Exit::Leave | Exit::Goto(_) => true,
            Exit::Unreachable | Exit::Dispatch { .. } => false,
        };
        can_exit
            && !block.is_glued
            && block.exit.edges().all(|edge| can_leave(edge.to))
            && block.steps.iter().all(can_borrow)
    }
}

/// Whether an instruction does the same in its caller. The caller jumps for a return and calls for a tail call.
pub fn can_borrow(program: &Program, insn: &Insn, bytes: &[u8], operands: &[Operand]) -> bool {
    let facts = program.arch.facts();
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
    // Unoptimized, it has a frame all the same.
    let is_idle = |insn: &Insn| program.arch.frame_op(program.image.bytes_from(insn.address)).is_some();
    let next = |insn: &Insn| match insn.flow {
        Flow::Next if is_idle(insn) => Some(decode(insn.end())),
        Flow::Nop | Flow::Mark => Some(decode(insn.end())),
        Flow::Jump => Some(decode(insn.target)),
        _ => None,
    };
    std::iter::successors(Some(decode(address)), next).take(MOST_STEPS).any(|insn| insn.flow == Flow::Return)
}
