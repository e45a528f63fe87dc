//! A small language for the code that runs once and makes system calls.
//!
//! Its variables live on the stack. So it changes no register that a function must preserve, and the depth of the
//! stack is all that an unwinder needs to know at any of its instructions.

use super::assembler::{Assembler, Label};
use super::frame::Frame;
use crate::arch::micro::{Machine, Micro, Relation, Size, Syscall};
use crate::arch::{Arch, Register, Registers};
use crate::ir::{Inserted, NewCode, RuntimeSymbol};

/// As many as the offset of a load reaches.
const FRAME_WORDS: u16 = 32;
/// The most that one instruction adds on every ISA.
const LARGEST_STEP: i32 = 2047;

/// A word in the frame, by its offset.
#[derive(Clone, Copy)]
pub struct Variable(u8);

#[derive(Clone, Copy)]
pub enum Value {
    Number(i32),
    Plus(Variable, i32),
    /// The word at an offset from the address that a variable holds.
    WordAt(Variable, u8),
    ByteAt(Variable),
    /// The stack pointer that the program had.
    Stack,
}

impl From<i32> for Value {
    fn from(number: i32) -> Value {
        Value::Number(number)
    }
}

impl From<Variable> for Value {
    fn from(variable: Variable) -> Value {
        Value::Plus(variable, 0)
    }
}

/// Makes a system call with arguments of any type that is a [`Value`]. See [`Script::call`].
macro_rules! syscall {
    ($script:expr, $call:ident $(, $argument:expr)*) => {
        $script.call($crate::arch::micro::Syscall::$call, &[$($argument.into()),*])
    };
}
pub(super) use syscall;

pub struct Script<'a> {
    asm: Assembler<'a>,
    machine: &'a Machine,
    frame: Frame,
    /// The offset of the next variable.
    free: u16,
    flags: Variable,
    result: Variable,
}

/// The frame of every script.
pub fn frame(arch: &dyn Arch) -> Frame {
    let machine = arch.machine();
    let saved = Registers::from_iter(machine.arguments) | machine.syscall_clobbers | machine.flags_keeper;
    Frame::of_words(arch, saved, FRAME_WORDS)
}

/// The code that runs a script. `save` is [`Frame::saving_code`], and `inputs` are what [`Script::new`] returns.
pub fn invoke(
    arch: &dyn Arch,
    origin: u64,
    save: NewCode,
    inputs: &[RuntimeSymbol],
    script: NewCode,
) -> Vec<Inserted> {
    let loads = (arch.machine().arguments.into_iter().zip(inputs))
        .map(|(register, &symbol)| NewCode::Micro(Micro::Address(register), Some(symbol)));
    frame(arch).around(origin, [save].into_iter().chain(loads).chain([script]))
}

impl<'a> Script<'a> {
    /// Also returns variables that hold the addresses given to [`invoke`].
    pub fn new<const INPUTS: usize>(arch: &'a dyn Arch) -> (Self, [Variable; INPUTS]) {
        let (machine, frame) = (arch.machine(), frame(arch));
        let saves = 8 * frame.slots().count() as u8;
        let (flags, result, free) = (Variable(saves), Variable(saves + 8), u16::from(saves) + 16);
        let mut script = Script { asm: Assembler::new(arch), machine, frame, free, flags, result };
        let inputs = std::array::from_fn(|index| {
            let input = script.reserve();
            script.write(input, machine.arguments[index]);
            input
        });
        if let Some(keeper) = machine.flags_keeper.first() {
            script.asm.emit([Micro::SaveFlags]);
            script.write(flags, keeper);
        }
        (script, inputs)
    }

    /// The code, which ends by restoring the flags and the registers.
    pub fn finish(mut self) -> Vec<u8> {
        if let Some(keeper) = self.machine.flags_keeper.first() {
            self.load(keeper, self.flags.into());
            self.asm.emit([Micro::RestoreFlags]);
        }
        self.asm.emit(self.frame.restore());
        self.asm.finish()
    }

    fn reserve(&mut self) -> Variable {
        let offset = self.free.try_into().expect("the frame has room for the variables of every script");
        self.free += 8;
        Variable(offset)
    }

    pub fn variable(&mut self, value: impl Into<Value>) -> Variable {
        let variable = self.reserve();
        self.set(variable, value);
        variable
    }

    /// The variables that `body` makes end with it.
    pub fn scope(&mut self, body: impl FnOnce(&mut Self)) {
        let free = self.free;
        body(self);
        self.free = free;
    }

    /// The first three arguments of the function whose start this code runs at. They must not be changed.
    pub fn parameters(&self) -> [Variable; 3] {
        std::array::from_fn(|index| {
            let slot = self.frame.slots().find(|slot| slot.0 == self.machine.arguments[index]);
            Variable(slot.expect("arguments are saved").1)
        })
    }

    fn write(&mut self, Variable(offset): Variable, from: Register) {
        self.asm.emit([Micro::Store { from, base: self.machine.stack_pointer, offset, size: Size::Word }]);
    }

