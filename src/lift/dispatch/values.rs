//! What registers and stack slots hold, as far as that bears on a dispatch.

use smallvec::SmallVec;

use crate::arch::{Effects, Flow, Memory, Op, Register, Registers, Usage, Width};
use crate::lift::Draft;
use crate::lift::table::Formula;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Value {
    /// It came from elsewhere: a caller, a callee or memory.
    #[default]
    Unknown,
    /// The result of other arithmetic.
    Computed,
    Address(u64, Takers),
    /// An address plus something.
    Indexed(u64, Takers),
    /// Loaded from a table by the instruction at index `load`.
    Entry {
        table: u64,
        width: Width,
        load: u32,
        takers: Takers,
    },
    Target(Formula),
    /// It depends on the path.
    Conflict,
}

/// Which of the instructions that take one address a value may come from, as a bit for each. Equal addresses can mean
/// different things: the end of an array is the start of the table after it.
pub(super) type Takers = u64;

/// How the values of two paths combine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Join {
    /// What one path knows holds. The graph has edges that never run, such as those out of `abort()`, and a
    /// compiler's dispatch sees the same table on all the others.
    Hopeful,
    /// Only what all paths agree on holds.
    Strict,
}

pub(super) enum Event {
    /// The instruction adds a table's entry, which that instruction loaded, to a base.
    Target(Formula, usize, Takers),
    /// The instruction computes with an inner address in some other way, or accesses memory through it.
    Misuse,
}

#[derive(Clone, Default)]
pub(super) struct State {
    /// Every block has a state, and few registers hold more than this about a value. Those in no set are unknown.
    computed: Registers,
    conflicting: Registers,
    detailed: Registers,
    details: SmallVec<[(Register, Value); 2]>,
    /// The frame slots that hold an address or a target. Those that hold other results are too many, so they are kept
    /// only up to the next branch or call: unoptimized code stores a target just before it jumps there.
    slots: Vec<(Slot, Value)>,
}

type Slot = (Register, i64);

/// Bounds the work per edge in a function that spills a great many addresses.
const MOST_SLOTS: usize = 64;

impl Value {
    pub fn is_computed(self) -> bool {
        match self {
            Value::Computed | Value::Indexed(..) => true,
            // A table of absolute addresses may have 32-bit entries.
            Value::Entry { width, .. } => width.bytes < 4,
            _ => false,
        }
    }

    fn join(self, other: Value, join: Join) -> Value {
        match (self, other) {
            _ if self == other => self,
            (Value::Address(address, own), Value::Address(same, more)) if address == same => {
                Value::Address(address, own | more)
            }
            (Value::Indexed(address, own), Value::Indexed(same, more)) if address == same => {
                Value::Indexed(address, own | more)
            }
            (Value::Entry { table, width, load, takers }, Value::Entry { takers: more, .. })
                if other == (Value::Entry { table, width, load, takers: more }) =>
            {
                Value::Entry { table, width, load, takers: takers | more }
            }
            _ if join == Join::Strict => Value::Conflict,
            (Value::Unknown, value)
            | (value, Value::Unknown)
            | (Value::Computed, value)
            | (value, Value::Computed) => value,
            _ => Value::Conflict,
        }
    }

    fn extend(self, to: Width) -> Value {
        match self {
            _ if to.bytes == 8 => self,
            Value::Entry { table, width, load, takers } if width.bytes == to.bytes => {
                Value::Entry { table, width: to, load, takers }
            }
            Value::Entry { width, .. } if width.bytes < to.bytes && (to.signed || !width.signed) => self,
            // A file that is not position-independent keeps addresses in 32 bits.
            Value::Address(..) | Value::Unknown if to.bytes == 4 => self,
            _ => Value::Computed,
        }
    }
}

impl State {
    pub fn get(&self, register: Register) -> Value {
        if self.detailed.contains(register) {
            self.details.iter().find(|detail| detail.0 == register).map(|detail| detail.1).unwrap_or_default()
        } else if self.conflicting.contains(register) {
            Value::Conflict
        } else if self.computed.contains(register) {
            Value::Computed
        } else {
            Value::Unknown
        }
    }

