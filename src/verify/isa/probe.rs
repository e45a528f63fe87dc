//! The code that instrumentation inserts, read as one instruction that does nothing but overwrite registers.
//!
//! A counter is a known sequence on a word of the counters' segment. Anything longer takes some stack, saves
//! registers, and puts all back. What it stores in between is the runtime's business, and is not checked.

use std::ops::Range;

use super::decoder::{InsnDecoder, ProbeForms};
use super::insn::{Flow, Insn, Move, Registers, Usage};
use crate::verify::read::ElfFile;

#[derive(Clone, Copy, PartialEq)]
enum StackStep {
    Adjust(u64),
    Save(Registers, u64),
    Restore(Registers, u64),
}

struct ProbeReader<'r> {
    decoder: &'r mut dyn InsnDecoder,
    image: &'r ElfFile<'r>,
    counters: &'r Range<u64>,
    next: u64,
}

/// The probe that starts with `first`, if one does.
pub fn at(
    decoder: &mut dyn InsnDecoder,
    image: &ElfFile,
    counters: &Range<u64>,
    first: &Insn,
) -> Option<Insn> {
    let (forms, stack_pointer) = (decoder.probes(), decoder.stack_pointer());
    let mut reader = ProbeReader { decoder, image, counters, next: first.address };
    let scratch = if first.writes == stack_pointer && first.len >= 4 {
        reader.framed(forms)
    } else {
        reader.counter(forms, first).or_else(|| reader.guarded(forms, first))
    }?;
    let len = (reader.next - first.address).try_into().ok()?;
    Some(Insn { address: first.address, len, flow: Flow::Probe, scratch, ..Insn::default() })
}

/// The linker's thunk that starts with `first`, as one jump, although probes lie between its instructions.
pub fn thunk_at(
    decoder: &mut dyn InsnDecoder,
    image: &ElfFile,
    counters: &Range<u64>,
    first: &Insn,
) -> Option<Insn> {
    const MOST_STEPS: usize = 12;
    let register = Some(first.writes).filter(|&register| register & decoder.probes().thunk_registers != 0)?;
    let literal = |address| image.unsigned(address, 8).filter(|_| image.is_code(address));
    let mut target = first.operand(Usage::High).or_else(|| literal(first.operand(Usage::Access)?))?;
    let (mut next, mut scratch) = (first.end(), register);
    for _ in 0..MOST_STEPS {
        let insn = decoder.decode(image, next);
        let insn = at(decoder, image, counters, &insn).unwrap_or(insn);
        (next, scratch) = (insn.end(), scratch | insn.scratch);
        match (insn.flow, [insn.reads, insn.writes].map(|used| used == register), insn.operand(Usage::Low)) {
            (Flow::Probe | Flow::Nop, ..) => {}
            (Flow::Next, [true, true], Some(offset)) => target = target.wrapping_add(offset),
            (Flow::Next, [true, true], None) => target = literal(target)?,
            (Flow::IndirectJump, [true, _], _) => {
                let len = (next - first.address).try_into().ok()?;
                return Some(Insn {
                    address: first.address,
                    len,
                    flow: Flow::Jump,
                    target,
                    scratch,
                    ..Insn::default()
                });
            }
            _ => break,
        }
    }
    None
}

