//! Finds out whether a function reads the bytes at its return address.
//!
//! Runtimes put data after a call, often as the operand of a no-op, and the callee finds it through its return
//! address. So that address is followed through registers and stack slots to the loads that use it.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::isa::{Flow, Insn, InsnDecoder, Move, Registers, Usage};
use super::read::Unwinder;
use super::rewrite::Rewrite;

/// How many instructions of a callee are read.
const BUDGET: usize = 256;

/// What a callee does with its return address.
#[derive(Clone, Default)]
pub struct Peek {
    /// The bytes that it loads or skips, as offsets from that address. An offset may be negative.
    pub reads: Vec<Range<u64>>,
    /// Whether it takes the address as a value, and so might read anything there.
    pub takes_address: bool,
    /// Whether some of its code was not followed.
    pub is_partial: bool,
}

/// An offset from the stack pointer at the callee's entry, or from its return address.
#[derive(Clone, Copy, PartialEq)]
enum Tracked {
    Stack(u64),
    ReturnAddress(u64),
}

#[derive(Clone, Default)]
struct Holdings {
    registers: Vec<(Registers, Tracked)>,
    /// The stack slots that hold an offset from the return address.
    slots: Vec<(u64, Tracked)>,
}

/// Examines callees one after another, and remembers what their instructions do.
pub struct Examiner<'e> {
    rewrite: &'e Rewrite<'e>,
    decoder: &'e mut dyn InsnDecoder,
    unwinder: Unwinder<'e>,
    moves: HashMap<&'e [u8], Vec<Move>>,
}

impl<'e> Examiner<'e> {
    pub fn new(rewrite: &'e Rewrite<'e>, decoder: &'e mut dyn InsnDecoder) -> Self {
        let unwinder = Unwinder::new(rewrite.images.old, rewrite.frames.old);
        Examiner { rewrite, decoder, unwinder, moves: HashMap::default() }
    }

    /// With no `link` register, the return address is on top of the stack.
    pub fn examine(&mut self, entry: u64, link: Registers) -> Peek {
        let (image, stack) = (self.rewrite.images.old, self.decoder.stack_pointer());
        let mut start = Holdings::default();
        start.set(stack, Some(Tracked::Stack(0)));
        start.set(link, Some(Tracked::ReturnAddress(0)));
        start.slots.extend((link == 0).then_some((0, Tracked::ReturnAddress(0))));

        let (mut peek, mut seen, mut pending) = (Peek::default(), HashSet::default(), vec![(entry, start)]);
        while let Some((address, mut held)) = pending.pop() {
            if seen.len() == BUDGET {
                return Peek { is_partial: true, ..peek };
            }
            if !seen.insert(address) {
                continue;
            }
            let insn = self.decoder.decode(image, address);
            match insn.flow {
                Flow::Return | Flow::IndirectJump => held.leave(&insn, stack, &mut peek),
                Flow::Trap => {}
                Flow::Jump => pending.push((insn.target, held)),
                Flow::Branch => pending.extend([(insn.target, held.clone()), (insn.end(), held)]),
                Flow::Call | Flow::IndirectCall if self.surely_returns(&insn) => {
                    let frame = stack | self.decoder.frame_pointer();
                    held.registers.retain(|(register, value)| {
                        register & frame != 0 && matches!(value, Tracked::Stack(_))
                    });
                    pending.push((insn.end(), held));
                }
                Flow::Call | Flow::IndirectCall => peek.is_partial = true,
                Flow::Next | Flow::Unknown | Flow::Nop | Flow::Mark | Flow::Probe => {
                    let is_involved = held.registers.iter().any(|(register, _)| insn.reads & register != 0);
                    held.step(&insn, if is_involved { self.moves_of(&insn) } else { &[] }, link, &mut peek);
                    // A function that this one jumps to has its own use for those bytes.
                    if let Some(Tracked::Stack(top)) = held.get(stack).filter(|_| link != 0) {
                        held.slots.retain(|&(slot, _)| slot as i64 >= top as i64);
                    }
                    pending.push((insn.end(), held));
                }
            }
        }
        peek
    }

    /// What follows a call that never returns may have another frame, in which the slots mean something else.
    fn surely_returns(&mut self, call: &Insn) -> bool {
        let rules = self.unwinder.rules(call.address);
        rules.is_some() && rules == self.unwinder.rules(call.end()) && !self.rewrite.tiles.ends_at(call.end())
    }

    fn moves_of(&mut self, insn: &Insn) -> &[Move] {
        let (image, decoder) = (self.rewrite.images.old, &self.decoder);
        let bytes = image.bytes(&(insn.address..insn.end())).unwrap_or_default();
        let read = || decoder.text(image, insn.address).map(|text| decoder.moves(&text)).unwrap_or_default();
        self.moves.entry(bytes).or_insert_with(read)
    }
}

impl Tracked {
    fn plus(self, amount: u64) -> Tracked {
        match self {
            Tracked::Stack(offset) => Tracked::Stack(offset.wrapping_add(amount)),
            Tracked::ReturnAddress(offset) => Tracked::ReturnAddress(offset.wrapping_add(amount)),
        }
    }
}

impl Holdings {
    fn get(&self, wanted: Registers) -> Option<Tracked> {
        self.registers.iter().find(|&&(register, _)| register == wanted).map(|&(_, value)| value)
    }

    fn set(&mut self, registers: Registers, value: Option<Tracked>) {
        self.registers.retain(|(register, _)| register & registers == 0);
        self.registers.extend(value.filter(|_| registers != 0).map(|value| (registers, value)));
    }

    fn slot(&self, address: Option<Tracked>) -> Option<Tracked> {
        self.slots
            .iter()
            .find(|&&(offset, _)| address == Some(Tracked::Stack(offset)))
            .map(|&(_, value)| value)
    }

    fn step(&mut self, insn: &Insn, moves: &[Move], link: Registers, peek: &mut Peek) {
        let mut unexplained = insn.writes | insn.updates;
        for &step in moves {
            let address = |base, offset| self.get(base).map(|value| value.plus(offset));
            let (to, value) = match step {
                Move::Add { to, from, amount } => (to, address(from, amount)),
                Move::Load { to, base, offset, size } => {
                    if let Some(Tracked::ReturnAddress(start)) = address(base, offset) {
                        peek.reads.push(start..start.wrapping_add(size.into()));
                    }
                    (to, self.slot(address(base, offset)))
                }
                Move::Store { from, base, offset } => {
                    if let Some(Tracked::Stack(slot)) = address(base, offset) {
                        self.slots.retain(|&(other, _)| other != slot);
                        let value = self.get(from).filter(|value| matches!(value, Tracked::ReturnAddress(_)));
                        self.slots.extend(value.map(|value| (slot, value)));
                    }
                    continue;
                }
            };
            peek.takes_address |=
                matches!(value, Some(Tracked::ReturnAddress(_))) && (to != link || link == 0);
            self.set(to, value);
            unexplained &= !to;
        }
        self.set(unexplained, None);
    }

    /// A callee that returns past its return address has skipped some data.
    fn leave(&self, exit: &Insn, stack: Registers, peek: &mut Peek) {
        let target = if exit.reads == stack { self.slot(self.get(stack)) } else { self.get(exit.reads) };
        match target.map(|target| target.plus(exit.operand(Usage::Low).unwrap_or(0))) {
            Some(Tracked::ReturnAddress(skipped)) => peek.reads.extend((skipped != 0).then_some(0..skipped)),
            _ => peek.is_partial |= exit.flow != Flow::Return,
        }
    }
}
