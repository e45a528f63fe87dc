//! A function's new code, as lists of items whose sizes and addresses may still change.

use std::ops::Range;

use crate::arch::micro::Micro;
use crate::arch::{Bytes, Operand, Register, Transfer};
use crate::base::spare;
use crate::ir::{Alterations, FrameState, InlinedCalls, Inserted, NewCode, Origin, RuntimeSymbol};
use crate::program::{EntryId, FunctionId, Program};
use crate::unwind::Unwind;

/// A place in a body. The first ones are numbered as the graph's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Label(Label),
    /// Wherever that entry ends up.
    Entry(EntryId),
    /// The side entry of a function that has this number.
    SideEntry(FunctionId, u8),
    Fixed(u64),
    /// An input address in the section with this index, which moves.
    Section(u16, u64),
    /// One of the body's copied jump tables.
    Table(u32),
}

#[derive(Clone, Copy, Debug)]
pub enum Content {
    /// The bytes of the item's origin.
    Copy,
    Edited([u8; 4]),
    Literal(&'static [u8]),
    /// The input's instruction, with these of the body's links.
    Linked {
        first: u32,
        count: u8,
    },
    /// The input's instruction at another address than the item's origin, with this link, if any.
    Borrowed {
        from: u64,
        len: u8,
        /// Whether it turns from an indirect jump into a call.
        is_call: bool,
        link: Option<u32>,
    },
    /// One of the body's recoded instructions, with this link, if any.
    Recoded {
        index: u32,
        link: Option<u32>,
    },
    Transfer {
        transfer: Transfer,
        target: Target,
        scratch: Option<Register>,
    },
    /// Nothing, at an address that is a multiple of `to`, unless that takes more padding than `most`.
    Align {
        to: u32,
        most: u32,
    },
    /// The landing mark that an entry needs if long jumps lead there.
    EntryMark,
    Micro(Micro, Option<RuntimeSymbol>),
    /// An operation on one of the body's counters, and then a copy.
    Counted(Micro, u32),
    /// One of [`super::Addresses::snippets`].
    Snippet(u8),
    /// Loads the target of the input's indirect transfer of this length, which has this link, if any.
    Capture {
        len: u8,
        to: Register,
        /// How many bytes of stack new code holds meanwhile.
        depth: u16,
        link: Option<u32>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub origin: Origin,
    /// From the start of its part. A gap before it holds no-ops.
    pub offset: u32,
    pub size: u32,
    /// Whether relaxation still has to look at it.
    pub may_grow: bool,
    /// Whether it is a second copy of its origin.
    pub is_duplicate: bool,
    pub content: Content,
}

/// An operand, and what it names in the output.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub operand: Operand,
    pub target: Target,
    /// The operand's anchor, if that is another instruction.
    pub anchor: Option<Label>,
    pub scratch: Option<Register>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PartKind {
    #[default]
    Hot,
    Cold,
    /// The jump that an old entry keeps to the new one.
    Stub,
}

/// Contiguous code.
#[derive(Debug, Default)]
pub struct Part {
    pub kind: PartKind,
    pub address: u64,
    pub items: Vec<Item>,
    /// In order. Without any, it unwinds as a function's first instruction does.
    pub frames: Vec<FrameChange>,
    /// For a stub, the old bytes that it may take.
    pub home: Option<Range<u64>>,
    /// Whether its items' offsets are the same at any address.
    pub is_rigid: bool,
    /// Whether all branches within it reach, if they have been widened since its items last moved.
    pub reaches_within: Option<bool>,
}

/// The state that code has from a place in a part on.
#[derive(Clone, Copy, Debug)]
pub struct FrameChange {
    pub item: u32,
    /// Into that item. At 0, it holds for any padding before the item too.
    pub offset: u16,
    pub frame: FrameState,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub is_cold: bool,
    pub item: u32,
}

#[derive(Debug)]
pub struct TargetTable {
    /// Where its entries are written. A copy has its offset among all copies.
    pub address: u64,
    pub is_copied: bool,
    pub base: Target,
    pub shift: u8,
    pub entry_size: u8,
    /// `None` for an entry that is never used.
    pub targets: Vec<Option<Target>>,
}

/// How often a transfer ran in the profile, and how often it was taken.
#[derive(Clone, Copy, Debug)]
pub struct Weight {
    pub position: Position,
    pub executed: u64,
    pub taken: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub from: Label,
    pub callee: FunctionId,
    pub count: u64,
}

/// What becomes of a moved function's old code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fate {
    /// Any new code may take its place.
    Reclaimed,
    /// Each entry keeps a stub, and the rest is given up.
    Stubbed,
    /// It stays, and may still run, but a jump to the new code is written over its entries.
    Redirected,
    /// It stays as it is.
    #[default]
    Kept,
}

#[derive(Default)]
pub struct Body {
    /// `None` for code that hotlink makes up.
    pub function: Option<FunctionId>,
    /// The symbol of such code.
    pub name: &'static str,
    pub hot: Part,
    pub cold: Part,
    pub fate: Fate,
    pub stubs: Vec<Part>,
    /// What the hot part's address must be a multiple of.
    pub alignment: u64,
    /// How much more padding it is worth to start it on a cache line.
    pub most_padding: u64,
    pub positions: Vec<Position>,
    pub links: Vec<Link>,
    pub recoded: Vec<Bytes>,
    pub entries: Vec<(EntryId, Label)>,
    pub side_entries: Vec<Label>,
    /// The functions whose side entries it calls. It can only move if they do.
    pub relies_on: Vec<FunctionId>,
    /// Where each inner address that a pointer holds has gone, by that address.
    pub labels: Vec<(u64, Label)>,
    /// Where an exception in the hot or the cold part lands, by the input's landing pad.
    pub pads: [Vec<(u64, Label)>; 2],
    pub tables: Vec<TargetTable>,
    pub unwind: Option<Unwind>,
    pub inlined: InlinedCalls,
    pub alterations: Alterations,
    /// The number of its first counter among all.
    pub first_counter: u32,
    /// How often it was entered.
    pub count: u64,
    /// Whether it ran too seldom to show that its cold part does not.
    pub may_run_cold: bool,
    pub calls: Vec<Call>,
    pub weights: Vec<Weight>,
}

impl Target {
    /// Where a call or a jump to an input address goes.
    pub fn of_transfer(program: &Program, address: u64) -> Target {
        program.entry_id_at(address).map_or(Target::Fixed(address), Target::Entry)
    }
}

impl TargetTable {
    pub const ALIGNMENT: u64 = 8;

