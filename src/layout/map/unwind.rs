//! The unwind state of new code.

use crate::arch::Facts;
use crate::layout::Part;
use crate::unwind::{CfiEncoder, Rows};

impl Part {
    /// Gives each piece of a part the state that it had.
    pub fn describe_frames(&self, facts: &Facts, rows: &Rows, cfi: &mut CfiEncoder) {
        for span in self.spans() {
            for row in rows.overlapping(span.origins()) {
                let address = span.project(&row.range).start;
                match span.depth {
                    0 => cfi.set(address, &row.state),
                    depth => cfi.set(address, &row.state.deeper(facts.dwarf_stack_pointer, depth)),
                }
            }
        }
    }
}
