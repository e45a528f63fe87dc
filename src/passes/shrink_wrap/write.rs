//! Writes the code of a fast path and of its side exits, as plain values that can still be thrown away.

use super::assign::{Names, Point, Values};
use super::flow::Runs;
use super::frame::{Builder, Economy, Frame};
use super::region::{Action, Line, ReadBlock, Region, Way};
use crate::arch::{Arch, Bytes, Condition, Facts, FrameOp, Register, Registers, Slots, bytes};
use crate::ir::{BlockId, Displaced, Exit, FrameState, Graph, Origin, Step};
use crate::program::Program;
use crate::unwind::NewFrame;

/// Code that seldom runs takes no room in the cache, only in the file.
const WEIGHT_OF_COLD_BYTES: f64 = 0.25;

pub enum Text {
    Same(Step),
    Renamed(Step, Bytes),
    New(Origin, Bytes),
}

/// The state that the input had at an instruction's origin, and what is different now.
#[derive(Clone)]
pub struct State {
    pub old: FrameState,
    pub frame: NewFrame,
    pub displaced: Displaced,
}

pub struct NewBlock {
    /// The block that it is a copy of, or that it leads to if it is a side exit.
    pub old: BlockId,
    pub code: Vec<(Text, State)>,
    pub end: State,
    pub runs: f64,
}

pub struct Copied {
    pub block: NewBlock,
    pub condition: Option<Condition>,
    /// Where each edge leads, unless it is a tail call, and how often it is taken.
    pub ways: Vec<(Option<Onward>, f64)>,
}

#[derive(Clone, Copy)]
pub enum Onward {
    Copy(usize),
    SideExit(usize),
}

pub struct FastPath {
    /// The entry comes first.
    pub copies: Vec<Copied>,
    pub side_exits: Vec<NewBlock>,
    pub has_no_frame: bool,
    /// Compilers shrink-wrap too. Then the blocks are copied as they are.
    pub changes_frame: bool,
    pub saved_instructions: f64,
    pub added_bytes: f64,
}

struct Writer<'w> {
    program: &'w Program<'w>,
    arch: &'w dyn Arch,
    facts: &'w Facts,
    graph: &'w Graph,
    region: &'w Region,
    economy: Economy,
    names: &'w Names<'w>,
    sets_frame_pointer: bool,
}

impl Text {
    fn new_bytes(&self) -> Option<&Bytes> {
        match self {
            Text::Same(_) => None,
            Text::Renamed(_, bytes) | Text::New(_, bytes) => Some(bytes),
        }
    }
}

impl NewBlock {
    pub fn size(&self, graph: &Graph) -> u64 {
        let size = |(text, _): &(Text, State)| match text {
            Text::Same(step) => graph.insn(step).map_or(0, |insn| insn.len.into()),
            Text::Renamed(_, bytes) | Text::New(_, bytes) => bytes.len() as u64,
        };
        self.code.iter().map(size).sum::<u64>() + graph[self.old].terminator.map_or(0, |insn| insn.len.into())
    }

    fn does_the_same(&self, other: &NewBlock) -> bool {
        let [one, another] = [self, other].map(|block| block.code.iter().map(|(text, _)| text.new_bytes()));
        self.old == other.old && one.eq(another)
    }
}

impl FastPath {
    pub(super) fn write(
        program: &Program,
        graph: &Graph,
        region: &Region,
        runs: &Runs,
        economy: Economy,
        names: &Names,
    ) -> Option<FastPath> {
        let (arch, facts) = (program.arch, program.arch.facts());
        let sets_frame_pointer = region.reads_frame_pointer(facts);
        let writer = Writer { program, arch, facts, graph, region, economy, names, sets_frame_pointer };
        let (mut copies, mut side_exits) = (Vec::new(), Vec::<NewBlock>::new());
        for ((block, points), (runs, taken)) in region.blocks.iter().zip(&names.conflicts.points).zip(&runs.0)
        {
            let mut ways = Vec::new();
            for (way, &taken) in block.ways.iter().zip(taken) {
                let onward = match *way {
                    Way::Within(index) => Some(Onward::Copy(index)),
                    Way::TailCall(_) => None,
                    Way::SideExit(to) => {
                        let exit = writer.side_exit(block, points[block.lines.len()], to)?;
                        let index = side_exits.iter().position(|known| known.does_the_same(&exit));
                        side_exits.extend(index.is_none().then_some(exit));
                        let index = index.unwrap_or(side_exits.len() - 1);
                        side_exits[index].runs += taken;
                        Some(Onward::SideExit(index))
                    }
                };
                ways.push((onward, taken));
            }
            let condition = match graph[block.id].exit {
                Exit::Branch { condition, .. } => {
                    Some(arch.rename_condition(condition, &|name| names.of(name, block.end.saved)))
                }
                _ => None,
            };
            copies.push(Copied {
                block: NewBlock { runs: *runs, ..writer.copy(block, points)? },
                condition,
                ways,
            });
        }
        let changes_frame = region.lines().any(|line| line.before != Frame::default())
            || region.blocks.iter().any(|block| block.end != Frame::default());
        let (saved_instructions, added_bytes) = account(graph, &copies, &side_exits);
        let has_no_frame = economy.has_no_frame();
        Some(FastPath { copies, side_exits, has_no_frame, changes_frame, saved_instructions, added_bytes })
    }
}

