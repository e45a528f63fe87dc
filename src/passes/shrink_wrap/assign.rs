//! Gives each variable of a fast path a register. All other values stay in the registers that they have.
//!
//! A variable that is copied from or to a register gets that one if it can, so that the copy goes away.

use std::ops::{BitOr, Sub};

use super::SpareRegisters;
use super::region::{Action, Line, ReadBlock, Region, Way};
use crate::arch::{Facts, Flow, Register, Registers};
use crate::ir::{BlockId, Graph, Liveness};
use crate::program::Program;

/// Some registers, and some variables by the names that they have in the input.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Values {
    pub registers: Registers,
    pub variables: Registers,
}

/// What one line does to values.
#[derive(Clone, Copy, Default)]
struct Use {
    reads: Values,
    writes: Values,
    clobbers: Values,
    is_copy: bool,
}

/// What holds at a point.
#[derive(Clone, Copy, Default)]
pub struct Point {
    pub live: Values,
    /// The values that may have changed since the entry.
    pub changed: Values,
}

pub struct Conflicts {
    /// For each block, the points before each of its lines and before its exit.
    pub points: Vec<Vec<Point>>,
    /// The registers that the old code needs, for each block that a side exit leads to.
    needed: Vec<(BlockId, Registers)>,
    /// By variable, what it cannot share a register with.
    rivals: [Values; Register::COUNT],
    /// Each variable that is copied, and the other side of the copy.
    partners: Vec<(Register, Values)>,
    variables: Registers,
    saved: Registers,
}

/// The register of each variable.
pub struct Names<'c> {
    pub conflicts: &'c Conflicts,
    registers: [Option<Register>; Register::COUNT],
}

impl Values {
    /// What some names stand for while `saved` are saved.
    fn named(names: Registers, saved: Registers) -> Values {
        Values { registers: names - saved, variables: names & saved }
    }

    fn registers(registers: Registers) -> Values {
        Values { registers, variables: Registers::NONE }
    }

    fn variables(variables: Registers) -> Values {
        Values { registers: Registers::NONE, variables }
    }
}

impl BitOr for Values {
    type Output = Values;
    fn bitor(self, other: Values) -> Values {
        Values { registers: self.registers | other.registers, variables: self.variables | other.variables }
    }
}

impl Sub for Values {
    type Output = Values;
    fn sub(self, other: Values) -> Values {
        Values { registers: self.registers - other.registers, variables: self.variables - other.variables }
    }
}

/// The facts about a region that do not change while its values are followed.
struct Tracker<'t> {
    facts: &'t Facts,
    sets_frame_pointer: bool,
}

impl Tracker<'_> {
    /// A save gives a variable its first value, which is no change.
    fn changes(&self, line: &Line) -> Values {
        match line.action {
            Action::Save(_) | Action::Restore(_) => Values::default(),
            Action::Release(register) => Values::registers(register.into()),
            _ => {
                self.use_of(line, Point { live: Values::variables(Registers::ALL), ..Point::default() })
                    .clobbers
            }
        }
    }

    /// Only `live` is that after the line.
    fn use_of(&self, line: &Line, Point { live, changed }: Point) -> Use {
        let named = |names| Values::named(names, line.before.saved);
        let copy = |to: Values, from| Use { reads: from, writes: to, clobbers: to, is_copy: true };
        let write = |to| Use { writes: to, clobbers: to, ..Use::default() };
        match line.action {
            Action::Save(names) => copy(Values::variables(names & live.variables), Values::registers(names)),
            Action::Restore(names) => write(Values::registers(names)),
            Action::Release(name) if changed.variables.contains(name) => {
                copy(Values::registers(name.into()), Values::variables(name.into()))
            }
            Action::Copy { to, .. } if (line.before.saved - live.variables).contains(to) => Use::default(),
            Action::Copy { to, from } => copy(named(to.into()), named(from.into())),
            Action::SetFramePointer if self.sets_frame_pointer => {
                write(named(self.facts.frame_pointer().into()))
            }
            Action::Compute { reads, writes, clobbers, .. } => {
                Use { reads: named(reads), writes: named(writes), clobbers: named(clobbers), is_copy: false }
            }
            Action::Reshape | Action::Release(_) | Action::SetFramePointer => Use::default(),
        }
    }

    fn find_changes(&self, region: &Region, points: &mut [Vec<Point>]) {
        let mut pending: Vec<usize> = (0..points.len()).rev().collect();
        while let Some(index) = pending.pop() {
            let mut changed = points[index][0].changed;
            for (line, after) in region.blocks[index].lines.iter().zip(&mut points[index][1..]) {
                changed = changed | self.changes(line);
                after.changed = changed;
            }
            for to in region.blocks[index].successors() {
                let known = &mut points[to][0].changed;
                pending.extend((*known | changed != *known).then_some(to));
                *known = *known | changed;
            }
        }
    }
}

