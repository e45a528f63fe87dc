//! One body's spans as a tree: the function's own code, and below it the copy of each callee that was inlined.
//!
//! Each level is searched by the input addresses of its own function. To a level, the code of a call that was
//! inlined lies in the last byte of that call, because that is where a debugger looks a caller up.

use std::ops::Range;

use foldhash::HashMap;

use crate::arch::{Flow, Insn, Transfer};
use crate::base::sorted;
use crate::ir::{InlineId, InlinedCall, Origin};
use crate::layout::{Body, Content, Item, Part, Target};
use crate::program::{FunctionId, Program};

/// Output code that stands for a range of the input.
#[derive(Clone, Debug)]
pub struct Piece {
    pub old: Range<u64>,
    pub new: Range<u64>,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Code of a function that stays where it is.
    Unmoved,
    /// The old code of a moved function, which can still run.
    Kept,
    /// The input's instructions in their new place. Only the first can have changed its size.
    Moved,
    /// A second copy of one instruction.
    Duplicate,
    /// The call that an inlined callee's tail call has become.
    TailCall,
    /// New code in a body. `old` is the one address whose state it has.
    Inserted,
    /// Code of an inlined callee. `old` is the last byte of the call.
    Inlined,
    /// New code at an old entry.
    Stub,
}

/// One level of the tree. Each list is in the order of input addresses.
#[derive(Default)]
pub(super) struct Pieces {
    moved: Vec<Piece>,
    /// Single instructions, any of which may occur several times.
    repeated: Vec<Piece>,
    /// Those that stand for one byte.
    added: Vec<Piece>,
    /// Branches that go straight to a callee, each under the jump that made that tail call.
    shortcuts: Vec<Piece>,
    inlined: Vec<InlinedCopy>,
}

/// The code that has taken the place of a call.
pub struct InlinedCopy {
    /// The input's call, or tail call.
    pub call: Range<u64>,
    pub callee: FunctionId,
    /// Where it starts to run.
    pub entry: u64,
    pieces: Pieces,
}

impl Piece {
    /// An address inside an instruction counts from its end, because unwinders look up a call's last byte.
    pub fn at(&self, address: u64) -> u64 {
        match address <= self.old.start {
            true => self.new.start,
            false => self.new.end.saturating_sub(self.old.end.saturating_sub(address)).max(self.new.start),
        }
    }

    pub(super) fn in_place(range: Range<u64>, role: Role) -> Piece {
        Piece { old: range.clone(), new: range, role }
    }

    fn clip(&self, range: &Range<u64>) -> Piece {
        let old = self.old.start.max(range.start)..self.old.end.min(range.end);
        Piece { new: self.at(old.start)..self.at(old.end), old, role: self.role }
    }
}

impl InlinedCopy {
    /// Visits the part of this copy that stands for a range of the callee.
    pub fn for_each_piece(&self, range: &Range<u64>, visit: impl FnMut(Piece)) {
        self.pieces.within(range).for_each(visit);
    }

    /// The copies that have taken the place of the callee's tail calls.
    pub fn inlined(&self) -> &[InlinedCopy] {
        &self.pieces.inlined
    }

    /// Where the call returns to that a tail call has become. The input's jump has the byte at `address`.
    pub fn return_address(&self, address: u64) -> Option<u64> {
        let mut pieces = overlapping(&self.pieces.repeated, &(address..address + 1));
        pieces.find(|piece| piece.role == Role::TailCall).map(|piece| piece.new.end)
    }

    /// The address by which the caller's tables know it.
    pub fn site(&self) -> u64 {
        self.call.end - 1
    }
}

/// Sorts the spans of a body into levels.
struct Builder<'b> {
    program: &'b Program<'b>,
    body: &'b Body,
    /// The first is the function's own. Each other one has its call, and the index of an earlier level that it lies in.
    levels: Vec<(Pieces, Option<(InlinedCall, usize)>)>,
    principal: HashMap<InlineId, usize>,
    /// The levels that the current run of duplicates has started.
    entered: HashMap<InlineId, usize>,
}

