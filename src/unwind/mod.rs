//! The formats of unwind tables and exception tables: reading them, and encoding their records.

mod cfi;
mod cfi_encoder;
mod debug_frame;
mod eh_frame;
mod frames;
mod lsda;
mod new_frame;
mod pointer;
pub mod sframe;

use std::ops::Range;

pub use cfi::{Rows, StateId};
pub use cfi_encoder::CfiEncoder;
pub use debug_frame::DebugRows;
pub use eh_frame::{EhFrameEncoder, NewFde};
pub use frames::{Fde, Frames};
pub use lsda::{CallSite, EncodedHandlers, Handlers};
pub use new_frame::NewFrame;

use crate::base::Reason;
use crate::elf::Image;

/// How one function unwinds, by input address.
#[derive(Clone)]
pub struct Unwind {
    /// The CIE that its new FDEs use.
    pub cie: usize,
    pub rows: Rows,
    pub handlers: Option<Handlers>,
}

impl Unwind {
    /// `None` for a function that has no unwind information at all.
    pub fn read(image: &Image, frames: &Frames, fragments: &[Range<u64>]) -> Result<Option<Unwind>, Reason> {
        let mut fdes: Vec<&Fde> = fragments.iter().flat_map(|range| frames.fdes_in(range)).collect();
        // Folding identical code can leave several for one function.
        fdes.dedup_by(|next, kept| next.range == kept.range);
        let Some(model) = fdes.iter().find(|fde| fde.lsda.is_some()).or(fdes.first()) else {
            return Ok(None);
        };
        let agrees =
            |fde: &&Fde| frames.cies[fde.cie].can_yield_to(&frames.cies[model.cie], fde.lsda.is_some());
        if !fdes.iter().all(agrees) || fdes.windows(2).any(|pair| pair[0].range.end > pair[1].range.start) {
            return Err(Reason::UnwindTable);
        }
        let rows = frames.rows(model.cie, &fdes).ok_or(Reason::UnwindTable)?;
        let handlers =
            model.lsda.map(|_| Handlers::read(image, &fdes).ok_or(Reason::ExceptionTable)).transpose()?;
        Ok(Some(Unwind { cie: model.cie, rows, handlers }))
    }

    /// For code that hotlink makes up, which runs between a call and the callee's first instruction.
    pub fn frameless(frames: &Frames) -> Option<Unwind> {
        frames.cies.iter().enumerate().filter(|(_, cie)| cie.personality.is_none()).find_map(
            |(index, cie)| {
                let rows = Rows::new(cie.prelude.as_ref().filter(|prelude| !prelude.state.is_outermost())?);
                Some(Unwind { cie: index, rows, handlers: None })
            },
        )
    }

    /// For an FDE whose code starts at `address`.
    pub fn encoder<'f>(&self, frames: &Frames<'f>, address: u64) -> CfiEncoder<'f> {
        let prelude = frames.cies[self.cie].prelude.as_ref().expect("a function with rows has a prelude");
        CfiEncoder::new(frames.bytes, prelude, address)
    }

    /// Whether all its instructions unwind as a function's first does, and none catches anything.
    pub fn is_trivial(&self) -> bool {
        self.handlers.is_none()
            && self.rows.overlapping(0..u64::MAX).iter().all(|row| row.state == StateId::default())
    }

    /// Whether all its rules only say where on the stack things are.
    pub fn is_ordinary(&self) -> bool {
        self.rows.overlapping(0..u64::MAX).iter().all(|row| self.rows.state(row.state).is_ordinary())
    }

    /// Whether the stack is as it is at a function's entry.
    pub fn has_no_frame_at(&self, frames: &Frames, address: u64) -> bool {
        self.rows.at(address).is_some_and(|id| frames.cies[self.cie].has_entry_cfa(self.rows.state(id)))
    }
}
