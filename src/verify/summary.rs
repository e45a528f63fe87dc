//! How much was checked, and how much could not be.

use std::fmt;
use std::ops::AddAssign;

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Summary {
    pub functions: usize,
    pub instructions: usize,
    pub references: usize,
    /// Moved instructions that capstone does not know, which were compared as bytes.
    pub undecoded: usize,
    /// Checks that could be neither confirmed nor refuted.
    pub undecided: usize,
    /// Overwritten registers that no known code reads, and that rely on the ABI for all other code.
    pub assumed: usize,
}

impl Summary {
    /// What the person who asked for the check should know, unless all was decided. Nearly every fast path relies on the
    /// convention, so that alone is no news.
    pub fn caveat(&self) -> Option<String> {
        (self.undecoded + self.undecided > 0).then(|| format!("the output verifies, but {}", self.gaps()))
    }

    fn gaps(&self) -> String {
        let Summary { undecoded, undecided, assumed, .. } = self;
        format!(
            "{undecoded} instructions were not decoded and {undecided} checks were undecided; \
             {assumed} overwritten registers rely on the calling convention"
        )
    }
}

impl AddAssign for Summary {
    fn add_assign(&mut self, more: Summary) {
        self.functions += more.functions;
        self.instructions += more.instructions;
        self.references += more.references;
        self.undecoded += more.undecoded;
        self.undecided += more.undecided;
        self.assumed += more.assumed;
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Summary { functions, instructions, references, .. } = self;
        write!(
            formatter,
            "{functions} functions, {instructions} instructions and {references} changed references agree; {}",
            self.gaps()
        )
    }
}