impl Conflicts {
    pub fn find(
        program: &Program,
        graph: &Graph,
        region: &Region,
        spare: &SpareRegisters,
    ) -> Option<Conflicts> {
        let facts = program.arch.facts();
        let tracker = Tracker { facts, sets_frame_pointer: region.reads_frame_pointer(facts) };
        let mut points: Vec<_> =
            region.blocks.iter().map(|block| vec![Point::default(); block.lines.len() + 1]).collect();
        tracker.find_changes(region, &mut points);
        let saves_first_value = |(line, point): (&Line, &Point)| !matches!(line.action, Action::Save(names) if names.overlaps(point.changed.registers));
        let mut lines =
            region.blocks.iter().zip(&points).flat_map(|(block, points)| block.lines.iter().zip(points));
        lines.all(saves_first_value).then_some(())?;

        let changed = points.iter().flatten().fold(Values::default(), |all, point| all | point.changed);
        // Only a value that came from the caller is ever given up, and never one that the code has computed.
        let (mut never_read, mut not_returned) = Default::default();
        if !changed.variables.is_empty() {
            (never_read, not_returned) =
                spare.of(program.function(graph.function).address(), changed.registers);
        }
        let mut conflicts = Conflicts {
            points,
            needed: Vec::new(),
            rivals: Default::default(),
            partners: Vec::new(),
            variables: Registers::NONE,
            saved: region.slots.registers(),
        };
        for block in &region.blocks {
            for way in &block.ways {
                if let Way::SideExit(to) = *way
                    && conflicts.needed.iter().all(|known| known.0 != to)
                {
                    let dead = dead_in_old_code(program, graph, to, changed.variables, never_read);
                    conflicts.needed.push((to, Registers::ALL - dead));
                }
            }
        }
        let at_leaving = |block: &ReadBlock| match graph.insns(&graph[block.id]).next_back() {
            Some(last) if last.flow == Flow::Return => Registers::ALL - not_returned,
            _ => Registers::ALL - never_read,
        };
        while conflicts.sweep(region, &tracker, at_leaving) {}
        Some(conflicts)
    }

    /// Goes backwards through all blocks. Returns whether more has come alive.
    fn sweep(
        &mut self,
        region: &Region,
        tracker: &Tracker,
        at_leaving: impl Fn(&ReadBlock) -> Registers,
    ) -> bool {
        let mut has_grown = false;
        self.partners.clear();
        for (index, block) in region.blocks.iter().enumerate().rev() {
            let (known, end) = (self.points[index][0].live, self.points[index][block.lines.len()]);
            let leaving = if block.leaves() { at_leaving(block) } else { Registers::NONE };
            let mut live = Values::named(block.tested, block.end.saved) | Values::registers(leaving);
            for way in &block.ways {
                live = match *way {
                    Way::Within(to) => live | self.points[to][0].live,
                    Way::SideExit(to) => live | self.handed_over(tracker.facts, block, end.changed, to),
                    Way::TailCall(_) => live,
                };
            }
            for (position, line) in block.lines.iter().enumerate().rev() {
                self.points[index][position + 1].live = live;
                let used = tracker.use_of(line, Point { live, ..self.points[index][position] });
                self.note(used, live);
                live = (live - used.writes) | used.reads;
            }
            self.points[index][0].live = live;
            has_grown |= live != known;
        }
        has_grown
    }

