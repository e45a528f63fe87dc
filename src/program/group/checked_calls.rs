//! Programs that check their indirect calls, as clang's `-fsanitize=cfi-icall` has them do.
//!
//! There, a pointer to a function leads to a *slot*: one jump in a row of such jumps. A call is allowed if its pointer
//! lies in the right part of that row, so slots must keep their places.

use rayon::prelude::*;

use super::Grouper;
use crate::arch::Flow;
use crate::base::Reason;

/// Other libraries find it by its distance from the pointer that they check.
const CHECKER: &[u8] = b"__cfi_check";

/// The names of functions that have a slot, of slots for other files' functions, and of a row's ends.
fn shows_checks(name: &[u8]) -> bool {
    name.ends_with(b".cfi") || name.ends_with(b".cfi_jt") || name.starts_with(b"__typeid_") || name == CHECKER
}

impl Grouper<'_> {
    pub(super) fn pin_slots(&mut self) {
        let (program, names) = (self.program, &self.program.image.symbols);
        if !program.extents.symbols.par_iter().any(|symbol| shows_checks(names.name(symbol))) {
            return;
        }
        let describe = |address| program.arch.describe(program.image.bytes_from(address), address).0;
        for (index, fragment) in program.fragments().iter().enumerate() {
            let first = describe(fragment.range.start);
            let is_slot =
                Flow::Jump == if first.flow == Flow::Mark { describe(first.end()) } else { first }.flow;
            let mut symbols = program.function_symbols_in(&fragment.range).iter();
            if is_slot || symbols.any(|symbol| names.name(symbol) == CHECKER) {
                self.pin(index, Reason::AddressTable);
            }
            // A linker may put a small function in place of its slot.
            let start = &mut self.notes[index].start;
            start.keeps_address |= start.is_address_known;
        }
    }
}