impl Builder<'_> {
    fn add_level(&mut self, call: InlinedCall, parent: usize) -> usize {
        self.levels.push((Pieces::default(), Some((call, parent))));
        self.levels.len() - 1
    }

    fn principal(&mut self, id: Option<InlineId>) -> usize {
        let Some(id) = id else { return 0 };
        if !self.principal.contains_key(&id) {
            let inlined = *self.body.inlined.get(id);
            let parent = self.principal(inlined.call.inlined);
            let level = self.add_level(inlined, parent);
            self.principal.insert(id, level);
        }
        self.principal[&id]
    }

    fn level(&mut self, id: Option<InlineId>) -> usize {
        id.and_then(|id| self.entered.get(&id).copied()).unwrap_or_else(|| self.principal(id))
    }

    /// A duplicate of a callee's first instruction starts a copy of its own. A copy has one entry, and a
    /// breakpoint on the callee must be at all of them.
    fn enter(&mut self, duplicate: Origin) {
        let Some(id) = duplicate.inlined else { return };
        let (inlined, address) = (*self.body.inlined.get(id), duplicate.address);
        if idle_path(self.program, inlined.start).any(|insn| insn.address == address) {
            self.enter(inlined.call);
            let parent = self.level(inlined.call.inlined);
            let level = self.add_level(inlined, parent);
            self.entered.insert(id, level);
        }
    }

    fn add_part(&mut self, part: &Part) {
        let calls = part.items.iter().filter(|item| item.origin.inlined.is_some() && is_call(item));
        let tail_calls: Vec<u64> = calls.map(|item| part.address_of(item)).collect();
        for span in part.spans() {
            let (old, role) = match span.origin.range() {
                old if old.is_empty() => (old.start..old.start + 1, Role::Inserted),
                old if tail_calls.binary_search(&span.new.start).is_ok() => (old, Role::TailCall),
                old => (old, if span.is_duplicate { Role::Duplicate } else { Role::Moved }),
            };
            match role {
                Role::Duplicate => self.enter(span.origin),
                Role::Inserted => {}
                _ => self.entered.clear(),
            }
            let mut level = self.level(span.origin.inlined);
            self.levels[level].0.add(old, span.new.clone(), role);
            while let Some((inlined, parent)) = self.levels[level].1 {
                let end = inlined.call.range().end;
                self.levels[parent].0.add(end - 1..end, span.new.clone(), Role::Inlined);
                level = parent;
            }
        }
        for item in &part.items {
            let new = part.address_of(item)..part.address_of(item) + u64::from(item.size);
            let shortcut = skipped_jump(self.program, item).map(|old| Piece { old, new, role: Role::Moved });
            self.levels[0].0.shortcuts.extend(shortcut);
        }
    }

    /// Hangs each level into its parent, from the last on.
    fn finish(mut self) -> Pieces {
        loop {
            let (mut pieces, call) = self.levels.pop().expect("the first level ends the loop");
            pieces.sort();
            let Some((InlinedCall { call, callee, start }, parent)) = call else { return pieces };
            let lowest = || pieces.within(&(0..u64::MAX)).map(|piece| piece.new.start).min();
            let entry = pieces.arrival(self.program, start).or_else(lowest);
            let copy = entry.map(|entry| InlinedCopy { call: call.range(), callee, entry, pieces });
            self.levels[parent].0.inlined.extend(copy);
        }
    }
}

impl Pieces {
    pub fn new(program: &Program, body: &Body) -> Pieces {
        let (mut own, (principal, entered)) = (Pieces::default(), Default::default());
        // A jump that is written over code that stays is described as that code.
        for stub in body.stubs.iter().filter(|_| body.vacates()) {
            own.add(stub.address..stub.address + 1, stub.range(), Role::Stub);
        }
        let mut builder = Builder { program, body, levels: vec![(own, None)], principal, entered };
        builder.add_part(&body.hot);
        builder.add_part(&body.cold);
        builder.finish()
    }

    /// Pieces come in the order of the output.
    fn add(&mut self, old: Range<u64>, new: Range<u64>, role: Role) {
        let list = match role {
            Role::Moved => &mut self.moved,
            Role::Duplicate | Role::TailCall => &mut self.repeated,
            _ => &mut self.added,
        };
        let extends = |last: &&mut Piece| match role {
            Role::Moved => last.old.end == old.start && old.end - old.start == new.end - new.start,
            Role::Inlined => (last.role, &last.old) == (role, &old),
            _ => false,
        };
        match list.last_mut().filter(|last| last.new.end == new.start).filter(extends) {
            Some(last) => (last.old.end, last.new.end) = (old.end, new.end),
            None => list.push(Piece { old, new, role }),
        }
    }

