//! `.debug_frame`, which has the unwind state of code that was compiled without `.eh_frame`.

use std::ops::Range;

use gimli::{BaseAddresses, DebugFrame, FrameDescriptionEntry, UnwindContext};

use super::cfi::{Program, Rows};
use super::frames::Prelude;
use super::pointer::Slice;
use crate::arch::Facts;
use crate::layout::{Body, Part};

/// The range and the instructions of an FDE for each part of a body, under the CIE of the first of `fdes`.
/// Those are the input's FDEs for the function, by address.
pub fn describe_for_debugger(
    facts: &Facts,
    (section, bytes): (&DebugFrame<Slice>, &[u8]),
    fdes: &[FrameDescriptionEntry<Slice>],
    body: &Body,
) -> Option<Vec<(Range<u64>, Vec<u8>)>> {
    let (bases, mut context, mut rows) = (BaseAddresses::default(), UnwindContext::new(), Rows::default());
    let prelude = Prelude::new(section, &bases, fdes.first()?.cie(), facts)?;
    for fde in fdes {
        rows.append(fde.rows(section, &bases, &mut context).ok()?, fde.end_address(), &prelude).ok()?;
    }
    let describe = |part: &Part| {
        let mut program = Program::new(bytes, &prelude, part.address);
        program.describe(part, &rows, facts.dwarf_stack_pointer);
        (part.range(), program.bytes)
    };
    Some(body.parts().map(describe).collect())
}
