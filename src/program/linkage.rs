//! Finds out where the registers that the ABI sets aside for linkers really are free.
//!
//! A stub or a thunk on the way into a function may overwrite `t1` on RISC-V, and `x16` or `x17` on AArch64. But a
//! compiler that sees both sides of a call need not keep to that: clang passes values in `t1` to outlined code, and
//! gcc keeps it across a call to a function that it knows to leave it alone.

use foldhash::HashSet;
use rayon::prelude::*;

use super::{FunctionId, Program};
use crate::arch::{Flow, Insn, Register, Registers};

/// What is known about one register, by function.
struct Analysis<'a> {
    program: &'a Program<'a>,
    register: Register,
    callers: &'a [Vec<FunctionId>],
    /// Whether neither it nor anything that it calls overwrites the register.
    preserves: Vec<bool>,
    /// Whether it reads the value that its caller left there.
    takes: Vec<bool>,
}

/// By function, the linkage registers whose values must survive the way into it.
pub(super) fn needed(program: &Program) -> Vec<Registers> {
    let registers = program.arch.facts().linkage_scratch;
    let mut needed = vec![Registers::NONE; program.functions.len()];
    if registers.is_empty() {
        return needed;
    }
    let mut callers = vec![Vec::new(); program.functions.len()];
    for id in (0..program.functions.len() as u32).map(FunctionId) {
        callees(program, id).flatten().for_each(|callee| callers[callee.index()].push(id));
    }
    for register in registers.iter() {
        let (preserves, takes) = (Vec::new(), vec![false; needed.len()]);
        let mut analysis = Analysis { program, register, callers: &callers, preserves, takes };
        analysis.find_preservers();
        let readers = analysis.find_takers();
        let keeps = analysis.keepers(&readers);
        for index in (0..needed.len()).filter(|&index| keeps[index] || analysis.takes[index]) {
            needed[index] |= register.into();
        }
    }
    needed
}

/// `None` for each direct transfer that leads to no function, as one to the PLT does.
fn callees<'p>(program: &'p Program, id: FunctionId) -> impl Iterator<Item = Option<FunctionId>> + 'p {
    let transfers = program.scans_of(id).flat_map(|scan| &scan.transfers);
    transfers.map(|insn| program.function_at(insn.target)).filter(move |&callee| callee != Some(id))
}

impl Analysis<'_> {
    fn find_preservers(&mut self) {
        let program = self.program;
        let overwrites = |id| {
            program.scans_of(id).any(|scan| scan.linkage_written.contains(self.register))
                || callees(program, id).any(|callee| callee.is_none())
        };
        let mut pending: Vec<FunctionId> = program.ids().filter(|&id| overwrites(id)).collect();
        self.preserves = vec![true; program.functions.len()];
        while let Some(id) = pending.pop() {
            if std::mem::take(&mut self.preserves[id.index()]) {
                pending.extend(&self.callers[id.index()]);
            }
        }
    }

    /// Returns the functions that read the register, be it by passing it on.
    fn find_takers(&mut self) -> Vec<FunctionId> {
        let program = self.program;
        let reads =
            |id: &FunctionId| program.scans_of(*id).any(|scan| scan.linkage_read.contains(self.register));
        let mut pending: Vec<FunctionId> = program.ids().filter(reads).collect();
        let mut readers = Vec::new();
        while !pending.is_empty() {
            let takes = |id: &FunctionId| {
                let mut entries = program.function(*id).entries.iter();
                !self.takes[id.index()]
                    && entries.any(|entry| self.is_read_from(*id, entry.address, &mut HashSet::default()))
            };
            let takers: Vec<FunctionId> = pending.par_iter().copied().filter(takes).collect();
            readers.append(&mut pending);
            for id in takers {
                self.takes[id.index()] = true;
                pending.extend(&self.callers[id.index()]);
            }
            pending.sort_unstable();
            pending.dedup();
        }
        readers.sort_unstable();
        readers.dedup();
        readers
    }

    /// By function, whether some caller's value is in the register all the while that it runs.
    fn keepers(&self, readers: &[FunctionId]) -> Vec<bool> {
        let program = self.program;
        let relied_on = |&id: &FunctionId| {
            let mut harmless = HashSet::default();
            let calls = program.scans_of(id).flat_map(|scan| &scan.transfers).filter(|insn| insn.is_call());
            calls.filter_map(move |call| {
                let callee =
                    program.function_at(call.target).filter(|callee| self.preserves[callee.index()])?;
                self.is_read_from(id, call.end(), &mut harmless).then(|| harmless.clear()).map(|()| callee)
            })
        };
        let mut pending: Vec<FunctionId> = readers.par_iter().flat_map_iter(relied_on).collect();
        let mut keeps = vec![false; program.functions.len()];
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut keeps[id.index()], true) {
                pending.extend(callees(program, id).flatten());
            }
        }
        keeps
    }

    /// Whether a path from `start` reads the register before it overwrites it or returns. Paths that get to an
    /// address in `seen` are not followed again.
    fn is_read_from(&self, id: FunctionId, start: u64, seen: &mut HashSet<u64>) -> bool {
        let (program, function) = (self.program, self.program.function(id));
        let mut pending = vec![start];
        while let Some(address) = pending.pop() {
            if !function.contains(address) {
                if program.function_at(address).is_some_and(|next| self.takes[next.index()]) {
                    return true;
                }
                continue;
            }
            if !seen.insert(address) {
                continue;
            }
            let (insn, effects) = program.arch.describe(program.image.bytes_from(address), address);
            if effects.reads.contains(self.register) {
                return true;
            }
            if !effects.writes.contains(self.register) {
                pending.extend(self.successors(id, &insn));
            }
        }
        false
    }

    fn successors(&self, id: FunctionId, insn: &Insn) -> Vec<u64> {
        let function = self.program.function(id);
        let preserves =
            || self.program.function_at(insn.target).is_some_and(|callee| self.preserves[callee.index()]);
        match insn.flow {
            Flow::Next | Flow::Nop | Flow::Mark => vec![insn.end()],
            Flow::Branch => vec![insn.end(), insn.target],
            Flow::Call if preserves() && function.contains(insn.end()) => vec![insn.end(), insn.target],
            Flow::Call | Flow::Jump => vec![insn.target],
            Flow::IndirectJump => function
                .offsets
                .iter()
                .map(|offset| offset.target)
                .chain(function.labels.iter().chain(&function.guessed_targets).copied())
                .collect(),
            Flow::Trap | Flow::IndirectCall | Flow::Return => Vec::new(),
        }
    }
}