    fn sort(&mut self) {
        for list in [&mut self.moved, &mut self.repeated, &mut self.added, &mut self.shortcuts] {
            list.sort_by_key(|piece| piece.old.start);
        }
        self.inlined.sort_by_key(InlinedCopy::site);
    }

    pub fn within(&self, range: &Range<u64>) -> impl Iterator<Item = Piece> {
        let instructions = overlapping(&self.moved, range).chain(overlapping(&self.repeated, range));
        let added = overlapping(&self.added, range).cloned();
        instructions.map(|piece| piece.clip(range)).chain(added).filter(|piece| !piece.new.is_empty())
    }

    pub fn inlined_in(&self, range: &Range<u64>) -> &[InlinedCopy] {
        sorted::starting_in(&self.inlined, range, InlinedCopy::site)
    }

    /// The principal copy of the instruction that has the byte at `address`.
    fn instruction(&self, address: u64) -> Option<&Piece> {
        let byte = address..address + 1;
        overlapping(&self.moved, &byte).chain(overlapping(&self.repeated, &byte)).next()
    }

    fn inlined_at(&self, address: u64) -> Option<&InlinedCopy> {
        let next = self.inlined.get(self.inlined.partition_point(|copy| copy.site() < address));
        next.filter(|copy| copy.call.contains(&address))
    }

    /// Where the output is when the input would be at `address`, which may be that of a dropped instruction.
    pub fn arrival(&self, program: &Program, address: u64) -> Option<u64> {
        let place = |address| match self.instruction(address) {
            Some(piece) => Some(piece.at(address)),
            None => self.inlined_at(address).map(|copy| copy.entry),
        };
        place(address).or_else(|| idle_path(program, address).find_map(|insn| place(insn.address)))
    }

    /// What now makes the call or the jump that has the byte at `address`.
    pub fn transfer(&self, address: u64) -> Option<&Piece> {
        let shortcut = || overlapping(&self.shortcuts, &(address..address + 1)).next();
        self.instruction(address).or_else(shortcut).filter(|_| self.inlined_at(address).is_none())
    }
}

fn overlapping<'p>(pieces: &'p [Piece], range: &Range<u64>) -> std::slice::Iter<'p, Piece> {
    sorted::overlapping(pieces, range, |piece| &piece.old).iter()
}

fn is_call(item: &Item) -> bool {
    matches!(
        item.content,
        Content::Transfer { transfer: Transfer::Call(_), .. } | Content::Borrowed { is_call: true, .. }
    )
}

/// The input's instructions from `address` on, up to the first that does more than pad or jump.
fn idle_path(program: &Program, address: u64) -> impl Iterator<Item = Insn> {
    const MOST_STEPS: usize = 32;
    let decode = |address| {
        program.fragment_at(address)?;
        Some(program.arch.describe(program.image.bytes_from(address), address).0)
    };
    let next = move |insn: &Insn| match insn.flow {
        Flow::Nop | Flow::Mark => decode(insn.end()),
        Flow::Jump => decode(insn.target),
        _ => None,
    };
    std::iter::successors(decode(address), next).take(MOST_STEPS)
}

/// For a branch that leaves the function, the input's jump that it used to reach its target through.
fn skipped_jump(program: &Program, item: &Item) -> Option<Range<u64>> {
    let Content::Transfer { transfer: Transfer::Branch(_), target, .. } = item.content else { return None };
    if matches!(target, Target::Label(_)) || item.origin.inlined.is_some() {
        return None;
    }
    let branch = idle_path(program, item.origin.address).next()?;
    let mut ways = [branch.target, branch.end()].into_iter().flat_map(|way| idle_path(program, way));
    let leads_there =
        |insn: &Insn| insn.flow == Flow::Jump && Target::of_transfer(program, insn.target) == target;
    ways.find(leads_there).map(|jump| jump.range())
}
