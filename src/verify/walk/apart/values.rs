//! What is known about the values in registers and stack slots. Two values are equal only if that is proven.

use foldhash::HashMap;

use crate::verify::isa::{Registers, each_register};

/// Offsets count from the stack pointer at the start.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Value {
    /// What a register held at the start.
    First(Registers),
    /// A word of the stack that no bookkeeping has stored.
    Stored(i64),
    Stack(i64),
    /// That of the call which the old side is in, or what stands for it on the new side.
    ReturnAddress,
    /// One of those two, signed while the stack pointer had this offset.
    Signed {
        is_first: bool,
        stack: i64,
    },
    /// The result of an instruction.
    Computed(u32),
    /// Nothing that a correct program can use, so the new side may have anything.
    Junk,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Side {
    registers: [Value; Registers::BITS as usize],
    /// The words that bookkeeping has stored, by offset.
    slots: Vec<(i64, Value)>,
    /// Those that have served their purpose, because their register is restored or they are given up.
    spent: Vec<i64>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct State {
    pub old: Side,
    pub new: Side,
    stack_pointer: Registers,
    /// The registers that hold on the old side what they did when its function was entered, or at the start.
    pub unchanged: Registers,
    /// Those that did before the call that it is in.
    pub unchanged_in_caller: Registers,
    /// Those that an inlined callee overwrites on another path, so that its caller cannot count on them.
    pub lost: Registers,
    /// The lowest offset at which the program may have data. A signal overwrites all below the stack pointer.
    pub floor: i64,
    /// The lowest offset that an instruction has named. The stack pointer may only get there later.
    pub named: i64,
    computed: u32,
}

impl Side {
    pub fn get(&self, register: Registers) -> Value {
        self.registers[register.trailing_zeros() as usize]
    }

    pub fn set(&mut self, registers: Registers, value: Value) {
        each_register(registers)
            .for_each(|register| self.registers[register.trailing_zeros() as usize] = value);
    }

    pub fn slot(&self, offset: i64) -> Option<Value> {
        self.slots.iter().find(|slot| slot.0 == offset).map(|slot| slot.1)
    }

    /// Those of its slots, in order.
    pub fn offsets(&self) -> impl Iterator<Item = i64> {
        self.slots.iter().map(|slot| slot.0)
    }

    pub fn spend(&mut self, is_spent: impl Fn(i64) -> bool) {
        self.spent =
            self.offsets().filter(|offset| is_spent(*offset) || self.spent.contains(offset)).collect();
    }

    pub fn store(&mut self, offset: i64, value: Value) {
        self.slots.retain(|slot| slot.0.abs_diff(offset) >= 8);
        self.spent.retain(|&spent| spent != offset);
        self.slots.insert(self.slots.partition_point(|slot| slot.0 < offset), (offset, value));
    }
}

impl State {
    pub fn new(stack_pointer: Registers) -> State {
        let mut side = Side {
            registers: std::array::from_fn(|number| Value::First(1 << number)),
            slots: Vec::new(),
            spent: Vec::new(),
        };
        side.set(stack_pointer, Value::Stack(0));
        let (old, new) = (side.clone(), side);
        let (unchanged, unchanged_in_caller) = (Registers::MAX, 0);
        State {
            old,
            new,
            stack_pointer,
            unchanged,
            unchanged_in_caller,
            lost: 0,
            floor: 0,
            named: 0,
            computed: 0,
        }
    }

    pub fn fresh(&mut self) -> Value {
        self.computed += 1;
        Value::Computed(self.computed)
    }

    /// The offset of a side's stack pointer. Only bookkeeping changes that.
    pub fn top(&self, side: &Side) -> i64 {
        if let Value::Stack(offset) = side.get(self.stack_pointer) { offset } else { i64::MIN }
    }

    /// What a side loads from an offset, unless that is below its stack pointer.
    pub fn loaded(&self, side: &Side, offset: i64) -> Option<Value> {
        (offset >= self.top(side)).then(|| side.slot(offset).unwrap_or(Value::Stored(offset)))
    }

    pub fn forget_freed_slots(&mut self) {
        let tops = [self.top(&self.old), self.top(&self.new)];
        self.old.slots.retain(|slot| slot.0 >= tops[0].min(tops[1]));
        self.new.slots.retain(|slot| slot.0 >= tops[1]);
    }

    /// Whether the new side has saved a register, or signed its return address.
    pub fn has_begun_frame(&self) -> bool {
        !self.new.slots.is_empty()
            || self.new.registers.iter().any(|value| matches!(value, Value::Signed { .. }))
    }

    /// Whether two registers of the old side are known to be equal.
    pub fn has_twins(&self) -> bool {
        let values = &self.old.registers;
        (1..values.len())
            .any(|index| values[index] != Value::Junk && values[..index].contains(&values[index]))
    }

    pub fn differing_registers(&self) -> Registers {
        let differs = |&register: &Registers| !agree(self.old.get(register), Some(self.new.get(register)));
        each_register(Registers::MAX).filter(differs).sum()
    }

    fn slot_agrees(&self, offset: i64) -> bool {
        self.old
            .slot(offset)
            .is_some_and(|old| self.old.spent.contains(&offset) || agree(old, self.new.slot(offset)))
    }

    pub fn stacks_agree(&self) -> bool {
        let offsets = self.old.offsets().chain(self.new.offsets());
        offsets.filter(|&offset| offset >= self.top(&self.old)).all(|offset| self.slot_agrees(offset))
    }

    /// Whether nothing at all tells the sides apart.
    pub fn is_level(&self) -> bool {
        self.stacks_agree() && self.differing_registers() & self.stack_pointer == 0
    }

    fn values(&mut self) -> impl Iterator<Item = &mut Value> {
        let sides = [&mut self.old, &mut self.new].into_iter();
        sides.flat_map(|side| side.registers.iter_mut().chain(side.slots.iter_mut().map(|slot| &mut slot.1)))
    }

    /// Lets a pair of instructions at some bytes of the stack. Returns false if the sides have different words there.
    pub fn touch(&mut self, offset: i64, size: i64) -> bool {
        let is_touched = |slot: &(i64, Value)| overlaps(slot.0, offset, size);
        let mut touched = self.old.slots.iter().chain(&self.new.slots).filter(|slot| is_touched(slot));
        let agrees = touched.all(|slot| self.slot_agrees(slot.0));
        self.old.slots.retain(|slot| !is_touched(slot));
        self.new.slots.retain(|slot| !is_touched(slot));
        self.forget_loads(offset, size);
        agrees
    }

    /// What was loaded from some bytes earlier keeps its value, which they may now lose.
    pub fn forget_loads(&mut self, offset: i64, size: i64) {
        let is_stale = |value: &Value| matches!(*value, Value::Stored(word) if overlaps(word, offset, size));
        while let Some(loaded) = { self.values().map(|value| *value).find(is_stale) } {
            let earlier = self.fresh();
            self.values().filter(|value| **value == loaded).for_each(|value| *value = earlier);
        }
    }

    /// What holds in both. Its computed values are numbered in order, so equal knowledge is an equal state.
    pub fn meet(&self, other: &State) -> Option<State> {
        (self.top(&self.old) == other.top(&other.old) && self.top(&self.new) == other.top(&other.new))
            .then_some(())?;
        let [mut one, mut other] = [self.clone(), other.clone()];
        for offset in [&one.old, &one.new, &other.old, &other.new]
            .map(|side| side.slots.clone())
            .concat()
            .iter()
            .map(|slot| slot.0)
        {
            let sides = [(&one.old, &other.old), (&one.new, &other.new)];
            if sides.iter().any(|(one, other)| one.slot(offset).is_some() != other.slot(offset).is_some()) {
                (one.touch(offset, 8) && other.touch(offset, 8)).then_some(())?;
            }
        }
        // Where a register differs on one path alone, only that path has to vouch for it.
        let [first, second] = [self, &other].map(State::differing_registers);
        let vouched =
            |one: Registers, other: Registers| one & (other | first & !second) | other & second & !first;
        let (unchanged, lost) = (vouched(one.unchanged, other.unchanged), vouched(one.lost, other.lost));
        one.old.spent.retain(|offset| other.old.spent.contains(offset));
        one.old.spend(|_| false);
        let mut numbers = HashMap::default();
        let mut join = |one: &mut Value, other: Value| {
            if *one != other || matches!(other, Value::Computed(_)) {
                let next = numbers.len() as u32 + 1;
                *one = Value::Computed(*numbers.entry((*one, other)).or_insert(next));
            }
        };
        // Where the old side has junk on one path only, that path may as well have the new side's value.
        let are_junk = |register| [&one, &other].iter().all(|state| state.old.get(register) == Value::Junk);
        let doubtful: Vec<_> =
            each_register(Registers::MAX).filter(|&register| !are_junk(register)).collect();
        for state in [&mut one, &mut other] {
            for &register in &doubtful {
                if state.old.get(register) == Value::Junk {
                    state.old.set(register, state.new.get(register));
                }
            }
        }
        for (one, other) in [(&mut one.old, &other.old), (&mut one.new, &other.new)] {
            one.registers.iter_mut().zip(other.registers).for_each(|(one, other)| join(one, other));
            one.slots.iter_mut().zip(&other.slots).for_each(|(one, other)| join(&mut one.1, other.1));
        }
        Some(State {
            unchanged,
            lost,
            unchanged_in_caller: one.unchanged_in_caller & other.unchanged_in_caller,
            floor: one.floor.min(other.floor),
            named: one.named.min(other.named),
            computed: numbers.len() as u32,
            ..one
        })
    }
}

fn overlaps(word: i64, offset: i64, size: i64) -> bool {
    word < offset.saturating_add(size) && offset < word + 8
}

pub fn agree(old: Value, new: Option<Value>) -> bool {
    old == Value::Junk || Some(old) == new
}
