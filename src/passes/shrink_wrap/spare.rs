//! Finds the registers whose values at a function's entry nobody needs.
//!
//! The ABI lets a function overwrite many, but a compiler that sees both sides of a call may pass an argument in any of them,
//! or keep a value in one that the callee leaves alone. So a register is spare only if the function does overwrite it on some
//! path, and if nothing reads it first, be that in a callee's callee.

use std::hash::Hash;
use std::sync::{Arc, Mutex, OnceLock};

use foldhash::{HashMap, HashSet};

use crate::arch::{Code, Effects, Flow, Insn, Registers};
use crate::elf::Section;
use crate::program::{Function, Program};

/// How many calls deep, and how many instructions far, a path is sought that overwrites a register.
const DEEPEST: u8 = 3;
const LONGEST_WALK: usize = 1000;
/// How many functions a value is followed into.
const MOST_FUNCTIONS: usize = 256;

/// What one function does with the values that it gets in registers that carry no arguments.
#[derive(Default)]
struct Intake {
    reads: Registers,
    /// Its callees, each with the values that may still be there.
    passes_on: Vec<(u64, Registers)>,
}

/// The memories hold what depends on the image alone, so the order of questions does not show.
pub struct SpareRegisters<'a> {
    program: &'a Program<'a>,
    lost: Mutex<HashMap<(u64, u8), Registers>>,
    intakes: Mutex<HashMap<u64, Arc<Intake>>>,
    ways_back: Mutex<HashMap<u64, bool>>,
    has_tls_descriptors: OnceLock<bool>,
}

fn remembered<K: Hash + Eq, V: Clone>(memory: &Mutex<HashMap<K, V>>, key: K, find: impl FnOnce() -> V) -> V {
    let open = || memory.lock().expect("nothing panics under the lock");
    let known = open().get(&key).cloned();
    known.unwrap_or_else(|| {
        let value = find();
        open().insert(key, value.clone());
        value
    })
}

/// Whether the next function runs after this instruction.
fn runs_out(function: &Function, insn: &Insn) -> bool {
    insn.continues() && !insn.may_not_return() && !function.contains(insn.end())
}

/// The places that a walk has yet to go on from, each with some registers. It returns to one only with more of them.
#[derive(Default)]
struct Paths {
    pending: Vec<(u64, Registers)>,
    seen: HashMap<u64, Registers>,
}

impl Paths {
    fn add(&mut self, address: u64, registers: Registers) {
        let known = self.seen.get(&address).copied();
        if known.is_none_or(|known| !(registers - known).is_empty()) {
            self.seen.insert(address, registers | known.unwrap_or_default());
            self.pending.push((address, registers));
        }
    }
}

impl<'a> SpareRegisters<'a> {
    pub fn new(program: &'a Program<'a>) -> Self {
        let (lost, intakes, ways_back, has_tls_descriptors) = Default::default();
        SpareRegisters { program, lost, intakes, ways_back, has_tls_descriptors }
    }

    /// The registers that no code reads, and those that no code reads after a return. `excluded` are in neither.
    pub fn of(&self, entry: u64, excluded: Registers) -> (Registers, Registers) {
        // A function that reads one of these has a convention of its own, and may be saving it for its caller.
        let is_ordinary = self.intake_of(entry).reads.is_empty();
        let lost = if is_ordinary { self.lost_by(entry, DEEPEST) - excluded } else { Registers::NONE };
        (self.never_read(entry, lost & self.temporaries()), lost)
    }

    /// Those that carry no arguments. Other conventions, such as Microsoft's, preserve some that do. So only these count as
    /// overwritten by code that cannot be seen.
    fn temporaries(&self) -> Registers {
        let facts = self.program.arch.facts();
        facts.expendable - facts.expendable_arguments
    }

    fn intake_of(&self, entry: u64) -> Arc<Intake> {
        remembered(&self.intakes, entry, || Arc::new(self.intake(entry)))
    }

    fn never_read(&self, entry: u64, mut unread: Registers) -> Registers {
        let mut paths = Paths::default();
        paths.add(entry, unread);
        while let Some((entry, open)) = paths.pending.pop().filter(|_| !unread.is_empty()) {
            if paths.seen.len() > MOST_FUNCTIONS {
                return Registers::NONE;
            }
            let intake = self.intake_of(entry);
            unread = unread - (open & intake.reads);
            for &(callee, passed) in intake.passes_on.iter().filter(|callee| callee.1.overlaps(open & unread))
            {
                paths.add(callee, passed & open & unread);
            }
        }
        unread
    }

    fn describe(&self, address: u64) -> (Insn, Effects) {
        self.program.arch.describe(self.program.image.bytes_from(address), address)
    }

    fn is_in_plt(&self, address: u64) -> bool {
        self.program.image.section_at(address).is_some_and(Section::is_plt)
    }

    /// What a call through a pointer overwrites.
    fn lost_by_unknown(&self) -> Registers {
        let facts = self.program.arch.facts();
        let find = || {
            let mut relocations = self.program.image.each_dynamic_relocation().into_iter().flatten();
            relocations.any(|(relocation, _)| relocation.kind == facts.tls_descriptor)
        };
        if *self.has_tls_descriptors.get_or_init(find) { Registers::NONE } else { self.temporaries() }
    }