    fn note(&mut self, used: Use, live: Values) {
        let rivals = (live - if used.is_copy { used.reads } else { Values::default() }) | used.clobbers;
        for variable in used.clobbers.variables.iter() {
            // The other half of a pair is saved no sooner than this one is copied.
            let halves = used.reads.registers - variable.into();
            let is_pair = used.is_copy && used.reads.registers.iter().count() > 1;
            self.add_rivals(variable, if is_pair { rivals | Values::registers(halves) } else { rivals });
            self.partners.extend(used.is_copy.then_some((variable, used.reads)));
        }
        rivals.variables.iter().for_each(|variable| self.add_rivals(variable, used.clobbers));
        self.partners
            .extend(used.reads.variables.first().filter(|_| used.is_copy).map(|from| (from, used.clobbers)));
        self.variables |= used.clobbers.variables | used.reads.variables;
    }

    fn add_rivals(&mut self, variable: Register, rivals: Values) {
        let known = &mut self.rivals[usize::from(variable.0)];
        *known = (*known | rivals) - Values::variables(variable.into());
    }

    /// All that the old code needs at the start of a block.
    pub fn needed_at(&self, id: BlockId) -> Registers {
        self.needed.iter().find(|known| known.0 == id).expect("a side exit leads there").1
    }

    /// What a side exit reads. It gets a variable that has not changed from its slot, and the frame pointer from the
    /// stack pointer.
    pub fn handed_over(&self, facts: &Facts, from: &ReadBlock, changed: Values, to: BlockId) -> Values {
        let pointer = from.end.pointer.map_or(Registers::NONE, |_| facts.frame_pointer().into());
        let named = Values::named(self.needed_at(to), from.end.saved);
        Values { variables: (named.variables & changed.variables) - pointer, ..named }
    }

    /// `kept` are the saved registers that may hold variables.
    pub fn assign(&self, facts: &Facts, kept: Registers) -> Option<Names<'_>> {
        let volatile = facts.general_scratch - facts.linkage_scratch - self.saved;
        let mut names = Names { conflicts: self, registers: Default::default() };
        let free = |names: &Names, variable: Register| {
            (volatile | kept) - names.registers_of(self.rivals[usize::from(variable.0)])
        };
        let own =
            (self.variables & kept).iter().map(|variable| (variable, Values::registers(variable.into())));
        for (variable, partner) in self.partners.iter().rev().copied().chain(own) {
            let shared = (free(&names, variable) & names.registers_of(partner)).first();
            let name = &mut names.registers[usize::from(variable.0)];
            *name = name.or(shared);
        }
        for variable in self.variables.iter() {
            let free = free(&names, variable);
            let name = &mut names.registers[usize::from(variable.0)];
            *name = Some(name.or(free.first())?);
        }
        Some(names)
    }
}

impl Names<'_> {
    /// The register for a name of the input, while `saved` are saved.
    pub fn of(&self, name: Register, saved: Registers) -> Register {
        self.registers[usize::from(name.0)].filter(|_| saved.contains(name)).unwrap_or(name)
    }

    pub fn registers_of(&self, values: Values) -> Registers {
        values.registers
            | values.variables.iter().filter_map(|name| self.registers[usize::from(name.0)]).collect()
    }
}

fn dead_in_old_code(
    program: &Program,
    graph: &Graph,
    id: BlockId,
    variables: Registers,
    never_read: Registers,
) -> Registers {
    if variables.is_empty() {
        return never_read;
    }
    // The search does not see that a fault may lead to a landing pad, which reads preserved registers.
    let preserved = if graph.pads.is_empty() { variables } else { Registers::NONE };
    let candidates = (program.arch.facts().general_scratch | preserved) - never_read;
    Liveness::before_step(program, graph, id, 0, candidates).dead | never_read
}