impl ProbeReader<'_> {
    fn read(&mut self) -> Insn {
        let insn = self.decoder.decode(self.image, self.next);
        self.next = insn.end();
        insn
    }

    fn is(&self, insn: &Insn, mnemonic: &str) -> bool {
        self.decoder.text(self.image, insn.address).is_some_and(|text| text.mnemonic == mnemonic)
    }

    fn stack_step(&self, forms: &ProbeForms, insn: &Insn) -> Option<StackStep> {
        let stack = self.decoder.stack_pointer();
        (insn.reads & stack != 0 && insn.writes & forms.flags.0 == 0).then_some(())?;
        match self.decoder.moves(&self.decoder.text(self.image, insn.address)?)[..] {
            [Move::Add { to, from, amount }] if [to, from] == [stack; 2] => Some(StackStep::Adjust(amount)),
            [Move::Store { from: from @ 1.., base, offset }] if base == stack => {
                Some(StackStep::Save(from, offset))
            }
            [Move::Load { to: to @ 1.., base, offset, .. }] if base == stack => {
                Some(StackStep::Restore(to, offset))
            }
            _ => None,
        }
    }

    fn names_counters(&self, insn: &Insn) -> bool {
        insn.operands[0].is_some_and(|operand| match operand.usage {
            Usage::Anchor => (self.counters.start.saturating_sub(0x800)..self.counters.end + 0x800)
                .contains(&operand.value),
            usage => {
                usage != Usage::Constant && usage != Usage::Low && self.counters.contains(&operand.value)
            }
        })
    }

    /// Returns the registers that it overwrites.
    fn counter(&mut self, forms: &ProbeForms, first: &Insn) -> Option<Registers> {
        let saves_flags = first.reads & forms.flags.0 != 0 && first.len == 1;
        (saves_flags || self.names_counters(first)).then_some(())?;
        forms.counters.iter().find_map(|mnemonics| {
            self.next = first.address;
            let read = |mnemonic: &&str| Some(self.read()).filter(|insn| self.is(insn, mnemonic));
            let insns: Vec<Insn> = mnemonics.iter().map(read).collect::<Option<_>>()?;
            let stays_in_counters =
                |insn: &Insn| insn.operand(Usage::Access).is_none() || self.names_counters(insn);
            let is_start = |address| address == self.next || insns.iter().any(|insn| insn.address == address);
            let counts = insns.iter().any(|insn| self.names_counters(insn))
                && insns
                    .iter()
                    .all(|insn| stays_in_counters(insn) && (!insn.is_direct() || is_start(insn.target)));
            let written = insns.iter().fold(0, |all, insn| all | insn.writes | insn.updates);
            counts.then_some(if saves_flags { written & !forms.flags.0 } else { written })
        })
    }

    /// A test of the counters, and a branch to a probe that jumps straight back.
    fn guarded(&mut self, forms: &ProbeForms, test: &Insn) -> Option<Registers> {
        (self.names_counters(test) && self.is(test, "cmp")).then_some(())?;
        self.next = test.end();
        let branch = Some(self.read()).filter(|branch| branch.flow == Flow::Branch)?;
        let first = self.decoder.decode(self.image, branch.target);
        self.next = first.address;
        let is_framed = first.writes == self.decoder.stack_pointer();
        let scratch = if is_framed { self.framed(forms) } else { self.counter(forms, &first) }?;
        let back = self.read();
        self.next = branch.end();
        (back.flow == Flow::Jump && back.target == self.next).then_some(scratch | test.writes | test.updates)
    }

    fn framed(&mut self, forms: &ProbeForms) -> Option<Registers> {
        const LONGEST: usize = 2048;
        let first = self.read();
        let StackStep::Adjust(taken) = self.stack_step(forms, &first)? else { return None };
        let room = taken.wrapping_neg().checked_sub(forms.red_zone).filter(|&room| room <= 512)?;
        let (mut restores, mut body) = (Vec::new(), Vec::new());
        let (mut kept, mut counts) = (0, false);
        loop {
            let insn = self.read();
            match self.stack_step(forms, &insn) {
                Some(StackStep::Save(register, offset))
                    if body.is_empty() && offset == 8 * restores.len() as u64 =>
                {
                    restores.push(Some(StackStep::Restore(register, offset)));
                    kept |= register;
                }
                Some(StackStep::Adjust(given)) if given == taken.wrapping_neg() => break,
                _ if insn.flow == Flow::Nop && !counts => {}
                step => body.push((insn, step)),
            }
            counts |= self.names_counters(&insn);
            kept |= if insn.len == 1 && self.is(&insn, forms.flags.1) { forms.flags.0 } else { 0 };
            // The runtime's data is named at once, which tells a probe from a function's prologue.
            let is_probe = !restores.is_empty() && (counts || body.len() < 4) && body.len() < LONGEST;
            (is_probe && matches!(insn.flow, Flow::Next | Flow::Nop | Flow::Jump | Flow::Branch))
                .then_some(())?;
        }
        let (inside, tail) = body.split_at(body.len().checked_sub(restores.len())?);
        let extent = inside.first()?.0.address..=tail.first()?.0.address;
        let is_closed = inside.iter().all(|(insn, _)| !insn.is_direct() || extent.contains(&insn.target));
        let is_restored =
            tail.iter().map(|(_, step)| step).eq(&restores) && 8 * restores.len() as u64 <= room;
        let written = inside.iter().fold(0, |all, (insn, _)| all | insn.writes | insn.updates);
        (counts && is_closed && is_restored).then_some(written & !kept)
    }
}
