//! Checks that new code unwinds to the same caller at every instruction, whatever frame it has.
//!
//! The old rules at the start say which values the caller has. The new rules, applied to the new side, must find those.

use std::rc::Rc;

use super::values::{Side, State, Value};
use super::{Apart, Path};
use crate::verify::both::Both;
use crate::verify::isa::{Flow, Insn, Registers, each_register};
use crate::verify::mismatch::Mismatch;
use crate::verify::read::{Rules, SavedRegisters, TraceRule};
use crate::verify::unwinding::{RULES_DIFFER, STACK_TRACE_DIFFERS};

/// A value with an offset, or the word at one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Sum(Value, i64),
    Word(Value, i64),
}

/// What an unwinder finds.
#[derive(PartialEq, Eq)]
struct View {
    stack: Found,
    /// The return address, and whether it is taken to be signed.
    address: (Found, bool),
    preserved: Vec<Found>,
}

/// The rules of an old instruction, and the frame that it had.
#[derive(Clone)]
struct Peer {
    rules: Option<Rules>,
    trace: Option<TraceRule>,
    top: i64,
    /// Its saved words, unless both sides had the same frame at the last pair.
    slots: Option<Vec<i64>>,
    is_in_callee: bool,
}

#[derive(Clone, Default)]
pub struct Caller {
    /// Whether the old code has rules in `.eh_frame`, and in `.sframe`.
    has_rules: bool,
    has_trace: bool,
    /// `None` if the rules have expressions.
    view: Option<Rc<View>>,
    /// The caller's stack pointer by `.sframe`, if that counts from this one.
    traced_stack: Option<i64>,
    /// Compilers' rules are often wrong in epilogues. Where both sides have the same frame, new code may be as wrong as the
    /// old instructions since the last pair, or as the call that it stands for.
    peers: Vec<Peer>,
    is_level: bool,
}

fn sum(value: Value, amount: i64) -> (Value, i64) {
    match value {
        Value::Stack(offset) => (Value::Stack(0), offset + amount),
        _ => (value, amount),
    }
}

