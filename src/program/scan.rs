//! What one fragment or gap refers to.

use std::ops::Range;

use rayon::prelude::*;

use super::{Program, halves};
use crate::arch::{Code, Flaw, Flow, Insn, Operand, Registers, Usage};
use crate::base::Reason;
use crate::elf::{CANNOT_FOLLOW, Image, Plan, Relocation};
use crate::unwind::Handlers;
use crate::{Error, Result};

#[derive(Debug, Default)]
pub struct Scan {
    /// Direct calls, and the jumps and branches that leave it.
    pub transfers: Vec<Insn>,
    /// The operands that name code, or a section that moves.
    pub operands: Vec<Operand>,
    /// With a flaw, the decoding may be wrong: references pin or keep their targets, and are not patched.
    pub flaw: Option<Flaw>,
    pub(super) pinned: Option<Reason>,
    pub(super) section_references: Vec<(u64, usize)>,
    /// The data addresses that it takes.
    pub(super) anchors: Vec<u64>,
    pub(super) strays: Vec<u64>,
    pub(super) blind_spots: Vec<Range<u64>>,
    /// The landing pads and upper halves of addresses that it relies on in other fragments.
    pub(super) links: Vec<u64>,
    pub(super) jumps_indirectly: bool,
    /// Whether its last instruction is an ordinary one, after which the next fragment runs.
    pub(super) falls_through: bool,
    /// Whether it does so, or would if its last call returned.
    pub may_run_on: bool,
    pub(super) final_callee: Option<u64>,
    /// Whether its very last instruction is a call, so that its end is a return address.
    pub(super) ends_in_call: bool,
    /// Which of [`crate::arch::Facts::linkage_scratch`] it reads, and which it overwrites or hands to the ABI.
    pub(super) linkage_read: Registers,
    pub(super) linkage_written: Registers,
}

pub(super) fn cannot_follow() -> Error {
    Error::Declined(CANNOT_FOLLOW.into())
}

/// The section that a relocation points into, if that section moves.
pub(super) fn moving_section(program: &Program, plan: &Plan, relocation: &Relocation) -> Option<usize> {
    let section =
        &program.image.sections[relocation.symbol.section.filter(|&section| plan.moves(section))?];
    (section.address..=section.range().end).contains(&relocation.symbol.address).then_some(section.index)
}

/// By symbol, whether a relocation that names it may point into a section that moves. One that names none may too.
pub(super) fn mobile_symbols(image: &Image, plan: &Plan) -> Vec<bool> {
    let symbols = image.symbols.par_iter();
    symbols
        .map(|symbol| symbol.index == 0 || symbol.section.is_some_and(|section| plan.moves(section)))
        .collect()
}

impl Scan {
    /// `mobile` are the [`mobile_symbols`].
    pub(super) fn new(
        program: &Program,
        plan: &Plan,
        mobile: &[bool],
        range: Range<u64>,
        code: &mut Code,
    ) -> Result<Scan> {
        code.clear();
        program.decode(&range, code);
        let mut scan = Scan {
            jumps_indirectly: code.insns.iter().any(|insn| insn.flow == Flow::IndirectJump),
            ..Scan::default()
        };
        scan.note_ending(program, &range, code);
        scan.note_linkage(program, code);
        scan.operands.extend(halves::constants(program, &code.insns));
        scan.note_section_references(program, plan, mobile, &range, code)?;
        decode_overlapping(program, &range, code);

        let leaves =
            |insn: &Insn| (insn.flow == Flow::Call) | (insn.is_direct() & !range.contains(&insn.target));
        keep_only(&mut code.insns, leaves);
        scan.transfers = code.insns.clone();
        for operand in &code.operands {
            if operand.anchor != 0 && !range.contains(&operand.anchor) {
                scan.links.push(operand.anchor);
            }
            let is_code = program.image.section_at(operand.target).is_some_and(|section| section.is_code());
            match operand.usage {
                Usage::Page => {}
                _ if is_code || scan.section_references.iter().any(|&(insn, _)| insn == operand.insn) => {
                    scan.operands.push(*operand)
                }
                Usage::Whole | Usage::Low | Usage::Guess => scan.anchors.push(operand.target),
                Usage::High | Usage::Access => {}
            }
        }
        for fde in program.frames.fdes_in(&range).iter().filter(|fde| fde.lsda.is_some()) {
            let handlers = Handlers::read(program.image, &[fde]);
            scan.links.extend(handlers.iter().flat_map(Handlers::pads).filter(|pad| !range.contains(pad)));
        }
        scan.flaw = code.flaw;
        scan.strays = std::mem::take(&mut code.strays);
        scan.blind_spots = std::mem::take(&mut code.blind_spots);
        Ok(scan)
    }

