//! The code that instrumentation inserts, read as one instruction that does nothing but overwrite registers.
//!
//! A counter is a known sequence on a word of the counters' segment. Anything longer takes some stack, saves
//! registers, and puts all back. What it stores in between is the runtime's business, and is not checked.

use std::ops::Range;

use super::text::Text;
use super::{Decoder, Flow, Insn, Registers, Usage};
use crate::verify::image::Image;

/// What an ISA's probes look like.
pub struct Forms {
    /// The mnemonics of each way to add one to a word.
    pub counters: &'static [&'static [&'static str]],
    pub stack_pointer: Registers,
    /// How many bytes below the stack pointer a program may use.
    pub red_zone: u64,
    /// The flags, where they count as a register, and the instruction that brings them back.
    pub flags: (Registers, &'static str),
    /// The registers that a linker's thunk loads its target into.
    pub thunk_registers: Registers,
    pub stack_step: fn(&Text) -> Option<StackStep>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StackStep {
    Adjust(u64),
    Save(Registers, u64),
    Restore(Registers, u64),
}

struct Reader<'r> {
    decoder: &'r mut dyn Decoder,
    image: &'r Image<'r>,
    counters: &'r Range<u64>,
    next: u64,
}

/// The probe that starts with `first`, if one does.
pub fn at(decoder: &mut dyn Decoder, image: &Image, counters: &Range<u64>, first: &Insn) -> Option<Insn> {
    let forms = decoder.probes();
    let mut reader = Reader { decoder, image, counters, next: first.address };
    let scratch = if first.writes == forms.stack_pointer && first.len >= 4 {
        reader.framed(forms)
    } else {
        reader.counter(forms, first)
    }?;
    let len = (reader.next - first.address).try_into().ok()?;
    Some(Insn { address: first.address, len, flow: Flow::Probe, scratch, ..Insn::default() })
}

/// The linker's thunk that starts with `first`, as one jump, although probes lie between its instructions.
pub fn thunk_at(
    decoder: &mut dyn Decoder,
    image: &Image,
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

impl Reader<'_> {
    fn read(&mut self) -> Insn {
        let insn = self.decoder.decode(self.image, self.next);
        self.next = insn.end();
        insn
    }

    /// This is slow: the decoder remembers instructions, but not their listings.
    fn text(&self, insn: &Insn) -> Option<Text> {
        Text::read(self.decoder.capstone(), self.image.memory(insn.address), insn.address)
    }

    fn is(&self, insn: &Insn, mnemonic: &str) -> bool {
        self.text(insn).is_some_and(|text| text.mnemonic == mnemonic)
    }

    fn stack_step(&self, forms: &Forms, insn: &Insn) -> Option<StackStep> {
        (insn.reads & forms.stack_pointer != 0).then(|| (forms.stack_step)(&self.text(insn)?))?
    }

    fn names_counters(&self, insn: &Insn) -> bool {
        insn.operands[0].is_some_and(|operand| match operand.usage {
            Usage::Anchor => {
                (self.counters.start - 0x800..self.counters.end + 0x800).contains(&operand.value)
            }
            usage => {
                usage != Usage::Constant && usage != Usage::Low && self.counters.contains(&operand.value)
            }
        })
    }

    /// Returns the registers that it overwrites.
    fn counter(&mut self, forms: &Forms, first: &Insn) -> Option<Registers> {
        let saves_flags = first.reads & forms.flags.0 != 0 && first.len == 1;
        (saves_flags || self.names_counters(first)).then_some(())?;
        forms.counters.iter().find_map(|mnemonics| {
            self.next = first.address;
            let read = |mnemonic: &&str| Some(self.read()).filter(|insn| self.is(insn, mnemonic));
            let insns: Vec<Insn> = mnemonics.iter().map(read).collect::<Option<_>>()?;
            let stays_in_counters =
                |insn: &Insn| insn.operand(Usage::Access).is_none() || self.names_counters(insn);
            let counts =
                insns.iter().any(|insn| self.names_counters(insn)) && insns.iter().all(stays_in_counters);
            let written = insns.iter().fold(0, |all, insn| all | insn.writes | insn.updates);
            counts.then_some(if saves_flags { written & !forms.flags.0 } else { written })
        })
    }

    fn framed(&mut self, forms: &Forms) -> Option<Registers> {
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
