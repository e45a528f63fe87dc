//! Runs a pair of instructions, which must do the same to the same values.

use super::values::{Value, agree};
use super::{Apart, FRAMES_DIFFER, Path};
use crate::verify::both::Both;
use crate::verify::isa::{Flow, Insn, Move, Registers, Usage, each_register};
use crate::verify::mismatch::Mismatch;
use crate::verify::walk::compare::INSTRUCTIONS_DIFFER;

/// Each register that the old instruction names, and the one that the new one has in its place.
#[derive(Default)]
struct Renaming(Vec<Both<Registers>>);

impl Renaming {
    fn of(&self, old: Registers) -> Registers {
        self.0.iter().find(|pair| pair.old == old).map_or(old, |pair| pair.new)
    }

    fn of_all(&self, old: Registers) -> Registers {
        each_register(old).fold(0, |all, register| all | self.of(register))
    }
}

impl Apart<'_, '_, '_> {
    /// Returns the instructions, with a widened form as one.
    pub(super) fn run_pair(&mut self, path: &mut Path, insns: Both<Insn>) -> Result<Both<Insn>, Mismatch> {
        let (old, new, at) = (insns.old, self.walker.widened(&insns.old, insns.new), path.at);
        let differ = Mismatch::at(at, INSTRUCTIONS_DIFFER);
        let (images, is_inlined) = (self.walker.rewrite.images, path.calls.old.is_some());
        let renaming = match (old.flow, new.flow) {
            _ if path.calls.new.is_some() => return Err(self.check_together(path).err().unwrap_or(differ)),
            (Flow::IndirectJump, Flow::IndirectCall) if is_inlined => {
                self.walker.decoder.is_call_for(images, &old, &new).then(Renaming::default)
            }
            (Flow::Return | Flow::IndirectJump, _) if !is_inlined => self.renaming(&old, &new),
            (Flow::Next | Flow::Unknown | Flow::Branch, _) => self.renaming(&old, &new),
            (Flow::Call | Flow::IndirectCall | Flow::Trap, _) if old.flow == new.flow => {
                return Err(self.check_together(path).err().unwrap_or(differ));
            }
            _ => None,
        };
        let renaming = renaming.ok_or(differ)?;
        self.check_sources(path, &old, &renaming)?;
        self.walker.compare_operands(Both { old: &old, new: &new })?;
        self.has_drifted |= !path.state.is_level() || !renaming.0.is_empty();
        // Without relocations, the addresses that code builds are guesses, and any of them may hit a label by chance.
        let rewrite = self.walker.rewrite;
        self.check_anonymous(path, at, |address| !rewrite.keeps_old_code || rewrite.is_entry(address))?;
        self.note_old(path, &old);
        self.check_unwinding(path, Some(&old), &new)?;
        self.check_handler(path, &old, &new)?;
        self.walker.count(&old);
        self.forget_peers(path);

        match (old.flow, path.calls.old) {
            (Flow::IndirectJump, Some(call)) => {
                path.state.new = self.after_call(&path.state.new, &new);
                self.walker.found.summary.assumed += usize::from(self.check_together(path)?);
                self.resume_after(&call, &new)?;
            }
            (Flow::IndirectJump | Flow::Return, _) => {
                self.walker.found.summary.assumed += usize::from(self.check_together(path)?);
                if old.flow == Flow::IndirectJump {
                    self.walker.walk.labels.add_jump(old, new.address);
                }
            }
            _ if (old.writes | old.updates) & self.walker.decoder.stack_pointer() != 0 => {
                return Err(Mismatch::at(at, FRAMES_DIFFER));
            }
            _ => self.set_results(path, Both { old: &old, new: &new }, &renaming),
        }
        Ok(Both { old, new })
    }

    /// `None` if the two differ in more than their registers and their address operands.
    fn renaming(&mut self, old: &Insn, new: &Insn) -> Option<Renaming> {
        (old.flow == new.flow).then_some(())?;
        if old.shape == new.shape {
            return Some(Renaming::default());
        }
        let (decoder, images) = (&self.walker.decoder, self.walker.rewrite.images);
        let (before, after) = (decoder.form(images.old, old)?, decoder.form(images.new, new)?);
        // Those numbers are compared as operands.
        let operands = old.operands.iter().flatten().zip(new.operands.iter().flatten());
        let may_differ =
            |usage| matches!(usage, Usage::Address | Usage::Access | Usage::High | Usage::Anchor);
        let addresses = operands.filter(|(old, new)| old.value != new.value || may_differ(old.usage)).count();
        let differing = before.numbers.iter().zip(&after.numbers).filter(|(old, new)| old != new).count();
        (before.template == after.template && differing <= addresses).then_some(())?;

        let pairs = before.registers.iter().zip(&after.registers).map(|(&old, &new)| Both { old, new });
        let renaming = Renaming(pairs.collect());
        let is_consistent =
            |pair: &Both<Registers>| renaming.of(pair.old) == pair.new && (pair.old == 0) == (pair.new == 0);
        let results = |insn: &Insn| insn.writes | insn.updates;
        (renaming.0.iter().all(is_consistent)
            && renaming.of_all(results(old)) == results(new)
            && results(old).count_ones() == results(new).count_ones()
            && new.reads & !renaming.of_all(old.reads | old.updates) == 0)
            .then_some(renaming)
    }

    fn check_sources(&mut self, path: &mut Path, old: &Insn, renaming: &Renaming) -> Result<(), Mismatch> {
        let (decoder, state) = (&self.walker.decoder, &path.state);
        // The flags are not told apart, so any instruction that leaves them may read them.
        let flags = decoder.probes().flags.0 & !old.writes;
        let sources = match old.flow {
            // The stack is compared once the new side has made its call.
            Flow::IndirectJump | Flow::Return if path.calls.old.is_some() => {
                old.reads & !decoder.stack_pointer()
            }
            _ => old.reads | old.updates | flags,
        };
        if each_register(sources)
            .any(|register| !agree(state.old.get(register), Some(state.new.get(renaming.of(register)))))
        {
            return Err(Mismatch::at(path.at, "an instruction reads another value"));
        }
        match old.flow == Flow::Return || self.may_use_stack(path, old, sources) {
            true => Ok(()),
            false => Err(Mismatch::at(path.at, FRAMES_DIFFER)),
        }
    }

    /// Whether the new side has as much of the frame as a pair can reach, with the same words in it.
    fn may_use_stack(&self, path: &mut Path, old: &Insn, sources: Registers) -> bool {
        let (decoder, state, mut agrees) = (&self.walker.decoder, &mut path.state, true);
        let offset_of =
            |register| if let Value::Stack(offset) = state.old.get(register) { Some(offset) } else { None };
        if let Some(mut lowest) = each_register(sources).filter_map(offset_of).min() {
            let text = decoder.text(self.walker.rewrite.images.old, old.address);
            for step in text.map_or(Vec::new(), |text| decoder.moves(&text)) {
                let (base, offset, size) = match step {
                    Move::Load { base: base @ 1.., offset, size, .. } => (base, offset, size.into()),
                    Move::Store { base: base @ 1.., offset, .. } => (base, offset, 1),
                    Move::Add { from: base @ 1.., amount, .. } => (base, amount, 0),
                    _ => continue,
                };
                let Value::Stack(start) = state.old.get(base) else { continue };
                let offset = start.wrapping_add(offset as i64);
                if base & (decoder.stack_pointer() | decoder.frame_pointer()) != 0 {
                    agrees &= size == 0 || state.touch(offset, size);
                    lowest = lowest.min(offset);
                } else if size != 0 {
                    // A pointer to a local does not lead out of it, whatever code that never runs would do with it.
                    state.forget_loads(offset, size);
                }
            }
            state.floor = state.floor.min(lowest.max(state.top(&state.old)));
            state.named = state.named.min(lowest);
        }
        if path.calls.old.is_none() {
            state.floor = state.floor.min(state.named.max(state.top(&state.old)));
        }
        agrees && state.top(&state.new) <= state.floor
    }

    fn set_results(&mut self, path: &mut Path, insns: Both<&Insn>, renaming: &Renaming) {
        let (state, results) = (&mut path.state, insns.old.writes | insns.old.updates);
        let clobbered = state.fresh();
        state.new.set(insns.new.scratch, clobbered);
        for register in each_register(results) {
            let value = state.fresh();
            state.old.set(register, value);
            state.new.set(renaming.of(register), value);
        }
        state.unchanged &= !results;
    }
}