    /// Changes no other register.
    fn load(&mut self, to: Register, value: Value) {
        let stack = self.machine.stack_pointer;
        let read = |base, offset, size| Micro::Load { to, base, offset, size };
        match value {
            Value::Number(number) => self.asm.emit([Micro::Constant(to, number)]),
            Value::Plus(Variable(slot), mut rest) => {
                self.asm.emit([read(stack, slot, Size::Word)]);
                while rest != 0 {
                    let step = rest.clamp(-LARGEST_STEP, LARGEST_STEP);
                    self.asm.emit([Micro::AddImmediate(to, step as i16)]);
                    rest -= step;
                }
            }
            Value::WordAt(Variable(slot), offset) => {
                self.asm.emit([read(stack, slot, Size::Word), read(to, offset, Size::Word)])
            }
            Value::ByteAt(Variable(slot)) => {
                self.asm.emit([read(stack, slot, Size::Word), read(to, 0, Size::Byte)])
            }
            Value::Stack => self
                .asm
                .emit([Micro::Copy { to, from: stack }, Micro::AddImmediate(to, self.frame.size as i16)]),
        }
    }

    /// Puts each value in the argument register of its place.
    fn load_all(&mut self, values: &[Value]) -> [Register; 6] {
        self.machine.arguments.into_iter().zip(values).for_each(|(to, &value)| self.load(to, value));
        self.machine.arguments
    }

    pub fn set(&mut self, variable: Variable, value: impl Into<Value>) {
        let [register, ..] = self.load_all(&[value.into()]);
        self.write(variable, register);
    }

    pub fn step(&mut self, variable: Variable, amount: i32) {
        self.set(variable, Value::Plus(variable, amount));
    }

    /// With an operation such as [`Micro::Add`].
    pub fn update(
        &mut self,
        variable: Variable,
        operation: fn(Register, Register) -> Micro,
        operand: impl Into<Value>,
    ) {
        let [left, right, ..] = self.load_all(&[variable.into(), operand.into()]);
        self.asm.emit([operation(left, right)]);
        self.write(variable, left);
    }

    /// Shifts to the left, and then to the right with zeros coming in.
    pub fn shift(&mut self, variable: Variable, left: u8, right: u8) {
        let [register, ..] = self.load_all(&[variable.into()]);
        self.asm.emit([Micro::ShiftLeft(register, left), Micro::ShiftRight(register, right)]);
        self.write(variable, register);
    }

    pub fn store_word(&mut self, base: Variable, offset: u8, value: impl Into<Value>) {
        let [base, from, ..] = self.load_all(&[base.into(), value.into()]);
        self.asm.emit([Micro::Store { from, base, offset, size: Size::Word }]);
    }

    pub fn store_byte(&mut self, address: Variable, value: impl Into<Value>) {
        let [base, from, ..] = self.load_all(&[address.into(), value.into()]);
        self.asm.emit([Micro::Store { from, base, offset: 0, size: Size::Byte }]);
    }

    /// Returns a variable that holds the result, or the negated error number, until the next call.
    pub fn call(&mut self, call: Syscall, arguments: &[Value]) -> Variable {
        let [result, ..] = self.load_all(arguments);
        self.asm.emit([Micro::Syscall(call)]);
        self.write(self.result, result);
        self.result
    }

    /// A label here, unless [`Self::bind`] places it later.
    pub fn label(&mut self) -> Label {
        self.asm.label()
    }

    pub fn bind(&mut self, label: Label) {
        self.asm.bind(label);
    }

    pub fn jump(&mut self, to: Label) {
        self.asm.jump(to);
    }

    pub fn jump_if(
        &mut self,
        left: impl Into<Value>,
        relation: Relation,
        right: impl Into<Value>,
        to: Label,
    ) {
        let [left, right, ..] = self.load_all(&[left.into(), right.into()]);
        self.asm.jump_if(left, relation, right, to);
    }

    /// Runs `body`, which is a scope, if the relation holds.
    pub fn when(
        &mut self,
        left: impl Into<Value>,
        relation: Relation,
        right: impl Into<Value>,
        body: impl FnOnce(&mut Self),
    ) {
        let end = self.label();
        self.jump_if(left, relation.inverse(), right, end);
        self.scope(body);
        self.bind(end);
    }

    /// Likewise, for as long as it holds.
    pub fn repeat_while(
        &mut self,
        left: impl Into<Value>,
        relation: Relation,
        right: impl Into<Value>,
        body: impl FnOnce(&mut Self),
    ) {
        let start = self.label();
        self.when(left, relation, right, |script| {
            body(script);
            script.jump(start);
        });
    }

    /// Moves `text` past the bytes that it shares with the string `prefix`. Jumps unless those are all of `prefix`.
    pub fn skip_prefix(&mut self, text: Variable, prefix: Value, otherwise: Label) {
        self.scope(|script| {
            let prefix = script.variable(prefix);
            script.repeat_while(Value::ByteAt(prefix), Relation::NotEqual, 0, |script| {
                script.jump_if(Value::ByteAt(prefix), Relation::NotEqual, Value::ByteAt(text), otherwise);
                script.step(prefix, 1);
                script.step(text, 1);
            });
        });
    }
}
