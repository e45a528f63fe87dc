//! `.debug_frame`, which has the unwind state of code that was compiled without `.eh_frame`.

use gimli::{BaseAddresses, DebugFrame, FrameDescriptionEntry, UnwindContext};

use super::cfi::{Prelude, Rows};
use super::cfi_encoder::CfiEncoder;
use super::pointer::Slice;
use crate::arch::Facts;

/// What `.debug_frame` says about one function.
pub struct DebugRows<'a> {
    pub rows: Rows,
    section: &'a [u8],
    prelude: Prelude,
}

impl<'a> DebugRows<'a> {
    /// `fdes` are the function's, by address. New ones use the CIE of the first.
    pub fn read(
        facts: &Facts,
        (section, bytes): (&DebugFrame<Slice>, &'a [u8]),
        fdes: &[FrameDescriptionEntry<Slice>],
    ) -> Option<Self> {
        let bases = BaseAddresses::default();
        let prelude = Prelude::new(
            section,
            &bases,
            Some(fdes.first()?.cie()).filter(|cie| !cie.is_signal_trampoline())?,
            facts,
        )?;
        let (mut context, mut rows) = (UnwindContext::new(), Rows::new(&prelude));
        for fde in fdes {
            rows.append(fde.rows(section, &bases, &mut context).ok()?, fde.end_address()).ok()?;
        }
        Some(DebugRows { rows, section: bytes, prelude })
    }

    /// For an FDE whose code starts at `address`.
    pub fn encoder(&self, address: u64) -> CfiEncoder<'a> {
        CfiEncoder::new(self.section, &self.prelude, address)
    }
}