/// The instructions that no longer run, and the bytes that compete for the cache with the old ones.
fn account(graph: &Graph, copies: &[Copied], side_exits: &[NewBlock]) -> (f64, f64) {
    let (mut instructions, mut bytes) = (0.0, 0.0);
    for Copied { block, .. } in copies {
        let old = &graph[block.old];
        instructions += block.runs * (old.steps.len() as f64 - block.code.len() as f64);
        let takes_all_runs = block.runs >= 0.999 * old.count as f64;
        bytes += block.size(graph) as f64 - if takes_all_runs { graph.size_of(old) as f64 } else { 0.0 };
    }
    for exit in side_exits.iter().filter(|exit| !exit.code.is_empty()) {
        // One in two ends in a jump.
        instructions -= exit.runs * (exit.code.len() as f64 + 0.5);
        bytes += exit.size(graph) as f64 * if exit.runs >= 1.0 { 1.0 } else { WEIGHT_OF_COLD_BYTES };
    }
    (instructions, bytes)
}

impl Writer<'_> {
    fn shrunk(&self, old: &Frame) -> Frame {
        self.economy.shrink(self.facts, &self.region.slots, old)
    }

    fn builder(&self, old: &Frame) -> Builder<'_> {
        Builder { arch: self.arch, slots: &self.region.slots, frame: self.shrunk(old), code: Vec::new() }
    }

    fn copy(&self, block: &ReadBlock, points: &[Point]) -> Option<NewBlock> {
        let (mut builder, mut code) = (self.builder(&block.start), Vec::new());
        let old = &self.graph[block.id];
        for (index, (line, around)) in block.lines.iter().zip(points.windows(2)).enumerate() {
            let place = (self.graph.origin(&line.step), line.step.frame, &line.before, around[0]);
            // An indirect call must land on a mark, which a signature would have been.
            let mark = self.arch.landing_mark(self.graph.bytes(self.program, &line.step));
            if code.is_empty()
                && matches!(line.action, Action::Reshape)
                && !mark.is_empty()
                && self.is_entry(block)
            {
                builder.code.extend(self.economy.has_no_frame().then(|| (bytes(mark), builder.frame)));
                builder.reach(&self.shrunk(&Frame { is_signed: true, ..Frame::default() }))?;
            }
            for (text, touched) in self.texts(line, around[0].changed, around[1].live)? {
                // A compiler may take the address of a local before it makes room for it.
                let may_reach_below = self.economy.is_whole_size
                    && builder.frame.depth < line.before.depth
                    && (!self.is_entry(block) || block.lines[..index].iter().any(Line::uses_stack));
                // Otherwise the frame follows late, so that one step of the stack pointer stands for several.
                if may_reach_below || touched.overlaps(self.economy.kept | self.facts.stack_pointer().into())
                {
                    builder.reach(&self.shrunk(&line.before))?;
                }
                self.take_new_code(&mut builder, place, &mut code);
                code.push((text, self.state(place, &builder.frame)));
            }
            self.take_new_code(&mut builder, place, &mut code);
        }
        let place = (old.exit_origin, old.exit_frame, &block.end, points[block.lines.len()]);
        builder.reach(&self.shrunk(&block.end))?;
        self.take_new_code(&mut builder, place, &mut code);
        Some(NewBlock { old: block.id, code, end: self.state(place, &builder.frame), runs: 0.0 })
    }

    fn is_entry(&self, block: &ReadBlock) -> bool {
        block.id == self.graph.entries[0]
    }

    /// What becomes of a line, each with the registers that it touches.
    fn texts(&self, line: &Line, changed: Values, live: Values) -> Option<Vec<(Text, Registers)>> {
        let (saved, origin) = (line.before.saved, self.graph.origin(&line.step));
        let rename = |name| self.names.of(name, saved);
        let copy = |to: Register, from: Register| {
            let text =
                self.arch.encode_frame_op(FrameOp::Copy { to, from }).map(|code| Text::New(origin, code));
            text.filter(|_| to != from).map(|text| (text, Registers::from(to) | from.into()))
        };
        let renamed = |names: Registers| {
            let old = self.graph.bytes(self.program, &line.step);
            let text = match names.iter().all(|name| rename(name) == name) {
                true => Text::Same(line.step),
                false => Text::Renamed(line.step, self.arch.rename(old, &rename)?),
            };
            Some(vec![(text, names.iter().map(rename).collect())])
        };
        let stack_pointer = Registers::from(self.facts.stack_pointer());
        Some(match line.action {
            Action::Save(names) => (names & live.variables)
                .iter()
                .filter_map(|name| copy(self.names.of(name, names), name))
                .collect(),
            Action::Release(name) if changed.variables.contains(name) => {
                copy(name, rename(name)).into_iter().collect()
            }
            Action::Copy { to, from }
                if (saved - live.variables).contains(to) || rename(to) == rename(from) =>
            {
                Vec::new()
            }
            Action::Copy { to, from } => renamed(Registers::from(to) | from.into())?,
            Action::SetFramePointer if self.sets_frame_pointer => {
                renamed(stack_pointer | self.facts.frame_pointer().into())?
            }
            Action::Compute { reads, clobbers, uses_stack, .. } => {
                let leaves = self.graph.insn(&line.step).is_some_and(|insn| !insn.continues());
                renamed(
                    reads | clobbers | if uses_stack || leaves { stack_pointer } else { Registers::NONE },
                )?
            }
            Action::Reshape | Action::Restore(_) | Action::Release(_) | Action::SetFramePointer => Vec::new(),
        })
    }

    fn side_exit(&self, from: &ReadBlock, end: Point, to: BlockId) -> Option<NewBlock> {
        let (conflicts, frame, mut builder) = (self.names.conflicts, &from.end, self.builder(&from.end));
        // The slot of a register that is already restored stays empty, so an unwinder must not look there.
        let rules = self
            .graph
            .unwind
            .as_ref()
            .map(|unwind| unwind.rows.state(self.graph.before(&self.graph[to]).1.rules));
        let is_missed = |name: Register| {
            self.region.slots.of(name) <= frame.depth
                && rules.is_some_and(|rules| rules.has_saved(self.facts.dwarf_number(name)))
        };
        (!(self.region.slots.registers() - frame.saved).iter().any(is_missed)).then_some(())?;
        builder.reach(frame)?;
        let handed_over = conflicts.handed_over(self.facts, from, end.changed, to).variables;
        let mut moves: Vec<_> =
            handed_over.iter().map(|name| (name, self.names.of(name, frame.saved))).collect();
        moves.retain(|(to, from)| to != from);
        while !moves.is_empty() {
            let (to, from) =
                moves.remove(moves.iter().position(|(to, _)| moves.iter().all(|other| other.1 != *to))?);
            builder.emit(FrameOp::Copy { to, from })?;
        }
        let borrowed =
            self.names.registers_of(Values { registers: Registers::NONE, variables: Registers::ALL });
        for name in (borrowed & frame.saved & conflicts.needed_at(to)).iter() {
            let slots = Slots::one(name, frame.depth - self.region.slots.of(name));
            if !end.changed.variables.contains(name) {
                builder.emit(FrameOp::Load { slots, step: 0 })?;
            }
        }
        if let Some(depth) = frame.pointer {
            builder.emit(FrameOp::Point { to: self.facts.frame_pointer(), offset: frame.depth - depth })?;
        }

        let (old, mut code) = (&self.graph[from.id], Vec::new());
        let place = (old.exit_origin, old.exit_frame, frame, Point { live: Values::default(), ..end });
        self.take_new_code(&mut builder, place, &mut code);
        Some(NewBlock { old: to, code, end: self.state(place, &builder.frame), runs: 0.0 })
    }

    fn take_new_code(&self, builder: &mut Builder, place: Place, code: &mut Vec<(Text, State)>) {
        code.extend(
            builder
                .code
                .drain(..)
                .map(|(bytes, frame)| (Text::New(place.0, bytes), self.state(place, &frame))),
        );
    }

    fn state(&self, (_, old, old_frame, Point { live, changed }): Place, frame: &Frame) -> State {
        let (facts, saved) = (self.facts, old_frame.saved);
        let mut displaced = Displaced::default();
        let mut add = |name, place: Option<Register>| {
            if place != Some(name) {
                displaced.0.push((facts.dwarf_number(name), place.map(|place| facts.dwarf_number(place))));
            }
        };
        let pointer = old_frame.pointer.map_or(Registers::NONE, |_| facts.frame_pointer().into());
        let moved = (changed.variables | pointer) & saved;
        moved
            .iter()
            .for_each(|name| add(name, live.variables.contains(name).then(|| self.names.of(name, saved))));
        // A register that is still needed has its own value, even if a variable shares it.
        let taken = self.names.registers_of(Values { registers: Registers::NONE, ..changed })
            - live.registers
            - moved;
        let stack_pointer = Some(facts.stack_pointer()).filter(|_| frame.depth != old_frame.depth);
        taken.iter().chain(stack_pointer).for_each(|name| add(name, None));
        State { old, frame: self.region.slots.describe(facts, frame), displaced }
    }
}

/// A point of the old code: its origin, its unwind state, its frame and its values.
type Place<'p> = (Origin, FrameState, &'p Frame, Point);
