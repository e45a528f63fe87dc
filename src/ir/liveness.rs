//! Finds registers that new code may clobber, by reading ahead.
//!
//! The search reads the graph, since passes change what the input's bytes say, and goes on in the input where
//! control leaves the function. It follows calls and tail calls and stops at returns, so it needs no calling
//! convention: a register is dead only if every path overwrites it before reading it.

use arrayvec::ArrayVec;

use super::{BlockId, Destination, Exit, Graph};
use crate::arch::{Effects, Flow, Register, Registers};
use crate::program::Program;

/// How many instructions one search reads.
const BUDGET: usize = 192;

#[derive(Clone, Copy, Debug)]
pub struct Liveness {
    pub dead: Registers,
    /// Not seen to be read, though some path ended before it was overwritten.
    pub unread: Registers,
}

/// Where a path starts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Point {
    Input(u64),
    /// Before the step with this index.
    Step(BlockId, usize),
}

/// Where a path goes on. `None` if it cannot be followed.
type Onward = Option<[Option<Point>; 2]>;

struct Search<'s> {
    program: &'s Program<'s>,
    graph: Option<&'s Graph>,
    found: Liveness,
    /// Whether one dead register is enough. Most code soon overwrites one.
    takes_any: bool,
    /// The registers that still hold their first value on the current path.
    open: Registers,
    has_forked: bool,
    budget: usize,
}

impl Liveness {
    /// What becomes of `candidates` from the input's instruction at `address` on.
    pub fn at(program: &Program, address: u64, candidates: Registers) -> Liveness {
        Search::run(program, None, Point::Input(address), candidates, false)
    }

    /// Likewise from a step of a block on.
    pub fn before_step(
        program: &Program,
        graph: &Graph,
        id: BlockId,
        step: usize,
        candidates: Registers,
    ) -> Liveness {
        Search::run(program, Some(graph), Point::Step(id, step), candidates, false)
    }

    /// A register that a long jump to a block can go through.
    pub fn scratch_for_block(program: &Program, graph: &Graph, id: BlockId) -> Option<Register> {
        let (facts, (_, frame)) = (program.arch.facts(), graph.before(&graph[id]));
        let state = graph.unwind.as_ref().map(|unwind| unwind.rows.state(frame.rules));
        let is_saved = |register: &Register| {
            state.is_some_and(|state| state.has_saved(gimli::Register(register.0.into())))
        };
        let saved = facts.jump_scratch_once_saved.iter().filter(is_saved).collect();
        Search::run(program, Some(graph), Point::Step(id, 0), facts.jump_scratch | saved, true).dead.first()
    }

    /// Likewise for a jump to a function, which may also go through a register that the ABI sets aside.
    pub fn scratch_for_function(program: &Program, address: u64) -> Option<Register> {
        let facts = program.arch.facts();
        let found = Search::run(program, None, Point::Input(address), facts.jump_scratch, true);
        found.dead.first().or((found.unread & program.spare_linkage(address)).first())
    }
}

impl<'s> Search<'s> {
    fn run(
        program: &'s Program,
        graph: Option<&'s Graph>,
        start: Point,
        candidates: Registers,
        takes_any: bool,
    ) -> Liveness {
        let found = Liveness { dead: candidates, unread: candidates };
        let mut search =
            Search { program, graph, found, takes_any, open: candidates, has_forked: false, budget: BUDGET };
        let mut paths = ArrayVec::<(Point, Registers), 32>::from_iter([(start, candidates)]);
        let mut next = 0;
        while let Some(&(start, open)) = paths.get(next) {
            next += 1;
            search.open = open;
            let onward = match start {
                Point::Input(address) => search.read_input(address),
                Point::Step(id, first) => search.read_block(id, first),
            };
            let open = search.open;
            let mut follow = |point: Point| {
                let is_covered =
                    paths.iter().any(|&(start, known)| start == point && (open - known).is_empty());
                is_covered || paths.try_push((point, open)).is_ok()
            };
            if !onward.is_some_and(|points| points.into_iter().flatten().all(&mut follow)) {
                search.found.dead = search.found.dead - open;
            }
            search.has_forked = true;
        }
        Liveness { dead: search.found.dead & search.found.unread, ..search.found }
    }

    fn read_input(&mut self, mut address: u64) -> Onward {
        let mut bytes = self.program.image.bytes_from(address);
        while !bytes.is_empty() {
            let (insn, effects) = self.program.arch.describe(bytes, address);
            self.apply(&effects)?;
            match insn.flow {
                Flow::Next | Flow::Nop | Flow::Mark => {}
                Flow::Jump | Flow::Call => return Some([Some(Point::Input(insn.target)), None]),
                Flow::Branch => return Some([insn.end(), insn.target].map(|to| Some(Point::Input(to)))),
                Flow::Trap | Flow::IndirectCall | Flow::IndirectJump | Flow::Return => return None,
            }
            (address, bytes) = (insn.end(), bytes.get(insn.len.into()..).unwrap_or_default());
        }
        None
    }

    /// Inserted code is passed over: it reads nothing that the program's next instruction does not.
    fn read_block(&mut self, id: BlockId, first: usize) -> Onward {
        let graph = self.graph?;
        let block = &graph[id];
        for (step, insn) in block.steps[first..].iter().filter_map(|step| Some((step, graph.insn(step)?))) {
            match insn.flow {
                // A call may come out in another form than it had, and so does not count as writing anything.
                Flow::Call => return Some([Some(Point::Input(graph.call_in(step)?.0.target)), None]),
                _ => {
                    self.apply(&self.program.arch.describe(graph.bytes(self.program, step), insn.address).1)?
                }
            }
            matches!(insn.flow, Flow::Next | Flow::Nop | Flow::Mark).then_some(())?;
        }
        let point = |to| match to {
            Destination::Block(id) => Some(Point::Step(id, 0)),
            Destination::Outside(address) => Some(Point::Input(address)),
        };
        match block.exit {
            Exit::Goto(edge) => Some([point(edge.to), None]),
            Exit::Branch { condition, taken, next } => {
                self.apply(&Effects { reads: self.program.arch.tested(condition), ..Effects::default() })?;
                Some([point(next.to), point(taken.to)])
            }
            Exit::Leave | Exit::Unreachable | Exit::Dispatch { .. } => None,
        }
    }

    /// `None` if the path ends here.
    fn apply(&mut self, effects: &Effects) -> Option<()> {
        self.open = self.open & self.found.unread;
        self.budget = self.budget.checked_sub(1).filter(|_| !self.open.is_empty())?;
        self.found.unread = self.found.unread - (self.open & effects.reads);
        let overwritten = self.open & self.found.unread & effects.writes;
        self.open = self.open - effects.writes;
        // Until the first path forks, what holds on it holds on all.
        (!self.takes_any || self.has_forked || overwritten.is_empty()).then_some(())
    }
}