    fn set(&mut self, registers: Registers, value: Value) {
        if !(self.detailed & registers).is_empty() {
            self.details.retain(|detail| !registers.contains(detail.0));
        }
        for set in [&mut self.computed, &mut self.conflicting, &mut self.detailed] {
            *set = *set - registers;
        }
        match value {
            Value::Unknown => {}
            Value::Computed => self.computed |= registers,
            Value::Conflict => self.conflicting |= registers,
            _ => {
                self.detailed |= registers;
                self.details.extend(registers.iter().map(|register| (register, value)));
            }
        }
    }

    /// Returns whether anything changed.
    pub fn join(&mut self, other: &State, join: Join) -> bool {
        let mut has_changed = false;
        let may_change = match join {
            Join::Hopeful => (other.computed - self.computed) | other.conflicting | other.detailed,
            Join::Strict => Registers::ALL,
        };
        for register in (may_change - self.conflicting).iter() {
            let known = self.get(register);
            let joined = known.join(other.get(register), join);
            if joined != known {
                self.set(register.into(), joined);
                has_changed = true;
            }
        }
        let mut update = |known: &mut Value, value: Value| {
            let joined = known.join(value, join);
            has_changed |= std::mem::replace(known, joined) != joined;
        };
        for (index, &(place, value)) in other.slots.iter().enumerate() {
            // Most paths have filled their slots in the same order.
            let same = self.slots.get(index).filter(|slot| slot.0 == place).map(|_| index);
            let index = same.or_else(|| self.slots.iter().position(|slot| slot.0 == place));
            let index = index.unwrap_or(self.slots.len());
            self.slots
                .extend((index == self.slots.len() && index < MOST_SLOTS).then_some((place, Value::Unknown)));
            self.slots.get_mut(index).into_iter().for_each(|slot| update(&mut slot.1, value));
        }
        has_changed
    }

    /// Applies the instruction at `index`.
    pub fn step(&mut self, draft: &Draft, index: usize, effects: &Effects, join: Join) -> Option<Event> {
        let number = draft.first_operands[index] as usize;
        let operand =
            draft.code.operands.get(number).filter(|operand| operand.insn == draft.code.insns[index].address);
        let named = |usage| {
            let operand = operand.filter(|operand| operand.usage == usage)?;
            Some(Value::Address(operand.target, draft.takers[number]))
        };
        let slot = |memory: Memory| {
            let base =
                memory.base.filter(|&base| draft.program.arch.facts().frame_registers.contains(base))?;
            (memory.index.is_none() && join == Join::Hopeful).then_some((base, memory.offset))
        };
        // Where addresses are constants, one instruction can name a label and add to it.
        let is_arithmetic = !matches!(effects.op, Op::Constant { .. }) && !effects.writes.is_empty();
        let names_label =
            matches!(named(Usage::Whole), Some(Value::Address(address, _)) if draft.is_inner(address));
        let mut event = (is_arithmetic && names_label).then_some(Event::Misuse);
        let mut uses = |registers: &[Option<Register>]| {
            let is_label = |&register: &Register| matches!(self.get(register), Value::Address(address, _) if draft.is_inner(address));
            if registers.iter().flatten().any(is_label) {
                event = Some(Event::Misuse);
            }
        };
        let is_half = operand.is_some_and(|operand| operand.is_short);
        let completed = named(Usage::Low).or(named(Usage::Guess).filter(|_| is_half));
        let result = match effects.op {
            Op::Constant { to } => Some((to, named(Usage::Whole).unwrap_or(Value::Computed))),
            Op::Move { to, .. } | Op::AddImmediate { to, .. } if completed.is_some() => {
                completed.map(|address| (to, address))
            }
            Op::Move { to, from, width } => Some((to, self.get(from).extend(width))),
            Op::AddImmediate { to, from } => {
                uses(&[Some(from)]);
                let is_biased =
                    |value: &Value| matches!(*value, Value::Indexed(table, _) if is_relocated(draft, table));
                Some((to, Some(self.get(from)).filter(is_biased).unwrap_or(Value::Computed)))
            }
            Op::Add { to, left, right, width, shift } => {
                let (sum, load, takers) = add(draft, self.get(left), self.get(right).extend(width), shift);
                match sum {
                    Value::Target(formula) => event = Some(Event::Target(formula, load, takers)),
                    _ => uses(&[Some(left), Some(right)]),
                }
                // A compiler's base serves one dispatch. Left in place, it would meet an index along an edge
                // that only a table's padding makes.
                if matches!(sum, Value::Target(Formula { shift: 1.., .. })) && join == Join::Hopeful {
                    self.set(left.into(), Value::Unknown);
                }
                Some((to, sum))
            }
            Op::Load { to, from, width } => {
                uses(&[from.base, from.index]);
                let spilled = self.spilled(slot(from)).filter(|_| width.bytes == 8);
                let entry = self.table_in(draft, from).filter(|_| width.bytes < 8 && operand.is_none());
                Some((
                    to,
                    spilled
                        .or(entry.map(|(table, takers)| Value::Entry {
                            table,
                            width,
                            load: index as u32,
                            takers,
                        }))
                        .unwrap_or_default(),
                ))
            }
            Op::Store { from, to } => {
                self.spill(slot(to), self.get(from));
                None
            }
            Op::Pair { registers, at, is_load } => {
                for (register, offset) in registers.into_iter().zip([at.offset, at.offset + 8]) {
                    let place = slot(Memory { offset, ..at });
                    match is_load {
                        true => self.set(register.into(), self.spilled(place).unwrap_or_default()),
                        false => self.spill(place, self.get(register)),
                    }
                }
                return None;
            }
            Op::Other | Op::Fetch | Op::JumpTo(_) => None,
        };
        if draft.code.insns[index].flow == Flow::Branch || draft.code.insns[index].is_call() {
            self.slots.retain(|slot| slot.1 != Value::Computed);
        }
        let clobbered = if matches!(effects.op, Op::Fetch) { Value::Unknown } else { Value::Computed };
        self.set(effects.clobbers, clobbered);
        if let Some((register, value)) = result {
            self.set(register.into(), value);
        }
        event
    }