    fn note_ending(&mut self, program: &Program, range: &Range<u64>, code: &Code) {
        let mut real = code.insns.iter().rev().filter(|insn| insn.flow != Flow::Nop).peekable();
        let ends_in_data = program.islands_in(range).any(|island| island.end == range.end);
        self.may_run_on = !ends_in_data && real.peek().is_none_or(|last| last.continues());
        self.falls_through = self.may_run_on && real.peek().is_none_or(|last| !last.may_not_return());
        if self.falls_through && code.insns.iter().all(|insn| matches!(insn.flow, Flow::Next | Flow::Nop)) {
            self.pinned = Some(Reason::Prefix);
        }
        self.ends_in_call = code.insns.last().is_some_and(|last| last.is_call() && last.end() == range.end);
        self.final_callee = real
            .find(|insn| insn.flow != Flow::Trap)
            .filter(|insn| insn.flow == Flow::Call)
            .map(|call| call.target);
    }

    fn note_linkage(&mut self, program: &Program, code: &Code) {
        let linkage = program.arch.facts().linkage_scratch;
        if linkage.is_empty() || code.flaw.is_some_and(|flaw| flaw != Flaw::Unsupported) {
            return;
        }
        for (insn, effects) in code.insns.iter().zip(program.arch.effects(program.image, &code.insns)) {
            self.linkage_read |= effects.reads & linkage;
            self.linkage_written |=
                if insn.flow == Flow::IndirectCall { linkage } else { effects.writes & linkage };
        }
    }

    /// The address alone cannot tell these: the end of one section is the start of the next.
    fn note_section_references(
        &mut self,
        program: &Program,
        plan: &Plan,
        mobile: &[bool],
        range: &Range<u64>,
        code: &Code,
    ) -> Result<()> {
        // What a file without relocations names in a section that moves, it would no longer find.
        let is_lost = |operand: &Operand| {
            let section = program.image.section_at(operand.target);
            matches!(operand.usage, Usage::Whole | Usage::Low | Usage::Access)
                && section.is_some_and(|section| plan.moves(section.index))
        };
        if !program.knows_references() && code.flaw.is_none() && code.operands.iter().any(is_lost) {
            return Err(cannot_follow());
        }
        let may_move = |symbol: u32| mobile.get(symbol as usize) != Some(&false);
        for relocation in program.image.relocations_in(range.clone()).naming(may_move) {
            let Some(section) = moving_section(program, plan, &relocation) else { continue };
            let bounds = program.image.sections[section].range();
            let operand = code.operands.iter().find(|operand| {
                operand.insn_range().contains(&relocation.site)
                    && (bounds.start..=bounds.end).contains(&operand.target)
            });
            // mold drops the symbol of a merged constant too. A distance from the instruction shows what is meant.
            let is_exact = |operand: &Operand| {
                operand.insn_range().contains(&relocation.site)
                    && operand.anchor == operand.insn
                    && matches!(operand.usage, Usage::Whole | Usage::Access)
            };
            let is_nameless = relocation.symbol.index == 0 && code.flaw.is_none();
            if is_nameless && operand.is_none() && code.operands.iter().any(is_exact) {
                continue;
            }
            let upper = operand.filter(|_| code.flaw.is_none()).ok_or_else(cannot_follow)?.insn;
            let halves =
                code.operands.iter().filter(|operand| operand.insn == upper || operand.anchor == upper);
            self.section_references.extend(halves.map(|operand| (operand.insn, section)));
        }
        Ok(())
    }
}

/// As `retain`, but with no branch on the outcome, which no processor would predict.
fn keep_only(insns: &mut Vec<Insn>, is_wanted: impl Fn(&Insn) -> bool) {
    let mut kept = 0;
    for index in 0..insns.len() {
        let insn = insns[index];
        insns[kept] = insn;
        kept += usize::from(is_wanted(&insn));
    }
    insns.truncate(kept);
}

/// A branch into the middle of an instruction shows that some code was misread, as happens after data. Reads
/// on from each such target, far enough for the two readings to meet, so that no reference is missed.
fn decode_overlapping(program: &Program, range: &Range<u64>, code: &mut Code) {
    const WINDOW: u64 = 256;
    let mut starts = vec![false; (range.end - range.start) as usize + 1];
    let outside = starts.len() - 1;
    let offset = |address: u64| (address.wrapping_sub(range.start) as usize).min(outside);
    starts[outside] = true;
    code.insns.iter().for_each(|insn| starts[offset(insn.address)] = true);
    let strays = code.insns.iter().filter(|insn| !starts[offset(insn.target)] && insn.is_direct());
    let misread: Vec<u64> = strays.map(|insn| insn.target).collect();
    for target in misread {
        let flaw = code.flaw;
        program.arch.decode(program.image, target..range.end.min(target + WINDOW), code);
        code.flaw = flaw.max(Some(Flaw::Undecodable));
    }
}
