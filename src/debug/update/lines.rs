//! Makes the rows of a line table follow their instructions, and adds those of inlined callees.

use std::ops::Range;

use foldhash::HashMap;

use super::files::Files;
use super::moves::Moves;
use crate::debug::read::lines::{Row, Sequence, Sequences, SourceFile};
use crate::layout::{InlinedCopy, Piece, Role};

/// Output code and its rows.
struct Stretch {
    /// Folded functions have a sequence each at one address. Layers keep their stretches from interleaving.
    layer: usize,
    code: Range<u64>,
    /// Into [`Stretches::rows`].
    rows: Range<usize>,
    /// Whether the first row only says what held at that place in the input.
    continues: bool,
}

#[derive(Default)]
struct Stretches {
    list: Vec<Stretch>,
    rows: Vec<Row>,
}

/// `code` is what the table's units describe.
pub fn update(moves: &Moves, old: &Sequences, code: &[Range<u64>], files: &mut Files) -> Vec<Sequence> {
    let (mut stretches, mut pieces) = (Stretches::default(), Vec::new());
    for folded in old.0.chunk_by(|sequence, next| sequence.code.start == next.code.start) {
        for (layer, sequence) in folded.iter().enumerate() {
            moves.map.for_each_piece(&sequence.code, |piece| pieces.push(piece));
            let copies = moves.map.inlined_in(std::slice::from_ref(&sequence.code));
            stretches.add(moves, layer, &sequence.rows, &mut pieces, copies);
        }
    }

    let (mut copies, mut renumbered) = (moves.map.inlined_in(code), HashMap::default());
    let mut next = 0;
    while let Some(&copy) = copies.get(next) {
        next += 1;
        copies.extend(copy.inlined());
        // A callee without lines leaves a gap. Debuggers would take a row with line 0 for more of the one before.
        let Some(callee) = moves.callee(copy) else { continue };
        let adopt = |sequence: &Sequence| in_caller(&sequence.rows, &callee.files, files);
        let rows: &Vec<_> =
            renumbered.entry(copy.callee).or_insert_with(|| callee.lines.0.iter().map(adopt).collect());
        for (sequence, rows) in callee.lines.0.iter().zip(rows) {
            copy.for_each_piece(&sequence.code, |piece| pieces.push(piece));
            let nested = copy.inlined().iter().filter(|nested| sequence.code.contains(&nested.site()));
            stretches.add(moves, 0, rows, &mut pieces, nested);
        }
    }
    stretches.join()
}

/// A callee's rows with the caller's file numbers. Its prologue and epilogue are not the caller's.
fn in_caller(rows: &[Row], theirs: &[SourceFile], ours: &mut Files) -> Vec<Row> {
    let renumber = |mut row: Row| {
        row.place.file = ours.number_of(theirs.get(row.place.file as usize)?);
        Some(Row { marks: 0, ..row })
    };
    rows.iter().copied().map(renumber).collect::<Option<_>>().unwrap_or_default()
}

impl Stretches {
    /// Takes the `pieces` of one sequence. `copies` have replaced calls in it.
    fn add<'c>(
        &mut self,
        moves: &Moves,
        layer: usize,
        rows: &[Row],
        pieces: &mut Vec<Piece>,
        copies: impl IntoIterator<Item = &'c InlinedCopy>,
    ) {
        // A line may have no instruction but a call that is gone. Its statement then starts where the copy does.
        let has_lines =
            |copy: &&InlinedCopy| moves.callee(copy).is_some_and(|callee| !callee.lines.0.is_empty());
        let call = |copy: &InlinedCopy| Piece {
            old: copy.call.clone(),
            new: copy.entry..copy.entry,
            role: Role::Moved,
        };
        pieces.retain(|piece| piece.role != Role::Inlined);
        pieces.extend(copies.into_iter().filter(has_lines).map(call));
        pieces.sort_by_key(|piece| piece.old.start);

        // Up to here, each row's address has an instruction in the output or has been made up for.
        let mut served = 0;
        for piece in pieces.drain(..) {
            if piece.new.is_empty() && served >= piece.old.end {
                continue;
            }
            self.add_piece(layer, &piece, rows, served);
            if matches!(piece.role, Role::Unmoved | Role::Moved | Role::TailCall) {
                served = served.max(piece.old.end);
            }
        }
    }

    fn add_piece(&mut self, layer: usize, piece: &Piece, rows: &[Row], served: u64) {
        let (before, rest) = rows.split_at(rows.partition_point(|row| row.address < piece.old.start));
        let own = &rest[..rest.iter().take_while(|row| row.address < piece.old.end).count()];
        let starts_with_row = own.first().is_some_and(|row| row.address == piece.old.start);
        let (continued, own) = match piece.role {
            Role::Inserted | Role::Inlined => (own.last().or(before.last()), &[][..]),
            Role::Stub => (own.first().or(before.last()), &[][..]),
            _ => (before.last().filter(|_| !starts_with_row), own),
        };
        // A row whose first instruction was dropped starts at the next one. Other code that only continues a row
        // is no statement, so that no breakpoint is hit twice.
        let start = self.rows.len();
        let inherited = continued.filter(|row| piece.role == Role::Moved && row.address >= served);
        if let Some(row) = inherited {
            let all = &before[before.partition_point(|other| other.address < row.address)..];
            self.rows.extend(all.iter().map(|row| Row { address: piece.new.start, ..*row }));
        } else if let Some(row) = continued {
            self.rows.push(Row { address: piece.new.start, is_statement: false, marks: 0, ..*row });
        }
        self.rows.extend(own.iter().map(|row| Row { address: piece.at(row.address), ..*row }));
        let continues = continued.is_some() && inherited.is_none();
        let has_news = self.rows.len() - start > usize::from(continues && piece.new.is_empty());
        if has_news {
            self.list.push(Stretch {
                layer,
                code: piece.new.clone(),
                rows: start..self.rows.len(),
                continues,
            });
        }
    }

    fn join(mut self) -> Vec<Sequence> {
        self.list.sort_by_key(|stretch| (stretch.layer, stretch.code.start, stretch.code.end));
        let join = |run: &[Stretch]| {
            let mut rows = Vec::<Row>::new();
            for stretch in run {
                let new = &self.rows[stretch.rows.clone()];
                let repeats = stretch.continues && rows.last().is_some_and(|last| last.place == new[0].place);
                rows.extend_from_slice(&new[repeats.into()..]);
            }
            let code = run[0].code.start..run[run.len() - 1].code.end;
            rows.retain(|row| row.address < code.end);
            (!rows.is_empty()).then_some(Sequence { code, rows })
        };
        self.list.chunk_by(|stretch, next| stretch.code.end == next.code.start).filter_map(join).collect()
    }
}
