//! What the shared code needs to know about a target, where a number or a set can say it.

use std::ops::Range;

use object::elf;

use super::{Register, Registers, Transfer};

pub struct Facts {
    pub instruction_alignment: u64,
    pub longest_instruction: u8,
    /// Repeated over unused space.
    pub trap: &'static [u8],
    /// No-ops of rising length.
    pub nops: &'static [&'static [u8]],
    /// How far the shortest-reaching conditional branch goes without turning into two instructions.
    pub branch_reach: u64,
    /// How far a jump goes without a scratch register.
    pub jump_reach: u64,
    /// Whether calls stop at `jump_reach` too, so that a longer one needs a thunk.
    pub has_thunks: bool,
    /// The registers that a long jump can go through.
    pub jump_scratch: Registers,
    /// Callee-saved ones that serve too, where unwind tables no longer look in them. They have their DWARF numbers.
    pub jump_scratch_once_saved: Registers,
    /// The registers that new code may compute in, where they are dead. None is callee-saved: compilers tell
    /// the unwinder of a save some instructions late, so it may read a register that the program does not.
    pub general_scratch: Registers,
    /// The registers that the ABI lets a linker clobber on the way into a function.
    pub linkage_scratch: Registers,
    /// Those that a function must give back as it got them.
    pub preserved: Registers,
    /// Those that a call may overwrite and in which no compiler returns a result, less those set aside for linkers.
    pub expendable: Registers,
    /// Those of them in which the ABI passes arguments.
    pub expendable_arguments: Registers,
    /// What compilers push only to align the stack.
    pub stack_padding: Registers,
    /// The stack pointer is always a multiple of this.
    pub stack_alignment: i64,
    /// The dynamic relocation of a TLS descriptor, whose function is called indirectly and preserves all registers.
    pub tls_descriptor: elf::RelocationType,
    /// The bases from which a function addresses its frame.
    pub frame_registers: Registers,
    /// The call that functions expect, and the returns that only undo it.
    pub plain_call: Transfer,
    pub plain_returns: &'static [&'static [u8]],
    /// The registers by which a function can tell that it was called: the stack pointer and the link register.
    pub call_registers: Registers,
    /// Whether every compiler gives every function an FDE, so that code without one is made by hand.
    pub has_unwind_tables_by_default: bool,
    /// The stack pointer's number in unwind tables.
    pub dwarf_stack_pointer: gimli::Register,
    /// Likewise for the first registers. The others have their own numbers.
    pub dwarf_numbers: &'static [u16],
    /// The DWARF numbers of the registers that a call leaves as they were.
    pub dwarf_preserved: &'static [u16],
    pub dwarf_vendor: gimli::Vendor,
    /// The symbols that mark where code and data start within a code section, if the ABI has them.
    pub mapping_symbols: Option<[&'static [u8]; 2]>,
    /// The mark that an indirect jump to a function must land on, if the image enforces that.
    pub entry_mark: &'static [u8],
    /// The offsets in a 4 KiB page where an instruction that names an address trips a processor erratum.
    pub hazard: Option<Range<u64>>,
}

impl Facts {
    /// Whether a long jump is built in place, rather than sent through a thunk or not needed at all.
    pub fn jumps_need_scratch(&self) -> bool {
        !self.has_thunks && !self.jump_scratch.is_empty()
    }

    /// Where a plain call leaves its return address, unless that is on the stack.
    pub fn link_register(&self) -> Registers {
        self.call_registers - self.frame_registers
    }

    pub fn stack_pointer(&self) -> Register {
        (self.call_registers & self.frame_registers).first().expect("every ISA has a stack pointer")
    }

    pub fn frame_pointer(&self) -> Register {
        (self.frame_registers - self.call_registers).first().expect("every ISA has a frame pointer")
    }

    /// The bytes of stack that a call takes for its return address.
    pub fn call_depth(&self) -> i64 {
        if self.link_register().is_empty() { 8 } else { 0 }
    }

    pub fn dwarf_number(&self, Register(number): Register) -> gimli::Register {
        gimli::Register(self.dwarf_numbers.get(usize::from(number)).copied().unwrap_or(number.into()))
    }

    pub fn has_short_branches(&self) -> bool {
        self.branch_reach < self.jump_reach
    }

    pub fn fill_with_nops(&self, mut space: &mut [u8]) {
        while let Some(nop) = self.nops.iter().rfind(|nop| nop.len() <= space.len()) {
            space[..nop.len()].copy_from_slice(nop);
            space = &mut space[nop.len()..];
        }
    }
}
