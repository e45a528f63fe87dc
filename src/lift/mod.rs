//! Turns one function into a control-flow graph, or says why it cannot.

mod blocks;
mod dispatch;
mod table;

use std::cell::LazyCell;
use std::collections::BTreeSet;

use crate::Options;
use crate::arch::{Code, Flow, Insn, Usage};
use crate::base::Reason;
use crate::ir::Graph;
use crate::program::{Function, FunctionId, Program, Suspect};
use crate::unwind::Unwind;

/// A decoded function whose blocks are not final.
struct Draft<'p> {
    program: &'p Program<'p>,
    id: FunctionId,
    function: &'p Function,
    code: Code,
    unwind: Option<Unwind>,
    /// Whether each instruction starts a block.
    leaders: Vec<bool>,
    /// The inner addresses that code or data takes.
    labels: BTreeSet<u64>,
    pads: BTreeSet<u64>,
    /// By operand, its bit among those that take the same address. It is filled only to follow a dispatch.
    takers: Vec<u64>,
    /// By instruction, how many operands come before its own. Likewise.
    first_operands: Vec<u32>,
}

pub fn lift(program: &Program, id: FunctionId) -> Result<Graph, Reason> {
    let mut draft = Draft::new(program, id)?;
    draft.check_callees()?;
    draft.pair_halves()?;
    draft.check_islands()?;
    draft.cover_with_unwind_rows()?;
    draft.find_leaders()?;
    let dispatches = match program.knows_references() {
        true => dispatch::resolve(&mut draft)?,
        false => {
            draft.check_suspects()?;
            draft.check_split_stack()?;
            dispatch::copy_tables(&mut draft)?
        }
    };
    blocks::build(draft, &dispatches)
}

pub fn lift_unless_skipped(program: &Program, options: &Options, id: FunctionId) -> Result<Graph, Reason> {
    if is_skipped(program, options, id) { Err(Reason::Skipped) } else { lift(program, id) }
}

fn is_skipped(program: &Program, options: &Options, id: FunctionId) -> bool {
    let symbols =
        || program.function(id).fragments.iter().flat_map(|range| program.function_symbols_in(range));
    options.skip.iter().any(|pattern| {
        pattern.is_match(&program.name(id))
            || symbols().any(|symbol| pattern.is_match(program.image.symbols.name(symbol)))
    })
}

impl<'p> Draft<'p> {
    fn new(program: &'p Program<'p>, id: FunctionId) -> Result<Self, Reason> {
        let function = program.function(id);
        if let Some(reason) = function.pinned {
            return Err(reason);
        }
        let mut code = Code { insns: Vec::with_capacity(function.size() as usize / 3), ..Code::default() };
        function.fragments.iter().for_each(|range| program.decode(range, &mut code));
        let unwind = Unwind::read(program.image, program.frames, &function.fragments)?;
        let pads =
            unwind.iter().flat_map(|unwind| &unwind.handlers).flat_map(|handlers| handlers.pads()).collect();
        let (leaders, labels) = (vec![false; code.insns.len()], function.labels.iter().copied().collect());
        Ok(Draft {
            program,
            id,
            function,
            code,
            unwind,
            leaders,
            labels,
            pads,
            takers: Vec::new(),
            first_operands: Vec::new(),
        })
    }

    /// Whether `address` is in the function's code, and is not one of its entries.
    fn is_inner(&self, address: u64) -> bool {
        self.function.contains(address)
            && self.program.entry_at(address).is_none()
            && self.program.islands_in(&(address..address + 1)).next().is_none()
    }

    /// A callee that reads what follows its call must find there what it always did.
    fn check_callees(&self) -> Result<(), Reason> {
        let is_inspected = |insn| self.program.is_inspected(insn);
        match self.code.insns.iter().filter(|insn| insn.flow == Flow::Call).any(is_inspected) {
            true => Err(Reason::InnerCall),
            false => Ok(()),
        }
    }

    /// A copy would be wrong for a program that knows an instruction or a return address in the old code.
    fn check_suspects(&self) -> Result<(), Reason> {
        let is_named = |suspect: &Suspect| {
            self.code.index_of(suspect.address).is_some_and(|index| {
                !suspect.is_likely_a_number || self.code.insns[..index].last().is_some_and(Insn::is_call)
            })
        };
        if self.function.suspects.iter().any(is_named) { Err(Reason::InnerReference) } else { Ok(()) }
    }

    /// Split stacks call `__morestack`, which goes on after the return that follows the call. With no name to go by,
    /// that shows in a call made without a frame, where a compiler would jump.
    fn check_split_stack(&self) -> Result<(), Reason> {
        let has_no_frame = |call: &Insn| {
            self.unwind
                .as_ref()
                .is_some_and(|unwind| unwind.has_no_frame_at(self.program.frames, call.address))
        };
        let grows_stack = |pair: &[Insn]| {
            (pair[0].flow, pair[1].flow) == (Flow::Call, Flow::Return) && has_no_frame(&pair[0])
        };
        if self.code.insns.windows(2).any(grows_stack) { Err(Reason::InnerCall) } else { Ok(()) }
    }