    /// In the output, with the padding that keeps the next copy aligned.
    pub fn size(&self) -> u64 {
        (u64::from(self.entry_size) * self.targets.len() as u64).next_multiple_of(Self::ALIGNMENT)
    }
}

impl Item {
    pub fn new(origin: Origin, content: Content) -> Item {
        let size = match content {
            Content::Copy | Content::Edited(_) | Content::Linked { .. } => origin.len.into(),
            Content::Literal(bytes) => bytes.len() as u32,
            Content::Borrowed { len, .. } => len.into(),
            _ => 0,
        };
        Item { origin, offset: 0, size, may_grow: false, is_duplicate: false, content }
    }

    pub fn inserted(&Inserted { code, origin, depth }: &Inserted, link: Option<u32>) -> Item {
        let item = |content| Item::new(Origin::new_at(origin), content);
        match code {
            NewCode::Literal(bytes) => item(Content::Literal(bytes)),
            NewCode::Micro(micro, symbol) => item(Content::Micro(micro, symbol)),
            NewCode::Snippet { index, size } => Item { size: size.into(), ..item(Content::Snippet(index)) },
            NewCode::Capture { len, to } => item(Content::Capture { len, to, depth, link }),
        }
    }
}

impl Part {
    pub fn push(&mut self, item: Item, frame: FrameState) {
        self.items.push(item);
        self.set_frame(0, frame);
    }

    /// From `offset` in the last item on.
    pub(super) fn set_frame(&mut self, offset: u16, frame: FrameState) {
        if self.frames.last().is_none_or(|last| last.frame != frame) {
            self.frames.push(FrameChange { item: self.items.len() as u32 - 1, offset, frame });
        }
    }

    pub fn size(&self) -> u64 {
        self.items.last().map_or(0, |last| u64::from(last.offset) + u64::from(last.size))
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.size()
    }

    pub fn address_of(&self, item: &Item) -> u64 {
        self.address + u64::from(item.offset)
    }
}

impl Body {
    /// The parts that have code.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        [&self.hot, &self.cold].into_iter().chain(&self.stubs).filter(|part| !part.items.is_empty())
    }

    pub fn part_at(&self, position: Position) -> &Part {
        if position.is_cold { &self.cold } else { &self.hot }
    }

    pub fn item_at(&self, position: Position) -> &Item {
        &self.part_at(position).items[position.item as usize]
    }

    pub fn address_of(&self, label: Label) -> u64 {
        let position = self.positions[label.0 as usize];
        self.part_at(position).address_of(self.item_at(position))
    }

    /// A label for the next item of the hot or the cold part.
    pub fn label_next(&mut self, is_cold: bool) -> Label {
        self.positions.push(self.next_position(is_cold));
        Label(self.positions.len() as u32 - 1)
    }

    pub fn next_position(&self, is_cold: bool) -> Position {
        Position { is_cold, item: self.part_at(Position { is_cold, item: 0 }).items.len() as u32 }
    }

    /// Lowers its counts to the share of its calls that still reach it.
    pub fn scale_counts(&mut self, share: f64) {
        let calls = self.calls.iter_mut().map(|call| &mut call.count);
        let weights = self.weights.iter_mut().flat_map(|weight| [&mut weight.executed, &mut weight.taken]);
        for count in calls.chain(weights).chain([&mut self.count]) {
            *count = (*count as f64 * share) as u64;
        }
    }

    pub(super) fn release_spare_room(&mut self) {
        for part in [&mut self.hot, &mut self.cold].into_iter().chain(&mut self.stubs) {
            spare::release(&mut part.items);
            spare::release(&mut part.frames);
        }
        spare::release(&mut self.stubs);
        spare::release(&mut self.positions);
        spare::release(&mut self.links);
        spare::release(&mut self.entries);
        spare::release(&mut self.weights);
    }

    /// Whether its old code is overwritten.
    pub fn vacates(&self) -> bool {
        matches!(self.fate, Fate::Reclaimed | Fate::Stubbed)
    }
}
