//! Whether old code can do without a register, given that no compiler keeps a value in one across a call to a function
//! that overwrites it on some path.
//!
//! [`crate::verify::liveness`] does not assume that, and so takes junk that a caller reads for a value.

use foldhash::HashSet;

use super::state::Walker;
use crate::verify::isa::{Flow, Insn, Registers, each_register};

/// How many instructions one search reads.
const BUDGET: usize = 4096;

/// The rest of a function.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub function: u64,
    pub start: u64,
    /// Whether the register has the value that the function got. Only then may a convention decide.
    pub is_from_caller: bool,
}

impl Walker<'_, '_> {
    /// `None` if the code may need the register, or else whether the answer relies on a convention. Each stretch returns
    /// to the next.
    pub fn is_spare(&mut self, register: Registers, stretches: &[Stretch]) -> Option<bool> {
        let (&Stretch { function, start, is_from_caller }, callers) = stretches.split_first()?;
        let (convention, rewrite) = (self.decoder.convention(), self.rewrite);
        let is_volatile = (convention.expendable | self.decoder.linkage_registers()) & register != 0;
        let is_expendable = is_from_caller && is_volatile;
        // To a callee, any value is one from its caller.
        let carries_nothing = |is_in_callee| {
            (is_from_caller || is_in_callee) && is_volatile && convention.arguments & register == 0
        };
        let (mut pending, mut seen, mut is_assumed) = (vec![(start, false)], HashSet::default(), false);
        while let Some((address, is_in_callee)) = pending.pop() {
            if !seen.insert((address, is_in_callee)) {
                continue;
            }
            let insn = self.decode_old(address);
            let is_allowed = match insn.flow {
                _ if insn.reads & register != 0 => return None,
                // Compilers set the low byte of a register whatever the rest holds.
                _ if insn.updates & register != 0 => is_in_callee && carries_nothing(true),
                _ if (insn.writes | insn.scratch) & register != 0 => continue,
                _ if seen.len() > BUDGET => return carries_nothing(false).then_some(true),
                Flow::Return if is_in_callee => continue,
                Flow::Return => {
                    let entry = rewrite.tiles.at(function).map_or(function, |tile| tile.range.start);
                    is_expendable && (self.overwrites(function, register) || self.overwrites(entry, register))
                        || self.is_spare(register, callers).is_some()
                }
                Flow::IndirectCall | Flow::IndirectJump | Flow::Trap => carries_nothing(is_in_callee),
                _ => {
                    let is_call = insn.flow == Flow::Call;
                    let ends = is_call
                        && (rewrite.tiles.ends_at(insn.end()) || self.overwrites(insn.target, register));
                    pending.extend((insn.continues() && !ends).then_some((insn.end(), is_in_callee)));
                    pending.extend(insn.is_direct().then_some((insn.target, is_in_callee || is_call)));
                    continue;
                }
            };
            is_assumed = is_allowed.then_some(true)?;
        }
        Some(is_assumed)
    }

    /// Whether the function at `entry` gets nothing in some registers. Code may still read them, as when it spills a
    /// variable that has no value yet.
    pub fn reads_only_junk(&mut self, registers: Registers, entry: u64) -> bool {
        let whole = Stretch { function: entry, start: entry, is_from_caller: true };
        each_register(registers).all(|register| self.is_spare(register, &[whole]).is_some())
    }

    /// A jump through the second link register is a return.
    fn decode_old(&mut self, address: u64) -> Insn {
        let insn = self.decoder.decode(self.rewrite.images.old, address);
        let returns =
            insn.flow == Flow::IndirectJump && insn.reads & self.decoder.convention().second_link != 0;
        if returns { Insn { flow: Flow::Return, ..insn } } else { insn }
    }

    /// Whether some path from `entry` overwrites a register, or calls unknown code. Mere updates may cancel out.
    pub fn overwrites(&mut self, entry: u64, register: Registers) -> bool {
        if let Some(&known) = self.walk.overwritten.get(&(entry, register)) {
            return known;
        }
        let (mut pending, mut seen) = (vec![entry], HashSet::default());
        let found = loop {
            let Some(address) = pending.pop() else { break false };
            let insn = self.decode_old(address);
            if insn.writes & !insn.reads & register != 0
                || self.rewrite.is_in_plt(address)
                || matches!(insn.flow, Flow::IndirectCall | Flow::IndirectJump)
            {
                break true;
            }
            let goes_on = insn.continues()
                && insn.flow != Flow::Trap
                && !(insn.is_call() && self.rewrite.tiles.ends_at(insn.end()));
            let onward =
                goes_on.then_some(insn.end()).into_iter().chain(insn.is_direct().then_some(insn.target));
            pending.extend(onward.filter(|&next| seen.insert(next)));
        };
        self.walk.overwritten.insert((entry, register), found);
        found
    }
}