impl Apart<'_, '_, '_> {
    pub(super) fn caller_at_start(&mut self, state: &State) -> Caller {
        let (address, walker) = (self.start.old, &mut *self.walker);
        let trace = walker.rewrite.stack_traces.old.rule(address);
        let (has_rules, saved) =
            (walker.unwinders.old.rules(address).is_some(), walker.unwinders.old.saved(address));
        Caller {
            has_rules,
            has_trace: trace.is_some(),
            view: saved.and_then(|saved| self.view(&saved, &state.old)).map(Rc::new),
            traced_stack: trace.and_then(|rule| rule.distance),
            peers: Vec::new(),
            is_level: true,
        }
    }

    /// For a side entry. Its function has rules if the old callee has.
    pub(super) fn caller_after_call(&mut self, path: &Path) -> Caller {
        let (convention, side) = (self.walker.decoder.convention(), &path.state.new);
        let stack = path.state.top(side) + convention.call_depth();
        let view = View {
            stack: Found::Sum(Value::Stack(0), stack),
            address: (Found::Sum(Value::ReturnAddress, 0), false),
            preserved: each_register(convention.preserved)
                .map(|register| found(side.get(register)))
                .collect(),
        };
        let here = Peer { is_in_callee: true, ..self.peer(path.at.old, &path.state) };
        Caller {
            has_rules: self.walker.unwinders.old.rules(path.at.old).is_some(),
            has_trace: self.walker.rewrite.stack_traces.old.rule(path.at.old).is_some(),
            view: Some(Rc::new(view)),
            traced_stack: Some(stack),
            peers: path.caller.peers.iter().cloned().chain([here]).collect(),
            is_level: false,
        }
    }

    fn view(&self, saved: &SavedRegisters, side: &Side) -> Option<View> {
        let convention = self.walker.decoder.convention();
        let (base, offset) = sum(side.get(convention.register(saved.base)?), saved.offset);
        let find = |number: u16, register: Option<Registers>| {
            let Some(distance) = saved.offset_of(number) else { return Some(found(side.get(register?))) };
            let known = (base == Value::Stack(0)).then(|| side.slot(offset + distance)).flatten();
            Some(known.map_or(Found::Word(base, offset + distance), found))
        };
        let address = match find(saved.return_register, Some(convention.link).filter(|&link| link != 0))? {
            Found::Sum(Value::Signed { is_first, .. }, _) if saved.is_signed => {
                (found(if is_first { Value::First(convention.link) } else { Value::ReturnAddress }), false)
            }
            other => (other, saved.is_signed),
        };
        let preserved = each_register(convention.preserved)
            .map(|register| find(convention.number(register), Some(register)));
        Some(View { stack: Found::Sum(base, offset), address, preserved: preserved.collect::<Option<_>>()? })
    }

    fn peer(&mut self, address: u64, state: &State) -> Peer {
        let trace = self.walker.rewrite.stack_traces.old.rule(address);
        let (rules, top) = (self.walker.unwinders.old.rules(address), state.top(&state.old));
        Peer { rules, trace, top, slots: None, is_in_callee: false }
    }

    /// Before an old instruction runs. An unwinder looks a call up by its last byte.
    pub(super) fn note_peer(&mut self, path: &mut Path, insn: &Insn) {
        let address = if insn.flow == Flow::Call { insn.end() - 1 } else { insn.address };
        let is_in_callee = path.calls.old.is_some();
        let slots = (is_in_callee || !path.caller.is_level).then(|| path.state.old.offsets().collect());
        path.caller.peers.push(Peer { slots, is_in_callee, ..self.peer(address, &path.state) });
    }

    fn has_same_frames(&self, state: &State) -> bool {
        let convention = self.walker.decoder.convention();
        state.is_level() && state.differing_registers() & (convention.preserved | convention.link) == 0
    }

    /// After a pair.
    pub(super) fn forget_peers(&mut self, path: &mut Path) {
        path.caller.peers.retain(|peer| !peer.is_in_callee);
        if path.calls.old.is_none() {
            path.caller.is_level = self.has_same_frames(&path.state);
            let own = path.caller.peers.pop().filter(|_| path.caller.is_level);
            path.caller.peers = own.into_iter().collect();
        }
    }

    /// For a new instruction that is about to run, and for the old one if they are a pair.
    pub(super) fn check_unwinding(
        &mut self,
        path: &Path,
        old: Option<&Insn>,
        new: &Insn,
    ) -> Result<(), Mismatch> {
        let (at, caller, state) = (Both { new: new.address, ..path.at }, &path.caller, &path.state);
        let top = state.top(&state.new);
        let is_level = caller.is_level || self.has_same_frames(state);
        let here = (old.is_none() && is_level && path.calls.old.is_none()).then(|| self.peer(at.old, state));
        let has_same_frame = |peer: &&Peer| {
            (peer.top, peer.is_in_callee) == (top, path.calls.new.is_some())
                && peer.slots.as_ref().is_none_or(|slots| state.new.offsets().eq(slots.iter().copied()))
        };
        let peers = || caller.peers.iter().chain(&here).filter(has_same_frame);
        // A frame that both sides have built since the start is level by now, but was not at the last pair.
        let is_own_pair = old.is_some() && path.calls.old.is_none();
        let is_faithful = !is_own_pair || state.is_level();

        let trace = self.walker.rewrite.stack_traces.new.rule(new.address);
        let traces_alike = |rule: TraceRule| {
            rule.distance.zip(caller.traced_stack).is_none_or(|(distance, stack)| top + distance == stack)
                && (rule.distance.is_some() || state.is_level() || path.calls.old.is_some())
        };
        let is_traced =
            trace.is_some_and(traces_alike) || is_faithful && peers().any(|peer| peer.trace == trace);
        if caller.has_trace && !is_traced {
            return Err(Mismatch::at(at, STACK_TRACE_DIFFERS));
        }
        if !caller.has_rules {
            return Ok(());
        }
        let frame = self
            .walker
            .unwinders
            .new
            .frame(new.address)
            .filter(|frame| frame.range.contains(&(new.end() - 1)));
        let rules = frame.ok_or(Mismatch::at(at, "the unwind rules are missing"))?.rules(new.address);
        if is_faithful && peers().any(|peer| peer.rules == rules) {
            return Ok(());
        }
        let saved = self.walker.unwinders.new.saved(new.address);
        let view = saved.as_ref().and_then(|saved| self.view(saved, &state.new));
        let keeps_others = !is_own_pair || {
            let (convention, before) =
                (self.walker.decoder.convention(), self.walker.unwinders.old.saved(at.old));
            let others = |saved: &SavedRegisters| {
                let is_other =
                    |number: u16| number != saved.return_register && convention.register(number).is_none();
                saved.offsets.iter().copied().filter(|&(number, _)| is_other(number)).collect::<Vec<_>>()
            };
            before.as_deref().map(others) == saved.as_deref().map(others)
        };
        match view.is_some() && view.as_ref() == caller.view.as_deref() && keeps_others {
            true => Ok(()),
            false => Err(Mismatch::at(at, RULES_DIFFER)),
        }
    }

    /// In inlined code an exception must do what it did at the call, and the callee must have let it pass.
    pub(super) fn check_handler(&mut self, path: &Path, old: &Insn, new: &Insn) -> Result<(), Mismatch> {
        let frame = self.walker.unwinders.old.frame(old.address).filter(|_| old.flow != Flow::Branch);
        let has_pad = frame.is_some_and(|frame| frame.handler(old.end() - 1).flatten().is_some());
        if has_pad && (path.calls.old.is_some() || self.check_together(path).is_err()) {
            return Err(Mismatch::at(path.at, "an exception is handled differently"));
        }
        self.walker
            .check_handler(Both { old: &Insn { flow: new.flow, ..path.calls.old.unwrap_or(*old) }, new })
    }
}

fn found(value: Value) -> Found {
    match sum(value, 0) {
        (Value::Stored(offset), _) => Found::Word(Value::Stack(0), offset),
        (value, offset) => Found::Sum(value, offset),
    }
}
