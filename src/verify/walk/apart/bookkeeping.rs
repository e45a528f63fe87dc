//! Runs the instructions that one side may have without the other.

use super::values::{Side, Value};
use super::{Apart, Path};
use crate::verify::both::Both;
use crate::verify::claim::MovedCall;
use crate::verify::isa::{Flow, Insn, Move, Registers, Text, Usage, each_register};
use crate::verify::liveness::Need;
use crate::verify::mismatch::Mismatch;

/// Judges the word that a store or a load has at an offset. A store names its register and its value.
type Judge<'j> = &'j dyn Fn(i64, Option<(Registers, Value)>) -> Option<Value>;

impl Apart<'_, '_, '_> {
    /// Whether both instructions add a lower half of 0 to an address, and so only look like copies.
    pub(super) fn completes_address(&self, insns: &Both<Insn>) -> bool {
        let is_zero =
            |insn: &Insn| insn.operand(Usage::Low) == Some(0) && insn.reads & self.stack_pointer() == 0;
        is_zero(&insns.old) && is_zero(&insns.new) && self.is_lower_half(&insns.old)
    }

    fn is_lower_half(&self, old: &Insn) -> bool {
        let relocations = || self.walker.rewrite.images.old.relocations_in(old.address..old.end()).iter();
        let half = old.operands[0].filter(|operand| operand.usage == Usage::Low);
        half.is_some_and(|half| {
            relocations().any(|relocation| self.walker.decoder.partner(relocation, &half).is_some())
        })
    }

    /// Returns whether the instruction is bookkeeping, and so has run.
    pub(super) fn keep_old_books(
        &mut self,
        path: &mut Path,
        insn: &Insn,
        new: u64,
    ) -> Result<bool, Mismatch> {
        let Some(side) = self.after_old(path, insn, new)? else { return Ok(false) };
        let call = path.calls.old;
        // The old side may be ahead, at a label that the new one will reach through a side entry.
        let rewrite = self.walker.rewrite;
        self.check_anonymous(path, Both { old: insn.address, new }, |address| rewrite.is_entry(address))?;
        self.note_old(path, insn);
        let state = &mut path.state;
        let mut side = side;
        state.unchanged &= !insn.writes;
        path.left = path.left.map(|(callee, unchanged)| (callee, unchanged & !insn.writes));
        for step in self.moves_of_old(insn) {
            if let Move::Load { to, offset, .. } = step
                && let slot = state.top(&state.old).wrapping_add(offset as i64)
                && state.old.slot(slot).is_some()
                && to & self.saved_registers() != 0
            {
                state.unchanged |= to;
                side.spend(|offset| offset == slot);
            }
        }
        let top = state.top(&side);
        side.spend(|offset| offset < top);
        if top > state.top(&state.old) {
            state.named = state.named.max(top);
        }
        state.old = side;
        state.floor = state.floor.max(state.top(&state.old));
        path.at.old = match (insn.flow, call) {
            (Flow::Call, _) => {
                (state.unchanged_in_caller, state.unchanged) = (state.unchanged, Registers::MAX);
                path.calls.old = Some(*insn);
                insn.target
            }
            (Flow::Return, Some(call)) => self.leave_callee(path, &call, new)?,
            _ => insn.end(),
        };
        Ok(true)
    }

    fn stack_pointer(&self) -> Registers {
        self.walker.decoder.stack_pointer()
    }

    fn saved_registers(&self) -> Registers {
        let convention = self.walker.decoder.convention();
        convention.preserved | convention.link | convention.padding
    }

    fn moves_of_old(&self, insn: &Insn) -> Vec<Move> {
        let decoder = &self.walker.decoder;
        decoder
            .text(self.walker.rewrite.images.old, insn.address)
            .map_or(Vec::new(), |text| decoder.moves(&text))
    }

    fn after_old(&mut self, path: &Path, insn: &Insn, new: u64) -> Result<Option<Side>, Mismatch> {
        let (state, image, at) =
            (&path.state, self.walker.rewrite.images.old, Both { old: insn.address, new });
        match (insn.flow, path.calls.old) {
            (Flow::Call, None) => return Ok(Some(self.after_call(&state.old, insn))),
            (Flow::Return, Some(call)) => {
                let is_plain = self.walker.decoder.undoes_call(image, &call, insn);
                let side =
                    self.after_return(&state.old, &call).filter(|_| is_plain && path.calls.new.is_none());
                return side.map(Some).ok_or(Mismatch::at(at, "the callee does not return as it was called"));
            }
            (Flow::Next, _) if !self.is_lower_half(insn) => {}
            _ => return Ok(None),
        }
        let Some(text) = self.walker.decoder.text(image, insn.address) else { return Ok(None) };
        let padding = self.walker.decoder.convention().padding;
        let is_padding =
            insn.reads & padding != 0 && text.mnemonic == "push" && self.is_blind_to_padding(insn.address);
        let saved =
            self.saved_registers() & state.unchanged & if text.mnemonic == "push" { !0 } else { !padding };
        let is_plain_store = insn.writes == 0 && insn.updates == 0 && insn.reads & self.stack_pointer() != 0;
        let saved = if is_plain_store { saved & !self.undescribed(insn, saved & insn.reads) } else { saved };
        let judge = |offset, stored| match stored {
            Some((register, value)) => {
                (saved & register != 0).then_some(if is_padding { Value::Junk } else { value })
            }
            None => state.loaded(&state.old, offset),
        };
        let side = self.after(&state.old, &text, &judge);
        Ok(side.map(|mut side| {
            side.set(insn.writes & self.walker.decoder.probes().flags.0, Value::Junk);
            side
        }))
    }

    /// Those of some stored registers that the unwind rules never call saved. With `preserve_none` they hold arguments.
    fn undescribed(&mut self, store: &Insn, mut registers: Registers) -> Registers {
        let (convention, unwinder) = (self.walker.decoder.convention(), &mut self.walker.unwinders.old);
        let Some(end) = unwinder.frame(store.address).map(|frame| frame.range.end) else { return 0 };
        for address in (store.address..end).step_by(self.walker.decoder.alignment()) {
            let Some(saved) = unwinder.saved(address).filter(|_| registers != 0) else { return 0 };
            registers = each_register(registers)
                .filter(|&register| saved.offset_of(convention.number(register)).is_none())
                .sum();
        }
        registers
    }

    /// Compilers push a register to align the stack. Its value does not matter if the function has no way to get at it.
    fn is_blind_to_padding(&mut self, address: u64) -> bool {
        let (rewrite, stack, padding) =
            (self.walker.rewrite, self.stack_pointer(), self.walker.decoder.convention().padding);
        let Some(range) = rewrite.tiles.at(address).map(|tile| tile.range.clone()) else { return false };
        let mut address = range.start;
        while address < range.end {
            let insn = self.walker.decoder.decode(rewrite.images.old, address);
            let moves = if insn.reads & stack != 0 { self.moves_of_old(&insn) } else { Vec::new() };
            match moves[..] {
                [] | [Move::Add { .. }, Move::Store { .. }] => {}
                [Move::Add { to, .. }] if to == stack => {}
                [Move::Load { base, .. }] if base != stack && insn.flow != Flow::Next => {}
                [Move::Load { to, .. }, Move::Add { .. }] if to != padding => {}
                _ => return false,
            }
            address = insn.end();
        }
        true
    }

    /// Returns where the old side goes on.
    fn leave_callee(&mut self, path: &mut Path, call: &Insn, new: u64) -> Result<u64, Mismatch> {
        let (state, link) = (&mut path.state, call.writes & !self.stack_pointer());
        if self.walker.need(call.end(), link) == Need::Read {
            return Err(Mismatch::at(Both { old: call.end(), new }, "the caller needs its return address"));
        }
        state.old.set(link, Value::Junk);
        state.forget_freed_slots();
        let expendable = each_register(state.unchanged & self.walker.decoder.convention().expendable);
        state.lost |=
            expendable.filter(|&register| self.walker.overwrites(call.target, register)).sum::<Registers>();
        path.left = Some((call.target, state.unchanged));
        state.unchanged &= std::mem::take(&mut state.unchanged_in_caller);
        (path.calls.old, path.last) = (None, Some(*call));
        self.forget_overwritten(path);
        self.walker.found.calls.push(MovedCall::new(self.walker.decoder, call, new, 0));
        Ok(call.end())
    }

    /// A caller has no use for a register that its callee overwrites on another path.
    fn forget_overwritten(&mut self, path: &mut Path) {
        let Some((callee, unchanged)) = path.left else { return };
        let expendable =
            path.state.differing_registers() & unchanged & self.walker.decoder.convention().expendable;
        let lost: Registers =
            each_register(expendable).filter(|&register| self.walker.overwrites(callee, register)).sum();
        path.state.old.set(lost, Value::Junk);
        self.walker.found.summary.assumed += usize::from(lost != 0);
    }

    /// Likewise for the new side. It may only save what the old side has saved, and in the same slot, and
    /// it may not give up stack that is in use.
    pub(super) fn keep_new_books(&mut self, path: &mut Path, insn: &Insn) -> Result<bool, Mismatch> {
        if insn.flow == Flow::Call && path.calls.old.is_some() && self.is_other_call(path.at.old, insn) {
            return Ok(false);
        }
        let (state, padding) = (&path.state, self.walker.decoder.convention().padding);
        let side = match (insn.flow, path.calls) {
            (Flow::Call, Both { old: Some(call), new: None })
                if (insn.shape, insn.scratch) == (call.shape, 0) =>
            {
                self.after_call(&state.new, insn)
            }
            (Flow::Next, _) => {
                let judge =
                    |offset, stored: Option<(Registers, Value)>| match (state.old.slot(offset), stored) {
                        (Some(old), Some((register, value))) => {
                            (old == value || old == Value::Junk && register == padding).then_some(value)
                        }
                        (Some(Value::Junk), None) => state.new.slot(offset).or(Some(Value::Junk)),
                        (_, None) => state.loaded(&state.new, offset),
                        (None, Some(_)) => None,
                    };
                let text = self.walker.decoder.text(self.walker.rewrite.images.new, insn.address);
                let Some(side) = text.and_then(|text| self.after(&state.new, &text, &judge)) else {
                    return Ok(false);
                };
                side
            }
            _ => return Ok(false),
        };
        if path.state.top(&side) > path.state.floor {
            return Ok(false);
        }
        self.check_unwinding(path, None, insn)?;
        let flags = path.state.fresh();
        path.state.new = side;
        path.state.new.set(insn.writes & self.walker.decoder.probes().flags.0, flags);
        (path.at.new, path.has_jumped, path.passed.new) = (insn.end(), insn.flow == Flow::Call, Vec::new());
        self.forget_overwritten(path);
        if insn.flow == Flow::Call {
            (path.at.new, path.calls.new) = (insn.target, Some(*insn));
            path.caller = self.caller_after_call(path);
        }
        Ok(true)
    }

    pub(super) fn after_call(&self, side: &Side, call: &Insn) -> Side {
        let (mut side, stack) = (side.clone(), self.stack_pointer());
        side.set(call.writes & !stack & !self.walker.decoder.probes().flags.0, Value::ReturnAddress);
        if let (Value::Stack(top), 0) = (side.get(stack), self.walker.decoder.convention().link) {
            side.set(stack, Value::Stack(top - 8));
            side.store(top - 8, Value::ReturnAddress);
        }
        side
    }

    fn after_return(&self, side: &Side, call: &Insn) -> Option<Side> {
        let (mut side, stack) = (side.clone(), self.stack_pointer());
        let address = match (side.get(stack), call.writes & !stack) {
            (Value::Stack(top), 0) => {
                side.set(stack, Value::Stack(top + 8));
                side.slot(top)?
            }
            (_, 0) => return None,
            (_, link) => side.get(link),
        };
        (address == Value::ReturnAddress).then_some(side)
    }

    /// A side after an instruction, if that is bookkeeping.
    fn after(&self, side: &Side, text: &Text, judge: Judge) -> Option<Side> {
        let (mut next, stack, link) =
            (side.clone(), self.stack_pointer(), self.walker.decoder.convention().link);
        let offset = |side: &Side, base, amount: u64| match side.get(base) {
            Value::Stack(offset) => Some(offset.wrapping_add(amount as i64)),
            _ => None,
        };
        if text.is_any(&["paciasp", "autiasp"]) {
            let top = offset(side, stack, 0)?;
            let value = match (text.mnemonic == "paciasp", side.get(link)) {
                (true, Value::First(_)) => Value::Signed { is_first: true, stack: top },
                (true, Value::ReturnAddress) => Value::Signed { is_first: false, stack: top },
                (false, Value::Signed { is_first: true, stack }) if stack == top => Value::First(link),
                (false, Value::Signed { is_first: false, stack }) if stack == top => Value::ReturnAddress,
                _ => return None,
            };
            next.set(link, value);
            return Some(next);
        }
        let (moves, mut lowest) = (self.walker.decoder.moves(text), i64::MAX);
        for step in &moves {
            match *step {
                Move::Add { to: 0, .. } | Move::Add { from: 0, .. } => return None,
                Move::Add { to, from, amount } if to == stack || from == stack => {
                    next.set(to, Value::Stack(offset(&next, from, amount)?));
                }
                Move::Add { to, from, amount: 0 } if to != from && text.mnemonic != "add" => {
                    next.set(to, next.get(from))
                }
                Move::Store { from: from @ 1.., base, offset: amount } if base == stack => {
                    let offset = offset(&next, base, amount)?;
                    next.store(offset, judge(offset, Some((from, next.get(from))))?);
                    lowest = lowest.min(offset);
                }
                Move::Load { to: to @ 1.., base, offset: amount, size: 8 }
                    if base == stack && to != stack =>
                {
                    next.set(to, judge(offset(&next, base, amount)?, None)?);
                }
                _ => return None,
            }
        }
        (!moves.is_empty() && lowest >= offset(&next, stack, 0)?).then_some(next)
    }
}