    fn spilled(&self, place: Option<Slot>) -> Option<Value> {
        self.slots.iter().find(|known| Some(known.0) == place).map(|known| known.1)
    }

    fn spill(&mut self, place: Option<Slot>, value: Value) {
        self.slots.retain(|known| Some(known.0) != place);
        if matches!(value, Value::Address(..) | Value::Target(_) | Value::Computed)
            && self.slots.len() < MOST_SLOTS
        {
            self.slots.extend(place.map(|place| (place, value)));
        }
    }

    /// The table that an access indexes. An offset is the lowest case's bias; but without relocations to
    /// show that, it could as well lead to another table.
    fn table_in(&self, draft: &Draft, memory: Memory) -> Option<(u64, Takers)> {
        match (self.get(memory.base?), memory.index.map(|index| self.get(index))) {
            (Value::Address(table, takers), Some(_))
            | (_, Some(Value::Address(table, takers)))
            | (Value::Indexed(table, takers), None) => {
                (memory.offset == 0 || is_relocated(draft, table)).then_some((table, takers))
            }
            _ => None,
        }
    }
}

/// Whether a table's entries have relocations that lead into the function, and count from the table's start.
fn is_relocated(draft: &Draft, table: u64) -> bool {
    let offsets = &draft.function.offsets;
    offsets.binary_search_by_key(&table, |offset| offset.site).is_ok_and(|index| offsets[index].base == table)
}

/// `left + (right << shift)`. For a target, also the index of its entry's load, and who took the table's address.
fn add(draft: &Draft, left: Value, right: Value, shift: u8) -> (Value, usize, Takers) {
    let (base, base_takers, other) = match (left, right) {
        (Value::Address(base, takers), other) => (base, takers, other),
        (other, Value::Address(base, takers)) if shift == 0 => (base, takers, other),
        _ => return (Value::Computed, 0, 0),
    };
    // Tables that are relative to themselves also hold data, such as strings.
    let is_jump_table =
        |table| base == table && (is_relocated(draft, table) || !draft.program.knows_references());
    match other {
        Value::Entry { table, width, load, takers }
            if is_jump_table(table) || draft.code.index_of(base).is_some() =>
        {
            let takers = if base == table { takers | base_takers } else { takers };
            (Value::Target(Formula { table, entry: width, base, shift }), load as usize, takers)
        }
        _ => (Value::Indexed(base, base_takers), 0, 0),
    }
}