    /// Tells each upper half of an address what its users in other fragments name.
    fn pair_halves(&mut self) -> Result<(), Reason> {
        for index in 0..self.code.operands.len() {
            let lower = self.code.operands[index];
            if lower.is_paired() {
                let upper =
                    self.code.operands_of(lower.anchor).next().map(|index| &mut self.code.operands[index]);
                let upper = upper.filter(|upper| upper.usage == Usage::Page || upper.target == lower.target);
                let upper = upper.ok_or(Reason::UnsupportedInstruction)?;
                (upper.usage, upper.target) = (Usage::High, lower.target);
            }
        }
        Ok(())
    }

    /// Marked data stays where it is. But assemblers also mark instructions that were written as numbers, so
    /// it must be read as data, and control must not run into it.
    fn check_islands(&self) -> Result<(), Reason> {
        let named = LazyCell::new(|| {
            self.code.operands.iter().map(|operand| operand.target).collect::<BTreeSet<u64>>()
        });
        for island in self.function.fragments.iter().flat_map(|range| self.program.islands_in(range)) {
            let before =
                &self.code.insns[..self.code.insns.partition_point(|insn| insn.address < island.start)];
            let last = before.iter().rev().find(|insn| insn.flow != Flow::Nop);
            let is_read = named.range(island).next().is_some();
            if last.is_some_and(|last| last.continues() && !(last.may_not_return() && is_read)) {
                return Err(Reason::DataInCode);
            }
        }
        Ok(())
    }

    /// A fragment with no FDE, such as a linker's erratum patch, has the state of the jump that leads to it.
    fn cover_with_unwind_rows(&mut self) -> Result<(), Reason> {
        let Some(unwind) = &mut self.unwind else { return Ok(()) };
        for range in &self.function.fragments {
            let rows = unwind.rows.overlapping(range.clone());
            let Some(first) = rows.first() else {
                let jump = self.code.insns.iter().find(|insn| insn.is_direct() && insn.target == range.start);
                jump.and_then(|jump| unwind.rows.inherit(range.clone(), jump.address))
                    .ok_or(Reason::UnwindTable)?;
                continue;
            };
            let end = rows
                .iter()
                .try_fold(range.start, |end, row| (row.range.start == end).then_some(row.range.end));
            let end = end.filter(|_| first.range.start == range.start).ok_or(Reason::UnwindTable)?;
            let rest = &self.code.insns[self.code.insns.partition_point(|insn| insn.address < end)..];
            if rest.iter().take_while(|insn| insn.address < range.end).any(|insn| !insn.is_padding()) {
                return Err(Reason::UnwindTable);
            }
        }
        Ok(())
    }

    /// Starts a block at `address`. Returns whether that is news, or `None` if no instruction starts there.
    fn lead(&mut self, address: u64) -> Option<bool> {
        Some(!std::mem::replace(&mut self.leaders[self.code.index_of(address)?], true))
    }

    fn find_leaders(&mut self) -> Result<(), Reason> {
        for index in 0..self.code.insns.len() {
            let insn = self.code.insns[index];
            if let Some(next) = self.code.insns.get(index + 1) {
                let ends_fragment =
                    self.function.fragments.binary_search_by_key(&insn.end(), |range| range.end).is_ok();
                self.leaders[index + 1] |= !insn.continues()
                    || insn.flow == Flow::Branch
                    || next.address != insn.end()
                    || ends_fragment;
            }
            if matches!(insn.flow, Flow::Jump | Flow::Branch) && self.function.contains(insn.target) {
                self.lead(insn.target).ok_or(Reason::Undecodable)?;
            }
        }
        for entry in &self.function.entries {
            self.lead(entry.address).ok_or(Reason::Undecodable)?;
        }
        self.leaders[0] = true;
        for pad in self.pads.clone() {
            self.lead(pad).filter(|_| pad != self.function.address()).ok_or(Reason::ExceptionTable)?;
        }
        let taken: Vec<u64> = self
            .code
            .operands
            .iter()
            .filter(|operand| {
                operand.usage != Usage::Page && (operand.usage != Usage::Guess || operand.is_short)
            })
            .map(|operand| operand.target)
            .collect();
        self.labels.extend(taken.into_iter().filter(|&target| self.is_inner(target)).collect::<Vec<_>>());
        let offsets = self
            .function
            .offsets
            .iter()
            .map(|offset| offset.target)
            .filter(|&target| self.function.contains(target));
        for address in offsets.chain(self.labels.clone()) {
            self.lead(address).ok_or(Reason::InnerReference)?;
        }
        match self.function.markers.iter().all(|&marker| self.code.index_of(marker).is_some()) {
            true => Ok(()),
            false => Err(Reason::AddressTable),
        }
    }

    /// The instruction indices of each block.
    fn block_ranges(&self) -> Vec<std::ops::Range<usize>> {
        let starts: Vec<usize> = (0..self.leaders.len())
            .filter(|&index| self.leaders[index])
            .chain([self.leaders.len()])
            .collect();
        starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }
}
