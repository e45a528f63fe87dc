//! The spans of the whole program, for tables that name any range of input addresses.

use std::ops::Range;
use std::sync::OnceLock;

use crate::base::sorted::{self, merge};
use crate::layout::{Body, Layout};
use crate::program::Program;

pub struct AddressMap<'a> {
    program: &'a Program<'a>,
    layout: &'a Layout,
    /// Each moved fragment with its padding, and the index of its body. By address.
    fragments: Vec<(Range<u64>, usize)>,
    /// By body. Only the functions that a table names pay for theirs.
    pieces: Vec<OnceLock<Pieces>>,
}

/// Output code that stands for a range of the input.
#[derive(Clone, Debug)]
pub struct Piece {
    pub old: Range<u64>,
    pub new: Range<u64>,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The input's instructions, moved or not. Only the first can have changed its size.
    Original,
    /// New code in a body. `old` is the one address whose state it has.
    Inserted,
    /// A second copy of the instruction that starts at `old`.
    Duplicate,
    /// New code at an old entry.
    Stub,
}

/// One body's pieces, each kind by input address.
struct Pieces {
    original: Vec<Piece>,
    new: Vec<Piece>,
}

impl Piece {
    /// An address inside an instruction counts from its end, because unwinders look up a call's last byte.
    pub fn at(&self, address: u64) -> u64 {
        match address <= self.old.start {
            true => self.new.start,
            false => self.new.end.saturating_sub(self.old.end.saturating_sub(address)).max(self.new.start),
        }
    }

    fn unmoved(range: Range<u64>) -> Piece {
        Piece { old: range.clone(), new: range, role: Role::Original }
    }

    fn clip(&self, range: &Range<u64>) -> Piece {
        let old = self.old.start.max(range.start)..self.old.end.min(range.end);
        Piece { new: self.at(old.start)..self.at(old.end), old, role: self.role }
    }
}

impl Pieces {
    fn new(body: &Body) -> Pieces {
        let (mut original, mut new) = (Vec::<Piece>::new(), Vec::new());
        for span in body.hot.spans().chain(body.cold.spans()).map(|span| span.outermost(body)) {
            let old = span.origin.range();
            let keeps_size = old.end - old.start == span.new.end - span.new.start;
            match original.last_mut() {
                _ if !span.is_principal() => {
                    let role =
                        if span.is_duplicate && !old.is_empty() { Role::Duplicate } else { Role::Inserted };
                    new.push(Piece { old: old.start..old.start + 1, new: span.new, role });
                }
                Some(last) if keeps_size && (last.old.end, last.new.end) == (old.start, span.new.start) => {
                    (last.old.end, last.new.end) = (old.end, span.new.end);
                }
                _ => original.push(Piece { old, new: span.new, role: Role::Original }),
            }
        }
        let stubs = body.stubs.iter().map(|stub| (stub.address..stub.address + 1, stub.range()));
        new.extend(stubs.map(|(old, new)| Piece { old, new, role: Role::Stub }));
        original.sort_unstable_by_key(|piece| piece.old.start);
        new.sort_by_key(|piece| piece.old.start);
        Pieces { original, new }
    }
}

fn overlapping<'p>(pieces: &'p [Piece], range: &Range<u64>) -> std::slice::Iter<'p, Piece> {
    sorted::overlapping(pieces, range, |piece| &piece.old).iter()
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
        AddressMap {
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

    fn fragments_in(&self, range: &Range<u64>) -> impl Iterator<Item = &(Range<u64>, usize)> {
        sorted::overlapping(&self.fragments, range, |(old, _)| old).iter()
    }

    fn pieces_of(&self, body: usize) -> &Pieces {
        self.pieces[body].get_or_init(|| Pieces::new(&self.layout.bodies[body]))
    }

    /// Whether a range has moved code, or starts in it.
    pub fn touches(&self, range: &Range<u64>) -> bool {
        Self::is_live(range.start)
            && self.fragments_in(&(range.start..range.end.max(range.start + 1))).next().is_some()
    }

    /// Visits all of the output code that stands for a range.
    pub fn for_each_piece(&self, range: &Range<u64>, mut visit: impl FnMut(Piece)) {
        let mut unmoved = range.start;
        for (fragment, body) in self.fragments_in(range).filter(|_| !range.is_empty()) {
            let part = fragment.start.max(range.start)..fragment.end.min(range.end);
            if self.layout.bodies[*body].vacates() {
                if unmoved < part.start {
                    visit(Piece::unmoved(unmoved..part.start));
                }
                unmoved = part.end;
            }
            let pieces = self.pieces_of(*body);
            let original = overlapping(&pieces.original, &part).map(|piece| piece.clip(&part));
            let new = overlapping(&pieces.new, &part).cloned();
            original.chain(new).filter(|piece| !piece.new.is_empty()).for_each(&mut visit);
        }
        if unmoved < range.end {
            visit(Piece::unmoved(unmoved..range.end));
        }
    }

    /// Where the code at `address` starts now. For a dropped instruction that is the next one that is left.
    pub fn start(&self, address: u64) -> u64 {
        let here = address..address.saturating_add(1);
        let Some((fragment, body)) = self.fragments_in(&here).next() else { return address };
        if let Some(entry) = self.program.entry_at(address) {
            return self.layout.addresses.entry(entry.id);
        }
        let pieces = &self.pieces_of(*body).original;
        let next = pieces.get(pieces.partition_point(|piece| piece.old.end <= address));
        let next = next.filter(|piece| piece.old.start < fragment.end);
        next.map_or_else(|| self.layout.bodies[*body].hot.address, |piece| piece.at(address))
    }

    /// Where the instruction that ended at `address` ends now: the new value of a return address.
    pub fn end(&self, address: u64) -> u64 {
        let last_byte = address.saturating_sub(1)..address;
        let Some((_, body)) = self.fragments_in(&last_byte).next() else { return address };
        let piece = overlapping(&self.pieces_of(*body).original, &last_byte).next();
        piece.map_or_else(|| self.start(last_byte.start), |piece| piece.at(address))
    }

    /// What a pointer that held `address` holds now.
    pub fn pointer(&self, address: u64) -> u64 {
        self.layout.entry_pointer(self.program, address)
    }

    /// The output's ranges for some of the input's, merged and in order.
    pub fn cover(&self, ranges: impl IntoIterator<Item = Range<u64>>, with_stubs: bool) -> Vec<Range<u64>> {
        let mut cover = Vec::new();
        for range in ranges {
            self.for_each_piece(&range, |piece| {
                cover.extend((with_stubs || piece.role != Role::Stub).then_some(piece.new));
            });
        }
        merge(&mut cover);
        cover
    }
}
