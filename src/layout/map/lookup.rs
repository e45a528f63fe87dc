//! The spans of the whole program, for tables that name any range of input addresses.

use std::ops::Range;
use std::sync::OnceLock;

use super::pieces::{InlinedCopy, Piece, Pieces, Role};
use crate::base::sorted::{self, merge};
use crate::ir::Alteration;
use crate::layout::Layout;
use crate::program::Program;

pub struct AddressMap<'a> {
    program: &'a Program<'a>,
    layout: &'a Layout,
    /// Each moved fragment with its padding, and the index of its body. By address.
    fragments: Vec<(Range<u64>, usize)>,
    /// By body. Only the functions that a table names pay for theirs.
    pieces: Vec<OnceLock<Pieces>>,
    /// The output code that has other registers or another frame than its origin, by address.
    altered: Vec<(Range<u64>, &'a Alteration)>,
}

impl<'a> AddressMap<'a> {
    pub fn new(program: &'a Program<'a>, layout: &'a Layout) -> Self {
        let mut fragments = Vec::new();
        for (index, body) in layout.bodies.iter().enumerate() {
            for range in body.function.iter().flat_map(|&id| &program.function(id).fragments) {
                let end = program.fragment_at(range.start).map_or(range.end, |fragment| fragment.padded_end);
                fragments.push((range.start..end, index));
            }
        }
        fragments.sort_unstable_by_key(|(range, _)| range.start);
        let mut altered: Vec<_> = layout.bodies.iter().flat_map(|body| body.altered_code()).collect();
        altered.sort_unstable_by_key(|(range, _)| range.start);
        AddressMap {
            altered,
            program,
            layout,
            fragments,
            pieces: layout.bodies.iter().map(|_| OnceLock::new()).collect(),
        }
    }

    /// Whether an address can be one of code. Linkers give discarded code 0, 1 or -1.
    pub fn is_live(address: u64) -> bool {
        address > 1 && address < 1 << 63
    }

    /// The bodies that have some of a range, each with that part of it.
    fn parts_of(&self, range: &Range<u64>) -> impl Iterator<Item = (Range<u64>, usize)> {
        let fragments = sorted::overlapping(&self.fragments, range, |(old, _)| old).iter();
        let parts = fragments.map(|(old, body)| (old.start.max(range.start)..old.end.min(range.end), *body));
        parts.filter(|(part, _)| !part.is_empty())
    }

    fn pieces_of(&self, body: usize) -> &Pieces {
        self.pieces[body].get_or_init(|| Pieces::new(self.program, &self.layout.bodies[body]))
    }

    fn pieces_at(&self, address: u64) -> Option<&Pieces> {
        self.parts_of(&(address..address.saturating_add(1))).next().map(|(_, body)| self.pieces_of(body))
    }

    /// Whether a range has moved code, or starts in it.
    pub fn touches(&self, range: &Range<u64>) -> bool {
        Self::is_live(range.start)
            && self.parts_of(&(range.start..range.end.max(range.start + 1))).next().is_some()
    }

    /// Whether a range has code that now exists twice: in its new place, and in its old one.
    pub fn keeps(&self, range: &Range<u64>) -> bool {
        Self::is_live(range.start)
            && self.parts_of(range).any(|(_, body)| !self.layout.bodies[body].vacates())
    }

    /// Visits all of the output code that stands for a range.
    pub fn for_each_piece(&self, range: &Range<u64>, mut visit: impl FnMut(Piece)) {
        let mut unmoved = range.start;
        for (part, body) in self.parts_of(range) {
            if unmoved < part.start {
                visit(Piece::in_place(unmoved..part.start, Role::Unmoved));
            }
            unmoved = part.end;
            self.pieces_of(body).within(&part).for_each(&mut visit);
            if !self.layout.bodies[body].vacates() {
                visit(Piece::in_place(part, Role::Kept));
            }
        }
        if unmoved < range.end {
            visit(Piece::in_place(unmoved..range.end, Role::Unmoved));
        }
    }

    /// The output's ranges for some of the input's, merged and in order.
    pub fn cover(&self, ranges: &[Range<u64>], is_wanted: impl Fn(Role) -> bool) -> Vec<Range<u64>> {
        let mut cover = Vec::new();
        for range in ranges.iter().filter(|range| Self::is_live(range.start)) {
            self.for_each_piece(range, |piece| cover.extend(is_wanted(piece.role).then_some(piece.new)));
        }
        merge(&mut cover);
        cover
    }

    /// Whether some of the output for a range of the input may be altered.
    pub fn alters(&self, range: &Range<u64>) -> bool {
        Self::is_live(range.start)
            && self.parts_of(range).any(|(_, body)| !self.layout.bodies[body].alterations.is_empty())
    }

    /// Cuts a range of the output wherever its alteration changes.
    pub fn for_each_alteration(&self, new: Range<u64>, mut visit: impl FnMut(Range<u64>, &Alteration)) {
        let mut start = new.start;
        for (range, alteration) in sorted::overlapping(&self.altered, &new, |(range, _)| range) {
            if start < range.start {
                visit(start..range.start, &Alteration::default());
            }
            start = range.end.min(new.end);
            visit(range.start.max(new.start)..start, alteration);
        }
        if start < new.end {
            visit(start..new.end, &Alteration::default());
        }
    }

    /// What has taken the place of calls in some ranges.
    pub fn inlined_in(&self, ranges: &[Range<u64>]) -> Vec<&InlinedCopy> {
        let mut ranges: Vec<_> = ranges.iter().filter(|range| Self::is_live(range.start)).cloned().collect();
        merge(&mut ranges);
        let parts = ranges.iter().flat_map(|range| self.parts_of(range));
        parts.flat_map(|(part, body)| self.pieces_of(body).inlined_in(&part)).collect()
    }

    /// Where the output is when the input would be at `address`, if it ever is.
    pub fn start(&self, address: u64) -> Option<u64> {
        let Some(pieces) = self.pieces_at(address) else { return Some(address) };
        match self.program.entry_at(address) {
            Some(entry) => Some(self.layout.addresses.entry(entry.id)),
            None => pieces.arrival(self.program, address),
        }
    }

    /// What now makes the call or the jump that has the byte at `address`, unless it is gone.
    pub fn transfer(&self, address: u64) -> Option<Piece> {
        match self.pieces_at(address) {
            Some(pieces) => pieces.transfer(address).cloned(),
            None => Some(Piece::in_place(address..address.saturating_add(1), Role::Unmoved)),
        }
    }

    /// What a pointer that held `address` holds now.
    pub fn pointer(&self, address: u64) -> u64 {
        self.layout.entry_pointer(self.program, address)
    }
}
