//! Why a function stays where it is.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Skipped,
    OutsideText,
    Undecodable,
    UnsupportedInstruction,
    DataInCode,
    InnerReference,
    InnerCall,
    AddressTable,
    Prefix,
    IndirectJump,
    UnwindTable,
    ExceptionTable,
    NoScratchRegister,
    AtomicSequence,
}

impl Reason {
    /// The report's key for it, what it means, and what can be done.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Reason::Skipped => ("skipped", "It matches a skip pattern."),
            Reason::OutsideText => (
                "outside-text",
                "It lies in a section of its own or in an OCaml module, and programs test addresses against the bounds of those.",
            ),
            Reason::Undecodable => {
                ("undecodable", "It has bytes that are not instructions, or a branch into the middle of one.")
            }
            Reason::UnsupportedInstruction => (
                "unsupported-instruction",
                "An instruction depends on its address in an unusual way. Avoid the large code model and text relocations.",
            ),
            Reason::DataInCode => {
                ("data-in-code", "It holds data, or is read as data. Move the data to .rodata.")
            }
            Reason::InnerReference => (
                "inner-reference",
                "Something other than a jump table or a computed goto names an address inside it.",
            ),
            Reason::InnerCall => (
                "inner-call",
                "It calls into its own body, or calls a function that inspects the return address.",
            ),
            Reason::AddressTable => {
                ("address-table", "A table for run-time patching, tracing or restartable sequences names it.")
            }
            Reason::Prefix => (
                "prefix",
                "It has no control flow and runs into the next function, as a type check's tag does.",
            ),
            Reason::IndirectJump => ("indirect-jump", "It has a computed jump whose targets are not known."),
            Reason::UnwindTable => {
                ("unwind-table", "Its unwind information is partial, overlapping or that of a signal frame.")
            }
            Reason::ExceptionTable => ("exception-table", "Its exception table is not in the usual format."),
            Reason::AtomicSequence => (
                "atomic-sequence",
                "It has a load-reserved instruction whose store does not follow it, so counters might break the sequence.",
            ),
            Reason::NoScratchRegister => (
                "no-scratch-register",
                "A jump or a load would be out of reach, and no register is free to extend it.",
            ),
        }
    }
}
