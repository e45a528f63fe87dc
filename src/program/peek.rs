//! Finds code that reads code: a callee that looks at the bytes after its call, or a program that sums itself up.
//!
//! An address is followed through registers and stack slots for a short way, until something is loaded through it.

use smallvec::SmallVec;

use super::Program;
use crate::arch::{Effects, Flow, Insn, Memory, Op, Operand, Register, Registers, Traffic};

/// How many instructions one search reads.
const BUDGET: usize = 96;

/// Where the address is on one path.
#[derive(Clone, Default, PartialEq, Eq)]
struct Holders {
    registers: Registers,
    /// Each as a base and an offset.
    slots: SmallVec<[(Register, i64); 2]>,
}

struct Search<'s> {
    program: &'s Program<'s>,
    /// Whether it goes on into callees, which may be handed the address.
    follows_calls: bool,
    paths: SmallVec<[(u64, Holders); 8]>,
    budget: usize,
}

impl Program<'_> {
    /// Whether the function that a direct call goes to loads through its return address.
    pub fn is_inspected(&self, call: &Insn) -> bool {
        let Some(entry) = self.entry_id_at(call.target) else { return false };
        *self.inspects_caller[entry.0 as usize].get_or_init(|| {
            let facts = self.arch.facts();
            let registers = facts.link_register();
            let slots = registers.is_empty().then_some((facts.stack_pointer(), 0)).into_iter().collect();
            Search::new(self, false, call.target, Holders { registers, slots }).first_load().is_some()
        })
    }
}

impl Program<'_> {
    /// Whether a short loop without calls steps through memory from the address that an operand takes.
    pub(super) fn loops_over(&self, operand: &Operand) -> bool {
        const LONGEST_LOOP: usize = 48;
        let describe = |address| self.arch.describe(self.image.bytes_from(address), address);
        let run_from = |start| {
            let next = move |(insn, _): &(Insn, Effects)| insn.continues().then(|| describe(insn.end()));
            std::iter::successors(Some(describe(start)), next)
                .take(LONGEST_LOOP)
                .take_while(|(insn, _)| !insn.is_call())
        };
        let (taker, effects) = describe(operand.insn);
        let holders = Holders { registers: effects.writes, ..Holders::default() };
        let Some(load) = Search::new(self, true, taker.end(), holders).first_load() else { return false };
        let memory = self.arch.traffic(self.image.bytes_from(load.address)).reads.unwrap_or_default();
        let addressing: Registers = memory.base.into_iter().chain(memory.index).collect();
        run_from(load.address).filter(|(insn, _)| insn.is_direct() && insn.target <= load.address).any(
            |(back, _)| {
                let body: Vec<_> =
                    run_from(back.target).take_while(|(insn, _)| insn.address <= back.address).collect();
                let is_whole = body.last().is_some_and(|(last, _)| last.address == back.address);
                is_whole && body.iter().any(|(_, effects)| !(effects.clobbers & addressing).is_empty())
            },
        )
    }
}

impl<'s> Search<'s> {
    fn new(program: &'s Program, follows_calls: bool, start: u64, holders: Holders) -> Self {
        Search { program, follows_calls, paths: [(start, holders)].into_iter().collect(), budget: BUDGET }
    }

    /// The first instruction that is seen to load through the address.
    fn first_load(mut self) -> Option<Insn> {
        let mut next = 0;
        while let Some((start, holders)) = self.paths.get(next).cloned() {
            next += 1;
            if let Some(load) = self.read_path(start, holders) {
                return Some(load);
            }
        }
        None
    }

    fn read_path(&mut self, mut address: u64, mut holders: Holders) -> Option<Insn> {
        let Program { arch, image, .. } = self.program;
        while !holders.registers.is_empty() || !holders.slots.is_empty() {
            self.budget = self.budget.checked_sub(1)?;
            let bytes = Some(image.bytes_from(address)).filter(|bytes| !bytes.is_empty())?;
            let ((insn, effects), traffic) = (arch.describe(bytes, address), arch.traffic(bytes));
            if traffic.reads.is_some_and(|from| holders.addresses(from)) {
                return Some(insn);
            }
            match insn.flow {
                Flow::Next | Flow::Nop | Flow::Mark => {
                    holders.step(&effects, &traffic, arch.facts().stack_pointer())
                }
                Flow::Branch => self.fork(insn.target, &holders),
                Flow::Call if !self.follows_calls => return None,
                Flow::Jump | Flow::Call => {
                    self.fork(insn.target, &holders);
                    return None;
                }
                Flow::Trap | Flow::IndirectCall | Flow::IndirectJump | Flow::Return => return None,
            }
            address = insn.end();
        }
        None
    }

    fn fork(&mut self, start: u64, holders: &Holders) {
        if !self.paths.iter().any(|(known, theirs)| *known == start && theirs == holders) {
            self.paths.push((start, holders.clone()));
        }
    }
}

impl Holders {
    fn addresses(&self, memory: Memory) -> bool {
        [memory.base, memory.index].into_iter().flatten().any(|register| self.registers.contains(register))
    }

    fn is_in(&self, memory: Memory) -> bool {
        memory.index.is_none() && memory.base.is_some_and(|base| self.slots.contains(&(base, memory.offset)))
    }

    fn step(&mut self, effects: &Effects, traffic: &Traffic, stack_pointer: Register) {
        let holds = |register| self.registers.contains(register);
        let gained = match effects.op {
            Op::Move { to, from, .. } | Op::AddImmediate { to, from } if holds(from) => to.into(),
            Op::Add { to, left, right, .. } if holds(left) || holds(right) => to.into(),
            Op::Load { .. } | Op::Fetch if traffic.reads.is_some_and(|from| self.is_in(from)) => {
                effects.writes
            }
            _ => Registers::NONE,
        };
        let mut new_slots: SmallVec<[_; 2]> = SmallVec::new();
        match effects.op {
            Op::Store { from, to: Memory { base: Some(base), index: None, offset } } => {
                self.slots.retain(|slot| *slot != (base, offset));
                new_slots.extend(self.registers.contains(from).then_some((base, offset)));
            }
            // As when a frame pointer is set up.
            Op::Move { to, from, .. } => {
                new_slots.extend(self.slots.iter().filter(|slot| slot.0 == from).map(|slot| (to, slot.1)))
            }
            _ => {}
        }
        self.slots.retain(|(base, offset)| {
            let is_stepped = *base == stack_pointer && traffic.stack_step != 0;
            *offset -= if is_stepped { traffic.stack_step } else { 0 };
            is_stepped || !effects.clobbers.contains(*base)
        });
        self.slots.extend(new_slots);
        self.registers = (self.registers - effects.clobbers) | gained;
    }
}