    fn lost_by(&self, entry: u64, depth: u8) -> Registers {
        match self.is_in_plt(entry) {
            true => self.temporaries(),
            false if depth == 0 => Registers::NONE,
            false => remembered(&self.lost, (entry, depth), || self.find_lost(entry, depth)),
        }
    }

    /// The registers that some path to a return overwrites, and does not load from the stack again.
    fn find_lost(&self, entry: u64, depth: u8) -> Registers {
        let (program, facts) = (self.program, self.program.arch.facts());
        let Some(function) = program.function_at(entry).map(|id| program.function(id)) else {
            return Registers::NONE;
        };
        let (mut lost, mut paths, mut budget) = (Registers::NONE, Paths::default(), LONGEST_WALK);
        paths.add(entry, Registers::NONE);
        // Once those are found, any others are a bonus.
        let has_temporaries = |registers| (self.temporaries() - registers).is_empty();
        while let Some((mut address, mut changed)) = paths.pending.pop().filter(|_| !has_temporaries(lost)) {
            let by_callee = |target, changed| match has_temporaries(changed) {
                true => changed,
                false => changed | self.lost_by(target, depth - 1),
            };
            while function.contains(address) && budget > 0 {
                let (insn, effects) = self.describe(address);
                changed = match effects.reads.overlaps(facts.frame_registers) {
                    true => changed - effects.writes,
                    // Updates may cancel out, as the rotations in a request to Valgrind do.
                    false => changed | (effects.writes - effects.reads) & facts.expendable,
                };
                match insn.flow {
                    Flow::Call if program.seems_not_to_return(insn.target) => break,
                    Flow::Call => changed = by_callee(insn.target, changed),
                    Flow::IndirectCall => changed |= self.lost_by_unknown(),
                    Flow::Jump | Flow::Branch if function.contains(insn.target) => {
                        paths.add(insn.target, changed)
                    }
                    Flow::Jump | Flow::Branch if program.seems_not_to_return(insn.target) => {}
                    Flow::Jump | Flow::Branch => lost |= by_callee(insn.target, changed),
                    Flow::Return => lost |= changed,
                    Flow::Trap => break,
                    Flow::Next | Flow::Nop | Flow::Mark | Flow::IndirectJump => {}
                }
                (address, budget) = (if insn.continues() { insn.end() } else { 0 }, budget - 1);
            }
        }
        lost
    }

    fn intake(&self, entry: u64) -> Intake {
        let (program, all, mut intake) = (self.program, self.temporaries(), Intake::default());
        let Some(function) = program.function_at(entry).map(|id| program.function(id)) else {
            return Intake { reads: if self.is_in_plt(entry) { Registers::NONE } else { all }, ..intake };
        };
        let (mut paths, mut seen, mut dispatched) = (Paths::default(), HashSet::default(), Registers::NONE);
        paths.add(entry, all);
        while let Some((mut address, mut open)) = paths.pending.pop() {
            while !open.is_empty() && function.contains(address) && seen.insert((address, open)) {
                let (insn, effects) = self.describe(address);
                intake.reads |= open & (effects.reads | (effects.clobbers - effects.writes));
                open = open - effects.writes - intake.reads;
                match insn.flow {
                    Flow::Jump | Flow::Branch if function.contains(insn.target) => {
                        paths.add(insn.target, open)
                    }
                    Flow::Jump | Flow::Branch => intake.passes_on.push((insn.target, open)),
                    Flow::Call => {
                        intake.passes_on.push((insn.target, open));
                        let returns =
                            !program.seems_not_to_return(insn.target) || self.has_way_back(insn.target);
                        open =
                            if returns { open - self.lost_by(insn.target, DEEPEST) } else { Registers::NONE };
                    }
                    Flow::IndirectCall => open = open - self.lost_by_unknown(),
                    Flow::IndirectJump if !(open - dispatched).is_empty() => {
                        dispatched |= open;
                        self.possible_cases(function).into_iter().for_each(|case| paths.add(case, open));
                    }
                    _ => {}
                }
                if runs_out(function, &insn) {
                    intake.reads |= open;
                }
                address = if insn.continues() { insn.end() } else { 0 };
            }
        }
        intake
    }

    /// A function that returns can still be some function's last call, if the compiler was told that it does not there.
    fn has_way_back(&self, entry: u64) -> bool {
        let Some(id) = self.program.function_at(entry) else { return true };
        let function = self.program.function(id);
        let leaves = |insn: &Insn| match insn.flow {
            Flow::Return | Flow::IndirectJump => true,
            Flow::Jump | Flow::Branch if !function.contains(insn.target) => true,
            _ => runs_out(function, insn),
        };
        remembered(&self.ways_back, entry, || self.decode(function).insns.iter().any(leaves))
    }

    fn decode(&self, function: &Function) -> Code {
        let mut code = Code::default();
        function.fragments.iter().for_each(|range| self.program.decode(range, &mut code));
        code
    }

    /// The labels that are known, and all code that does not follow from the instruction before it.
    fn possible_cases(&self, function: &Function) -> Vec<u64> {
        let code = self.decode(function);
        let starts =
            code.insns.iter().filter(|insn| !insn.continues() || insn.may_not_return()).map(Insn::end);
        let listed = function.labels.iter().chain(&function.guessed_targets).copied();
        starts.chain(listed).chain(function.offsets.iter().map(|offset| offset.target)).collect()
    }
}
